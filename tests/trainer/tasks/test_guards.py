"""Layouts in which XLA, left to itself, gives wrong numbers with no error, or aborts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshwright as mw
from benchmarks.random_programs import check_task
from benchmarks.random_programs.checking import TOLERANCE
from tests.trainer.tasks.stepping import one_step

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(8, 4, 128)).astype("f4")


def convolve(x, kernel):
    groups = x.shape[-1] // kernel.shape[1]
    return jax.lax.conv_general_dilated(x, kernel, [1], "SAME", None, None, ("NHC", "HIO", "NHC"), groups)


def assert_like_one_device(weights, total, rules, mode="auto", rows=ROWS, **mesh):
    task = mw.Task(
        init=lambda key: jax.tree.map(jnp.asarray, weights),
        loss=lambda model, x, keys: (total(model, x), len(x)),
        batch=rows.__getitem__,
        eval_batch=rows.__getitem__,
        eval_rows=3,
        rules=rules,
    )
    loss, gradients = jax.jit(jax.value_and_grad(total))(weights, rows)
    norm = np.sqrt(sum(np.sum(np.square(x)) for x in gradients.values()))

    result = one_step(task, {"parallelism.mode": mode}, **mesh)

    np.testing.assert_allclose(
        [result.outcome.loss, result.outcome.gradient_norm, result.evaluation["eval_loss"]],
        [loss / 8, norm / 8, jax.jit(total)(weights, rows[:3]) / 3],
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("groups", "window", "mode", "mesh"),
    [
        (4, 1, "auto", {"fsdp": 4}),
        (4, 1, "auto", {"tensor": 4}),
        (2, 3, "auto", {"tensor": 4}),
        (4, 3, "explicit", {"fsdp": 4}),
        pytest.param(128, 3, "auto", {"data": 2, "fsdp": 2, "tensor": 2}, marks=slow),
        pytest.param(4, 3, "manual", {"fsdp": 2, "tensor": 2}, marks=slow),
    ],
)
def test_a_grouped_convolution_trains_and_evaluates_as_on_one_device(groups, window, mode, mesh):
    shapes = {"gain": (128,), "kernel": (window, 128 // groups, 128), "head": (128, 128)}
    weights = {name: np.random.default_rng(1).normal(size=x).astype("f4") / 4 for name, x in shapes.items()}

    def total(model, x):
        return jnp.sum((jnp.tanh(convolve(x * model["gain"], model["kernel"])) @ model["head"] - 1) ** 2)

    rules = {"kernel": (None, None, "tensor")} if "tensor" in mesh else None
    assert_like_one_device(weights, total, rules, mode, **mesh)


@pytest.mark.parametrize("other", ["weight", "rows"])
def test_a_product_on_three_mesh_axes_keeps_each_row_in_its_place(other):
    width = 8 if other == "rows" else 16
    shapes = {"gain": (16,), "matrix": (16, 16), "bias": (width,)}
    weights = {name: np.random.default_rng(1).normal(size=x).astype("f4") for name, x in shapes.items()}

    def total(model, x):
        hidden = x * model["gain"]
        right = model["matrix"] if other == "weight" else jnp.zeros((16, 8)).at[:, : len(x)].set(hidden.T)
        return jnp.sum(((hidden @ right) * model["bias"] - x[:, :1]) ** 2)

    rules = {"gain|bias": ("tensor",), "matrix": ("tensor", "fsdp")}
    assert_like_one_device(weights, total, rules, rows=ROWS[:, 0, :16], data=2, fsdp=2, tensor=2)


def test_an_init_function_may_hold_a_grouped_convolution():
    def init(x, kernel):
        return {"features": convolve(x, kernel)}

    mesh, kernel = mw.make_mesh(tensor=4), np.random.default_rng(1).normal(size=(1, 32, 128)).astype("f4")
    placed = mw.reshard(kernel, mesh, {"": (None, None, "tensor")})

    made = mw.init_sharded(init, ROWS, placed, mesh=mesh, rules={"features": (None, None, "tensor")})

    expected = np.einsum("nhgi,igo->nhgo", ROWS.reshape(8, 4, 4, 32), kernel.reshape(32, 4, 32))
    np.testing.assert_allclose(made["features"], expected.reshape(8, 4, 128), atol=1e-4)


BY_ROWS, BOTH_WAYS = (("data", "fsdp"), "tensor"), ("tensor", "fsdp")
LEFT, RIGHT = ROWS[:, 0, :16], ROWS[:4, :, :16].reshape(16, 16)


def test_a_product_in_an_init_function_keeps_each_row_in_its_place():
    mesh = mw.make_mesh(2, 2, 2)
    given = mw.reshard({"x": LEFT, "w": RIGHT}, mesh, {"x": BY_ROWS, "w": BOTH_WAYS})

    made = mw.init_sharded(
        lambda given: {"y": given["x"] @ given["w"]}, given, mesh=mesh, rules={"y": BY_ROWS}
    )

    np.testing.assert_allclose(made["y"], LEFT @ RIGHT, atol=1e-4)


def test_a_product_in_an_optimizer_keeps_each_row_in_its_place():
    def preconditioned(gradients, model):
        return {"x": model["x"] @ model["w"], "w": gradients["w"]}

    task = mw.Task(
        init=lambda key: {"x": jnp.asarray(LEFT), "w": jnp.asarray(RIGHT)},
        loss=lambda model, x, keys: (x.sum(), len(x)),
        batch=ROWS.__getitem__,
        optimizer=optax.stateless(preconditioned),
        rules={"x": BY_ROWS, "w": BOTH_WAYS},
    )

    state = one_step(task, data=2, fsdp=2, tensor=2).state

    np.testing.assert_allclose(state["parameters.x"], LEFT + LEFT @ RIGHT, atol=1e-4)


# XLA gets each of these wrong when a guard is missing.
_TRAPS = (58, 115)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=slow) for x in (*range(2, 6), *_TRAPS))])
def test_a_random_program_as_a_task_equals_one_device(seed):
    outcome = check_task(seed)
    assert outcome.error <= TOLERANCE
    assert outcome.split_layouts == ("default", "rules")
