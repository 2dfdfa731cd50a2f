import jax

from meshwright.compile_cache import by_job
from meshwright.compile_cache.folder import CompileCache
from meshwright.sharding import make_mesh
from tests.trainer.jobs import tiny_job


def test_trackers_and_webhooks_are_no_part_of_a_compiled_programs_key(tmp_path, monkeypatch):
    monkeypatch.setattr(CompileCache, "current", CompileCache(tmp_path))
    mesh = make_mesh(devices=jax.devices()[:1])

    def run(number, settings):
        return int(
            by_job.precompiled("step", tiny_job(settings), mesh, jax.jit(lambda: number).lower().compile)()
        )

    sending = {"tracking.wandb": "lab", "notify.secret": "HOOK"}
    assert [run(1, {}), run(2, sending), run(3, {"model.layers": 7})] == [1, 1, 3]
