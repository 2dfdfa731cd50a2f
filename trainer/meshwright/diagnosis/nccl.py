"""Reading from NCCL's own log how it connected the GPUs."""

import os
import re
import uuid
from pathlib import Path

from meshwright.diagnosis.figures import NcclLog

# As in "Channel 03/0 : 15[7] -> 6[6] [send] via NET/Socket/3". "Using network Socket" is no evidence, since
# NCCL prints that even if NVLink carries everything.
_CONNECTION = re.compile(r" via (NET/[^/\n]+|P2P|SHM)")
# The plugin for libfabric, as on AWS, has sockets of its own to fall back on.
_FABRIC_OVER_TCP = re.compile(r"NET/OFI Selected provider is (tcp|sockets)\b", re.IGNORECASE)
_CAUSE = re.compile(
    r"NET/IB : No device found|Failed to (?:open|load) libibverbs|NCCL_IB_DISABLE set by environment to 1"
    r"|NCCL_NET set by environment to Socket"
)


def log_variables() -> dict[str, str]:
    """Variables that send NCCL's log to one file for each worker. NCCL replaces `%p` with the pid."""
    path = f"/tmp/meshwright-nccl-{uuid.uuid4().hex}-%p.log"
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV", "NCCL_DEBUG_FILE": path}


def take_log(pattern: str) -> NcclLog:
    """Reads and removes this process's log. There is none if NCCL was never used."""
    path = Path(pattern.replace("%p", str(os.getpid())))
    if not path.is_file():
        return NcclLog()
    text = path.read_text(errors="replace")
    path.unlink()
    return parse_log(text)


def parse_log(text: str) -> NcclLog:
    transports = set(_CONNECTION.findall(text))
    if _FABRIC_OVER_TCP.search(text):
        transports = {f"{name}/tcp" if "Libfabric" in name or "OFI" in name else name for name in transports}
    return NcclLog(tuple(sorted(transports)), tuple(sorted(set(_CAUSE.findall(text)))))


def is_tcp(transport: str) -> bool:
    """Google's TCPX and FasTrak plugins move data straight between GPUs, so they do not count."""
    return transport == "NET/Socket" or transport.endswith("/tcp")
