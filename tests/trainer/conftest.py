import jax
import pytest

from tests.trainer.jobs import program_for, tiny_job, trajectory

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def one_device():
    """What every other way of running the tiny job must give."""
    return trajectory(program_for(tiny_job()))
