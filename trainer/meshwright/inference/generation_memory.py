"""Estimates what a device holds while it generates. The terms follow the GPU compiler's programs."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.families import Architecture, Parameter
from meshwright.families.storage import CODE_TYPES
from meshwright.inference.decoding import chunk_for, room_after, slots_for
from meshwright.inference.shared_prompts import chunk_and_slots
from meshwright.layers import Decoder
from meshwright.layers.cache import is_cache
from meshwright.layers.group_cache import answer_block, prompt_block
from meshwright.ops import Target
from meshwright.sharding.layout import names_in

_WORKSPACE = 32 * 2**20
"""What cuBLAS takes for a product."""


def sharing_bytes(
    model: Decoder, target: Target, prompts: int, size: int, longest: int, max_tokens: int
) -> int:
    """For `SharingGenerator`, where a device has `prompts` prompts with `size` answers each."""
    architecture, rows = model.architecture, prompts * size
    (chunk, slots), room = chunk_and_slots(target, longest), room_after(architecture, 1, max_tokens)
    of_slot, weights = _state_bytes(model, target, 1), _weight_bytes(architecture, target)
    of_prompts = prompt_block(target, slots)
    blocks = max(rows * answer_block(target, room), prompts * of_prompts)
    reading = slots * of_slot + weights + _score_bytes(architecture, target, chunk * slots)
    answering = weights + blocks * of_slot // architecture.config.layers
    answering += _score_bytes(architecture, target, rows * of_prompts)
    caches = (prompts * slots + rows * room) * of_slot
    return caches + max(reading, answering, _logit_bytes(architecture, target, rows))


def repeating_bytes(model: Decoder, target: Target, rows: int, longest: int, max_tokens: int) -> int:
    """For `Generator`, where a device has `rows` rows."""
    architecture = model.architecture
    slots = slots_for(architecture, longest, max_tokens)
    states = rows * _state_bytes(model, target, slots)
    reading = _weight_bytes(architecture, target) + states // architecture.config.layers
    reading += _score_bytes(architecture, target, rows * chunk_for(longest) * slots)
    return states + max(reading, _logit_bytes(architecture, target, rows))


def _state_bytes(model: Decoder, target: Target, slots: int) -> int:
    """A device's share of one row's states."""

    def share(state: Any) -> int:
        whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        return (
            whole // math.gcd(state.keys.shape[2], target.layout.shards("heads"))
            if is_cache(state)
            else whole
        )

    with target.active():
        states = jax.eval_shape(lambda model: model.empty_states(1, slots), model)
    return sum(map(share, jax.tree.leaves(states, is_leaf=is_cache)))


def _score_bytes(architecture: Architecture, target: Target, pairs: int) -> int:
    """The scores and the probabilities of that many pairs of a token and a slot."""
    heads = max(getattr(part, "heads", 0) for part in architecture.parts())
    return heads // target.layout.shards("heads") * pairs * (4 + _itemsize(target))


def _weight_bytes(architecture: Architecture, target: Target) -> int:
    """The matrices that are gathered, decoded or cast on their way into a product."""
    layout, layers = target.layout, dict[range, list[int]]()
    for each in architecture.parameters():
        if (
            each.layers
            and each.is_projection
            and (layout.shards("embed") > 1 or _is_cast(architecture, target, each))
        ):
            parts = zip(each.axes, layout.spec(each.axes, each.shape), strict=True)
            kept = [x for axis, part in parts for x in names_in(part) if axis != "embed"]
            layers.setdefault(each.layers, []).append(math.prod(each.shape) // layout.size(kept))
    if layout.shards("embed") > 1:  # The next layer is gathered while one runs.
        return 2 * max(map(sum, layers.values()), default=0) * _itemsize(target)
    largest = sorted(size for sizes in layers.values() for size in sizes)[-2:]
    return max(sum(largest) * _itemsize(target), _WORKSPACE)


def _logit_bytes(architecture: Architecture, target: Target, rows: int) -> int:
    layout = target.layout
    table = next(each for each in architecture.parameters() if each.name == architecture.output_name)
    vocab, columns = (layout.size(names_in(part)) for part in layout.spec(table.axes, table.shape))
    cast = table.size // (vocab * columns) * _itemsize(target) if _is_cast(architecture, target, table) else 0
    logits = 4 * rows * architecture.config.vocab_size
    return max(
        cast + logits * columns // vocab, logits + logits * columns // vocab if vocab * columns > 1 else 0
    )


def _is_cast(architecture: Architecture, target: Target, parameter: Parameter) -> bool:
    storage = architecture.storage_of(parameter)
    return storage in CODE_TYPES or (storage == "bf16") != (target.dtype == jnp.bfloat16)


def _itemsize(target: Target) -> int:
    return jnp.dtype(target.dtype or jnp.float32).itemsize
