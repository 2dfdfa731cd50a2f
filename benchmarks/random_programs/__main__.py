"""Checks that random programs and their derivatives equal `jit`'s, under `parallelize` or as tasks."""

import argparse
import os
import sys
import traceback
from collections import Counter
from typing import Any

import jax

from benchmarks.random_programs.checking import TOLERANCE, check
from benchmarks.random_programs.tasks import LAYOUTS, check_task


def seed_range(text: str) -> range:
    first, _, end = text.partition(":")
    if not (seeds := range(int(first), int(end or int(first) + 1))):
        raise ValueError(text)
    return seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:1000", help="FIRST:END, or one seed")
    parser.add_argument("--tasks", action="store_true", help="train and evaluate each program as a task")
    arguments = parser.parse_args()
    seeds = arguments.seeds
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    outcomes: list[Any] = []
    failed = []
    for count, seed in enumerate(seeds, 1):
        try:
            outcomes.append(check_task(seed) if arguments.tasks else check(seed))
        except Exception:
            failed.append(seed)
            print(f"Seed {seed} failed:\n{traceback.format_exc()}", flush=True)
        if count % 25 == 0:
            print(f"{count} of {len(seeds)}, {len(failed)} failed", flush=True)
            jax.clear_caches()  # Each program maps memory, and a process may hold only so many mappings.

    constructs = Counter(name for outcome in outcomes for name in outcome.constructs)
    print("Programs with each construct:", ", ".join(f"{name} {n}" for name, n in sorted(constructs.items())))
    print(f"{len(outcomes)} of {len(seeds)} programs agree within {TOLERANCE:.0e}, on jax {jax.__version__}.")
    print(f"The largest error among them is {max((o.error for o in outcomes), default=0):.1e}.")
    if arguments.tasks:
        counts = [sum(layout in o.split_layouts for o in outcomes) for layout in LAYOUTS]
        print(f"{counts[0]} had a weight split by the default layout, and {counts[1]} by rules.")
    else:
        counts = [sum(o.is_split for o in outcomes), sum(o.has_collectives for o in outcomes)]
        print(f"{counts[0]} were split, {counts[1]} had collectives in their plan,", end=" ")
        print(f"and {sum(o.is_limited for o in outcomes)} had a memory limit.")
    if failed:
        sys.exit(f"Failed seeds: {', '.join(map(str, failed))}.")
    if len(seeds) >= 20 and min(counts) < len(seeds) / 4:
        sys.exit("Too few programs were split for that to show anything.")


if __name__ == "__main__":
    main()
