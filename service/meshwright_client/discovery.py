"""Finds a service, its token and its certificates. It avoids the job's schema, which is slow to import."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7450"
ADDRESS_FILE = "address"
TOKEN_FILE = "token"
VIEW_TOKEN_FILE = "view-token"
CA_FILE = "ca.pem"
IDENTITY_FILE = "identity.json"
"""The `name` and `certificate` of the service that runs on this home with TLS."""

_ADDRESS = re.compile(r"(?:(grpcs?)://)?((?:\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5}))", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    address: str
    """HOST:PORT."""
    token: str | None = field(repr=False)
    is_published: bool
    """Whether the address is from the home folder, where the next service may write another."""
    tls: bool
    authorities: bytes | None = None
    """PEM certificates to trust, in place of the public ones."""
    name: str | None = None
    """The name that the certificate must have, if that is not the address's."""


def find_endpoint(address: str | None, token: str | None, ca: str | os.PathLike[str] | None) -> Endpoint:
    named, published = address or os.environ.get("MESHWRIGHT_ADDRESS"), _read(ADDRESS_FILE)
    text = named or published or DEFAULT_ADDRESS
    if (match := _ADDRESS.fullmatch(text)) is None or int(match[3]) > 65535:
        where = "address" if address else "MESHWRIGHT_ADDRESS"
        raise input_error(f"{where}: expected HOST:PORT, such as {DEFAULT_ADDRESS}, got {text!r}.")
    scheme, target = match[1], match[2]
    where, ca = "ca" if ca else "MESHWRIGHT_CA", ca or os.environ.get("MESHWRIGHT_CA")
    is_own = target.replace("localhost:", "127.0.0.1:") == published.rpartition("/")[2]
    if scheme:
        tls = scheme == "grpcs"
    else:
        tls = published.startswith("grpcs:") if is_own else bool(ca) or not is_loopback(target)
    found = (target, find_token(token, target), bool(published and not named), tls)
    if not tls:
        return Endpoint(*found)
    if is_own and (identity := _read(IDENTITY_FILE)):
        values = json.loads(identity)
        return Endpoint(*found, values["certificate"].encode(), values["name"])
    if not ca and (_home() / CA_FILE).exists():
        where, ca = "MESHWRIGHT_HOME", _home() / CA_FILE
    return Endpoint(*found, _read_authorities(Path(ca), where) if ca else None)


def knows_a_service() -> bool:
    """Whether the environment or the home folder points to a service."""
    return any(
        (os.environ.get("MESHWRIGHT_ADDRESS"), os.environ.get("MESHWRIGHT_TOKEN"), _read(ADDRESS_FILE))
    )


def find_token(given: str | None, address: str) -> str | None:
    """The home folder's token goes only to this machine's own service."""
    if token := (given or os.environ.get("MESHWRIGHT_TOKEN", "")).strip():
        return check_token(token, "token" if given else "MESHWRIGHT_TOKEN")
    if (is_loopback(address) or address == _read(ADDRESS_FILE).rpartition("/")[2]) and (
        token := _read(TOKEN_FILE)
    ):
        return check_token(token, str(_home() / TOKEN_FILE))
    return None


def check_token(token: str, where: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", token):
        raise input_error(f"{where}: a token is up to 1024 printable ASCII characters, with no spaces.")
    return token


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def input_error(message: str) -> ValueError:
    from meshwright.spec import InputError

    return InputError(message)


def _read_authorities(path: Path, where: str) -> bytes:
    try:
        text = path.expanduser().read_bytes()
    except OSError as error:
        raise input_error(f"{where}: cannot read {path}: {error.strerror}.") from None
    if b"-----BEGIN CERTIFICATE-----" not in text:
        raise input_error(f"{where}: {path} holds no certificate in PEM format.")
    return text


def _home() -> Path:
    """The same as `meshwright.storage.home`, whose package loads the job's schema."""
    return Path(os.environ.get("MESHWRIGHT_HOME") or "~/.meshwright").expanduser().absolute()


def _read(name: str) -> str:
    try:
        return (_home() / name).read_text(errors="replace").strip()
    except OSError:
        return ""
