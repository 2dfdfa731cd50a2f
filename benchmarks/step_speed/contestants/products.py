"""No trainer: one device's share of a step's FLOPs, as square matrix products and nothing else."""

import jax
import jax.numpy as jnp

from benchmarks.step_speed.contestants.protocol import Entry
from meshwright.spec import parse_job

_SIDES = {"cpu": 1024, "gpu": 8192, "tpu": 8192}


def main(entry: Entry) -> None:
    spec, side = parse_job(entry.job), _SIDES[entry.platform]
    flops, is_exact = entry.flops / entry.ranks, spec.training.precision == "f32"
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.float32 if is_exact else jnp.bfloat16)
    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision="highest" if is_exact else None))

    def run(steps: int) -> None:
        product = matrix
        for _ in range(round(steps * flops / (2 * side**3))):
            product = multiply(matrix)
        product.block_until_ready()

    entry.serve(f"jax {jax.__version__}", None, run)


if __name__ == "__main__":
    main(Entry.given())
