"""What a check measures. Rates are for one chip and in one direction, as in the table of chips."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from meshwright.hardware import Platform
from meshwright.hardware.links import Scope


@dataclass(frozen=True)
class NcclLog:
    """What NCCL said of the connections that it made."""

    transports: tuple[str, ...] = ()
    """Such as `P2P`, `NET/IB` or `NET/Socket`."""
    causes: tuple[str, ...] = ()
    """NCCL's log lines on why it does not use RDMA."""


@dataclass(frozen=True)
class Host:
    """A machine with accelerators, or one process on CPU."""

    name: str
    machine: str
    """The id of its node under a service, and otherwise its host name."""
    nccl: NcclLog = NcclLog()


@dataclass(frozen=True)
class ChipFigures:
    host: int
    """An index into `Figures.hosts`."""
    label: str
    """What its host calls it, such as `GPU 3`."""
    kind: str
    flops: float
    memory_bandwidth: float
    is_correct: bool = True
    """Whether its matrix product matched NumPy's."""
    memory_bytes: int | None = None
    compute_capability: float = 0.0


@dataclass(frozen=True)
class KernelResult:
    """One outcome of one kernel, with the chips that had it."""

    name: str
    ok: bool
    detail: str
    chips: tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """An exchange between two chips, or an all-reduce among several."""

    kind: Literal["exchange", "all-reduce"]
    scope: Scope
    chips: tuple[int, ...]
    """Indices into `Figures.chips`."""
    bandwidth: float
    is_correct: bool = True


@dataclass(frozen=True)
class Figures:
    platform: Platform
    hosts: tuple[Host, ...]
    chips: tuple[ChipFigures, ...]
    kernels: tuple[KernelResult, ...]
    transfers: tuple[Transfer, ...]
    efficiency: float
    """The share of peak rates that the planner assumes. It is here since the service cannot import that."""

    @staticmethod
    def of(document: Any) -> "Figures":
        return TypeAdapter(Figures).validate_python(document)

    def chip_name(self, index: int) -> str:
        chip = self.chips[index]
        return f"{chip.label} of {self.hosts[chip.host].name}"

    def transfers_of(self, kind: str, scope: Scope) -> list[Transfer]:
        return [each for each in self.transfers if (each.kind, each.scope) == (kind, scope)]
