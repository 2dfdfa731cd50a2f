"""The commands for sweeps and for a team, with their flags."""

from typing import Annotated

import typer
from typer import Argument, Option

from meshwright_service.cli.flags import Force, JobFile, Json, Overrides, RequestId, parse_overrides

app = typer.Typer()
user = typer.Typer(help="Add, list, change and remove users.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(user, name="user")

Name = Annotated[str, Argument(metavar="NAME", help="The user's name.")]
Quota = Annotated[
    str | None, Option(metavar="N|none", help="The chips that they can count on. A new user has no limit.")
]
MaxPriority = Annotated[
    int | None,
    Option(
        min=-1000, max=1000, metavar="N", help="Their highest priority. At first 0, or 1000 for an admin."
    ),
]
Grant = Annotated[
    list[str] | None, Option(metavar="SECRET", help="A secret that their jobs may name. Repeatable.")
]


@app.command()
def sweep(
    job: JobFile,
    over: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES", help="A,B,C, or a range such as 0..0.2 or log:1e-5..1e-2:16. Repeatable."
        ),
    ] = None,
    random: Annotated[
        int | None, Option(metavar="N", help="Draw so many runs at random. Default: the whole grid.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="For those draws.")] = 0,
    halving: Annotated[bool, Option("--halving", help="Stop poor runs early.")] = False,
    overrides: Overrides = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Watch the sweep until it ends.")] = False,
    force: Force = False,
    request_id: RequestId = None,
    json: Json = False,
) -> None:
    """Submit a run of a job for each of some values, and print the sweep's id."""
    from meshwright_service.cli import sweeps

    options = {"random": random, "seed": seed, "halving": halving, "force": force, "request_id": request_id}
    raise typer.Exit(sweeps.submit(job, over or [], parse_overrides(overrides), follow, json, **options))


@app.command()
def sweeps(json: Json = False) -> None:
    """List the sweeps, newest first."""
    from meshwright_service.cli.sweeps import list_sweeps

    list_sweeps(json)


@app.command()
def usage(
    days: Annotated[float, Option(metavar="N", help="How far back to count.")] = 30, json: Json = False
) -> None:
    """Show chip-hours and goodput, by user and by tag."""
    from meshwright_service.cli import team

    team.usage(days, json)


@app.command()
def audit(
    user: Annotated[str | None, Option(metavar="NAME", help="Only what this user did.")] = None,
    subject: Annotated[
        str | None, Option(metavar="ID", help="Only what was done to this job, sweep or user.")
    ] = None,
    limit: Annotated[int, Option(min=1, max=10**9, metavar="N", help="The most to show.")] = 100,
    json: Json = False,
) -> None:
    """Show who did what, newest first."""
    from meshwright_service.cli import team

    team.audit(user or "", subject or "", limit, json)


@user.command("add")
def add_user(
    name: Name,
    role: Annotated[str, Option(metavar="admin|member|viewer", help="What they may do.")] = "member",
    quota: Quota = None,
    max_priority: MaxPriority = None,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Add a user, and print their token, once."""
    from meshwright_service.cli import team

    team.add(name, role, quota, json, max_priority=max_priority, grant=grant or ())


@user.command("list")
def list_users(json: Json = False) -> None:
    """List the users, with their limits and the chips that they hold."""
    from meshwright_service.cli import team

    team.list_users(json)


@user.command("set")
def set_user(
    name: Name,
    role: Annotated[str | None, Option(metavar="admin|member|viewer", help="What they may do.")] = None,
    quota: Quota = None,
    max_priority: MaxPriority = None,
    grant: Grant = None,
    withdraw: Annotated[
        list[str] | None, Option(metavar="SECRET", help="Take a grant back. Repeatable.")
    ] = None,
    new_token: Annotated[
        bool, Option("--new-token", help="Revoke their token, and print a new one.")
    ] = False,
    revoke_token: Annotated[bool, Option("--revoke-token", help="Revoke their token.")] = False,
    json: Json = False,
) -> None:
    """Change a user."""
    from meshwright_service.cli import team

    secrets = {"grant": grant or (), "withdraw": withdraw or ()}
    tokens = {"new_token": new_token, "revoke_token": revoke_token}
    team.change(name, role, quota, json, max_priority=max_priority, **secrets, **tokens)


@user.command("remove")
def remove_user(name: Name, json: Json = False) -> None:
    """Revoke a user's token and forget them. Their jobs stay."""
    from meshwright_service.cli import team

    team.remove(name, json)
