"""Times the same sweep on one Ray, in turn. Each begins with its data tokenized and nothing compiled.

Needs `ray[tune]`.
"""

import argparse
import contextlib
import logging
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.recovery_speed.__main__ import serving
from benchmarks.sweep_speed import ours, ray_tune
from benchmarks.sweep_speed.result import RATE, Result
from meshwright.data import open_splits
from meshwright.spec import JobSpec, load_job
from meshwright_client.search_space import Range, runs_of
from meshwright_service.cluster.embedded import EmbeddedRay
from meshwright_service.jobs.halving import rungs_for
from meshwright_service.store import HALVING_FACTOR

TARGET = 0.5
"""Of the time that Ray Tune takes."""
MOST_STEPS = 0.4
"""Of the full grid's steps."""

_OURS, _GRID = "Meshwright", "Meshwright, the full grid"
_DEFAULTS = "Ray Tune at its defaults"
_PEERS = {_DEFAULTS: False, "Ray Tune at its best": True}


def race(
    spec: JobSpec, rates: Sequence[float], rounds: int, hosts: int, rest: float, folder: Path
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in (_OURS, *_PEERS, _GRID)}
    first_rung = spec.steps // HALVING_FACTOR ** rungs_for(len(rates))
    if first_rung * HALVING_FACTOR ** rungs_for(len(rates)) != spec.steps or first_rung % (
        spec.training.eval_every_steps or spec.steps
    ):
        raise SystemExit(
            "training.steps: each rung must be an evaluation, or the two schedules would differ."
        )

    def note(name: str, result: Result) -> None:
        print(f"{name}: {result.seconds:.1f} s for {result.steps:,} steps.", flush=True)
        results[name].append(result)
        _check_same_runs(results[_OURS][0], result)

    with contextlib.closing(EmbeddedRay(hosts, accelerators=False)) as head, contextlib.ExitStack() as stack:
        import ray

        ray.init(address := head.address(), log_to_driver=False, logging_level=logging.ERROR)
        stack.callback(ray.shutdown)
        for number in range(rounds):
            # ASHA judges a trial by the earlier ones, so rising rates would have it stop almost none.
            order = random.Random(number).sample(rates, len(rates))
            with serving(folder / f"home-{number}", address) as client:
                time.sleep(rest)
                note(_OURS, ours.measure(client, spec, order))
                if number == rounds - 1:
                    note(_GRID, ours.measure(client, spec, order, halving=False))
            for name, at_best in _PEERS.items():
                time.sleep(rest)
                own = folder / f"peer-{number}-{at_best}"
                note(name, ray_tune.measure(spec, order, first_rung, HALVING_FACTOR, own, at_best))
    return results


def _check_same_runs(first: Result, second: Result) -> None:
    for rate, losses in first.losses.items():
        shared = losses.keys() & second.losses[rate].keys()
        if not shared or any(
            not math.isclose(losses[n], second.losses[rate][n], rel_tol=1e-6) for n in shared
        ):
            raise SystemExit(f"The losses at the rate {rate} differ, so the two did not run the same job.")


def report(results: dict[str, list[Result]], rates: Sequence[float], hosts: int) -> bool:
    """Returns whether the targets are met. That of time is held against Ray Tune's defaults."""
    (grid,), own = results.pop(_GRID), results[_OURS][0]
    seconds = {name: statistics.median(x.seconds for x in results[name]) for name in results}
    print(f"\n| median of {len(results[_OURS])}, {hosts} hosts | seconds | steps | best rate | our share |")
    print("|---|---|---|---|---|")
    for name, each in results.items():
        steps, found = statistics.median_low(x.steps for x in each), sorted({x.best_rate for x in each})
        share = seconds[_OURS] / seconds[name]
        print(f"| {name} | {seconds[name]:.1f} | {steps:,} | {', '.join(map(str, found))} | {share:.2f} |")
    apart = abs(rates.index(own.best_rate) - rates.index(grid.best_rate))
    is_quick = {name: seconds[_OURS] <= TARGET * seconds[name] for name in _PEERS}
    print()
    for name in _PEERS:
        print(f"Beside {name}, the target of {TARGET} is {'met' if is_quick[name] else 'missed'}.")
    print(
        f"Halving took {own.steps / grid.steps:.0%} of the full grid's "
        f"steps (at most {MOST_STEPS:.0%}). The grid's best rate is {grid.best_rate}, which is "
        f"{apart} from halving's (at most 1)."
    )
    return is_quick[_DEFAULTS] and apart <= 1 and own.steps <= MOST_STEPS * grid.steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", type=Path, default=Path(__file__).with_name("job.yaml"))
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hosts", type=int, default=min(os.cpu_count() or 1, 4), help="runs at a time")
    parser.add_argument("--rest", type=float, default=10, help="seconds for the cluster to settle")
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", RAY_USAGE_STATS_ENABLED="0")
    for name in ("MESHWRIGHT_TOKEN", "JAX_COMPILATION_CACHE_DIR"):
        os.environ.pop(name, None)
    rates = [run[RATE] for run in runs_of({RATE: Range(3e-5, 3e-2, log=True, points=arguments.runs)})]
    with tempfile.TemporaryDirectory(prefix="sweep-speed-") as folder:
        spec = load_job(arguments.job, {"data.cache": str(Path(folder, "data"))})
        open_splits(spec)
        results = race(spec, rates, arguments.rounds, arguments.hosts, arguments.rest, Path(folder))
    return int(not report(results, rates, arguments.hosts))


if __name__ == "__main__":
    sys.exit(main())
