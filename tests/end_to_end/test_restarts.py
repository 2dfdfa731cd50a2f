"""A service that ends, and the one that comes after it."""

import contextlib
import os
from unittest import mock

import psutil
import pytest

from meshwright_service.cluster.embedded import EmbeddedRay
from tests.end_to_end.processes import Serve, survivors, tiny_job, wait_past
from tests.service.fakes import wait_for

pytestmark = pytest.mark.processes


@pytest.mark.slow
def test_with_an_embedded_ray_sigterm_saves_and_kill_9_leaves_no_process(tmp_path):
    with Serve(tmp_path) as serve:
        job = serve.client.submit(tiny_job(hosts=1))
        seen = wait_past(job, 0).step
        family = serve.process.children(recursive=True)
        serve.process.terminate()
        assert (serve.process.wait(120), survivors(family)) == (0, [])
    with Serve(tmp_path) as serve:
        job = serve.client.job(job.id)
        saved = job.checkpoints()[-1].step
        assert saved >= seen
        wait_past(job, saved, attempt=2)
        assert [row.step for row in job.metrics()][: saved + 1] == list(range(1, saved + 2))
        family = serve.process.children(recursive=True)
        serve.process.kill()
        wait_for(lambda: not survivors(family))


@pytest.mark.slow
def test_on_an_external_ray_the_next_service_adopts_running_workers(tmp_path):
    with mock.patch.dict(os.environ), contextlib.closing(EmbeddedRay(2, accelerators=False)) as ray:
        flags = ("--ray-address", ray.address())
        with Serve(tmp_path, *flags) as serve:
            job = serve.client.submit(tiny_job())
            before = wait_past(job, 0)
            serve.process.kill()
        with Serve(tmp_path, *flags) as serve:
            job = serve.client.job(job.id)
            assert wait_past(job, job.status().step).workers == before.workers
            workers = [psutil.Process(worker.pid) for worker in before.workers]
            job.stop()
            status = job.wait(120)
            assert (status.state, status.attempt, survivors(workers)) == ("stopped", 1, [])
            assert [row.step for row in job.metrics()] == list(range(1, status.step + 1))
            wait_for(lambda: serve.client.cluster().nodes[0].free_cpu_hosts == 2)
