"""The forms in which a weight is stored. A quantized matrix is two arrays: its codes and their scales."""

from dataclasses import replace

from meshwright.families.parts import Parameter, Sizes
from meshwright.schema.divisors import divisors

FLOAT_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
CODE_TYPES = {"int8": "int8", "nf4": "uint8"}
CODES, SCALES = "_codes", "_scales"
"""What the two arrays' names add to the name of their matrix."""

_LARGEST_BLOCK = 64  # As in bitsandbytes, so that both make the same NF4 matrix of the same weights.


def block_size(matrix: Parameter) -> int:
    """How many neighbours along the last input dimension share a scale."""
    return max(size for size in divisors([*matrix.inputs.values()][-1]) if size <= _LARGEST_BLOCK)


def stored_arrays(weight: Parameter, storage: str) -> tuple[Parameter, ...]:
    """The weight itself, or its codes and its scales. In `nf4`, a byte holds two neighbouring outputs."""
    if storage in FLOAT_TYPES:
        return (replace(weight, dtype=FLOAT_TYPES[storage]),)
    outputs = _with_last_divided(weight.outputs, 2 if storage == "nf4" else 1)
    inputs = _with_last_divided(weight.inputs, block_size(weight))
    return (
        replace(weight, name=weight.name + CODES, outputs=outputs, dtype=CODE_TYPES[storage]),
        replace(weight, name=weight.name + SCALES, inputs=inputs, dtype="bfloat16"),
    )


def _with_last_divided(sizes: Sizes, divisor: int) -> Sizes:
    last = [*sizes][-1]
    return {**sizes, last: sizes[last] // divisor}
