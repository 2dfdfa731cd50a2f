"""Post-training's memory on H100s, by the compiler and by the planner. It needs the cuda extra and no GPU."""

import argparse
from pathlib import Path

from benchmarks.planned_jobs.command import run

_GRPO = {"kind": "grpo", "rewards": "rewards:letters", "group_size": 8, "max_new_tokens": 1024}
_LORA = {"lora": {"rank": 16, "base": "bf16"}}

# Each job's objective, its model's further keys, its GPUs and its `data.sequence_length`.
JOBS: dict[str, tuple[dict, dict, int, int]] = {
    "dpo": ({"kind": "dpo"}, {}, 8, 4096),
    "dpo, long": ({"kind": "dpo"}, {}, 8, 8192),
    "grpo": (_GRPO, _LORA, 1, 1024),
    "grpo, with KL": (_GRPO | {"beta": 0.04}, _LORA, 1, 1024),
}


def planned(name: str) -> dict:
    """Llama 3.1 8B on a batch of 8 rows, with the mesh, remat and microbatches that the planner chooses."""
    objective, model, gpus, length = JOBS[name]
    job: dict = {
        "model": {"preset": "llama3.1-8b", **model},
        "objective": objective,
        "data": {"train": "builtin:random", "sequence_length": length},
        "training": {"steps": 1000, "batch_size": 8, "precision": "bf16"},
        "resources": {"accelerator": "h100", "hosts": 1, "devices_per_host": gpus},
    }
    if "rewards" in objective:
        job["code"] = str(Path(__file__).parent)
    return run("plan", job, "--compile")[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    print("| job | setup | compiled, GiB | planned | of it frozen | sampling, compiled | planned | limit |")
    print("|---" * 8 + "|")
    for name in parser.parse_args().only:
        plan = planned(name)
        mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items() if size > 1) or "one GPU"
        sizes = [plan["compiled_peak_bytes"], plan["peak_bytes"], plan["memory"].get("frozen")]
        sizes += [plan.get("compiled_sampling_bytes"), plan.get("sampling_bytes"), plan["limit_bytes"]]
        setup = f"{mesh}, remat `{plan['remat']}`, microbatch {plan['microbatch_size']}"
        figures = " | ".join(f"{size / 2**30:.1f}" if size else "" for size in sizes)
        print(f"| {name} | {setup} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
