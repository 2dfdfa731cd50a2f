"""Jobs that install packages. pip is kept off every index, and gets only wheels that are built here."""

import http.server
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.end_to_end.processes import ENDLESS, Serve, wait_past
from tests.service.fakes import document, wait_for, write_files

pytestmark = [pytest.mark.system, pytest.mark.processes, pytest.mark.xdist_group("packages")]

OFFLINE = {"PIP_NO_INDEX": "1"}
BATCH, RATE = 6, 0.01
TASK = """
    import jax, jax.numpy as jnp, numpy as np, optax
    import meshwright as mw
    from only_in_a_wheel import rows_of

    def build():
        def init(key):
            return {"body": jax.random.normal(key, (4, 8)), "head": jax.random.normal(key, (8,))}

        def loss(model, batch, keys):
            x, y = batch
            error = jnp.tanh(x @ model["body"]) @ model["head"] - y
            return mw.Loss((error**2).sum(), len(y), {"distance": abs(error).sum()})

        return mw.Task(
            init=init,
            loss=loss,
            batch=rows_of,
            weights=lambda: dict(np.load("weights.npz")),
            trainable=lambda path: path == "head",
            optimizer=optax.sgd(RATE),
            rules={"body": jax.P(None, "fsdp"), "head": jax.P("fsdp")},
        )
""".replace("RATE", str(RATE))
PACKAGE = """
import numpy as np

def rows_of(rows):
    return np.sin(rows[:, None] * np.arange(1.0, 5.0)).astype("f4"), (2 + np.cos(rows)).astype("f4")
"""


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("home"), "--cpu-hosts", "2") as serve:
        yield serve
        serve.process.terminate()
        serve.process.wait(120)


def build_wheel(folder):
    folder.mkdir()
    path, about = folder / "only_in_a_wheel-1-py3-none-any.whl", "only_in_a_wheel-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("only_in_a_wheel.py", PACKAGE)
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: only-in-a-wheel\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return str(path)


def by_hand(body, head, steps):
    """Each step's loss, gradient norm and mean distance."""
    for step in range(steps):
        rows = np.arange(step * BATCH, (step + 1) * BATCH)
        features = np.tanh(np.sin(rows[:, None] * np.arange(1.0, 5.0)) @ body)
        error = features @ head - (2 + np.cos(rows))
        gradient = 2 * error @ features / BATCH
        yield np.mean(error**2), np.linalg.norm(gradient), np.mean(abs(error))
        head = head - RATE * gradient


def test_a_task_with_a_wheel_and_frozen_weights_stops_on_two_hosts_and_resumes_on_one_without_its_folder(
    serve, tmp_path
):
    folder, random = tmp_path / "my code", np.random.default_rng(0)
    weights = {"body": random.normal(size=(4, 8)).astype("f4"), "head": random.normal(size=8).astype("f4")}
    job = document(
        task={"entry": "mine:build"},
        code=write_files(folder, {"mine.py": TASK, ".gitignore": "dist/"}),
        environment={"pip": [build_wheel(folder / "dist")], "variables": OFFLINE},
        training={"steps": ENDLESS, "batch_size": BATCH, "log_every_steps": 1},
        optimizer={"clip_norm": 0},
        resources={"hosts": 2},
    )
    np.savez(folder / "weights.npz", **weights)
    job = serve.client.submit(job)
    wait_for(lambda: job.status().state != "preparing", seconds=600)
    assert len(wait_past(job, 5).workers) == 2
    job.stop()
    stopped = job.wait(120)
    assert (stopped.state, job.checkpoints()[-1].step) == ("stopped", stopped.step)

    shutil.rmtree(folder)
    job.resume({"resources.hosts": 1, "training.steps": stopped.step + 10})
    status = job.wait(200)
    assert (status.state, status.mesh) == ("succeeded", {"data": 1, "fsdp": 1, "tensor": 1}), status.reason
    assert any(f"Going on from step {stopped.step}" in line.text for line in job.logs())
    found = [(row.loss, row.gradient_norm, row.metrics["distance"]) for row in job.metrics()]
    np.testing.assert_allclose(found, list(by_hand(**weights, steps=stopped.step + 10)), rtol=1e-4)


def test_asking_for_another_jax_fails_the_job_in_one_line_with_pips_output_in_the_logs(serve):
    job = serve.client.submit(document(environment={"pip": ["jax==0.4.1"], "variables": OFFLINE}))
    status = job.wait(600)
    assert (status.state, status.reason_code, status.traceback) == ("failed", "environment_error", None)
    assert status.reason.startswith("environment.pip: the install failed: ")
    assert ("jax==0.4.1" in status.reason, "\n" in status.reason) == (True, False)
    assert any("ERROR: " in line.text for line in job.logs())


class Unauthorized(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)


def test_a_password_that_is_turned_down_fails_the_job_at_once_and_is_not_shown(serve):
    with http.server.HTTPServer(("127.0.0.1", 0), Unauthorized) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        url = f"http://ada:open-sesame@127.0.0.1:{index.server_port}/a-1-py3-none-any.whl"
        job = serve.client.submit(document(environment={"pip": [f"a @ {url}"], "variables": OFFLINE}))
        try:
            status = job.wait(600)
        finally:
            index.shutdown()
    assert (status.reason_code, "401" in status.reason) == ("environment_error", True), status.reason
    assert not any("open-sesame" in text for text in (status.reason, *(line.text for line in job.logs())))


def test_other_users_cannot_read_rays_files_which_hold_pips_urls(serve):
    family = psutil.Process(serve.process.pid).children(recursive=True)
    (raylet,) = (process for process in family if process.name() == "raylet")
    (session,) = (part.partition("=")[2] for part in raylet.cmdline() if part.startswith("--session_dir="))
    assert any(folder.stat().st_mode & 0o077 == 0 for folder in Path(session).parents[:2])
