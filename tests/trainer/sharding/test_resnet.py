import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import meshwright as mw
from tests.trainer.sharding.trees import batch_and_model_mesh, shard_shape


def logits(weights, x):
    """ResNet-50 on `[batch, 3, height, width]`, with the stored batch-norm statistics."""

    def layer(x, name, stride=1):
        kernel = weights[f"resnet.{name}.convolution.weight"]
        x = jax.lax.conv(x, kernel, (stride, stride), "SAME")
        mean, variance, scale, bias = (
            weights[f"resnet.{name}.normalization.{part}"][:, None, None]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - jax.lax.stop_gradient(mean)) * jax.lax.rsqrt(
            jax.lax.stop_gradient(variance) + 1e-5
        ) * scale + bias

    x = jax.nn.relu(layer(x, "embedder.embedder", 2))[:, :, ::2, ::2]
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = jax.nn.relu(layer(jax.nn.relu(layer(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
            x = jax.nn.relu(
                layer(y, f"{name}.layer.2") + (x if block else layer(x, f"{name}.shortcut", stride))
            )
    return x.mean(axis=(2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


@pytest.mark.system
def test_real_weights_spread_over_a_mesh_and_a_step_keeps_every_layout():
    stored = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    host = {name: array for name, array in stored.items() if array.dtype == np.float32}
    mesh, optimizer = batch_and_model_mesh(), optax.adam(1e-4)

    placed = mw.reshard(stored, mesh)
    held = sum(array.addressable_shards[0].data.nbytes for array in placed.values())
    assert held <= 0.27 * sum(array.nbytes for array in stored.values())

    weights, state = mw.init_sharded(lambda weights: (weights, optimizer.init(weights)), host, mesh=mesh)
    assert all(shard_shape(state[0].nu[name]) == shard_shape(placed[name]) for name in host)

    def loss(weights, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits(weights, images), labels).mean()

    def step(weights, state, batch):
        before, gradients = jax.value_and_grad(loss)(weights, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, before

    batch = (np.random.default_rng(0).normal(size=(4, 3, 32, 32)).astype("f4"), np.arange(4))
    layouts = mw.shardings_for((host, jax.eval_shape(optimizer.init, host)), mesh)
    *after, before = jax.jit(step, out_shardings=(*layouts, None))(
        weights, state, mw.shard_batch(batch, mesh)
    )

    assert before == pytest.approx(float(jax.jit(loss)(host, *batch)), rel=1e-4)
    assert not jnp.array_equal(after[0]["classifier.1.weight"], weights["classifier.1.weight"])
    for old, new in zip(jax.tree.leaves((weights, state)), jax.tree.leaves(after), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
