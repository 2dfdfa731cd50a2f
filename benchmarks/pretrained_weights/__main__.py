"""Counts the bytes of weights that a stand-in for the Hub sends while a job is prepared, and to each of its
two FSDP hosts. `snapshot_download` of the same model runs beside them. Each has an empty cache of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.pretrained_weights.hub import serving_model
from benchmarks.pretrained_weights.model import write_model
from meshwright.families import Family
from meshwright.families.llama import Llama
from meshwright.launch.process import free_port

PREPARING_LIMIT = 5 * 10**6


@dataclass(frozen=True)
class Fetched:
    weight_bytes: int
    resolver_requests: int
    weight_requests: int
    disk_bytes: int


def measure(folder: Path, model: Family, files: int) -> tuple[int, dict[str, Fetched]]:
    """The size of the model's files, and what each process fetched."""
    size = write_model(folder / "model", model, files)
    (folder / "text.txt").write_text("Some words to train on. " * 100)
    coordinator = f"127.0.0.1:{free_port('127.0.0.1')}"
    stages = [
        {"snapshot_download": ["download", folder]},
        {"preparing": ["prepare", folder]},
        {f"host-{rank}": ["host", folder, rank, coordinator] for rank in range(2)},
    ]
    found = {}
    with serving_model(folder / "model") as hub:
        for stage in stages:
            _run_together(
                [(arguments, hub.environment(name, folder / name)) for name, arguments in stage.items()]
            )
            for name in stage:
                kept = [
                    path for path in (folder / name).rglob("*") if path.is_file() and not path.is_symlink()
                ]
                on_disk = sum(path.stat().st_size for path in kept)
                found[name] = Fetched(hub.weight_bytes[name], hub.resolved[name], hub.ranges[name], on_disk)
    return size, found


def _run_together(roles: list[tuple[list, dict[str, str]]]) -> None:
    command = [sys.executable, "-m", "benchmarks.pretrained_weights.roles"]
    processes = [
        subprocess.Popen(
            [*command, *map(str, arguments)],
            env={**os.environ, **variables, "JAX_PLATFORMS": "cpu"},
            cwd=Path(__file__).parents[2],
        )
        for arguments, variables in roles
    ]
    try:
        for process in processes:
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, process.args)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=29, help="the default makes 1 GB")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--files", type=int, default=4)
    arguments = parser.parse_args()
    width = arguments.width
    sizes = {"layers": arguments.layers, "width": width, "mlp_width": 4 * width, "vocab_size": 32 * width}
    model = Llama.model_validate(sizes | {"heads": 16, "kv_heads": 4, "tie_embeddings": False})
    with tempfile.TemporaryDirectory(prefix="meshwright-weights-") as folder:
        size, found = measure(Path(folder), model, arguments.files)
    print(f"{size / 1e6:,.1f} MB of bf16 weights in {arguments.files} files.\n")
    print("| process | weights, MB | of the model | resolver requests | requests for weights | on disk, MB |")
    print("|---|---|---|---|---|---|")
    for name, each in found.items():
        print(
            f"| {name} | {each.weight_bytes / 1e6:,.3f} | {each.weight_bytes / size:.4f} "
            f"| {each.resolver_requests} | {each.weight_requests} | {each.disk_bytes / 1e6:,.2f} |"
        )
    return int(found["preparing"].weight_bytes >= PREPARING_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
