"""Fits `k` in `dy/dt = -k y` to many curves at once, each on its own device's loops.

As a library call: `JAX_NUM_CPU_DEVICES=8 python decay.py`. As a job: `meshwright run job.yaml`.
"""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import meshwright as mw

TIMES = np.linspace(0, 5, 20, dtype=np.float32)


class Decay(eqx.Module):
    start: jax.Array

    def __call__(self, rate: jax.Array) -> jax.Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: -k * y),
            diffrax.Tsit5(),
            t0=TIMES[0],
            t1=TIMES[-1],
            dt0=0.1,
            y0=self.start,
            args=rate,
            saveat=diffrax.SaveAt(ts=TIMES),
            adjoint=diffrax.DirectAdjoint(),
            max_steps=64,
        )
        return solution.ys


def fit(observed: jax.Array, model: Decay, guess: jax.Array) -> jax.Array:
    solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    return optimistix.least_squares(lambda rate, _: model(rate) - observed, solver, guess).value


def problems(count: int) -> tuple[np.ndarray, Decay, np.ndarray]:
    """The curves for `count` rates from 0.1 to 0.8, the model, and a first guess for each."""
    rates = np.linspace(0.1, 0.8, count, dtype=np.float32)
    return np.exp(-rates[:, None] * TIMES), Decay(jnp.ones(())), np.full(count, 0.5, np.float32)


def main(count: int = 8) -> dict[str, jax.Array]:
    print(f"Fitting {count} curves on {jax.device_count()} devices.")
    return {"rates": mw.sharded_vmap(fit, in_axes=(0, None, 0))(*problems(count))}


if __name__ == "__main__":
    print(main()["rates"])
