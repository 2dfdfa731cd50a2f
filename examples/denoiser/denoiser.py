"""A convolutional denoiser in Flax NNX, with batch norm, trained on images that it draws itself."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshwright as mw


class Denoiser(nnx.Module):
    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, channels, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(channels, channels, (3, 3), rngs=rngs)
        self.last = nnx.Conv(channels, 1, (3, 3), rngs=rngs)

    def __call__(self, noisy: jax.Array, training: bool = False) -> jax.Array:
        x = jax.nn.silu(self.norm(self.first(noisy), use_running_average=not training))
        return noisy - self.last(jax.nn.silu(self.second(x)))


def waves(rows: np.ndarray, size: int) -> np.ndarray:
    """A smooth image for each row number, `[rows, size, size, 1]`."""
    x, y, phase = np.stack([np.random.default_rng(row).uniform(-4, 4, 3) for row in rows]).T[..., None, None]
    grid = np.linspace(0, 1, size)
    return np.sin(x * grid[:, None] + y * grid[None, :] + phase)[..., None].astype(np.float32)


def build(channels: int = 16, size: int = 16, noise: float = 0.3) -> mw.Task:
    def loss(model: Denoiser, clean: jax.Array, keys: jax.Array, training: bool = True) -> mw.Loss:
        noisy = clean + noise * jax.vmap(lambda key: jax.random.normal(key, clean.shape[1:]))(keys)
        error = model(noisy, training) - clean
        return mw.Loss(jnp.sum(error**2), error.size, {"absolute_error": jnp.sum(jnp.abs(error))})

    return mw.Task(
        init=lambda key: Denoiser(channels, nnx.Rngs(key)),
        loss=loss,
        batch=lambda rows: waves(rows, size),
        rows=4096,
        eval_loss=lambda *arguments: loss(*arguments, training=False),
        eval_batch=lambda rows: waves(4096 + rows, size),
        eval_rows=96,
        rules={"second/kernel": (None, None, "fsdp", "tensor")},
    )
