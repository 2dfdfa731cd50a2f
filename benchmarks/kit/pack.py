"""Packs the kit for an offline GPU machine into one file that Python runs. See docs/guides/gpu-kit.md."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

from benchmarks.kit.launcher import PYTHON

MOST_BYTES = 50 * 2**20

_ROOT = Path(__file__).parents[2]
_FOLDERS = ("trainer", "benchmarks", "tests", "examples")
_FILES = ("pyproject.toml", "LICENSE")
# pip matches each of these exactly. The newest is the glibc that PyTorch's own wheels need.
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29)))


def copy_source(folder: Path) -> None:
    for name in _FOLDERS:
        shutil.copytree(_ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _FILES:
        shutil.copy(_ROOT / name, folder)
    shutil.copy(Path(__file__).with_name("launcher.py"), folder / "__main__.py")


def fetch_packages(folder: Path) -> None:
    """Unpacked, so that the other machine needs no pip."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={PYTHON}"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    command += [f"--requirement={Path(__file__).with_name('packages.txt')}"]
    subprocess.run([*command, f"--constraint={_ROOT / 'constraints.txt'}", f"--target={folder}"], check=True)


def archive(folder: Path, kit: Path, most_bytes: int = MOST_BYTES) -> None:
    kit.parent.mkdir(parents=True, exist_ok=True)
    zipapp.create_archive(folder, kit, compressed=True)
    if (size := kit.stat().st_size) >= most_bytes:
        kit.unlink()
        sys.exit(
            f"The kit takes {size / 2**20:.1f} MiB, and must be under {most_bytes / 2**20:g}. "
            f"Look for large files in {', '.join(_FOLDERS)} and benchmarks/kit/packages.txt."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path, help="the file to write")
    kit = parser.parse_args().kit
    with tempfile.TemporaryDirectory() as name:
        copy_source(Path(name))
        fetch_packages(Path(name) / "packages")
        archive(Path(name), kit)
    print(f"Packed {kit} ({kit.stat().st_size / 2**20:.1f} MiB). On the GPU machine, run: python3 {kit.name}")


if __name__ == "__main__":
    main()
