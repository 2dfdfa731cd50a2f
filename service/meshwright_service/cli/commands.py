"""The commands and their flags. What each does is in the module that it imports."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from meshwright_service.cli import team_commands
from meshwright_service.cli.flags import (
    FamilyCode,
    Force,
    JobFile,
    JobId,
    JobOrSweepId,
    Json,
    Overrides,
    OwnFamily,
    Precision,
    RequestId,
    Source,
    Step,
    parse_overrides,
)

app = typer.Typer(
    name="meshwright",
    help="Train JAX models on TPU and GPU clusters.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.command()
def run(job: JobFile, overrides: Overrides = None, force: Force = False, json: Json = False) -> None:
    """Run a job on this machine, through a service of its own."""
    from meshwright_service.cli.run import run

    raise typer.Exit(run(job, parse_overrides(overrides), force, json))


@app.command()
def train(job: JobFile, overrides: Overrides = None, force: Force = False, json: Json = False) -> None:
    """Run the trainer alone: here, or under Slurm, MPI or a TPU VM."""
    from meshwright_service.cli.train import train

    raise typer.Exit(train(job, parse_overrides(overrides), force, json))


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    compile: Annotated[
        bool, Option("--compile", help="Also compile the step, and show the compiler's figures.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a job's layout, memory and step time, with no cluster."""
    from meshwright_service.cli.plan import plan

    raise typer.Exit(plan(job, parse_overrides(overrides), compile, json))


@app.command()
def data(
    job: JobFile,
    overrides: Overrides = None,
    examples: Annotated[int, Option(min=0, metavar="N", help="How many training examples to show.")] = 3,
    json: Json = False,
) -> None:
    """Prepare a job's data, and show what would be trained on."""
    from meshwright_service.cli.data import data

    data(job, parse_overrides(overrides), examples, json)


@app.command()
def check(
    cluster: Annotated[
        bool, Option("--cluster", help="Check the service's idle nodes, and not this machine.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A key of resources or environment, as in a job."),
    ] = None,
    save: Annotated[
        str | None, Option(metavar="NAME", help="Save the figures as this chip, for the planner.")
    ] = None,
    json: Json = False,
) -> None:
    """Test the kernels, chips and links."""
    from meshwright_service.cli.check import check

    raise typer.Exit(check(cluster, parse_overrides(overrides), save, json))


@app.command()
def cache(
    storage: Annotated[
        str | None,
        Option(metavar="URL", help="A service's --storage. Default: the home, and that of its service."),
    ] = None,
    data_cache: Annotated[
        str | None, Option(metavar="URL", help="A job's own data.cache, in place of the others.")
    ] = None,
    only: Annotated[str | None, Option(metavar="compiled|data", help="One cache. Default: both.")] = None,
    clear: Annotated[bool, Option("--clear", help="Remove what no job uses or has reserved.")] = False,
    force: Annotated[
        bool, Option("--force", help="With --clear, also remove what is reserved. What is in use stays.")
    ] = False,
    json: Json = False,
) -> None:
    """Show what the compile and data caches hold, or clear them."""
    from meshwright_service.cli.cache import cache

    cache(storage, data_cache, only, clear, force, json)


@app.command()
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="For gRPC. 0 takes a free one.")] = 7450,
    dashboard_port: Annotated[
        int, Option(min=0, max=65535, help="For the dashboard. 0 takes a free one.")
    ] = 7451,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A Ray cluster's head, or auto. Default: embed one.")
    ] = None,
    relay: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Use Ray through `meshwright relay`, out of jobs' reach."),
    ] = None,
    cpu_hosts: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many cpu hosts the embedded Ray offers. Default: one a core, and at least 2.",
        ),
    ] = None,
    storage: Annotated[
        str | None,
        Option(metavar="URL", help="A folder, s3:// or gs:// for checkpoints and caches. Default: the home."),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        Option(metavar="FILE", readable=False, help="The PEM certificate chain for gRPC and the dashboard."),
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", readable=False, help="Its PEM key.")] = None,
    allow_unencrypted: Annotated[
        bool, Option("--allow-unencrypted", help="Listen beyond loopback without TLS.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="HOST[:PORT]",
            help="A host that trackers and webhooks may reach. Repeatable. Default: MESHWRIGHT_ALLOW_HOSTS.",
        ),
    ] = None,
) -> None:
    """Start the service and its dashboard."""
    from meshwright_service.cli.serve import serve

    tls = (tls_cert, tls_key, allow_unencrypted)
    serve(host, port, dashboard_port, ray_address, relay, cpu_hosts, storage, *tls, allow_host)


@app.command()
def relay(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="For the service. 0 takes a free one.")] = 7452,
    ray_address: Annotated[str, Option(metavar="HOST:PORT", help="Ray's head, or auto.")] = "127.0.0.1:6379",
) -> None:
    """Join Ray for a service that runs as another user or on another machine."""
    from meshwright_service.cli.relay import relay

    relay(host, port, ray_address)


@app.command()
def submit(
    job: JobFile,
    overrides: Overrides = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Watch the job until it ends.")] = False,
    force: Force = False,
    request_id: RequestId = None,
    json: Json = False,
) -> None:
    """Send a job to the service, and print its id."""
    from meshwright_service.cli import control

    raise typer.Exit(control.submit(job, parse_overrides(overrides), force, request_id, follow, json))


@app.command("list")
def list_jobs(
    owner: Annotated[str | None, Option(metavar="NAME", help="Only this user's.")] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="WORD", help="Only those with this tag. Repeatable.")
    ] = None,
    sweep: Annotated[str | None, Option(metavar="ID", help="Only this sweep's runs.")] = None,
    loss_below: Annotated[
        float | None, Option(metavar="LOSS", help="Only those whose best evaluation loss is below this.")
    ] = None,
    sort: Annotated[
        str, Option(metavar="KEY", help="newest, best_eval_loss, owner, tags or name.")
    ] = "newest",
    json: Json = False,
) -> None:
    """List the jobs."""
    from meshwright_service.cli import views

    views.list_jobs(
        json, owner=owner or "", tags=tag or (), sweep=sweep or "", loss_below=loss_below, sort=sort
    )


@app.command()
def status(id: JobOrSweepId, json: Json = False) -> None:
    """Show a job's state and why it is in it, or rank a sweep's runs."""
    from meshwright_service.cli import sweeps, views

    (sweeps.status if sweeps.is_sweep(id) else views.status)(id, json)


@app.command()
def watch(id: JobOrSweepId, json: Json = False) -> None:
    """Show a job's or a sweep's progress until it ends."""
    from meshwright_service.cli import control, sweeps

    raise typer.Exit((sweeps.watch if sweeps.is_sweep(id) else control.watch)(id, json))


@app.command()
def logs(
    id: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Wait for more until the job ends.")] = False,
    rank: Annotated[int | None, Option(min=0, max=2**24, metavar="N", help="Only this rank's.")] = None,
    json: Json = False,
) -> None:
    """Show what a job's workers printed."""
    from meshwright_service.cli import views

    views.logs(id, follow, rank, json)


@app.command()
def metrics(
    id: JobId,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with every digit.")] = False,
    experts: Annotated[
        bool, Option("--experts", help="Show the tokens that each expert got in the last logged step.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a job's logged steps."""
    from meshwright_service.cli import views

    (views.expert_loads if experts else views.metrics)(id, csv, json)


@app.command()
def checkpoints(
    id: JobId,
    verify: Annotated[bool, Option("--verify", help="Read each, and check its checksums.")] = False,
    json: Json = False,
) -> None:
    """List the checkpoints that a job can go on from."""
    from meshwright_service.cli import views

    raise typer.Exit(views.checkpoints(id, verify, json))


@app.command()
def profile(
    id: JobId,
    seconds: Annotated[
        float | None,
        Option(min=0.01, max=60, metavar="S", help="How long. Default: three steps, and at least 2."),
    ] = None,
    rank: Annotated[int, Option(min=0, max=2**24, metavar="N", help="The worker to profile.")] = 0,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="Where it goes. Default: profile-ID.")] = None,
    json: Json = False,
) -> None:
    """Record a JAX profile of a running job, for XProf or Perfetto."""
    from meshwright_service.cli import control

    control.profile(id, seconds, rank, out, json)


@app.command()
def schema() -> None:
    """Print the job file's JSON Schema, for an editor."""
    from importlib.resources import files

    print((files("meshwright_protos.v1") / "job.schema.json").read_text(encoding="utf-8"), end="")


@app.command()
def cluster(json: Json = False) -> None:
    """Show the nodes, and the jobs that hold them."""
    from meshwright_service.cli import views

    views.cluster(json)


@app.command()
def links(
    forget: Annotated[
        str | None, Option(metavar="ID|all", help="Forget the rates that this check measured, or all.")
    ] = None,
    json: Json = False,
) -> None:
    """Show the measured links that the service plans with."""
    from meshwright_service.cli.links import links

    links(forget, json)


@app.command()
def stop(
    id: JobOrSweepId,
    now: Annotated[bool, Option("--now", help="Do not wait for a checkpoint.")] = False,
    json: Json = False,
) -> None:
    """Save a checkpoint, then free the hosts of a job, or of a sweep's runs."""
    from meshwright_service.cli import control, sweeps

    raise typer.Exit((sweeps.stop if sweeps.is_sweep(id) else control.stop)(id, now, json))


@app.command()
def resume(
    id: JobOrSweepId,
    step: Annotated[
        str | None, Option(metavar="N|best", help="Go on from this checkpoint. Later ones are set aside.")
    ] = None,
    overrides: Overrides = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Go on with an ended job or a stopped sweep, from the newest checkpoint. A script runs again."""
    from meshwright_service.cli import control, sweeps

    (sweeps.resume if sweeps.is_sweep(id) else control.resume)(
        id, step, parse_overrides(overrides), force, json
    )


@app.command()
def delete(
    id: JobOrSweepId,
    checkpoints: Annotated[bool, Option("--checkpoints", help="Also remove its checkpoints.")] = False,
    json: Json = False,
) -> None:
    """Forget an ended job or sweep."""
    from meshwright_service.cli import control, sweeps

    (sweeps.delete if sweeps.is_sweep(id) else control.delete)(id, checkpoints, json)


@app.command()
def export(
    source: Source,
    out: Annotated[str, Argument(metavar="OUT", help="A new or empty folder.")],
    adapter: Annotated[
        bool, Option("--adapter", help="Write LoRA as a PEFT adapter, and not merged.")
    ] = False,
    dtype: Annotated[str | None, Option(metavar="f32|bf16|f16", help="Default: as it is stored.")] = None,
    step: Step = None,
    family: OwnFamily = None,
    code: FamilyCode = None,
    json: Json = False,
) -> None:
    """Write a Hugging Face folder, with the tokenizer."""
    from meshwright.launch.installation import own_imports

    with own_imports():
        from meshwright_service.cli import models

    models.export(models.Source.of(source, step, family, code), out, adapter, dtype, json)


@app.command()
def sample(
    source: Source,
    prompt: Annotated[str, Option(metavar="TEXT", help="The user's message, or the text to go on from.")],
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not use the chat template.")] = False,
    max_tokens: Annotated[int, Option(min=1, max=2**17, metavar="N", help="The most to generate.")] = 128,
    temperature: Annotated[float, Option(min=0, max=100, help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from the likeliest that make this share.")] = 1.0,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, metavar="N", help="For the draws.")] = 0,
    precision: Precision = None,
    step: Step = None,
    family: OwnFamily = None,
    code: FamilyCode = None,
    json: Json = False,
) -> None:
    """Generate text on this machine."""
    from meshwright.launch.installation import own_imports

    with own_imports():
        from meshwright_service.cli import models

    how = models.Sampling(max_tokens, temperature, top_p, seed)
    models.sample(models.Source.of(source, step, family, code), prompt, system, raw, how, precision, json)


@app.command("eval")
def evaluate(
    source: Source,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Held-out data, in any form that a job takes. Repeatable."),
    ] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="NAMES", help="lm-evaluation-harness tasks, with commas between.")
    ] = None,
    step: Step = None,
    include_path: Annotated[
        list[str] | None, Option(metavar="FOLDER", help="A folder of your own tasks. Repeatable.")
    ] = None,
    few_shot: Annotated[
        int | None,
        Option(min=0, max=10_000, metavar="N", help="Examples before each question. Default: the task's."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, max=2**31 - 1, metavar="N", help="Only the first N documents of each task.")
    ] = None,
    chat_template: Annotated[
        bool, Option("--chat-template", help="Put the tasks' prompts in the model's chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message for the tasks.")] = None,
    max_length: Annotated[
        int | None,
        Option(
            min=1, max=2**24, metavar="N", help="The most tokens in a task's request. Default: the model's."
        ),
    ] = None,
    samples: Annotated[
        str | None, Option(metavar="FILE", help="Write the tasks' prompts and answers here, as JSON Lines.")
    ] = None,
    run_unsafe_code: Annotated[
        bool, Option("--run-unsafe-code", help="Allow tasks that run the code that the model writes.")
    ] = False,
    batch_size: Annotated[
        int | None,
        Option(
            min=1, max=2**16, metavar="N", help="Rows at a time, over all devices. Default: by their length."
        ),
    ] = None,
    precision: Precision = None,
    cluster: Annotated[
        bool, Option("--cluster", help="Run as a job on the service's cluster, and not on this machine.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="A key of data, or with --cluster of resources or environment."
        ),
    ] = None,
    family: OwnFamily = None,
    code: FamilyCode = None,
    json: Json = False,
) -> None:
    """Score a model on held-out files, or on lm-evaluation-harness tasks."""
    from meshwright_service.cli import scores

    status = scores.evaluate(
        scores.Source.of(source, step, family, code),
        data or [],
        tasks or [],
        include_path or [],
        samples,
        precision,
        parse_overrides(overrides),
        cluster,
        json,
        batch_size=batch_size,
        few_shot=few_shot,
        limit=limit,
        chat_template=chat_template,
        system=system,
        max_length=max_length,
        runs_unsafe_code=run_unsafe_code,
    )
    raise typer.Exit(status)


app.add_typer(team_commands.app)
