"""Pytrees as users have them: NNX, Linen and Equinox models, with arrays among other things."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import take_current_trace

from meshwright.sharding.annotations import is_box


@dataclass(frozen=True)
class Leaf:
    """An array, and where it stands in its tree."""

    path: tuple[str, ...]
    value: Any
    box: Any = None
    """The NNX variable or Linen box around it."""
    optax_depth: int = 0
    """How much of the path leads through Optax's own state. The rest is the path of a parameter."""

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def label(self) -> str:
        return self.name or "the array"


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or jax.numpy.issubdtype(value.dtype, jax.numpy.number)
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that `jit` would see, without the sharding."""
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad` or the like."""
    with take_current_trace() as trace:
        pass
    with jax.core.eval_context(), take_current_trace() as untraced:
        return trace is not untraced


class Skeleton:
    """A tree taken apart into `leaves`, its arrays, and the rest. `fill` rebuilds it with new arrays.

    An NNX variable that stands in two places is one leaf, so tied weights stay tied.
    """

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self.leaves = list(_walk(tree, (), None, 0, set()))

    @property
    def arrays(self) -> list[Any]:
        return [leaf.value for leaf in self.leaves]

    def fill(self, arrays: Sequence[Any], *, only: bool = False) -> Any:
        """With `only`, every non-array leaf becomes None, which leaves a tree that `jit` and Optax take."""
        assert len(arrays) == len(self.leaves)
        remaining, variables = iter(arrays), {}

        def replace(value: Any) -> Any:
            return next(remaining) if is_array(value) else None if only else value

        def visit(node: Any) -> Any:
            if not isinstance(node, nnx.Variable):
                return replace(node)
            if id(node) not in variables:
                variables[id(node)] = jax.tree.map(replace, node)
            elif only:
                return None
            return variables[id(node)]

        return jax.tree.map(visit, self._tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _is_optax_state(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__module__.startswith("optax.")


def _walk(node: Any, path: tuple[str, ...], box: Any, optax_depth: int, seen: set[int]) -> Iterator[Leaf]:
    if isinstance(node, nnx.Variable):
        if id(node) in seen:
            return
        seen.add(id(node))
    box = node if is_box(node) else box
    optax_depth = len(path) + 1 if _is_optax_state(node) else optax_depth

    def stops_at(child: Any) -> bool:
        return child is not node and (is_box(child) or _is_optax_state(child))

    for keys, child in jax.tree.leaves_with_path(node, is_leaf=stops_at):
        named = keys[1:] if is_box(node) else keys
        parts = tuple(jax.tree_util.keystr((key,), simple=True) for key in named)
        if stops_at(child):
            yield from _walk(child, path + parts, box, optax_depth, seen)
        elif is_array(child):
            yield Leaf(path + parts, child, box, optax_depth)
