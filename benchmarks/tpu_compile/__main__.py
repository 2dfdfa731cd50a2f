"""Our step beside MaxText's, by the TPU compiler and with no TPU: memory, work and the time to compile."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from meshwright.planner.compiled import count_text
from meshwright.spec import JobSpec, load_job, resolve, resolve_resources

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
    parser.add_argument(
        "job", nargs="?", default=Path(__file__).with_name("job.yaml"), help="with a Llama preset"
    )
    parser.add_argument("--maxtext-python", required=True, help="a Python that has maxtext[tpu]")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    spec = load_job(arguments.job, {"training.remat": "full", "parallelism": {"mesh": {"fsdp": -1}}})
    peer = [arguments.maxtext_python, "peer", *_maxtext_settings(spec := resolve(resolve_resources(spec)))]
    entries = {
        _OURS: [sys.executable, "ours", json.dumps(spec.document())],
        "MaxText": peer,
        "MaxText, logits in 8 tiles": [*peer, "num_vocab_tiling=8"],
    }
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in entries}
    for _ in range(arguments.rounds):
        for name, command in entries.items():
            runs[name].append(_compile(*command))
    _report(runs)


def _maxtext_settings(spec: JobSpec) -> list[str]:
    assert spec.model is not None
    assert spec.data is not None
    resources = spec.resources
    return [
        f"model_name={spec.model.preset}",
        f"compile_topology={resources.accelerator}-{resources.devices // resources.slices}",
        f"compile_topology_num_slices={resources.slices}",
        f"per_device_batch_size={spec.training.batch_size / resources.devices}",
        f"max_target_length={spec.data.sequence_length}",
        "remat_policy=full",
    ]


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
        work = count_text(first["text"])
        if work.unknown_loops or work.unknown_kernels:
            sys.exit(f"{name}: the work of {[*work.unknown_loops, *work.unknown_kernels]} cannot be counted.")
        if abs(first["state_bytes"] / runs[_OURS][0]["state_bytes"] - 1) > 0.01:
            sys.exit(f"{name} has a state of another size, so it is not the same job.")
        seconds = statistics.median(run["seconds"] for run in runs[name])
        figures[name] = (
            first["peak_bytes"] / 2**30,
            work.flops / 1e12,
            work.collective_bytes / 2**30,
            seconds,
        )
    print("| on a chip (ours / this) | peak, GiB | TFLOP | sent, GiB | compiling, s | its range | versions |")
    print("|---|---|---|---|---|---|---|")
    for name, row in figures.items():
        cells = [
            f"{theirs:.2f} ({ours / theirs:.2f})" for ours, theirs in zip(figures[_OURS], row, strict=True)
        ]
        times = [run["seconds"] for run in runs[name]]
        cells += [f"{min(times):.0f} to {max(times):.0f}", runs[name][0]["version"]]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
