"""Holds a gang to its deadlines. A stuck rank goes on sending heartbeats, so what counts is that it moves."""

from meshwright.events.progress import Stage
from meshwright_service.scheduler.causes import blame
from meshwright_service.scheduler.planning import INSTALL_SECONDS
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import Cause, Gang, Job, Order, Rank, Update

WARM_UP_STEPS = 3
"""The first steps open connections and tune kernels, so they get as long as a stage of start-up."""

# A rank that has missed this many heartbeats explains its peers' errors.
_SILENT_SECONDS = 20.0
_ORDER = {stage.value: number for number, stage in enumerate(Stage, 1)}


def supervise(update: Update, watching_since: float, lag: float = 0.0) -> None:
    """No deadline runs from before `watching_since`, when this service started, or in the news' `lag`."""
    job, gang, now = update.job, update.job.gang, update.now - lag
    assert gang is not None
    working = {index: rank for index, rank in enumerate(gang.ranks) if not (rank.finished or rank.exited)}
    if gang.order is Order.KILL or not working:
        return
    begin = max(watching_since, gang.launched_at)
    silence = {index: now - max(rank.heard_at, begin) for index, rank in working.items()}
    quietest = max(silence, key=silence.__getitem__)
    if gang.cause is not None:
        # JAX gives up on a frozen or missing rank by itself, and then every other rank fails.
        was_joining = gang.cause.rank is not None and gang.ranks[gang.cause.rank].position[0] == Stage.JOINING
        is_silent = silence[quietest] > _SILENT_SECONDS and (was_joining or working[quietest].position[0])
        if gang.cause.may_be_an_effect and is_silent and not working[quietest].failed:
            blame(update, _silent(gang, quietest, silence[quietest], now))
        return

    key, allowed = _deadline(job, working[quietest], is_for_silence=True)
    if silence[quietest] > allowed:
        blame(update, _silent(gang, quietest, silence[quietest], now, f" ({key})"))
        return
    key, allowed = max((_deadline(job, rank) for rank in working.values()), key=lambda limit: limit[1])
    if now - max(begin, *(rank.moved_at for rank in gang.ranks)) > allowed:
        behind = min(working, key=lambda index: _progress(working[index]))
        is_level = len(working) > 1 and len(set(map(_progress, working.values()))) == 1
        if silence[quietest] > allowed / 2:
            blame(update, _silent(gang, quietest, silence[quietest], now, f" ({key})"))
            return
        who = "Every rank has" if is_level else "It has"
        message = f"{who} been {_doing(working[behind])} for over {allowed:g} s ({key})."
        blame(update, Cause(_code(working[behind]), message, now, False, rank=None if is_level else behind))


def _deadline(job: Job, rank: Rank, is_for_silence: bool = False) -> tuple[str, float]:
    assert job.gang is not None
    stage, step, _ = rank.position
    is_warm = stage == Stage.STEPPING and step > job.gang.first_step + WARM_UP_STEPS
    key = (
        "step_timeout_seconds"
        if is_warm or (is_for_silence and job.gang.started)
        else "start_timeout_seconds"
    )
    seconds = job.spec["recovery"][key] + INSTALL_SECONDS * (not stage and job.installs_packages)
    # A script or a large corpus takes as long as it takes. Nor can a newer worker's stage be judged.
    is_open = (
        stage == Stage.SCRIPT
        or (stage and stage not in _ORDER)
        or (stage == Stage.PREPARING and job.gang.action != "train")
    )
    return f"recovery.{key}", float("inf") if is_open and not is_for_silence else seconds


def _progress(rank: Rank) -> tuple[int, int, int]:
    stage, step, part = rank.position
    return step, _ORDER.get(stage, 0), part


def _silent(gang: Gang, index: int, seconds: float, now: float, key: str = "") -> Cause:
    rank = gang.ranks[index]
    what = f"gone silent while {_doing(rank)}, and not answered" if rank.position[0] else "not started"
    return Cause(_code(rank), f"It has {what} in {seconds:.0f} s{key}.", now, False, rank=index)


def _doing(rank: Rank) -> str:
    stage, step, _ = rank.position
    return f"stuck at step {step}" if stage == Stage.STEPPING else stage or "starting"


def _code(rank: Rank) -> Reason:
    is_starting = _ORDER.get(rank.position[0], 0) <= _ORDER[Stage.COMPILING]
    return Reason.START_TIMEOUT if is_starting else Reason.WORKER_HUNG
