"""Jobs on one shared service with an embedded Ray."""

import gzip
import hashlib
import json
import math
import os
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
from jax.profiler import ProfileData
from safetensors.numpy import load_file

from meshwright.inference.export import export
from meshwright.inference.generate import Sampling, generate
from meshwright_client import JobError
from tests.end_to_end.processes import Serve, agent_of, survivors, tiny_job, wait_past, write_job
from tests.service.command_line import COMMAND, meshwright, objects, one_line
from tests.service.fakes import document, wait_for, write_files
from tests.trainer.families.test_own_family import EXAMPLE, settled
from tests.trainer.hub.folders import write_lines
from tests.trainer.jobs import attempt
from tests.trainer.models.test_export import logits_of, one_device, opened
from tests.trainer.worker.test_tensorboard import scalars

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("shared-service")]

SECRET = "a-value-that-must-not-leak"
LONG_SECRET = hashlib.shake_128().hexdigest(450)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    variables = {"MY_KEY": SECRET, "LONG_KEY": LONG_SECRET}
    with Serve(tmp_path_factory.mktemp("home"), "--cpu-hosts", "2", **variables) as serve:
        yield serve


@pytest.fixture
def serve(shared):
    yield shared
    for status in shared.client.jobs():
        shared.client.job(status.id).stop(now=True)


def test_a_whole_job_trains_on_two_hosts_through_grpc_and_ray(serve, tmp_path):
    path = write_job(tmp_path, tiny_job(60, data={"eval_fraction": 0.001}, parallelism={"mesh": {"fsdp": 2}}))
    job, *steps = objects(meshwright("submit", path, "--follow", "--json", MESHWRIGHT_HOME=serve.home))
    assert [step["step"] for step in steps] == list(range(1, 61))
    assert steps[-1]["eval_loss"] < steps[0]["loss"] - 1
    job = serve.client.job(job["id"])
    assert (job.status().state, job.status().mesh) == ("succeeded", {"data": 1, "fsdp": 2, "tensor": 1})
    assert [checkpoint.step for checkpoint in job.checkpoints()] == [60]
    logged = scalars(serve.home / "checkpoints" / job.id / "tensorboard")
    assert logged == [(step["step"], step["loss"]) for step in steps]
    job.delete(checkpoints=True)
    assert list((serve.home / "checkpoints").glob(job.id)) == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_job_on_two_hosts_scores_the_checkpoint_of_a_run_that_answered_prompts(serve, tmp_path):
    (tmp_path / "held.txt").write_text("A function returns a value to its caller. " * 9)
    spec = tiny_job(20, data={"eval": str(tmp_path / "held.txt")}, parallelism={"mesh": {"fsdp": 2}})
    spec["training"] |= {"sample_prompts": ["The", "A longer one"], "precision": "f32"}
    job = serve.client.submit(spec)
    assert job.wait(300).state == "succeeded"
    flags = ("--data", tmp_path / "held.txt", "--cluster", "--set", "resources.hosts=2", "--json")

    (found,) = objects(meshwright("eval", job.id, *flags, MESHWRIGHT_HOME=serve.home))

    assert (found["step"], found["loss"]) == (20, pytest.approx(job.status().eval_loss, abs=1e-5))
    scoring = next(serve.client.jobs())
    assert (scoring.name, math.prod(scoring.mesh.values())) == ("eval", 2)
    model = opened(job.status().checkpoint_directory).on(one_device())
    alone = [generate(model, one_device(), [*text.encode()], Sampling()) for text in ("The", "A longer one")]
    assert job.samples()[-1].answers == [bytes(tokens).decode(errors="replace") for tokens in alone]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_family_of_ones_own_is_planned_tuned_with_lora_on_two_hosts_exported_and_sampled(serve, tmp_path):
    text = "one two three. " * 200
    (tmp_path / "text.txt").write_text(text)
    attempt(settled({"checkpoint.directory": str(tmp_path / "run"), "model.vocab_size": 256}))
    export(opened(tmp_path / "run", "lfm2:Lfm2"), tmp_path / "base")
    spec = tiny_job(60, data={"train": str(tmp_path / "text.txt")}) | {
        "model": {"family": "lfm2:Lfm2", "pretrained": str(tmp_path / "base"), "lora": {"rank": 4}},
        "code": str(EXAMPLE),
        "optimizer": {"learning_rate": 0.02},
    }

    assert serve.client.plan(spec).fits
    job = serve.client.submit(spec)
    status = job.wait(300)

    assert (status.state, status.reason, math.prod(status.mesh.values())) == ("succeeded", None, 2)
    assert status.plan.flops > 0
    losses = [row.loss for row in job.metrics()]
    assert losses[-1] < losses[0] - 0.2  # The frozen output table keeps the logits small.
    assert losses[0] < math.log(256) - 0.5  # Random weights begin there.

    def command(*words):
        own = ("--family", "lfm2:Lfm2", "--code", EXAMPLE, "--json")
        return objects(meshwright(*words, *own, MESHWRIGHT_HOME=serve.home))[0]

    command("export", job.id, tmp_path / "tuned")
    sample = command("sample", job.id, "--prompt", text[:8], "--temperature", "0", "--max-tokens", "8")
    # The merged export, run on the whole text at once, must choose what the checkpoint did token by token.
    logits = logits_of(
        opened(tmp_path / "tuned", "lfm2:Lfm2").on(one_device()), [*b"one two ", *sample["tokens"]]
    )
    assert logits[7:15].argmax(axis=1).tolist() == sample["tokens"]
    base, tuned = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "tuned"))
    changed = {name for name in base if (base[name] != tuned[name]).any()}
    assert "model.layers.0.conv.in_proj.weight" in changed
    assert not changed & {"model.layers.0.conv.conv.weight", "model.embed_tokens.weight"}


@pytest.mark.slow
def test_a_check_of_the_cluster_runs_on_two_hosts_of_its_node(serve):
    wait_for(lambda: all(status.ended for status in serve.client.jobs()))
    found = objects(meshwright("check", "--cluster", "--json", MESHWRIGHT_HOME=serve.home))
    checks = {check["name"]: check for check in found}
    assert all(check["ok"] for check in found)
    assert any(name.startswith("kernel attention") for name in checks)
    first, second = (f"device 0 of 127.0.0.1 (host {index})" for index in range(2))
    assert list(checks["products"]["rates"]) == [first, second]
    assert list(checks["links between hosts"]["rates"]) == [f"{first} to {second}"]
    assert checks["nodes"]["detail"] == "Checked 1 of 1 nodes."
    assert "transport" not in checks


@pytest.mark.slow
def test_a_job_stopped_twice_and_taken_up_by_an_empty_store_has_the_uninterrupted_losses(serve, tmp_path):
    # An epoch is 4 steps, so every stretch passes the end of one.
    (tmp_path / "text.txt").write_text("".join(f"{number} squared is {number**2}. " for number in range(15)))
    data = {"train": str(tmp_path / "text.txt")}
    spec = tiny_job(hosts=1, data=data, checkpoint={"directory": str(tmp_path / "saved")})
    job = serve.client.submit(spec)
    wait_past(job, 5)
    job.stop()
    first = job.wait(120)
    assert (first.state, job.checkpoints()[-1].step) == ("stopped", first.step)
    job.resume()
    wait_past(job, first.step + 5, attempt=2)
    job.stop()
    last = job.wait(120).step + 10

    # `run` has a store of its own, even beside a service on the same home.
    flags = ("--json", "--set", f"training.steps={last}")
    alone = meshwright("run", write_job(tmp_path, spec), *flags, MESHWRIGHT_HOME=serve.home)
    assert f"step {last - 10}" in alone.stderr
    pieces = [(row.step, row.loss) for row in job.metrics()]
    pieces += [(row["step"], row["loss"]) for row in objects(alone)]

    whole = serve.client.submit(tiny_job(steps=last, hosts=1, data=data))
    assert whole.wait(120).state == "succeeded"
    assert pieces == [(row.step, row.loss) for row in whole.metrics()]


@pytest.mark.slow
def test_grpo_on_two_hosts_with_a_killed_worker_ends_with_an_undisturbed_runs_rewards(serve, tmp_path):
    rewards = "import random, time\ndef letters(prompt, answer, fields):\n    time.sleep(0.02)\n"
    rewards += "    return sum(map(str.isalpha, answer)) * fields['worth'] + random.random() / 10\n"
    write_files(tmp_path, {"code/rewards.py": rewards})
    prompts = write_lines(tmp_path / "a.jsonl", [{"prompt": f"{n}:", "worth": 1 + n % 2} for n in range(30)])
    objective = {
        "rewards": "rewards:letters",
        "group_size": 4,
        "max_new_tokens": 5,
        "steps_per_generation": 2,
    }
    job = tiny_job(
        40,
        code=str(tmp_path / "code"),
        objective={"kind": "grpo", "beta": 0.01, **objective},
        data={"train": prompts},
        parallelism={"mesh": {"fsdp": 2}},
        checkpoint={"every_steps": 5},
    )

    def run(kill):
        submitted = serve.client.submit(job)
        if kill:
            wait_for(submitted.checkpoints)
            psutil.Process(submitted.status().workers[1].pid).kill()
        status = submitted.wait(300)
        assert (status.state, status.attempt) == ("succeeded", 1 + kill), status.reason
        return [(row.step, row.loss, row.gradient_norm, row.metrics) for row in submitted.metrics()]

    undisturbed, killed = run(False), run(True)

    assert killed == undisturbed
    assert undisturbed[-1][3]["reward"] > undisturbed[0][3]["reward"] + 1


@pytest.mark.slow
def test_with_no_retries_a_killed_worker_fails_the_job_by_its_rank_and_frees_the_hosts(serve):
    job = serve.client.submit(tiny_job(recovery={"max_retries": 0}))
    workers = [psutil.Process(worker.pid) for worker in wait_past(job, 0).workers]
    environment = workers[0].environ()
    assert environment["HOME"] == os.environ["HOME"]
    assert "RAY_AUTH_TOKEN" not in environment
    for process in (serve.process, agent_of(workers[0])):
        assert not any("jaxlib" in region.path for region in process.memory_maps())
    workers[1].kill()
    status = job.wait(120)
    assert (status.state, status.reason_code) == ("failed", "worker_died")
    assert status.reason.startswith("Rank 1 on 127.0.0.1: The worker was killed by SIGKILL")
    assert survivors(workers) == []
    wait_for(lambda: serve.client.cluster().nodes[0].free_cpu_hosts == 2)


@pytest.mark.slow
def test_a_rank_that_hangs_while_it_answers_is_named_and_the_job_goes_on(serve, tmp_path):
    source = """
        import os, time
        import jax, numpy as np
        import meshwright as mw

        def task(flag):
            def batch(rows):
                if rows.min() >= 80 and jax.process_index() == 1 and not os.path.exists(flag):
                    open(flag, "w").close()
                    time.sleep(3600)
                return np.ones((len(rows), 2), np.float32)

            def loss(w, x, keys):
                return ((x @ w) ** 2).sum(), len(x)

            return mw.Task(init=lambda key: jax.numpy.ones(2), loss=loss, batch=batch)
    """
    job = document(
        task={"entry": "hanging:task", "args": {"flag": str(tmp_path / "hung")}},
        code=write_files(tmp_path / "code", {"hanging.py": source}),
        training={"steps": 30, "batch_size": 4, "log_every_steps": 1},
        parallelism={"mesh": {"data": 2}},
        resources={"hosts": 2},
        checkpoint={"every_steps": 5},
        recovery={"step_timeout_seconds": 8},
    )
    job = serve.client.submit(job)
    status = job.wait(240)

    assert (status.state, status.attempt) == ("succeeded", 2)
    assert [row.step for row in job.metrics()] == list(range(1, 31))
    reasons = [getattr(event, "reason", None) or "" for event in job.watch()]
    assert any(reason.startswith("Rank 1 on 127.0.0.1: It has been stuck at step") for reason in reasons)


@pytest.mark.slow
def test_a_worker_ends_with_its_agent(serve):
    job = serve.client.submit(tiny_job(recovery={"max_retries": 0}))
    workers = [psutil.Process(worker.pid) for worker in wait_past(job, 0).workers]
    agent_of(workers[1]).kill()
    status = job.wait(120)
    assert (status.reason_code, status.reason[:6]) == ("host_lost", "Rank 1")
    wait_for(lambda: not survivors(workers))


def test_what_only_a_worker_can_find_wrong_is_still_bad_input(serve, tmp_path):
    (tmp_path / "a-file").touch()
    job = serve.client.submit(tiny_job(steps=1, checkpoint={"directory": str(tmp_path / "a-file" / "below")}))
    assert "checkpoint.directory" in one_line(
        meshwright("watch", job.id, "--json", MESHWRIGHT_HOME=serve.home), 2
    )
    assert job.status().attempt == 0


def test_a_job_that_the_embedded_ray_can_never_serve_is_refused(serve, tmp_path):
    result = meshwright("submit", write_job(tmp_path, tiny_job(hosts=4)), MESHWRIGHT_HOME=serve.home)
    assert "resources.hosts: the job needs 4 cpu hosts, and the cluster has 2" in one_line(result, 2)


def test_a_script_on_two_hosts_returns_its_result_and_logs_and_uses_a_secret_that_is_kept_nowhere(
    serve, tmp_path
):
    script = """
        import hashlib, os
        import jax, numpy as np
        import meshwright as mw

        def main(count):
            key = os.environ["MY_KEY"]
            print(f"{os.environ['GREETING']} from {jax.process_index()} with {key}")
            total = mw.shard_batch(np.arange(count), jax.sharding.get_mesh()).sum()
            digest = hashlib.sha256(key.encode()).hexdigest()
            return {"total": total, "digest": digest, "key": key, "folder": os.getcwd()}
    """
    spec = document(
        script={"entry": "mine:main", "args": {"count": 10}},
        code=write_files(tmp_path / "code", {"mine.py": script}),
        environment={"variables": {"GREETING": "hello"}, "secrets": ["MY_KEY"]},
        resources={"hosts": 2},
    )
    followed = meshwright(
        "submit", write_job(tmp_path, spec), "--follow", "--json", MESHWRIGHT_HOME=serve.home
    )
    status, last = objects(followed)
    job = serve.client.job(status["id"])
    result = job.result(0)
    assert last == {"result": result}
    folder = Path(result.pop("folder"))
    assert result == {"total": 45, "digest": hashlib.sha256(SECRET.encode()).hexdigest(), "key": "[MY_KEY]"}
    assert "hello from 0 with [MY_KEY]\n" in followed.stderr
    assert "hello from 1 with [MY_KEY]" in [line.text for line in job.logs(rank=1)]
    assert (folder.is_relative_to(tmp_path), folder.exists()) == (False, False)

    rays_folder = folder.parents[1]
    files = [path for root in (serve.home, rays_folder) for path in root.rglob("*") if path.is_file()]
    assert {"store.sqlite", "raylet.out"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in followed.stdout + followed.stderr


@pytest.mark.slow
def test_a_script_loses_no_line_sees_no_unnamed_variable_and_leaks_no_piece_of_a_secret(serve, tmp_path):
    script = """
        import os

        def main():
            print(f"\\x1b[31m{os.environ.get('MY_KEY')}\\x1b[0m")
            for number in range(40_000):
                print(number)
            raise ValueError(f"{'It is refused. ' * 100}{os.environ['LONG_KEY']}")
    """
    code = write_files(tmp_path / "code", {"mine.py": script})
    job = serve.client.submit(
        document(script={"entry": "mine:main"}, code=code, environment={"secrets": ["LONG_KEY"]})
    )
    status = job.wait(300)
    assert (status.reason_code, "It is refused. [LONG_KEY]" in status.reason) == ("user_error", True)
    printed = [line.text for line in job.logs() if line.text.isalnum()]
    assert printed == ["None", *map(str, range(40_000))]
    stored = b"".join(path.read_bytes() for path in serve.home.glob("store.sqlite*"))
    assert not any(LONG_SECRET[start : start + 12].encode() in stored for start in range(0, 889, 6))


@pytest.mark.slow
def test_a_checkpoint_that_was_set_aside_resumes_with_its_own_rows(serve):
    job = serve.client.submit(tiny_job(8, hosts=1, checkpoint={"keep_every_steps": 2}))
    job.result(300)
    first = [(row.step, row.loss) for row in job.metrics()]
    job.resume({"training.steps": 5, "optimizer.learning_rate": 0.1}, step=2)
    job.result(300)
    assert job.metrics()[3].loss != first[3][1]

    job.resume({"training.steps": 8, "optimizer.learning_rate": 3e-3}, step=6)
    job.result(300)
    assert [(row.step, row.loss) for row in job.metrics()] == first
    assert [checkpoint.step for checkpoint in job.checkpoints()] == [2, 4, 6, 8]


def test_an_error_in_a_task_fails_the_job_with_its_traceback_before_it_takes_a_host(serve, tmp_path):
    code = write_files(
        tmp_path, {"mine.py": "import os\ndef build():\n    raise KeyError(os.environ['MY_KEY'])"}
    )
    job = serve.client.submit(
        document(task={"entry": "mine:build"}, code=code, environment={"secrets": "MY_KEY"})
    )
    with pytest.raises(JobError, match=f'File "{code}/mine.py", line 3, in build') as caught:
        job.result(120)
    status = caught.value.status
    assert (status.reason_code, status.attempt) == ("user_error", 0)
    assert status.reason == "KeyError: '[MY_KEY]' (mine.py, line 3)"
    assert SECRET not in str(caught.value)


@pytest.mark.slow
def test_run_shows_its_dashboard_and_on_ctrl_c_saves_and_leaves_no_process(tmp_path):
    command = [*COMMAND, "run", write_job(tmp_path, tiny_job())]
    environment = {**os.environ, "MESHWRIGHT_HOME": str(tmp_path)}
    run = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        link = run.stdout.readline().removeprefix("Dashboard: ").strip()
        next(line for line in run.stdout if line.startswith("step"))
        assert "running" in httpx.get(link, follow_redirects=True, trust_env=False).text
        family = run.children(recursive=True)
        forked = [
            process for process in survivors(family) if "meshwright.worker.standby" in process.cmdline()
        ]
        # A worker is the child of a warden, which is the child of a standby.
        assert sum(x.parent() in forked and x.parent().parent() in forked for x in forked) == 2
        os.killpg(run.pid, signal.SIGINT)
        output = run.stdout.read()
        assert run.wait() == 0
    finally:
        for process in survivors([run]):
            process.kill()
    assert survivors(family) == []
    (manifest,) = tmp_path.glob("checkpoints/*/*/*/manifest.json")
    assert f"stopped at step {int(manifest.parent.name.removeprefix('step-'))} " in output
    assert f"--set checkpoint.directory={manifest.parents[2]}" in output


@pytest.mark.slow
def test_a_rank_with_slow_input_is_named_and_profiled_while_the_job_goes_on(serve, tmp_path):
    source = """
        import time, jax, jax.numpy as jnp, meshwright as mw

        def batch(rows):
            time.sleep(0.2 * jax.process_index())
            return rows.astype("float32")

        def build():
            def loss(weight, x, keys):
                return mw.Loss(jnp.sum((weight["w"] - jnp.sin(x)) ** 2), len(x))

            return mw.Task(init=lambda key: {"w": jnp.ones(())}, loss=loss, batch=batch)
    """
    job = document(task={"entry": "slow:build"}, code=write_files(tmp_path, {"slow.py": source}))
    job = serve.client.submit(job | {key: tiny_job()[key] for key in ("training", "resources")})
    before = wait_past(job, 30).step
    token = {"authorization": f"Bearer {(serve.home / 'view-token').read_text().strip()}"}
    wait_for(lambda: "rank 1 is slow" in httpx.get(serve.dashboard, headers=token, trust_env=False).text)

    command = ["profile", job.id, "--rank", 1, "--out", tmp_path / "logs", "--json"]
    (written,) = objects(meshwright(*command, MESHWRIGHT_HOME=serve.home))

    (planes,) = Path(written["logdir"]).glob("plugins/profile/*/*.xplane.pb")
    events = [
        e for plane in ProfileData.from_file(str(planes)).planes for line in plane.lines for e in line.events
    ]
    steps = sorted(int(dict(event.stats)["step_num"]) for event in events if event.name == "train")
    assert before < steps[0] < steps[-1] <= wait_past(job, steps[-1]).step
    trace = json.loads(gzip.decompress(Path(written["perfetto"]).read_bytes()))
    assert str(steps[0]) in {event.get("args", {}).get("step_num") for event in trace["traceEvents"]}
