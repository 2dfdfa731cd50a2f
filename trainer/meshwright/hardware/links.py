"""Links that `meshwright check` measured on a cluster, and which of them hold for a job."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from meshwright.hardware.chips import Chip, Platform

Scope = Literal["link", "network"]
"""`link` is within a host or a TPU slice, and `network` is between those."""

SCOPES: tuple[Scope, ...] = ("link", "network")


@dataclass(frozen=True)
class MeasuredLink:
    """One rate of one kind of node."""

    platform: Platform
    device_kind: str
    """JAX's name for the chips."""
    devices_per_host: int
    scope: Scope
    bytes_per_second: float
    """What one chip was seen to send. The table of chips has peaks, which are never reached."""
    measured_at: str
    """In UTC, such as `2026-03-01T09:30:00Z`."""
    check: str
    """The id of the job that measured it."""
    hosts: int
    over_tcp: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    """The `environment.variables` that the user gave the check."""


def scope_name(platform: str, scope: str) -> str:
    return f"{'within' if scope == 'link' else 'between'} {'slices' if platform == 'tpu' else 'hosts'}"


def links_for(
    measured: Iterable[MeasuredLink],
    chip: Chip,
    devices: int,
    devices_per_host: int,
    variables: Mapping[str, str],
) -> dict[Scope, MeasuredLink]:
    """The measured links that apply to a job with this chip, size, host size and `environment.variables`.

    A check with variables holds only for jobs that set the same ones, and for those it comes first. Next come
    the nodes nearest in size. If the job could still get several kinds of chip, the slowest counts.
    """
    suitable = [
        link
        for link in measured
        if link.platform == chip.platform
        and chip.describes(link.device_kind)
        and link.devices_per_host >= devices_per_host
        and link.variables.items() <= variables.items()
        and (link.scope == "link" or _is_same_network(link, chip, devices))
    ]
    suitable.sort(
        key=lambda link: (-len(link.variables), link.devices_per_host, link.bytes_per_second, link.check)
    )
    return {link.scope: link for link in reversed(suitable)}


def _is_same_network(link: MeasuredLink, chip: Chip, devices: int) -> bool:
    """Within a GB200 rack the hosts talk over NVLink, which says nothing about the network between racks."""
    return (link.hosts * link.devices_per_host <= chip.link_domain) == (devices <= chip.link_domain)
