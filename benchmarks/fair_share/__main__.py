"""Simulates a month of 50 users on 1,024 chips, and times the scheduler's pass with 10,000 jobs waiting."""

import argparse
import gc
import statistics

from benchmarks.fair_share.long_queue import pass_seconds
from benchmarks.fair_share.month import simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--users", type=int, default=50)
    parser.add_argument("--chips", type=int, default=1024)
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--waiting", type=int, default=10_000)
    arguments = parser.parse_args()
    gc.freeze()  # As the service does.
    times = pass_seconds(arguments.users, arguments.chips, arguments.waiting, seed=0)
    print(
        f"A pass with {arguments.waiting:,} jobs waiting: {statistics.median(times) * 1e3:.0f} ms, "
        f"and at most {max(times) * 1e3:.0f} ms."
    )
    print("| seed | jobs | displacements | held | training | days with all waiting | shares of the quotas |")
    for seed in arguments.seeds:
        found = simulate(arguments.users, arguments.chips, arguments.days, seed)
        shares = (
            f"{min(found.shares.values()):.3f} to {max(found.shares.values()):.3f}" if found.shares else ""
        )
        print(
            f"| {seed} | {found.jobs:,} | {found.displacements:,} | {found.held:.1%} | {found.training:.1%} "
            f"| {found.contended_days:.1f} | {shares} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
