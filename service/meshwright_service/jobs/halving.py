"""Which of a sweep's waiting runs go on, and which stop. It reads nothing but its arguments.

A run waits at each rung until it is certain whether it is among the best third there. So the outcome does not
depend on the order in which the runs get hosts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshwright.events.progress import Stage
from meshwright_service.scheduler import Reason
from meshwright_service.store import HALVING_FACTOR, Job, Run, State, Sweep


@dataclass
class Moves:
    releases: list[Job] = field(default_factory=list)
    """Runs that need no longer wait for another to compile their step."""
    promotions: list[tuple[Job, float]] = field(default_factory=list)
    """Runs that go on to the next rung, each with its score at this one."""
    stops: list[tuple[Job, str]] = field(default_factory=list)
    """Each with a sentence that says why."""


def rungs_for(runs: int) -> int:
    """As many as leave at least one run to go on: 1 for up to 8 runs, 2 for up to 26, and so on."""
    return max(count for count in range(1, 32) if count == 1 or HALVING_FACTOR**count <= runs)


def metric_of(runs: Sequence[Job]) -> str:
    """The field of a job that a sweep ranks by. Runs with no held-out data have only their last loss.

    The loss of `grpo` says nothing of how good a run is, so there it is the last reward.
    """
    is_evaluated = any(run.best_eval_loss is not None or run.initial_eval_loss is not None for run in runs)
    if is_evaluated:
        return "best_eval_loss"
    return "reward" if runs and all(run.has_rewards for run in runs) else "loss"


def score_of(job: Job, metric: str) -> float | None:
    value = getattr(job, metric)
    return value if value is not None and math.isfinite(value) else None


def cost_of(job: Job, metric: str) -> float:
    """The score as a number of which the lowest is the best. A run with no score is the worst."""
    if (score := score_of(job, metric)) is None:
        return math.inf
    return -score if metric == "reward" else score


def has_compiled(job: Job) -> bool:
    """A worker compiles its step before it evaluates step 0, which can take minutes."""
    stages = {rank.position[0] for rank in job.ranks}
    return job.loss is not None or not stages.isdisjoint((Stage.EVALUATING, Stage.STEPPING))


def next_moves(sweep: Sweep, jobs: Sequence[Job]) -> Moves:
    """`jobs` are the sweep's runs, in the order in which they were made."""
    runs, metric = [(job, job.run) for job in jobs if job.run], metric_of(jobs)
    moves = Moves(releases=_releases(runs))
    for rung in {len(run.scores) for job, run in runs if _is_at_rung(job, run)}:
        entrants, places = (math.ceil(sweep.size / HALVING_FACTOR**n) for n in (rung, rung + 1))
        scored = [
            (score, run.index, job, run)
            for job, run in runs
            if (score := _at(rung, job, run, metric)) is not None
        ]
        coming = sum(_may_reach(rung, job, run) for job, run in runs)
        coming = min(coming, max(entrants - len(scored), 0))
        for better, (score, _, job, run) in enumerate(sorted(scored, key=lambda each: each[:2])):
            if not (_is_at_rung(job, run) and len(run.scores) == rung):
                continue
            if better >= places or score == math.inf:
                why = (
                    f"At step {job.step} it was not among the best {places} of its sweep, so it was stopped."
                )
                moves.stops.append((job, why))
            elif better + coming < places:
                moves.promotions.append((job, score))
    return moves


def _releases(runs: Sequence[tuple[Job, Run]]) -> list[Job]:
    """Of the runs that share a step, one goes first. If it ends before it has compiled, the next does."""
    compiled = {run.program for job, run in runs if has_compiled(job)}
    led = {run.program for job, run in runs if not (run.is_held or job.state.ended)}
    released = []
    for job, run in runs:
        if run.is_held and not job.state.ended and (run.program in compiled or run.program not in led):
            released.append(job)
            led.add(run.program)
    return released


def _is_at_rung(job: Job, run: Run) -> bool:
    return job.state is State.QUEUED and job.reason_code == Reason.WAITING_FOR_SWEEP and not run.is_held


def _at(rung: int, job: Job, run: Run, metric: str) -> float | None:
    """The run's score at a rung, if it has come so far."""
    if rung < len(run.scores):
        return run.scores[rung]
    is_final = job.state is State.SUCCEEDED or job.reason_code == Reason.HALVED
    if rung == len(run.scores) and run.rungs and (is_final or _is_at_rung(job, run)):
        return cost_of(job, metric)
    return None


def _may_reach(rung: int, job: Job, run: Run) -> bool:
    """Whether it has yet to report at this rung, and still could."""
    if not run.rungs or len(run.scores) > rung or (len(run.scores) == rung and _is_at_rung(job, run)):
        return False
    return not job.state.ended
