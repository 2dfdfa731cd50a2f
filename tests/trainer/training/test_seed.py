import jax
import numpy as np
import optax
import pytest

from meshwright.sharding import make_mesh
from meshwright.sharding.mesh import as_auto
from meshwright.task.definition import Task
from meshwright.training.state import StateLayout


@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_a_task_is_made_from_jaxs_own_key_for_the_seed(seed):
    task = Task(init=lambda key: {"w": jax.random.normal(key, (4,))}, loss=lambda *_: (0.0, 1.0))
    states = StateLayout(task, optax.sgd(1.0), as_auto(make_mesh(devices=jax.devices()[:1])), seed)

    expected = jax.random.normal(jax.random.key(seed), (4,))
    np.testing.assert_allclose(states.init()["parameters.w"], expected, rtol=1e-6)
