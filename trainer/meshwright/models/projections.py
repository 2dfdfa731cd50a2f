"""A block's matrices, each with the bias and the low-rank update that the spec gives it."""

import math

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from meshwright import ops
from meshwright.models.initializers import STANDARD_DEVIATION, Initializer
from meshwright.spec.model import ModelSpec

Sizes = dict[str, int]

LORA = ("_lora_a", "_lora_b")
"""What the names of an update's two factors add to that of their matrix."""


class Projections(nnx.Module):
    """`up` is a matrix, with `up_bias`, `up_lora_a` and `up_lora_b` beside it where they exist."""

    def __init__(self, spec: ModelSpec, init: Initializer, part: str) -> None:
        self.spec, init = spec, init.part(part)
        for name, (inputs, outputs) in _shapes(spec, part).items():
            # This keeps the residual stream's variance the same at any depth.
            scale = (2 * spec.layers) ** -0.5 if "embed" in outputs else 1.0
            setattr(self, name, init.normal(name, scale, **inputs, **outputs))
            if spec.has_bias(name):
                sizes = {"norm": spec.width} if "embed" in outputs else outputs
                setattr(self, f"{name}_bias", init.zeros(**sizes))
            if spec.lora and name in spec.adapted:
                scale = (3 * math.prod(inputs.values())) ** -0.5 / STANDARD_DEVIATION  # As in PEFT.
                setattr(
                    self, name + LORA[0], init.normal(name + LORA[0], scale, **inputs, rank=spec.lora.rank)
                )
                setattr(self, name + LORA[1], init.zeros(rank=spec.lora.rank, **outputs))
        for name in ("query", "key") if part == "attention" and spec.family == "qwen3" else ():
            setattr(self, f"{name}_norm", init.ones(spec.head_width))

    def __call__(self, name: str, x: jax.Array) -> jax.Array:
        spec, inputs = self.spec, 2 if name == "output" else 1
        contract = ops.contract_and_split if name in ("output", "down") else ops.contract
        y = contract(x, getattr(self, name), inputs)
        if spec.lora and name in spec.adapted:
            down, up = (getattr(self, name + suffix) for suffix in LORA)
            y += contract(ops.contract(x, down, inputs) * (spec.lora.alpha / spec.lora.rank), up)
        if spec.has_bias(name):
            y = ops.add_bias(y, getattr(self, f"{name}_bias"))
        y, norm = checkpoint_name(y, name), getattr(self, f"{name}_norm", None)
        return y if norm is None else ops.rms_norm(y, norm, spec.norm_epsilon)


def _shapes(spec: ModelSpec, part: str) -> dict[str, tuple[Sizes, Sizes]]:
    embed, mlp = {"embed": spec.width}, {"mlp": spec.mlp_width}
    if part == "mlp":
        shapes = {"gate": (embed, mlp), "up": (embed, mlp), "down": (mlp, embed)}
        return {name: shape for name, shape in shapes.items() if name in spec.matrices}
    heads, kv_heads = ({axis: getattr(spec, axis), "head": spec.head_width} for axis in ("heads", "kv_heads"))
    return {
        "query": (embed, heads),
        "key": (embed, kv_heads),
        "value": (embed, kv_heads),
        "output": (heads, embed),
    }
