"""`precision: bf16` for a task. In bf16, 1001 is 1000, and a sum of ones stops at 256."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshwright as mw
from tests.trainer.tasks.stepping import one_step

BF16 = {"training.precision": "bf16"}


def constant_rows(rows):
    return np.full((len(rows), 2), 1001, "f4")


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_targets_and_masks_are_not_rounded(mode):
    def batch(rows):
        return {"target": constant_rows(rows)[:, 0], "mask": np.ones((len(rows), 257), "f4")}

    def loss(w, batch, keys):
        metrics = {"mask": batch["mask"].sum(1).sum(), "product": (batch["mask"] @ w).sum()}
        return mw.Loss(batch["target"].sum() + 0 * w.sum(), len(keys), metrics)

    task = mw.Task(
        init=lambda key: jnp.full(257, 1001.0), loss=loss, batch=batch, eval_batch=batch, eval_rows=3
    )
    result = one_step(task, BF16 | {"parallelism.mode": mode}, fsdp=2)

    assert (result.outcome.loss, result.outcome.metrics) == (1001, {"mask": 257, "product": 257_000})
    assert result.evaluation == {"eval_loss": 1001, "eval_mask": 257, "eval_product": 257_000}


def test_an_average_of_the_weights_keeps_moving():
    def loss(model, x, keys):
        average = 0.999 * model["average"] + 0.001 * model["w"]
        return mw.Loss((x @ model["w"]).sum(), len(x), model=model | {"average": average})

    task = mw.Task(
        init=lambda key: {"w": jnp.full(2, 1.1), "average": jnp.ones(2)},
        loss=loss,
        batch=constant_rows,
        trainable=lambda path: path == "w",
        optimizer=optax.sgd(0.0),
    )

    average = one_step(task, BF16, repeats=300).state["parameters.average"]

    np.testing.assert_allclose(average, 1.1 - 0.1 * 0.999**300, atol=1e-4)


def test_products_are_rounded_wherever_they_stand_and_their_results_are_not():
    def loss(w, x, keys):
        def product():
            return (x @ w)[0]

        by_jvp, by_vjp = jax.custom_jvp(jnp.matmul), jax.custom_vjp(jnp.matmul)
        by_jvp.defjvp(lambda arrays, tangents: (arrays[0] @ arrays[1], arrays[0] @ tangents[1]))
        by_vjp.defvjp(lambda x, w: (x @ w, x), lambda x, cotangent: (None, cotangent @ x))
        fixed = jax.lax.stop_gradient(w)
        metrics = {
            "plain": product(),
            "jit": jax.jit(product)(),
            "remat": jax.checkpoint(product)(),
            "scan": jax.lax.scan(lambda _, row: (row @ w, None), 0.0, x)[0],
            "cond": jax.lax.cond(x[0, 0] > 0, product, lambda: 0.0),
            "loop": jax.lax.while_loop(lambda y: y == 0, lambda y: x[0] @ fixed, 0.0),
            "jvp": by_jvp(x, w)[0],
            "vjp": by_vjp(x, w)[0],
            "convolution": jax.lax.conv(x[:, :, None], w[None, :, None], [1], "VALID")[0, 0, 0],
            "highest": jnp.dot(x, w, precision="highest")[0] - 1.0078125 - 1,
            "outer": jnp.einsum("i,j->ij", x[0], w)[0].sum() - 1.0078125 - 1,
        }
        return mw.Loss(metrics["jvp"] + metrics["vjp"], 1, metrics)

    weights = np.array([1, 1 + 2**-7], "f4")
    outcome = one_step(
        mw.Task(init=lambda key: jnp.array(weights), loss=loss, batch=constant_rows), BF16
    ).outcome

    # The last two are those of 1001, less the one that rounding takes from each term.
    assert outcome.metrics == dict.fromkeys(outcome.metrics, 1000 * weights.sum())
    assert outcome.gradient_norm == pytest.approx(2000 * 2**0.5, rel=1e-6)


def test_our_operations_keep_their_types_so_that_they_mix_with_plain_arrays_in_a_scan():
    def loss(model, x, keys):
        def layer(x, _):
            mixed = mw.contract(x, model)[:, None, None]
            return mw.attend(mixed, mixed, mixed, jnp.zeros((len(x), 1), jnp.int32))[:, 0, 0], None

        return jax.lax.scan(layer, x, length=2)[0][:, 0].sum(), len(x)

    task = mw.Task(
        init=lambda key: mw.Weight(jnp.eye(2), axes=("embed", "mlp")), loss=loss, batch=constant_rows
    )

    assert one_step(task, BF16, fsdp=2).outcome.loss == 1000
