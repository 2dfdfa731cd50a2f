"""Simulates a month of 50 users on 1,024 chips, and times the scheduler's pass with 10,000 jobs waiting."""

import argparse
import gc
import statistics
from collections.abc import Sequence

from benchmarks.fair_share.long_queue import pass_seconds
from benchmarks.fair_share.month import TICK_SECONDS, Outcome, simulate

_TOLERANCE = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="one simulation for each")
    parser.add_argument("--users", type=int, default=50)
    parser.add_argument("--chips", type=int, default=1024, help="8 to a node, and at least 4 for each user")
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--tick", type=float, default=TICK_SECONDS, help="seconds between decisions")
    parser.add_argument("--waiting", type=int, default=10_000, help="jobs for the timed passes; 0 skips them")
    arguments = parser.parse_args()
    if arguments.users < 1 or arguments.chips % 8 or arguments.chips < 4 * arguments.users:
        parser.error("--chips must be a multiple of 8, and at least 4 for each of one or more --users")
    if arguments.tick <= 0:
        parser.error("--tick must be above 0")
    gc.freeze()  # As the service does.
    if arguments.waiting:
        deciding, asking = pass_seconds(arguments.users, arguments.chips, arguments.waiting, seed=0)
        print(f"A pass with {arguments.waiting:,} jobs waiting: {_milliseconds(deciding)}.")
        print(f"The autoscaler's request, on a cluster that can grow: {_milliseconds(asking)}.")
    for seed in arguments.seeds:
        _report(seed, simulate(arguments.users, arguments.chips, arguments.days, seed, arguments.tick))


def _milliseconds(times: Sequence[float]) -> str:
    return f"{statistics.median(times) * 1e3:.0f} ms of CPU time, and at most {max(times) * 1e3:.0f} ms"


def _report(seed: int, found: Outcome) -> None:
    print(f"\nSeed {seed}: {found.jobs:,} jobs, and {found.displacements:,} displacements.")
    print(f"While work waited, {found.held:.1%} of the chips were held and {found.training:.1%} trained.")
    print(f"All users had work waiting for {found.contended_days:.1f} days.", flush=True)
    if near := [share.part for share in found.shares if abs(share.part - 1) <= _TOLERANCE]:
        print(f"In that time {len(near)} of them held {near[0]:.3f} to {near[-1]:.3f} of their quotas.")
    for share in found.shares:
        if abs(share.part - 1) > _TOLERANCE:
            print(
                f"One held {share.part:.3f} of a quota of {share.quota}. For {share.only_large:.0%} of that "
                "time, each of their waiting jobs was larger than the quota."
            )


if __name__ == "__main__":
    main()
