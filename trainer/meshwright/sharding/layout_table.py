"""A table of where a tree's arrays lie."""

import html
import math
from dataclasses import dataclass
from typing import Any

from jax.sharding import NamedSharding

from meshwright.sharding.layout import names_in
from meshwright.sharding.trees import Skeleton

_HEADER = ("array", "shape", "type", "layout", "bytes a device")


@dataclass(frozen=True, repr=False)
class Table:
    """Shows as text in a terminal, and as HTML in a notebook."""

    rows: tuple[tuple[str, ...], ...]
    total_bytes: int
    bytes_per_device: int

    def __repr__(self) -> str:
        lines = (_HEADER, *self.rows)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join([*map(str.ljust, line[:-1], widths), line[-1].rjust(widths[-1])]) for line in lines]
        return "\n".join([*text, self._summary()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return (
            f"<table><thead>{row('th', _HEADER)}</thead><tbody>{body}</tbody></table><p>{self._summary()}</p>"
        )

    def _summary(self) -> str:
        share = self.bytes_per_device / max(self.total_bytes, 1)
        return f"A device holds {self.bytes_per_device:,} of {self.total_bytes:,} bytes ({share:.1%})."


def describe(tree: Any) -> Table:
    """Each array's shape, layout and bytes a device. An array that is still on the host counts whole.

    >>> describe({"w": reshard(np.zeros((1024, 64), "f4"), make_mesh(fsdp=8))})
    array  shape      type     layout   bytes a device
    w      1024 x 64  float32  fsdp, -          32,768
    A device holds 32,768 of 262,144 bytes (12.5%).
    """
    rows, total, held = [], 0, 0
    for leaf in Skeleton(tree).leaves:
        array, sharding = leaf.value, getattr(leaf.value, "sharding", None)
        shard = array.shape if sharding is None else sharding.shard_shape(array.shape)
        total += math.prod(array.shape) * array.dtype.itemsize
        held += (size := math.prod(shard) * array.dtype.itemsize)
        name = leaf.label if leaf.label.isprintable() else repr(leaf.label)
        shape = " x ".join(map(str, array.shape)) or "scalar"
        rows.append((name, shape, str(array.dtype), _layout(sharding, array.ndim), f"{size:,}"))
    return Table(tuple(rows), total, held)


def _layout(sharding: Any, rank: int) -> str:
    if sharding is None:
        return "on the host"
    if sharding.num_devices == 1:
        return "on one device"
    if sharding.is_fully_replicated:
        return "replicated"
    if not isinstance(sharding, NamedSharding):
        return "split"
    parts = [*sharding.spec, *[None] * (rank - len(sharding.spec))]
    return ", ".join("+".join(names_in(part)) or "-" for part in parts)
