"""Attention's declaration, with what each of its implementations supports and costs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.hardware import Platform
from meshwright.ops.attention import cpu_tiles, cudnn, packed, passes, splash, split_rows, tiled, xla
from meshwright.ops.kernel import Cost, Implementation, Kernel, Split, Trial
from meshwright.ops.target import Target, active_planning, active_target, is_manual
from meshwright.sharding.layout import names_in

# A trial's rows are long enough for several tiles on a GPU, and for several blocks on a TPU.
_LONGEST = {"cpu": 320, "gpu": 2 * tiled.BY_CUDNN.longest_side, "tpu": 4096}
# In a long window, one token too many changes too little to be seen, so a short one is tried too.
_SHORT_WINDOW = 45


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, window: int | None = None
) -> jax.Array:
    """A token sees itself and the earlier tokens of its document, or the last `window` of those.

    `query` and the result are `[batch, sequence, heads, head_width]`, `key` and `value` are
    `[batch, sequence, kv_heads, head_width]`, and `segment_ids` is `[batch, sequence]`. A document is a run
    of equal ids.
    """
    target, (_, length, heads, width), kv_heads = active_target(), query.shape, key.shape[2]
    if target.rounds_operands and value.dtype == jnp.float32:  # The fast kernels take only bf16.
        query, key, value = (x.astype(jnp.bfloat16) for x in (query, key, value))
        return attend(query, key, value, segment_ids, window).astype(jnp.float32)
    segment_ids = jnp.broadcast_to(segment_ids, query.shape[:2]) if len(segment_ids) == 1 else segment_ids
    if target.platform == "gpu":  # Rotary positions often leave the queries and keys in f32.
        query, key = query.astype(value.dtype), key.astype(value.dtype)
    layout, token_axes = target.layout, () if active_planning() else target.token_axes_for(length)
    row_axes, head_axes, parts = tuple[str, ...](), tuple[str, ...](), layout.size(token_axes)
    if is_manual():
        length *= parts
    elif not active_planning():
        row_axes, head_axes = map(names_in, layout.spec(("batch", "heads"), (len(query), heads)))
    whole = AttentionKernel(length, heads, kv_heads, width, query.dtype.name, window)
    kernel = whole.on_split_rows(parts, layout.size(head_axes))
    # Where KV heads do not split evenly, copies of them do, and each lands beside the queries that use it.
    if (copies := math.lcm(kv_heads, layout.size(head_axes)) // kv_heads) > 1:
        key, value = jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    return kernel({"b": row_axes, "s": token_axes, "h": head_axes}, query, key, value, segment_ids)


@dataclasses.dataclass(frozen=True)
class AttentionKernel(Kernel):
    length: int
    heads: int
    kv_heads: int
    width: int
    dtype: str
    window: int | None
    gathers_keys: bool = False
    """Whether the row is split over devices that cannot share the heads evenly."""

    operands, result, splits = passes.OPERANDS, passes.HEADS, "bh"
    tolerance = 0.05

    def __post_init__(self) -> None:
        if self.window and self.window >= self.length:
            object.__setattr__(self, "window", None)

    @property
    def is_grouped(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    def implementations(self, target: Target) -> list[Implementation]:
        if target.platform == "gpu":
            return [CUDNN_PACKED, CUDNN_TILED, XLA_TILED]
        usual = CPU_TILED if self.length > cpu_tiles.SHORT_ROW else XLA
        if target.platform == "tpu":
            blocks = splash.choose_blocks(target.tuning, self.length, self.window, self.width, self.itemsize)
            usual = _splash(blocks)
        return [usual, XLA_TILED] if self.gathers_keys else [usual]

    def on_split_rows(self, parts: int, head_shards: int) -> "AttentionKernel":
        """The kernel where `parts` devices split each row, and `head_shards` others split the heads."""
        return dataclasses.replace(self, gathers_keys=self.heads // head_shards % parts > 0)

    def on_device(self, chosen: Implementation, split: Split, *arrays: jax.Array) -> jax.Array:
        function = functools.partial(chosen.function, window=self.window)
        if not (axes := split.get("s")):
            return function(*arrays)
        if not self.gathers_keys:
            return split_rows.by_trading_heads(function, axes, *arrays)
        tiles = tiled.BY_CUDNN if chosen is CUDNN_TILED else tiled.BY_XLA
        return split_rows.by_gathering_keys(tiles, self.window, axes, *arrays)

    def in_passes(self, chosen: Implementation, will_run: bool, *arrays: jax.Array) -> jax.Array:
        if not will_run:
            return passes.only_shapes(self, chosen, *arrays)
        function = functools.partial(chosen.function, window=self.window)
        if chosen is CUDNN_PACKED:  # What it saves must have the same form on any share of the arrays.
            function = functools.partial(function, slots=_slots(self, len(arrays[0]), self.heads))
        return passes.attend(self, chosen, function, *arrays)

    @staticmethod
    def stand_ins(compute_capability: float) -> list[AbstractContextManager[None]]:
        return [cudnn.described_gpu(compute_capability), cudnn.stand_in()]

    def reference(self, *arrays: jax.Array) -> jax.Array:
        query, key, value, segment_ids = arrays

        @jax.checkpoint
        def one_head(head: jax.Array) -> jax.Array:
            kv_head, positions = head // (self.heads // self.kv_heads), jnp.arange(self.length)
            distance = positions[:, None] - positions
            is_in_reach = (distance >= 0) & (distance < (self.window or self.length))
            visible = is_in_reach & (segment_ids[:, :, None] == segment_ids[:, None])
            scores = query[:, :, head] @ key[:, :, kv_head].mT / self.width**0.5
            return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ value[:, :, kv_head]

        return jnp.moveaxis(jax.lax.map(one_head, jnp.arange(self.heads)), 0, 2)

    def trials(self, chosen: Implementation, platform: Platform) -> Iterator[Trial]:
        """The job's own heads and type, on rows that are short enough for the reference's memory."""
        name = f"attention {chosen.name}, {self.heads}/{self.kv_heads} heads of {self.width}, {self.dtype}"
        name, longest = f"{name}, with a window" if self.window else name, _LONGEST[platform]
        window = self.window and min(self.window, longest)
        yield self._trial(name, min(self.length, max(longest, 2 * (window or 0))), window)
        if window and window > _SHORT_WINDOW:
            yield self._trial(name, min(self.length, longest), _SHORT_WINDOW)

    def _trial(self, name: str, length: int, window: int | None) -> Trial:
        random, positions = np.random.default_rng(0), np.arange(length)
        # One row has a few long documents. The other has many short ones, down to one token, and padding.
        few = np.digitize(positions, [1, length // 15, length - length // 11]) + 1
        many = np.cumsum(random.random(length) < 0.05 + (positions < 20)) + 1
        segment_ids = np.stack([few, np.where(positions < length - length // 9, many, 0)]).astype(np.int32)
        query, key, value, cotangent = (
            random.standard_normal((2, length, heads, self.width), np.float32).astype(jnp.dtype(self.dtype))
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )
        kernel = dataclasses.replace(self, length=length, window=window)
        return Trial(name, kernel, {"queries": query, "keys": key, "values": value}, [segment_ids], cotangent)


def _cudnn_objection(capability: float, sizes: AttentionKernel, widest: int = 128) -> str | None:
    if capability < 8:
        return "cuDNN needs Ampere or a later GPU"
    if sizes.dtype not in ("bfloat16", "float16"):
        return "cuDNN needs training.precision: bf16"
    if sizes.width % 8 or sizes.width > widest:
        return f"on this GPU, cuDNN needs heads that are a multiple of 8 and at most {widest} wide"
    if jax.__version_info__ < cudnn.OLDEST_JAX:
        return f"cuDNN needs JAX {'.'.join(map(str, cudnn.OLDEST_JAX))} or newer"
    return None


def _whole_row_objection(_: float, sizes: AttentionKernel) -> str | None:
    return "the devices that split a row cannot share its heads evenly" if sizes.gathers_keys else None


def _packed_objection(capability: float, sizes: AttentionKernel) -> str | None:
    # Above 128, Hopper takes any width, and the data centres' Blackwell only 256.
    takes_wide = int(capability) == 9 or (int(capability) == 10 and sizes.width == 256)
    if reason := _cudnn_objection(capability, sizes, 256 if takes_wide else 128):
        return reason
    if reason := _whole_row_objection(capability, sizes):
        return reason
    if capability < 9:
        return "cuDNN's packed layout needs Hopper or a later GPU"
    if sizes.length * sizes.width * sizes.heads // sizes.kv_heads >= packed.MOST_ELEMENTS:
        return "the rows are too long for the offsets of cuDNN's packed layout"
    return "cuDNN's packed layout needs rows of two tokens or more" if sizes.length < 2 else None


def _flops(visited_share: Callable[[int, int | None], float]) -> Cost:
    """`visited_share` takes the length and the window, and gives the share of scores that are computed."""
    return lambda sizes, rows, heads: (
        4.0 * rows * heads * sizes.length**2 * sizes.width * visited_share(sizes.length, sizes.window)
    )


def _causal_share(length: int, window: int | None) -> float:
    reach = (window or length) / length
    return reach - reach**2 / 2


def _slots(sizes: AttentionKernel, rows: float, heads: float) -> int:
    return packed.slots_for(rows * sizes.length, heads, sizes.width, sizes.is_grouped)


def _packed_forward(sizes: AttentionKernel, rows: float, heads: float) -> float:
    """The bytes of a later cuDNN call's result, before it is merged into the first call's."""
    return rows * sizes.length * heads * (2 * sizes.width + 4 * _slots(sizes, rows, heads))


def _packed_backward(sizes: AttentionKernel, rows: float, heads: float) -> float:
    tokens = rows * sizes.length
    workspace = cudnn.workspace_bytes(
        tokens * _slots(sizes, rows, heads), heads, sizes.width, sizes.is_grouped
    )
    return workspace + _packed_forward(sizes, rows, heads) * (1 + 2 * sizes.kv_heads / sizes.heads)


def _tile_scratch(tiles: tiled.Tiles, score_bytes: int, is_backward: bool) -> Cost:
    def scratch(sizes: AttentionKernel, rows: float, heads: float) -> float:
        side = tiles.side(sizes.length)
        tile = side * (side * (2 + heads * score_bytes) + heads * sizes.width * (20 if is_backward else 10))
        sums = 8 * sizes.length * heads * sizes.kv_heads / sizes.heads * sizes.width
        return rows * (tile + sums if is_backward else tile)

    return scratch


def _xla_scratch(sizes: AttentionKernel, rows: float, heads: float) -> float:
    return rows * sizes.length**2 * (1 + 4 * heads * xla.visited_share(sizes.length, sizes.window))


@functools.cache
def _splash(blocks: splash.Blocks) -> Implementation:
    def statistics(sizes: AttentionKernel, rows: float, heads: float) -> float:
        """The softmax's statistics are f32, and padded to 128 lanes."""
        return rows * blocks.padded(sizes.length) * heads * 512

    def partial_gradients(sizes: AttentionKernel, rows: float, heads: float) -> float:
        """The fused pass writes the queries' gradient once for each block of keys."""
        row = blocks.padded(sizes.length) * splash.whole_lanes(sizes.width) * sizes.itemsize
        return rows * heads * row * blocks.count(sizes.length)

    def saved_bytes(sizes: AttentionKernel) -> float:
        """It keeps its operands and its result with their padding."""
        growth = blocks.padded(sizes.length) / sizes.length
        arrays = 2 + 2 * sizes.kv_heads / sizes.heads
        return 4 * growth + (growth - 1) * arrays * sizes.width * sizes.itemsize

    return Implementation(
        "splash",
        functools.partial(splash.attend, blocks),
        _flops(blocks.visited_share),
        backward=2.5 if blocks.is_fused else 3.5,
        efficiency=0.7,
        forward_scratch=statistics,
        backward_scratch=partial_gradients if blocks.is_fused else statistics,
        saved_bytes=saved_bytes,
        saves_a_copy=True,
        objection=_whole_row_objection,
    )


XLA = Implementation(
    "xla",
    xla.attend,
    _flops(xla.visited_share),
    backward=2,
    efficiency=0.7,
    forward_scratch=_xla_scratch,
    backward_scratch=_xla_scratch,
    saves_a_copy=True,
    objection=_whole_row_objection,
    saved_bytes=lambda sizes: sizes.length * xla.visited_share(sizes.length, sizes.window) * sizes.itemsize,
)
CPU_TILED = Implementation(
    "xla-tiled",
    cpu_tiles.attend,
    _flops(cpu_tiles.TILES.visited_share),
    backward=2.5,
    efficiency=0.6,
    forward_scratch=_tile_scratch(cpu_tiles.TILES, 8, is_backward=False),
    backward_scratch=_tile_scratch(cpu_tiles.TILES, 12, is_backward=True),
    objection=_whole_row_objection,
)
CUDNN_PACKED = Implementation(
    "cudnn-packed",
    packed.attend,
    _flops(_causal_share),
    backward=2.5,
    efficiency=0.7,
    forward_scratch=_packed_forward,
    backward_scratch=_packed_backward,
    saved_bytes=lambda _: 4 * packed.MOST_SLOTS,
    objection=_packed_objection,
    is_refusal=cudnn.is_refusal,
)
CUDNN_TILED = Implementation(
    "cudnn-tiled",
    functools.partial(tiled.attend, tiled.BY_CUDNN),
    _flops(tiled.BY_CUDNN.visited_share),
    backward=2.5,
    efficiency=0.55,
    forward_scratch=_tile_scratch(tiled.BY_CUDNN, 0, is_backward=False),
    backward_scratch=_tile_scratch(tiled.BY_CUDNN, 0, is_backward=True),
    objection=_cudnn_objection,
    is_refusal=cudnn.is_refusal,
)
XLA_TILED = Implementation(
    "xla-tiled",
    functools.partial(tiled.attend, tiled.BY_XLA),
    _flops(tiled.BY_XLA.visited_share),
    backward=2.5,
    efficiency=0.15,
    forward_scratch=_tile_scratch(tiled.BY_XLA, 8, is_backward=False),
    backward_scratch=_tile_scratch(tiled.BY_XLA, 12, is_backward=True),
)
