"""A function's plan, for people to read."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend import source_info_util
from jax.sharding import PartitionSpec

from meshwright.ops import kernel
from meshwright.planner.cost.collectives import KINDS
from meshwright.planner.cost.estimate import Estimate
from meshwright.planner.graph.nodes import Graph

_MOST_ROWS = 40

# A kernel is reported at the line that calls it.
source_info_util.register_exclusion(kernel.__file__)


@dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    array: str
    bytes: int
    """The bytes that one device sends each time."""
    count: int
    """How often it runs in one call."""
    source: str


@dataclass(frozen=True)
class Loop:
    kind: str
    trips: int
    is_guessed: bool
    source: str


@dataclass(frozen=True, repr=False)
class Plan:
    """Sizes are for one device, and times for one call. Print it for a report."""

    mesh: dict[str, int]
    hardware: str
    is_split: bool
    seconds: float
    unsplit_seconds: float
    peak_bytes: int
    limit_bytes: int | None
    layouts: dict[str, PartitionSpec]
    """The sharding of each argument, closed-over constant and result."""
    collectives: tuple[Collective, ...]
    loops: tuple[Loop, ...]
    replicated: tuple[str, ...]
    """The primitives that the planner does not know, which every device runs whole."""
    keeps_order: bool
    """Whether ordered callbacks hold it to one device."""

    @property
    def fits(self) -> bool:
        return self.limit_bytes is None or self.peak_bytes <= self.limit_bytes

    @property
    def collective_bytes(self) -> int:
        return sum(collective.bytes * collective.count for collective in self.collectives)

    def __repr__(self) -> str:
        shape = " x ".join(f"{axis} {size}" for axis, size in self.mesh.items())
        limit = "" if self.limit_bytes is None else f" of {size_text(self.limit_bytes)}"
        verdict = f"Split over {shape}, against {_time(self.unsplit_seconds)} unsplit."
        if self.keeps_order:
            verdict = "It has ordered callbacks, which JAX runs on one device only, so nothing is split."
        elif not self.is_split:
            verdict = "Nothing gains from splitting, so every array stays whole."
        warning = "" if self.fits else " It does not fit."
        lines = [
            f"Time: {_time(self.seconds)} on {self.hardware}. {verdict}",
            f"Memory: {size_text(self.peak_bytes)}{limit} a device.{warning}",
        ]
        layouts = [(name, _layout(spec)) for name, spec in self.layouts.items()]
        loops = [(x.kind, _trips(x), x.source) for x in self.loops]
        collectives = [
            (x.kind, "+".join(x.axes), x.array, f"{size_text(x.bytes)} x {x.count:,}", x.source)
            for x in self.collectives
        ]
        lines += _section("Layouts", layouts) + _section("Loops", loops)
        lines += _section("Collectives", collectives) or ["Collectives: none."]
        lines += _section("Not known, so run whole on every device", [(text,) for text in self.replicated])
        return "\n".join(lines)


def collectives_of(estimate: Estimate, axis_names: Sequence[str]) -> tuple[Collective, ...]:
    """The plan's collectives, largest first. Repeats in an unrolled loop are counted together."""
    space, moves = estimate.choice.space, estimate.moves
    counts = Counter[tuple[str, tuple[str, ...], str, int, str]]()
    for kind, edge in zip(*np.nonzero(moves.axes * (estimate.counts > 0)), strict=True):
        use = space.graph.uses[space.edges[edge]]
        value, source = space.graph.values[use.value], space.graph.ops[use.op].source
        axes = tuple(name for axis, name in enumerate(axis_names) if moves.axes[kind, edge] >> axis & 1)
        array, sent = f"{value.dtype}{list(value.shape)}", math.ceil(moves.bytes[kind, edge])
        counts[KINDS[kind], axes, array, sent, _place(source)] += round(estimate.counts[kind, edge])
    found = (Collective(*key[:4], count, key[4]) for key, count in counts.items())
    return tuple(sorted(found, key=lambda collective: -collective.bytes * collective.count))


def loops_of(graph: Graph) -> tuple[Loop, ...]:
    loops = (scope for scope in graph.scopes if scope.kind in ("while", "scan"))
    return tuple(Loop(loop.kind, loop.trips, loop.is_guessed, _place(loop.source)) for loop in loops)


def unknown_primitives(graph: Graph) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"{op.name} at {_place(op.source)}" for op in graph.unknown))


def size_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _time(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return "under 1 us"


def _trips(loop: Loop) -> str:
    text = "1 trip" if loop.trips == 1 else f"{loop.trips:,} trips"
    return f"{text} (assumed)" if loop.is_guessed else text


def _place(source: source_info_util.SourceInfo | None) -> str:
    return "a result" if source is None else source_info_util.summarize(source).rpartition("/")[2]


def _layout(spec: PartitionSpec) -> str:
    parts = [part if isinstance(part, str) else "+".join(part or "-") for part in spec]
    return ", ".join(parts) if any(spec) else "whole"


def _section(title: str, rows: Sequence[tuple[str, ...]]) -> list[str]:
    shown = rows[:_MOST_ROWS]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if len(rows) > len(shown):
        lines.append(f"  and {len(rows) - len(shown)} more")
    return [f"{title}:", *lines] if rows else []
