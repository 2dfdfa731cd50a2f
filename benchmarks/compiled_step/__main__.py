"""Our step beside MaxText's, by a chip's compiler and with no chip: memory, work and the time to compile."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.compiled_step.maxtext_settings import ways_to_compile
from benchmarks.compiled_step.memory_traffic import moved_bytes
from meshwright.planner.compiled.work import count_text
from meshwright.spec import load_job, resolve, resolve_resources

_OURS = "Meshwright"
_SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    # These keep libtpu and MaxText from asking anything of a cloud or of the Hub.
    "TPU_SKIP_MDS_QUERY": "1",
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="with a Llama preset, such as those in the folder jobs")
    parser.add_argument("--maxtext-python", required=True, help="a Python that has MaxText and the compiler")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    spec = load_job(arguments.job, {"training.remat": "full", "parallelism": {"mesh": {"fsdp": -1}}})
    spec = resolve(resolve_resources(spec))
    entries = {_OURS: [sys.executable, "ours", json.dumps(spec.document())]}
    entries |= {name: [arguments.maxtext_python, "peer", *way] for name, way in ways_to_compile(spec).items()}
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in entries}
    for _ in range(arguments.rounds):
        for name, command in entries.items():
            runs[name].append(_compile(*command))
    _report(runs)


def _compile(python: str, module: str, *arguments: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as result:
        command = [python, "-m", f"{__package__}.{module}", result.name, *arguments]
        done = subprocess.run(command, env=os.environ | _SETTINGS, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{module} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(result.name).read_text())


def _report(runs: dict[str, list[dict[str, Any]]]) -> None:
    figures = {}
    for name, (first, *_) in runs.items():
        work = count_text(first["text"], moved_bytes)
        if work.unknown_loops or work.unknown_kernels:
            sys.exit(f"{name}: the work of {[*work.unknown_loops, *work.unknown_kernels]} cannot be counted.")
        if "cudnn$fmha" in runs[_OURS][0]["text"] and "cudnn$fmha" not in first["text"]:
            sys.exit(f"{name} fell back from cuDNN to plain attention, which would flatter us.")
        if abs(first["state_bytes"] / runs[_OURS][0]["state_bytes"] - 1) > 0.01:
            sys.exit(f"{name} has a state of another size, so it is not the same job.")
        seconds = statistics.median(run["seconds"] for run in runs[name])
        figures[name] = (
            first["peak_bytes"] / 2**30,
            work.flops / 1e12,
            work.collective_bytes / 2**30,
            work.exposed_bytes / 2**30,
            work.moved_bytes / 2**30,
            seconds,
        )
    columns = [
        "peak, GiB",
        "TFLOP",
        "sent, GiB",
        "of that, with no product beside it",
        "moved, GiB",
        "compiling, s",
    ]
    print(f"| on a chip (ours / this) | {' | '.join(columns)} | its range | version |")
    print("|---" * (len(columns) + 3) + "|")
    for name, row in figures.items():
        cells = [
            f"{theirs:.2f} ({ours / theirs:.3f})" if theirs else "0"
            for ours, theirs in zip(figures[_OURS], row, strict=True)
        ]
        times = [run["seconds"] for run in runs[name]]
        cells += [f"{min(times):.0f} to {max(times):.0f}", runs[name][0]["version"]]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
