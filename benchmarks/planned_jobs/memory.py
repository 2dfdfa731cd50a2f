"""The planner's `peak_bytes` beside a compiler's. It needs no chip, and a minute or two for each job."""

import argparse
import sys

from benchmarks.planned_jobs.command import Document, llama, run

WORST_ERROR = {"tpu": 0.15, "gpu": 0.1}


def job(
    size: str, chips: str, rows: int, length: int, mesh: tuple[int, int, int], remat: str, microbatch: int
) -> Document:
    document = llama(size, chips, rows, length, remat=remat, microbatch_size=microbatch)
    return document | {"parallelism": {"mesh": dict(zip(("data", "fsdp", "tensor"), mesh, strict=True))}}


TPU_JOBS = {
    # Chosen by the planner's own figures once its memory model was fixed. Never tune the model on these.
    "held-out": [
        job("1B", "v5e 2x2", 4, 4096, (1, 4, 1), "none", 1),
        job("1B", "v6e 2x4", 32, 2048, (2, 2, 2), "none", 2),
        job("8B", "v5e 4x4", 32, 4096, (1, 8, 2), "full", 4),
        job("8B", "v5e 4x4", 32, 8192, (1, 16, 1), "full", 2),
        job("8B", "v5p 2x2x1", 64, 8192, (1, 4, 1), "full", 16),
        job("8B", "v6e 2x4", 40, 8192, (1, 8, 1), "full", 5),
        job("70B", "v5e 16x16", 64, 4096, (1, 64, 4), "full", 1),
        job("70B", "v6e 8x8", 64, 4096, (1, 64, 1), "full", 1),
        job("70B", "v6e 8x8", 64, 6144, (1, 64, 1), "full", 1),
    ],
    "calibration": [
        job("1B", "v5e 2x4", 8, 2048, (1, 8, 1), "none", 1),
        job("1B", "v5e 4x4", 64, 4096, (4, 4, 1), "full", 4),
        job("1B", "v6e 2x2", 8, 2048, (4, 1, 1), "none", 2),
        llama("8B", "v6e 4x4", 16, 8192),
        job("8B", "v5e 4x4", 32, 6144, (1, 16, 1), "full", 2),
        job("8B", "v5e 4x4", 64, 8192, (1, 16, 1), "full", 4),
        job("8B", "v5e 8x8", 256, 4096, (1, 64, 1), "full", 2),
        job("8B", "v5p 2x2x2", 8, 4096, (1, 4, 2), "none", 1),
        job("70B", "v5p 4x4x4", 64, 8192, (1, 64, 1), "full", 1),
        job("70B", "v6e 16x16", 256, 8192, (1, 64, 4), "full", 4),
    ],
}

_LORA = {"model": {"preset": "llama3.1-8b", "lora": {"rank": 16}}}
GPU_JOBS = {
    # First compiled after the memory model was fixed. Never tune the model on these.
    "held-out": [
        job("1B", "h100 4", 8, 8192, (1, 2, 2), "none", 2),
        job("1B", "b200 1", 1, 16384, (1, 1, 1), "attention", 1),
        job("8B", "h100 16", 16, 8192, (1, 16, 1), "projections", 1),
        job("8B", "h200 4", 1, 32768, (1, 1, 4), "full", 1),
        job("8B", "a100-80gb 8", 16, 4096, (1, 8, 1), "full", 2),
        job("70B", "h100 32", 16, 8192, (1, 16, 2), "offload", 1),
        job("70B", "b200 16", 16, 4096, (1, 16, 1), "attention", 1),
        job("8B", "h100 8", 16, 8192, (1, 8, 1), "none", 2),
        job("70B", "h100 16", 16, 4096, (1, 16, 1), "full", 1),
    ],
    "calibration": [
        job("1B", "h100 1", 4, 4096, (1, 1, 1), "none", 4),
        job("1B", "h100 1", 1, 8192, (1, 1, 1), "full", 1),
        job("1B", "h100 8", 32, 4096, (1, 8, 1), "projections", 4),
        job("1B", "a100 8", 16, 4096, (2, 4, 1), "attention", 2),
        job("8B", "h100 1", 1, 4096, (1, 1, 1), "full", 1) | _LORA,
        job("8B", "h100 8", 8, 8192, (1, 8, 1), "full", 1),
        job("8B", "h100 8", 4, 8192, (1, 4, 2), "full", 1),
        job("8B", "h100 8", 1, 131072, (1, 1, 8), "offload", 1),
        job("8B", "h100 8", 8, 4096, (1, 8, 1), "none", 1),
        job("8B", "h100 8", 2, 8192, (1, 2, 4), "none", 1),
        job("8B", "h200 8", 32, 8192, (1, 8, 1), "attention", 2),
        job("70B", "h100 64", 64, 8192, (1, 64, 1), "full", 1),
        job("70B", "b200 32", 8, 4096, (1, 8, 4), "projections", 1),
    ],
}


def compare(document: Document, worst_error: float) -> bool:
    """Prints a row of a Markdown table, and says whether the plan held."""
    (plan,) = run("plan", document, "--compile")
    ours, theirs, limit = plan["peak_bytes"], plan["compiled_peak_bytes"], plan["limit_bytes"]
    cells = [
        document["model"]["preset"].rpartition("-")[2].upper()
        + (" LoRA" if "lora" in document["model"] else ""),
        f"{plan['accelerator']} {document['resources'].get('topology', plan['devices'])}",
        f"{document['training']['batch_size']} x {document['data']['sequence_length']}",
        "/".join(map(str, plan["mesh"].values())) + f", {plan['remat']}, {plan['microbatch_size']}",
        f"{ours / 2**30:.2f}" + " over" * (not plan["fits"]),
        f"{theirs / 2**30:.2f}" + " over" * (not plan["compiled_fits"]),
        f"{ours / theirs:.3f}",
        f"{theirs / limit:.2f}",
        *(
            f"{plan[key] / compiled:.2f}" if (compiled := plan.get(f"compiled_{key}")) else ""
            for key in ("flops", "collective_bytes")
        ),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return abs(ours / theirs - 1) <= worst_error and (plan["compiled_fits"] or not plan["fits"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=WORST_ERROR)
    parser.add_argument("--only", choices=TPU_JOBS)
    arguments, held = parser.parse_args(), list[bool]()
    jobs, worst_error = TPU_JOBS if arguments.platform == "tpu" else GPU_JOBS, WORST_ERROR[arguments.platform]
    for name in [arguments.only] if arguments.only else jobs:
        print(
            f"\n{name}\n| model | chips | batch | mesh, remat, microbatch | ours, GiB | compiler, GiB "
            "| ratio | compiler / limit | FLOPs ratio | bytes ratio |"
        )
        held += [compare(document, worst_error) for document in jobs[name]]
    if not all(held):
        sys.exit(
            f"{held.count(False)} jobs are off by more than {worst_error:.0%}, or were wrongly said to fit."
        )


if __name__ == "__main__":
    main()
