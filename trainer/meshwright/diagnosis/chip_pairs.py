"""Chooses the pairs of chips that exchange data, and their order, so that a slow pair points to one link."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright.hardware.links import Scope
from meshwright.spec import InputError

Pair = tuple[int, int]


def make_grid(devices: Sequence[Any], host_of_process: Sequence[int]) -> np.ndarray:
    """A row of devices for each host, or for each TPU slice."""
    rows = collections.defaultdict(list)
    for device in devices:
        is_tpu = device.platform == "tpu"
        row = getattr(device, "slice_index", 0) if is_tpu else host_of_process[device.process_index]
        rows[row].append(device)
    if len(sizes := sorted({len(row) for row in rows.values()})) > 1:
        raise InputError(f"Some machines have {sizes[0]} chips, and some {sizes[-1]}. Check each size alone.")
    return np.array([rows[key] for key in sorted(rows)])


def label_of(device: Any, visible_gpus: str | None) -> str:
    """A GPU is named as in CUDA_VISIBLE_DEVICES, since JAX numbers only those that it can see."""
    if device.platform == "tpu":
        core = f" core {device.core_on_chip}" if device.core_on_chip else ""  # A TPU7x chip is two devices.
        return f"TPU {tuple(device.coords)}{core}"
    number = device.local_hardware_id
    if device.platform == "cpu":
        return f"device {number}"
    return f"GPU {visible_gpus.split(',')[number].strip() if visible_gpus else number}"


def pairs_of(grid: np.ndarray, scope: Scope) -> list[Pair]:
    indices: np.ndarray = np.arange(grid.size).reshape(grid.shape)
    if scope == "network":
        return [pair for column in indices.T.tolist() for pair in _ring(column)]
    if grid[0, 0].platform == "tpu":
        slices = ({chip: tuple(grid.flat[chip].coords) for chip in row} for row in indices.tolist())
        return [pair for coordinates in slices for pair in _neighbours(coordinates)]
    return [pair for row in indices.tolist() for pair in _ring(row)]


def _ring(chips: Sequence[int]) -> list[Pair]:
    """Pairs the chips in a ring. With two partners each, a faulty chip can be told from one slow link."""
    pairs = zip(chips, [*chips[1:], *chips[:1]], strict=True)
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def _neighbours(coordinates: dict[int, tuple[int, ...]]) -> list[Pair]:
    """The pairs of a TPU slice that one link joins directly. Other pairs would measure shared paths."""
    chip_at = {place: chip for chip, place in coordinates.items()}
    pairs = []
    for chip, place in coordinates.items():
        for axis in range(len(place)):
            beside = (*place[:axis], place[axis] + 1, *place[axis + 1 :])
            if beside in chip_at:
                pairs.append((chip, chip_at[beside]))
    return pairs


def rounds(pairs: Sequence[Pair], host_of: Sequence[int]) -> list[list[Pair]]:
    """Groups pairs into rounds that run at once. A host has one pair a round, so it times that pair alone."""
    found: list[tuple[list[Pair], set[int]]] = []
    for pair in pairs:
        hosts = {host_of[chip] for chip in pair}
        free = next((each for each in found if hosts.isdisjoint(each[1])), None)
        if free is None:
            found.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(hosts)
    return [members for members, _ in found]
