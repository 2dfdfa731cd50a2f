"""Each peer's own environment, installed when it is first asked for."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from meshwright.hardware import local_platform

_ROOT = Path(__file__).parent.parent
_MAXTEXT = "maxtext==0.2.7"

not_installed: list[str] = []


def compilers() -> list[str]:
    """JAX's extras for the accelerators' compilers that we have."""
    return [
        name
        for name, module in (("tpu", "libtpu"), ("cuda13", "jax_plugins"))
        if importlib.util.find_spec(module)
    ]


@functools.cache
def python_of(peer: str) -> str | None:
    """None if it does not install. `BENCH_TORCH_PYTHON` and its like name a Python that has it already."""
    if given := os.environ.get(f"BENCH_{peer.upper()}_PYTHON"):
        return given
    folder, packages = _ROOT / f".venv-bench-{peer}", _packages(peer)
    python, installed = str(folder / "bin" / "python"), folder / "installed.txt"
    if not installed.exists() or installed.read_text().splitlines() != packages:
        print(f"Installing {peer} into {folder.name}.", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        try:
            _install(python, packages)
        except subprocess.CalledProcessError:
            not_installed.append(peer)
            return None
        installed.write_text("\n".join(packages))
    return python


def _install(python: str, packages: list[str]) -> None:
    """MaxText lists its needs only with the TPU compiler among them, which the other parts do without."""
    pip = [python, "-m", "pip", "install", "--quiet"]
    if packages[0] == _MAXTEXT:
        subprocess.run([*pip, "--no-deps", _MAXTEXT], check=True)
        listing = "import importlib.metadata as m; print(*m.requires('maxtext'), sep='\\n')"
        lines = subprocess.run([python, "-c", listing], check=True, capture_output=True, text=True).stdout
        needs = re.findall(r"""^(?!libtpu)(.*); extra == ['"]tpu['"]$""", lines, re.MULTILINE)
        packages = [*needs, *packages[1:]]
    subprocess.run([*pip, *packages], check=True, cwd=_ROOT)


def _packages(peer: str) -> list[str]:
    """The peers that run on JAX get the version that we run on."""
    extra = {"cpu": "", "gpu": "[cuda13]", "tpu": "[tpu]"}[local_platform()]
    jax, optax = (importlib.metadata.version(name) for name in ("jax", "optax"))
    return {
        "torch": ["torch==2.13.0", "numpy"],
        "trl": ["--constraint=tests/peers/constraints.txt", "--editable=.[peers]"],
        "jax": [f"jax{extra}=={jax}", f"optax=={optax}"],
        "maxtext": [_MAXTEXT, f"jax=={jax}", *(f"jax[{name}]" for name in compilers())],
        "ray": ["--constraint=constraints.txt", "--editable=.", "ray[train,tune]"],
    }[peer]
