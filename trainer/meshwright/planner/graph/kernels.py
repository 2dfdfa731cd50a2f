"""Operations whose insides the planner cannot follow, and which therefore declare themselves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from meshwright.hardware import Platform
from meshwright.planner.graph.nodes import Kind, Signature

Split = Mapping[str, tuple[str, ...]]
"""The mesh axes that split each letter of a kernel. Letters that are whole are left out."""


@dataclass(frozen=True)
class Planning:
    platform: Platform
    will_run: bool
    """If not, a kernel may be any function with the right shapes."""


# JAX's caches know this context, so a jitted helper that was traced for a plan is traced again for a run.
_planning = jax.make_user_context()

GATHERED = "meshwright_gathered"
LOSS = "cross-entropy"
"""The name of the kernel whose second operand is the output table."""


def planning(platform: Platform, will_run: bool) -> AbstractContextManager[None]:
    """Has the fused operations that are traced inside declare themselves."""
    return _planning(Planning(platform, will_run))


def active_planning() -> Planning | None:
    return _planning.value


def as_gathered(weight: jax.Array) -> jax.Array:
    """Tells a job's plan that from here on, the step has the weight whole along `fsdp`."""
    active = active_planning()
    return checkpoint_name(weight, GATHERED) if active and not active.will_run else weight


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function that works on any share of its arrays, along the dimensions that it names."""

    name: str
    function: Callable[..., Sequence[jax.Array]]
    """Takes a `Split` and one device's arrays. The other fields are as in `Signature`."""
    operands: Sequence[str]
    """For each array, a letter a dimension, or a dot for one that must stay whole."""
    results: Sequence[str]
    flops: float
    efficiency: float = 1.0
    scratch: Callable[[Mapping[str, int]], float] | None = None
    """From the ways that each letter is split to the bytes that a device needs beside its arrays."""
    kind: Kind = Kind.HEAVY
    sums: bool = True
    uneven: bool = False

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        return fused.bind(*arrays, kernel=self)

    @property
    def letters(self) -> list[str]:
        return sorted(set("".join(self.operands)) - {"."})

    def signature(self) -> Signature:
        letters, scratch = self.letters, self.scratch
        labels = {letter: label for label, letter in enumerate(letters)}
        operands, results = (
            [tuple(map(labels.get, x)) for x in part] for part in (self.operands, self.results)
        )

        def by_label(ways: Sequence[int]) -> float:
            return scratch(dict(zip(letters, ways, strict=True))) if scratch else 0

        return Signature(
            operands, results, self.kind, self.flops, self.efficiency, by_label, self.sums, self.uneven
        )


def _whole(*arrays: Any, kernel: Kernel) -> list[jax.Array]:
    return list(kernel.function({}, *arrays))


def _result_types(*types: Any, kernel: Kernel) -> list[Any]:
    return jax.make_jaxpr(lambda *arrays: _whole(*arrays, kernel=kernel))(*types).out_avals


def _mapped(arrays: Sequence[Any], axes: Sequence[int | None], kernel: Kernel) -> tuple[Any, list[int]]:
    results = jax.vmap(lambda *arrays: _whole(*arrays, kernel=kernel), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _derivative(arrays: Sequence[Any], tangents: Sequence[Any], kernel: Kernel) -> Any:
    return jax.jvp(
        lambda *arrays: _whole(*arrays, kernel=kernel),
        list(arrays),
        list(map(ad.instantiate_zeros, tangents)),
    )


# Under a transformation, or where no plan places it, a kernel is an ordinary function of whole arrays.
fused = Primitive("meshwright_fused")
fused.multiple_results = True
fused.def_impl(_whole)
fused.def_abstract_eval(_result_types)
mlir.register_lowering(fused, mlir.lower_fun(_whole))
batching.primitive_batchers[fused] = _mapped
ad.primitive_jvps[fused] = _derivative
