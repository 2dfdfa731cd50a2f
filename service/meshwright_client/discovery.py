"""Finding a service and its token, without loading the job's schema, which quick commands do not need."""

import ipaddress
import os
import re
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7450"
ADDRESS_FILE = "address"
TOKEN_FILE = "token"


def find_address(given: str | None) -> str:
    address = given or os.environ.get("MESHWRIGHT_ADDRESS") or _read(ADDRESS_FILE) or DEFAULT_ADDRESS
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address, re.ASCII)
    if match is None or int(match[2]) > 65535:
        where = "address" if given else "MESHWRIGHT_ADDRESS"
        raise input_error(f"{where}: expected HOST:PORT, such as {DEFAULT_ADDRESS}, got {address!r}.")
    return address


def find_token(given: str | None, address: str) -> str | None:
    """The home folder's token goes only to this machine's own service."""
    if token := (given or os.environ.get("MESHWRIGHT_TOKEN", "")).strip():
        return check_token(token, "token" if given else "MESHWRIGHT_TOKEN")
    if (is_loopback(address) or address == _read(ADDRESS_FILE)) and (token := _read(TOKEN_FILE)):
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


def _home() -> Path:
    """The same as `meshwright.storage.home`, whose package loads the job's schema."""
    return Path(os.environ.get("MESHWRIGHT_HOME") or "~/.meshwright").expanduser().absolute()


def _read(name: str) -> str:
    try:
        return (_home() / name).read_text(errors="replace").strip()
    except OSError:
        return ""
