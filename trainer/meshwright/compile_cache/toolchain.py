"""What shapes a compiled program on this host, beyond what JAX's key covers."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import re
import zlib
from pathlib import Path

from jax._src import lib

from meshwright.hardware import Platform
from meshwright.hardware.local import read_system_file
from meshwright.hardware.pool import POOL_VARIABLES

FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")

_PROCESSOR = Path("/proc/cpuinfo")
_DRIVER = Path("/proc/driver/nvidia/version")
_PACKAGES = {"gpu": re.compile(r"jax.cuda|nvidia.", re.IGNORECASE), "tpu": re.compile(r"libtpu")}
# These ask the libraries that are loaded, which need not be those that pip installed.
_CUDA_QUERIES = (
    "cuda_driver_get_version",
    "cuda_runtime_get_version",
    "cudnn_get_version",
    "cublas_get_version",
)
# XLA schedules a program for the size of its pool, and tunes products as cuBLAS would run them.
_GPU_VARIABLES = (*POOL_VARIABLES, "NVIDIA_TF32_OVERRIDE")


@functools.cache
def toolchain_tag(platform: Platform) -> str:
    """The suffix of entries' names, such as `-1a2b3c4d`. Open the devices first, to load their libraries."""
    description = describe_toolchain(platform)
    return f"-{zlib.crc32(description.encode()):08x}" if description else ""


def describe_toolchain(platform: Platform) -> str:
    if platform == "cpu":  # Hosts that share a folder may differ in their instructions.
        found = re.search(r"^(?:flags|Features)\s*:(.*)", read_system_file(_PROCESSOR), re.MULTILINE)
        return found[1] if found else ""
    packages = {
        f"{package.name}=={package.version}"
        for package in importlib.metadata.distributions()
        if _PACKAGES[platform].match(package.name or "")
    }
    return " ".join([*sorted(packages), *(_cuda() if platform == "gpu" else ())])


def _cuda() -> list[str]:
    # The rest of the file says when and where the module was built, which differs from host to host.
    driver = re.search(r"\s(\d+(?:\.\d+)+)\s", read_system_file(_DRIVER))
    facts = {"driver": driver and driver[1], "nccl": _nccl_version()}
    if lib.cuda_versions:
        for query in _CUDA_QUERIES:
            with contextlib.suppress(RuntimeError):  # The library is missing, so no program uses it.
                facts[query] = getattr(lib.cuda_versions, query)()
    facts |= {name: os.environ.get(name) for name in _GPU_VARIABLES}
    return [f"{name}={value}" for name, value in facts.items()]


def _nccl_version() -> int:
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value
