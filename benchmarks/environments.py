"""Each peer's own environment, installed when it is first asked for."""

import functools
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from meshwright.hardware import local_platform

_ROOT = Path(__file__).parent.parent

not_installed: list[str] = []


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
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], cwd=_ROOT).returncode:
            not_installed.append(peer)
            return None
        installed.write_text("\n".join(packages))
    return python


def _packages(peer: str) -> list[str]:
    """The peers that run on JAX get the version that we run on."""
    extra = {"cpu": "", "gpu": "[cuda13]", "tpu": "[tpu]"}[local_platform()]
    jax, optax = (importlib.metadata.version(name) for name in ("jax", "optax"))
    return {
        "torch": ["torch==2.13.0", "numpy"],
        "jax": [f"jax{extra}=={jax}", f"optax=={optax}"],
        "maxtext": ["maxtext[tpu]==0.2.7", f"jax[tpu]=={jax}"],
        "ray": ["--constraint=constraints.txt", "--editable=.", "ray[train]"],
    }[peer]
