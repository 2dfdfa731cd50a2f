"""Measures the bandwidth of collectives. Every program runs on all chips, and each process times its part."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.diagnosis.chip_pairs import Pair
from meshwright.diagnosis.chip_rates import seconds_per_call
from meshwright.diagnosis.figures import Transfer
from meshwright.hardware.links import Scope

_AXES = ("network", "link")
_TRIALS = 3
_ROW = 1024
_BYTES = {"link": 2**28, "network": 2**26}
_CPU_BYTES = 2**21


class Collectives:
    """`grid` has a row of devices for each host or TPU slice. A chip's index is its place in `grid.flat`."""

    def __init__(self, grid: np.ndarray, scope: Scope) -> None:
        self._scope, self._mesh = scope, Mesh(grid, _AXES)
        self._indices: np.ndarray = np.arange(grid.size).reshape(grid.shape)
        self._own = {
            device: index
            for index, device in enumerate(grid.flat)
            if device.process_index == jax.process_index()
        }
        self._bytes = _CPU_BYTES if grid[0, 0].platform == "cpu" else _BYTES[scope]
        rows = self._bytes // (4 * _ROW)
        self._input = jax.make_array_from_single_device_arrays(
            (grid.size * rows, _ROW),
            NamedSharding(self._mesh, P(_AXES)),
            [jax.device_put(np.tile(_row(i), (rows, 1)), device) for device, i in self._own.items()],
        )

    def exchange(self, pairs: Sequence[Pair]) -> list[Transfer]:
        """The two chips of each pair send to each other. Returns the pairs that this process is in."""
        partner = dict(pairs) | {second: first for first, second in pairs}
        seconds, is_correct = self._run(
            lambda x: jax.lax.ppermute(x, _AXES, list(partner.items())),
            {chip: _row(partner[chip]) for chip in self._own.values() if chip in partner},
        )
        own = [pair for pair in pairs if not set(pair).isdisjoint(self._own.values())]
        return [Transfer("exchange", self._scope, pair, self._bytes / seconds, is_correct) for pair in own]

    def all_reduce(self) -> list[Transfer]:
        """Times an all-reduce within each row of the grid, or for the network, down all columns at once."""
        groups = (self._indices if self._scope == "link" else self._indices.T).tolist()
        own = [group for group in groups if not set(group).isdisjoint(self._own.values())]
        expected: dict[int, np.ndarray] = {}
        for group in own:
            expected |= dict.fromkeys(group, np.sum([_row(chip) for chip in group], axis=0))
        seconds, is_correct = self._run(lambda x: jax.lax.psum(x, self._scope), expected, in_place=True)
        # What a chip sends in a ring, as the planner counts it. NCCL's tests call this the bus bandwidth.
        sent = 2 * (1 - 1 / len(groups[0])) * self._bytes
        chips = own[0] if self._scope == "link" else range(self._indices.size)
        return [Transfer("all-reduce", self._scope, tuple(chips), sent / seconds, is_correct)]

    def _run(
        self,
        collective: Callable[[jax.Array], jax.Array],
        expected: dict[int, np.ndarray],
        in_place: bool = False,
    ) -> tuple[float, bool]:
        """The best time of a call, and whether every row that a chip received equals its `expected` row."""
        # An all-reduce works in place, so XLA would first copy an input that is not donated.
        step = jax.jit(
            jax.shard_map(collective, mesh=self._mesh, in_specs=P(_AXES), out_specs=P(_AXES)),
            donate_argnums=(0,) if in_place else (),
        )
        x = step(self._input.copy()).block_until_ready()
        is_correct = all(
            (np.asarray(shard.data) == expected[self._own[shard.device]]).all()
            for shard in x.addressable_shards
            if self._own[shard.device] in expected
        )
        times = []
        for _ in range(_TRIALS):
            multihost_utils.sync_global_devices("trial")
            seconds, x = seconds_per_call(step, x)
            times.append(seconds)
        return min(times), is_correct


def _row(chip: int) -> np.ndarray:
    """The row that a chip sends. It holds small integers, so that sums are exact in any order."""
    return np.random.default_rng(chip).integers(1, 256, _ROW).astype(np.float32)
