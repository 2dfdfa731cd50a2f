"""Has the installed Meshwright write a job store and checkpoints, and packs them with what it says of them.

Run it once for each release, with that release installed: `python tests/release/make.py OUT.tar.xz`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from meshwright_client import Client

ROOT = Path("/srv/meshwright-release")
"""The store holds absolute paths, so a test replaces this one."""
NEXT_STEPS = 10

TASK = """\
import jax, jax.numpy as jnp, numpy as np
import meshwright as mw


def build(width):
    def init(key):
        return {"hidden": jax.random.normal(key, (4, width)), "out": jnp.zeros(width)}

    def batch(rows):
        x = np.sin(rows[:, None] * np.arange(1, 5)).astype(np.float32)
        return {"x": x, "y": x.sum(axis=1)}

    def loss(model, batch, keys):
        noise = 0.01 * jax.vmap(jax.random.normal)(keys)
        errors = jnp.tanh(batch["x"] @ model["hidden"]) @ model["out"] + noise - batch["y"]
        return jnp.sum(errors**2), len(errors)

    return mw.Task(init=init, loss=loss, batch=batch, rows=64)


def answer():
    print("A printed line, with an é.")
    return {"answer": 42}
"""


def account_of(job):
    """All that a client can learn of a job, as JSON's types."""
    status = job.status()
    account = {
        "status": status,
        "spec": job.spec(),
        "metrics": job.metrics(),
        "logs": list(job.logs()),
        "checkpoints": job.checkpoints(verify=True),
        "history": list(job.watch(output=True)) if status.ended else [],
    }
    return json.loads(json.dumps(account, default=lambda value: getattr(value, "__dict__", str(value))))


def run_to(job, step):
    while (status := job.status()).step < step or status.state != "running":
        assert not status.ended, status.reason
        time.sleep(0.02)
    return job


def stopped(job):
    job.stop()
    assert job.wait().state == "stopped"
    return job


@contextlib.contextmanager
def serving():
    command = [sys.executable, "-m", "meshwright_service.cli", "serve", "--port=0", "--dashboard-port=0"]
    variables = {"MESHWRIGHT_HOME": str(ROOT / "home"), "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(
        [*command, "--cpu-hosts=1"], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            address = next(line for line in process.stdout if line.startswith("Serving on")).split()[-1]
            with Client(address, (ROOT / "home" / "token").read_text().strip()) as client:
                yield client
        finally:
            process.terminate()


def submit_all(client):
    (ROOT / "code").mkdir()
    (ROOT / "code" / "mine.py").write_text(TASK)
    (ROOT / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(400)))
    shared = {
        "training": {"steps": 100_000, "batch_size": 4, "log_every_steps": 1, "precision": "f32"},
        "optimizer": {"learning_rate": 3e-3, "warmup_steps": 5},
    }
    model = shared | {
        "model": {"layers": 1, "width": 16, "heads": 2, "mlp_width": 16},
        "data": {"train": str(ROOT / "text.txt"), "sequence_length": 16},
    }
    short = model | {"training": model["training"] | {"steps": 6}}
    code = {"code": str(ROOT / "code")}

    first = client.submit(short | {"name": "succeeded", "checkpoint": {"keep_every_steps": 2, "keep": 1}})
    source = {"path": first.wait().checkpoint_directory, "weights_only": True}
    lora = model | {"model": model["model"] | {"lora": {"rank": 2}}, "checkpoint": {"start_from": source}}
    task = shared | code | {"task": {"entry": "mine:build", "args": {"width": 8}}}
    for name, job in {"model": model, "lora": lora, "task": task}.items():
        stopped(run_to(client.submit(job | {"name": name}), 3))
    client.submit(task | {"name": "failed", "task": {"entry": "mine:build", "args": {"width": "x"}}}).wait()
    client.submit(code | {"name": "script", "script": {"entry": "mine:answer"}}).wait()
    # The service is stopped while this job holds the one host, so that the next stays queued.
    run_to(client.submit(model | {"name": "interrupted"}), 3)
    queued = client.submit(short | {"name": "queued"})
    while queued.status().state != "queued":
        time.sleep(0.02)
    return {
        status.name: account_of(client.job(status.id))
        for status in client.jobs()
        if status.state != "running"
    }


def main(out):
    ROOT.mkdir()
    with serving() as client:
        accounts = submit_all(client)
    with tarfile.open(out, "w:xz") as archive:
        for name in ("text.txt", "home/store.sqlite", "home/checkpoints"):
            archive.add(ROOT / name, name)
        with serving() as client:
            for name in ("interrupted", "queued"):
                job = client.job(next(status.id for status in client.jobs() if status.name == name))
                job.stop(now=True)
            for name in ("model", "lora", "task"):
                job, step = client.job(accounts[name]["status"]["id"]), accounts[name]["status"]["step"]
                job.resume()
                rows = stopped(run_to(job, step + NEXT_STEPS)).metrics()
                accounts[name]["next_losses"] = [row.loss for row in rows[step : step + NEXT_STEPS]]
        (ROOT / "accounts.json").write_text(json.dumps(accounts))
        archive.add(ROOT / "accounts.json", "accounts.json")
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
