"""The script that a check runs on every host."""

import dataclasses
import faulthandler
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from pydantic import TypeAdapter

from meshwright.diagnosis import nccl
from meshwright.diagnosis.chip_pairs import label_of, make_grid, pairs_of, rounds
from meshwright.diagnosis.chip_rates import memory_rate, product_rate
from meshwright.diagnosis.collective_rates import Collectives
from meshwright.diagnosis.figures import ChipFigures, Figures, Host, KernelResult, NcclLog, Transfer
from meshwright.diagnosis.job import STAGE_PREFIX, STAGE_SECONDS
from meshwright.hardware.links import SCOPES
from meshwright.hardware.local import read_system_file
from meshwright.hardware.pool import pool_fraction
from meshwright.launch.assignment import NODE_VARIABLE
from meshwright.ops.target import compute_capability_of
from meshwright.ops.verification import verify_usual_kernels
from meshwright.planner.cost.estimate import EFFICIENCY

_Item = TypeVar("_Item")


def measure(nccl_log: str = "") -> Figures:
    try:
        with jax.set_mesh(None):  # The job's mesh would forbid work on one device.
            return _measure(nccl_log)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _measure(nccl_log: str) -> Figures:
    _begin("that the hosts reach each other")
    hosts, host_of_process = _find_hosts()
    grid = make_grid(jax.devices(), host_of_process)
    host_of = [host_of_process[device.process_index] for device in grid.flat]
    own_chips, own_kernels = [], []
    for index, device in enumerate(grid.flat):
        if device.process_index == jax.process_index():
            label = label_of(device, os.environ.get("CUDA_VISIBLE_DEVICES"))
            _begin(f"the kernels, products and memory of {label}")
            own_kernels += _verify(device, index)
            own_chips.append((index, _measure_chip(device, host_of[index], label)))
    _begin("that the other hosts have measured their chips")
    chips = tuple(chip for _, chip in sorted(_gather(tuple[int, ChipFigures], own_chips)))
    kernels = _merge_kernels(_gather(KernelResult, own_kernels))
    transfers = _merge_transfers(_gather(Transfer, list(_measure_links(grid, host_of))))
    logs = _gather(tuple[int, NcclLog], [(host_of_process[jax.process_index()], nccl.take_log(nccl_log))])
    hosts = [_with_logs(host, [log for at, log in logs if at == index]) for index, host in enumerate(hosts)]
    return Figures(grid[0, 0].platform, tuple(hosts), chips, kernels, transfers, EFFICIENCY)


def _begin(stage: str) -> None:
    """Announces a stage and sets its deadline. A dead link or chip hangs, and scripts have no deadline."""
    if jax.process_index() == 0:
        print(f"{STAGE_PREFIX}{stage}.", flush=True)
    faulthandler.dump_traceback_later(STAGE_SECONDS, exit=True)


def _find_hosts() -> tuple[list[Host], list[int]]:
    """The hosts, and the host index of each process. Slurm may start one process for each GPU."""
    name = socket.gethostname()
    found = _gather(Host, [Host(name, os.environ.get(NODE_VARIABLE, name))])
    if jax.default_backend() == "cpu":
        return found, list(range(len(found)))
    hosts = list(dict.fromkeys(found))
    return hosts, [hosts.index(host) for host in found]


def _verify(device: jax.Device, index: int) -> list[KernelResult]:
    try:
        verdicts = verify_usual_kernels(device)
    except jax.errors.JaxRuntimeError as error:
        return [KernelResult("launch", False, f"XLA said: {str(error).splitlines()[0][:300]}", (index,))]
    return [KernelResult(each.name, each.ok, each.detail, (index,)) for each in verdicts]


def _measure_chip(device: jax.Device, host: int, label: str) -> ChipFigures:
    flops, is_correct = product_rate(device)
    kind, memory = device.device_kind, None
    if device.platform == "gpu" and (pool := (device.memory_stats() or {}).get("bytes_limit")):
        memory = round(pool / pool_fraction(os.environ))
    elif device.platform == "cpu":  # The kind names the model, so that only like CPUs are compared.
        models = re.findall(r"^model name\s*: (.*)", read_system_file(Path("/proc/cpuinfo")), re.MULTILINE)
        kind = f"{os.cpu_count()} cores of {models[0] if models else 'a CPU'}"
    return ChipFigures(
        host, label, kind, flops, memory_rate(device), is_correct, memory, compute_capability_of(device)
    )


def _measure_links(grid: np.ndarray, host_of: Sequence[int]) -> Iterator[Transfer]:
    for scope in SCOPES:
        if not (planned := rounds(pairs_of(grid, scope), host_of)):
            continue
        where = "between hosts" if scope == "network" else "between chips"
        collectives = Collectives(grid, scope)
        for number, pairs in enumerate(planned, 1):
            _begin(f"the links {where}, round {number} of {len(planned)}")
            yield from collectives.exchange(pairs)
        _begin(f"the all-reduce {where}")
        yield from collectives.all_reduce()


def _gather(kind: type[_Item], own: list[_Item]) -> list[_Item]:
    """Every process's items, in the order of the processes."""
    adapter = TypeAdapter(list[kind])  # type: ignore[valid-type]
    packed = np.frombuffer(adapter.dump_json(own), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(packed.size)).max())
    rows = multihost_utils.process_allgather(np.pad(packed, (0, longest - packed.size)))
    return [item for row in rows for item in adapter.validate_json(row.tobytes().rstrip(b"\0"))]


def _merge_kernels(results: list[KernelResult]) -> tuple[KernelResult, ...]:
    """Merges the results with the same outcome under the first one's text, to keep the job's result small."""
    merged: dict[tuple[str, bool], KernelResult] = {}
    for result in results:
        first = merged.get((result.name, result.ok), dataclasses.replace(result, chips=()))
        merged[result.name, result.ok] = dataclasses.replace(first, chips=first.chips + result.chips)
    return tuple(merged.values())


def _merge_transfers(transfers: list[Transfer]) -> tuple[Transfer, ...]:
    """Merges the timings that a transfer's processes took separately. The slowest counts."""
    merged: dict[tuple[object, ...], Transfer] = {}
    for new in transfers:
        old = merged.get(key := (new.kind, new.scope, new.chips), new)
        bandwidth, is_correct = min(old.bandwidth, new.bandwidth), old.is_correct and new.is_correct
        merged[key] = dataclasses.replace(new, bandwidth=bandwidth, is_correct=is_correct)
    return tuple(merged.values())


def _with_logs(host: Host, logs: list[NcclLog]) -> Host:
    transports = sorted({transport for log in logs for transport in log.transports})
    causes = sorted({cause for log in logs for cause in log.causes})
    return dataclasses.replace(host, nccl=NcclLog(tuple(transports), tuple(causes)))
