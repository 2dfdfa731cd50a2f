"""Attention's keys and values in sampling, and how a layer gets at its part of a stack's states."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshwright.ops.target import active_target
from meshwright.sharding import constrain


class Cache(NamedTuple):
    """A layer gets its whole stack's, and writes into that. Taking its part out would copy it every token."""

    keys: jax.Array
    values: jax.Array
    """Each is `[layers, batch, kv_heads, slots, head_width]`. A layer's `empty` one lacks the first."""
    layer: Any = None

    @classmethod
    def empty(cls, rows: int, length: int, heads: int, kv_heads: int, width: int) -> "Cache":
        """Where KV heads do not split evenly, it holds copies that do, so a device keeps only its own."""
        target = active_target()
        held = math.lcm(kv_heads, math.gcd(heads, target.layout.shards("heads")))
        # JAX 0.10's CPU backend would widen a whole bf16 stack to write one token, so there it holds bits.
        is_bits = target.platform == "cpu" and target.dtype == jnp.bfloat16
        zeros = split_by_heads(
            jnp.zeros((rows, held, length, width), jnp.uint16 if is_bits else target.dtype)
        )
        return cls(zeros, zeros)

    def extended(self, start: jax.Array | int, key: jax.Array, value: jax.Array) -> "Cache":
        """With `[batch, sequence, kv_heads, head_width]` in the slots from `start` on."""

        def write(stack: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.repeat(new, stack.shape[2] // new.shape[2], axis=2).swapaxes(1, 2)
            new = new.astype(type_in(stack)).view(stack.dtype)
            place = (self.layer, 0, 0, start, 0)
            return split_by_heads(jax.lax.dynamic_update_slice(stack, split_by_heads(new[None]), place))

        # Without the barrier, XLA repeats the write inside the read that follows, and so copies the stack.
        keys, values = jax.lax.optimization_barrier((write(self.keys, key), write(self.values, value)))
        return Cache(keys, values, self.layer)

    def read(self) -> list[jax.Array]:
        """The layer's own keys and values."""
        return [stack[self.layer].view(type_in(stack)) for stack in (self.keys, self.values)]


def split_by_heads(x: jax.Array) -> jax.Array:
    """`x` is `[..., batch, kv_heads, tokens, head_width]`."""
    return constrain(x, *[None] * (x.ndim - 4), "batch", "kv_heads", None, None)


def of_layer(stacked: Any, number: jax.Array) -> Any:
    """One layer's states, from those of its stack."""
    return jax.tree.map(
        lambda x: x._replace(layer=number) if is_cache(x) else x[number], stacked, is_leaf=is_cache
    )


def with_layer(stacked: Any, number: jax.Array, own: Any) -> Any:
    """The stack's states, with what one layer has made of its own."""

    def put(stack: Any, new: Any) -> Any:
        return new._replace(layer=None) if is_cache(new) else stack.at[number].set(new)

    return jax.tree.map(put, stacked, own, is_leaf=is_cache)


def type_in(stack: jax.Array) -> Any:
    return jnp.bfloat16 if stack.dtype == jnp.uint16 else stack.dtype


def is_cache(node: Any) -> bool:
    return isinstance(node, Cache)
