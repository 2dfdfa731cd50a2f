"""Which of a check's rates a service may plan later jobs with.

Uniformly slow links, as over TCP, fail the check but are kept, since the planner most needs to know of
them. If only some links are slow, their rates are dropped: a fault or other traffic caused those.
"""

import statistics

from meshwright.diagnosis.figures import Figures, Transfer
from meshwright.diagnosis.nccl import is_tcp
from meshwright.diagnosis.verdicts import OF_PEER_LINKS, usual_rate
from meshwright.hardware.links import SCOPES, MeasuredLink, Scope, scope_name

# Sockets share the hosts' processors, so healthy pairs differ far more than they do with RDMA.
_OF_PEERS_OVER_TCP = 0.25


class _Unsound(Exception):
    """Its text says why a rate is not kept."""


def links_to_keep(
    figures: Figures, check: str, measured_at: str, variables: dict[str, str]
) -> tuple[list[MeasuredLink], list[str]]:
    """The rates to plan with, and a sentence for each measured rate that is not kept."""
    if len(kinds := sorted({chip.kind for chip in figures.chips})) > 1:
        return [], [f"No links are kept, since the chips differ ({', '.join(kinds)})."]
    links, notes = [], []
    for scope in SCOPES:
        if not figures.transfers_of("all-reduce", scope):
            continue
        try:
            over_tcp = scope == "network" and _is_over_tcp(figures)
            rate = _rate(figures, scope, _OF_PEERS_OVER_TCP if over_tcp else OF_PEER_LINKS)
        except _Unsound as why:
            notes.append(f"The rate {scope_name(figures.platform, scope)} is not kept, since {why}.")
            continue
        links.append(
            MeasuredLink(
                platform=figures.platform,
                device_kind=kinds[0],
                devices_per_host=len(figures.chips) // len(figures.hosts),
                scope=scope,
                bytes_per_second=float(f"{rate:.3g}"),
                measured_at=measured_at,
                check=check,
                hosts=len(figures.hosts),
                over_tcp=over_tcp,
                variables=variables,
            )
        )
    return links, notes


def _is_over_tcp(figures: Figures) -> bool:
    answers = {any(map(is_tcp, host.nccl.transports)) for host in figures.hosts if host.nccl.transports}
    if len(answers) > 1:
        raise _Unsound("only some hosts talk over TCP")
    return True in answers


def _rate(figures: Figures, scope: Scope, least_share: float) -> float:
    """The median over the hosts or slices that have no slow pair. The network's all-reduce spans them all."""
    pairs, sums = figures.transfers_of("exchange", scope), figures.transfers_of("all-reduce", scope)
    if not all(transfer.is_correct for transfer in (*pairs, *sums)):
        raise _Unsound("wrong values arrived")
    slow_chips = {chip for pair in _slow(pairs, least_share) for chip in pair.chips}
    # A TPU's figure is for one link, and a GPU's for all of its links.
    counted = pairs if (figures.platform, scope) == ("tpu", "link") else sums
    slow = _slow(counted, least_share)
    rates = [each.bandwidth for each in counted if slow_chips.isdisjoint(each.chips) and each not in slow]
    if not rates:
        raise _Unsound("some links are slower than their peers, by a fault or by other traffic")
    return statistics.median(rates)


def _slow(transfers: list[Transfer], least_share: float) -> set[Transfer]:
    least = least_share * usual_rate([each.bandwidth for each in transfers])
    return {each for each in transfers if each.bandwidth < least}
