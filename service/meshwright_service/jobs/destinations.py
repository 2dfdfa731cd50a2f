"""Where a job's trackers and webhook may send, and with which secret.

This is checked when a job is submitted or resumed, and again before anything is sent.
"""

import functools
import importlib.util
import os
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

from meshwright.spec import InputError, JobSpec
from meshwright.spec.tracking import NotifySpec, Outlet, WandbSpec, host_of
from meshwright_service.jobs.admission import missing_secret
from meshwright_service.jobs.errors import Denied
from meshwright_service.jobs.permissions import check_grant
from meshwright_service.store import User


@dataclass(frozen=True)
class Destination:
    url: str = field(default="", repr=False)
    """It is empty for W&B's offline files."""
    secret: str = field(default="", repr=False)
    """The value of the secret that the section names."""


def allowed_hosts(given: Iterable[str]) -> frozenset[str]:
    """Reads `--allow-host`. Each value may hold several hosts, with commas between them."""
    hosts = set()
    for host in (host for text in given for host in text.replace(",", " ").split()):
        try:
            if "/" in host or "?" in host:
                raise ValueError
            hosts |= {host_of(f"{scheme}://{host}") for scheme in ("http", "https")}
        except ValueError:
            # The value is not quoted: it may be a webhook's whole URL.
            raise InputError(
                "--allow-host: expected HOST or HOST:PORT, such as hooks.slack.com or mlflow.lab:5000, "
                "with no scheme, path or wildcard."
            ) from None
    return frozenset(hosts)


def hosts_of(spec: JobSpec, owner: User) -> frozenset[str]:
    """The hosts that a job needs to be allowed. It raises all the other errors of `destination_of`."""
    urls = (_unchecked(key, outlet, owner).url for key, outlet in outlets_of(spec))
    return frozenset(host_of(url) for url in urls if url)


def outlets_of(spec: JobSpec) -> Iterator[tuple[str, Outlet]]:
    """Each section that sends something out, with its key."""
    yield from ((f"tracking.{name}", outlet) for name, outlet in spec.tracking or () if outlet)
    if spec.notify:
        yield "notify", spec.notify


def destination_of(key: str, outlet: Outlet, owner: User, hosts: Set[str]) -> Destination:
    destination = _unchecked(key, outlet, owner)
    if destination.url and (host := host_of(destination.url)) not in hosts:
        raise Denied(
            f"{key}.{'url' if outlet.url else 'secret'}: the service may not send to {host}. "
            f"An admin can allow that with `meshwright serve --allow-host {host}`."
        )
    return destination


def _unchecked(key: str, outlet: Outlet, owner: User) -> Destination:
    if not isinstance(outlet, NotifySpec) and not _is_installed(extra := key.removeprefix("tracking.")):
        raise InputError(f"{key}: the service lacks this library. Install Meshwright there with [{extra}].")
    if isinstance(outlet, WandbSpec) and outlet.offline:
        return Destination()
    secret = _secret(key, outlet.secret, owner) if outlet.secret else ""
    if outlet.url:
        return Destination(outlet.url, secret)
    try:
        host_of(secret)
    except ValueError:
        raise InputError(
            f"{key}.secret: {outlet.secret} must hold a URL such as https://HOST/PATH."
        ) from None
    return Destination(secret, secret)


def _secret(key: str, name: str, owner: User) -> str:
    check_grant(owner, f"{key}.secret", name)
    if not (value := os.environ.get(name, "").strip()):
        raise missing_secret(f"{key}.secret", name)
    return value


@functools.cache
def _is_installed(library: str) -> bool:
    # A folder of W&B's files in the working directory looks like a package, but has no origin.
    return bool((found := importlib.util.find_spec(library)) and found.origin)
