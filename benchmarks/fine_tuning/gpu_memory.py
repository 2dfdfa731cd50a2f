"""LoRA's memory on one H100, by the GPU compiler and by the planner. It needs the cuda extra and no GPU."""

import argparse

from benchmarks.planned_jobs.command import llama, run

# The model, its frozen weights, the batch's rows and their length.
_JOBS = [("8B", "bf16", 2, 2048), ("8B", "nf4", 2, 2048), ("70B", "nf4", 1, 4096)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatch-size", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs with any of these in their names")
    arguments = parser.parse_args()
    print("| job | compiled, GiB | planned, GiB | limit, GiB |\n|---|---|---|---|")
    for size, base, rows, length in _JOBS:
        name = f"{size} {base}, {rows} x {length}"
        if any(part in name for part in arguments.only):
            microbatch = min(arguments.microbatch_size, rows)
            job = llama(size, "h100 1", rows, length, remat="full", microbatch_size=microbatch)
            job["model"]["lora"] = {"rank": 8, "base": base}
            plan = run("plan", job, "--compile")[-1]
            figures = (plan[key] / 2**30 for key in ("compiled_peak_bytes", "peak_bytes", "limit_bytes"))
            print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
