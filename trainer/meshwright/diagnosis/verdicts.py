"""Judges a check's figures. Nothing here measures, so tests can make the figures up."""

import collections
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from meshwright.diagnosis.figures import Figures, Transfer
from meshwright.diagnosis.nccl import is_tcp
from meshwright.hardware import Chip, chip_of_device_kind
from meshwright.hardware.links import SCOPES, Scope, scope_name

# A rate counts as slow below this share of its peers' rate, or of the table's peak.
_OF_PEER_CHIPS = 0.85
OF_PEER_LINKS = 0.7
_OF_PEER_CPUS = 0.5
_OF_PEAK = 0.5

_MOST_NAMED = 8
_UNITS = {"TFLOP/s": 1e12, "GB/s": 1e9}
_OTHER_HARDWARE = (
    "If the hardware is meant to be so, as with PCIe cards or a slower network, save it with --save NAME, "
    "and use resources.accelerator=NAME."
)
_TCP_REMEDY = (
    "For RDMA a worker needs libibverbs, a device in /dev/infiniband and no limit on locked memory "
    "(ulimit -l), or else its cloud's NCCL plugin. NCCL_IB_DISABLE and NCCL_NET must not turn it off."
)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    suspects: tuple[str, ...] = ()
    """The chips, links or hosts that are at fault."""
    rates: dict[str, float] = field(default_factory=dict)
    """FLOP/s or bytes a second, for each thing that was measured."""


@dataclass(frozen=True)
class _Rate:
    name: str
    value: float
    is_correct: bool
    peers: Hashable
    """It is compared with the rates that have the same value here."""
    peak: float | None


def judge(figures: Figures, asked: Chip | None = None) -> list[Check]:
    """`asked` is the chip that the job ran as. There is no check for a kind of link that is not there."""
    checks = [*_kernels(figures), *_chips(figures, asked)]
    for scope in SCOPES:
        where = scope_name(figures.platform, scope)
        if figures.transfers_of("exchange", scope):
            checks.append(_exchanges(figures, scope, f"links {where}"))
            checks.append(_all_reduces(figures, scope, f"all-reduce {where}", asked))
    if figures.platform == "gpu" and len(figures.hosts) > 1:
        checks.append(_transport(figures))
    return checks


def _reference_chip(figures: Figures, kind: str, asked: Chip | None) -> Chip:
    """The user's own chip, or else the table's closest entry, such as a100-80gb for a job on a100."""
    if asked and asked.variant_of:
        return asked
    return chip_of_device_kind(figures.platform, kind) or Chip(kind, figures.platform)


def name_some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return "; ".join(names[:_MOST_NAMED]) + more


def _kernels(figures: Figures) -> Iterator[Check]:
    for name in dict.fromkeys(result.name for result in figures.kernels):
        worst = min((result for result in figures.kernels if result.name == name), key=lambda each: each.ok)
        if worst.ok:
            yield Check(f"kernel {name}", True, worst.detail)
        else:
            suspects = tuple(map(figures.chip_name, worst.chips))
            yield Check(
                f"kernel {name}", False, f"It fails on {name_some(suspects)}. {worst.detail}", suspects
            )


def _chips(figures: Figures, asked: Chip | None) -> Iterator[Check]:
    products, memory = [], []
    for index, chip in enumerate(figures.chips):
        name, table = figures.chip_name(index), _reference_chip(figures, chip.kind, asked)
        products.append(_Rate(name, chip.flops, chip.is_correct, chip.kind, table.peak_flops))
        memory.append(_Rate(name, chip.memory_bandwidth, True, chip.kind, table.memory_bandwidth))
    share = _least_share(figures, _OF_PEER_CHIPS)
    yield _compare("products", products, "TFLOP/s", share)
    yield _compare("memory", memory, "GB/s", share)


def _exchanges(figures: Figures, scope: Scope, name: str) -> Check:
    """Judges each pair against its peers, and not against the peak, since one pair need not fill a link."""
    transfers = figures.transfers_of("exchange", scope)
    names = {each: " to ".join(map(figures.chip_name, each.chips)) for each in transfers}
    rates = [_rate(figures, each, names[each], None) for each in transfers]
    check = _compare(name, rates, "GB/s", _least_share(figures, OF_PEER_LINKS))
    bad = [each for each in transfers if names[each] in check.suspects]
    if not (shared := _shared_ends(figures, transfers, bad)):
        return check
    others = [names[each] for each in bad if shared.keys().isdisjoint(each.chips)]
    culprits = tuple(dict.fromkeys(shared.values()))
    detail = f"Every link of {name_some(culprits)} is bad. {check.detail}"
    return Check(name, False, detail, (*culprits, *others), check.rates)


def _shared_ends(figures: Figures, transfers: list[Transfer], bad: list[Transfer]) -> dict[int, str]:
    """For each chip that explains several bad links, the name of that chip or of its whole host."""
    by_chip, by_host = collections.defaultdict(set), collections.defaultdict(set)
    for transfer in transfers:
        for chip in transfer.chips:
            by_chip[chip].add(transfer)
            by_host[figures.chips[chip].host].add(transfer)
    found, bad_links = {}, set(bad)
    for chip, links in by_chip.items():
        host = figures.chips[chip].host
        if len(links) > 1 and by_host[host] <= bad_links:
            found[chip] = figures.hosts[host].name
    unexplained = {link for link in bad if found.keys().isdisjoint(link.chips)}
    for chip, links in by_chip.items():
        if links <= bad_links and len(links & unexplained) > 1:
            found[chip] = figures.chip_name(chip)
    return found


def _all_reduces(figures: Figures, scope: Scope, name: str, asked: Chip | None) -> Check:
    rates = []
    for transfer in figures.transfers_of("all-reduce", scope):
        table = _reference_chip(figures, figures.chips[transfer.chips[0]].kind, asked)
        peak = table.link_bandwidth if scope == "link" else table.network_bandwidth
        first = figures.hosts[figures.chips[transfer.chips[0]].host].name
        where = f"the slice of {first}" if figures.platform == "tpu" else first
        rates.append(_rate(figures, transfer, where if scope == "link" else "all hosts", peak))
    return _compare(name, rates, "GB/s", _least_share(figures, OF_PEER_LINKS))


def _transport(figures: Figures) -> Check:
    over_tcp = [host for host in figures.hosts if any(map(is_tcp, host.nccl.transports))]
    if over_tcp:
        names = tuple(host.name for host in over_tcp)
        causes = sorted({cause for host in over_tcp for cause in host.nccl.causes})
        said = f" NCCL said: {'; '.join(causes)}." if causes else ""
        return Check(
            "transport", False, f"Hosts talk over TCP: {name_some(names)}.{said} {_TCP_REMEDY}", names
        )
    if silent := tuple(host.name for host in figures.hosts if not host.nccl.transports):
        detail = f"NCCL logged no connection on {name_some(silent)}, so the transport is not known."
        return Check("transport", False, f"{detail} Its log goes to /tmp, which must be writable.", silent)
    used = sorted({transport for host in figures.hosts for transport in host.nccl.transports})
    return Check("transport", True, f"NCCL uses {', '.join(used)}.")


def _rate(figures: Figures, transfer: Transfer, name: str, peak: float | None) -> _Rate:
    kinds = frozenset(figures.chips[chip].kind for chip in transfer.chips)
    return _Rate(name, transfer.bandwidth, transfer.is_correct, kinds, peak)


def _least_share(figures: Figures, on_accelerators: float) -> float:
    """The share of its peers' rate that a device must reach. CPU devices that share a machine need none."""
    if figures.platform != "cpu":
        return on_accelerators
    return _OF_PEER_CPUS if len({host.machine for host in figures.hosts}) == len(figures.chips) else 0.0


def usual_rate(values: Sequence[float]) -> float:
    """The upper quartile, since with few peers the slow ones would pull a median down to themselves."""
    return sorted(values)[math.ceil(0.75 * (len(values) - 1))]


def _compare(name: str, rates: list[_Rate], unit: str, least_share: float) -> Check:
    def shown(value: float) -> str:
        scaled = value / _UNITS[unit]
        return f"{scaled:,.0f} {unit}" if scaled >= 100 else f"{scaled:.3g} {unit}"

    groups = collections.defaultdict(list)
    for rate in rates:
        groups[rate.peers].append(rate.value)
    usual = {key: usual_rate(values) for key, values in groups.items()}
    faults, advice = {}, ""
    for rate in rates:
        if not rate.is_correct:
            faults[rate.name] = "gave wrong values"
        elif rate.value < least_share * usual[rate.peers]:
            faults[rate.name] = (
                f"is slow: {shown(rate.value)}, where its peers reach {shown(usual[rate.peers])}"
            )
        elif rate.peak and rate.value < _OF_PEAK * rate.peak:
            faults[rate.name] = f"is slow: {shown(rate.value)}, of a peak of {shown(rate.peak)}"
            advice = f" {_OTHER_HARDWARE}"
    values = [rate.value for rate in rates]
    if faults:
        detail = f"{name_some([f'{where} {what}' for where, what in faults.items()])}.{advice}"
    elif len(values) == 1:
        detail = f"{shown(values[0])}."
    else:
        detail = (
            f"{shown(statistics.median(values))}, and {shown(min(values))} on the slowest of {len(values)}."
        )
    return Check(name, not faults, detail, tuple(faults), {rate.name: rate.value for rate in rates})
