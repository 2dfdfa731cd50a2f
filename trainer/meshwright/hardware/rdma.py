"""Whether NCCL is bound to use TCP between hosts, which it does with no warning."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

from meshwright.hardware.local import read_system_file


def tcp_notice(hosts: int, gpus: int, variables: Mapping[str, str], root: Path = Path("/")) -> str | None:
    """A warning if NCCL is certain to use TCP, and otherwise None. `gpus` is the total over all hosts."""
    fits_this_machine = hosts == 1 or gpus <= len(list(root.glob("dev/nvidia[0-9]*")))
    has_nvlink_between_hosts = any(root.glob("dev/nvidia-caps-imex-channels/*"))
    if fits_this_machine or has_nvlink_between_hosts or not (cause := _cause(variables, root)):
        return None
    return (
        f"The hosts will talk over TCP, since {cause}. That is many times slower than RDMA. "
        "`meshwright check --cluster` measures it, and later jobs are then planned for that rate."
    )


def _cause(variables: Mapping[str, str], root: Path) -> str | None:
    """NCCL tries a plugin, then InfiniBand verbs, and then sockets, unless NCCL_NET names one of them."""
    if network := variables.get("NCCL_NET"):
        return f"NCCL_NET is {network}" if network.lower() == "socket" else None
    if _may_have_plugin(variables, root):
        return None
    if variables.get("NCCL_IB_DISABLE") == "1":
        return "NCCL_IB_DISABLE is 1"
    if not any(root.glob("dev/infiniband/uverbs*")):
        return "the worker has no device in /dev/infiniband"
    if _is_missing("libibverbs.so") and _is_missing("libibverbs.so.1"):
        return "libibverbs is not installed"
    return None


def _may_have_plugin(variables: Mapping[str, str], root: Path) -> bool:
    if plugin := variables.get("NCCL_NET_PLUGIN"):
        return plugin.lower() != "none"
    own_settings = variables.get("NCCL_CONF_FILE") or f"{variables.get('HOME', '')}/.nccl.conf"
    is_configured = any(
        "NCCL_NET" in read_system_file(path) for path in (root / "etc/nccl.conf", Path(own_settings))
    )
    return is_configured or "NCCL_ENV_PLUGIN" in variables or not _is_missing("libnccl-net.so")


def _is_missing(library: str) -> bool:
    """It asks the loader, as NCCL does. A library that is there and fails to load is not missing."""
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error).startswith(f"{library}: cannot open shared object file")
    return False
