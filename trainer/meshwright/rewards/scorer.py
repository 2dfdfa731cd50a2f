"""Deals calls of reward functions out to processes, and says which call failed."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

import numpy as np

from meshwright.rewards.calls import Fault, Sample, excerpt
from meshwright.rewards.process import RewardProcess
from meshwright.schema.errors import RewardError
from meshwright.spec import InputError, JobSpec
from meshwright.spec.objective import GrpoSpec, RewardSpec

MOST_PROCESSES = 32
IMPORT_SECONDS = 600.0
"""The least time that a module gets to be imported, since it may load a model."""

_TICK_SECONDS = 0.2
_TAKEN_NAMES = ("std",)  # `reward_std` is a metric of its own.


class Scorer:
    """Imports the functions and checks their signatures, as this process would find them.

    It has one process, and starts more only if scoring takes long, so quick functions take little memory.
    """

    def __init__(self, rewards: Sequence[RewardSpec], timeout_seconds: float) -> None:
        self.names = _names(rewards)
        self._rewards, self._timeout = tuple(rewards), timeout_seconds
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._most = min(cores, MOST_PROCESSES)
        self._idle: list[RewardProcess] = []
        self._importing: list[RewardProcess] = []
        self._calling: dict[RewardProcess, tuple[int, int]] = {}
        with self._closing_on_error():
            self._start()
            while self._importing:
                self._wait()

    def __call__(
        self, samples: Sequence[Sample], note_progress: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """`[samples, functions]` in float64, unweighted, with NaN where a function returned None.

        `note_progress` is also called while a function takes long, since each call has its own deadline.
        """
        scores = np.empty((len(samples), len(self._rewards)), np.float64)
        calls = collections.deque(itertools.product(range(len(samples)), range(len(self._rewards))))
        faults: dict[tuple[int, int], Fault] = {}
        began = time.monotonic()
        with self._closing_on_error():
            # Calls go out in order, and those before a fault are awaited, so the first fault is always found.
            while calls or any(not faults or call < min(faults) for call in self._calling.values()):
                self._deal(calls, samples, may_grow=time.monotonic() - began > _TICK_SECONDS)
                self._wait()
                for process in [process for process in self._calling if process.is_done()]:
                    reply, call = process.reply(), self._calling.pop(process)
                    self._idle.append(process)
                    if isinstance(reply, Fault):
                        faults[call] = reply
                        calls.clear()
                    else:
                        scores[call] = reply
                note_progress()
            if faults:
                sample, function = first = min(faults)
                raise _error(self._rewards[function], faults[first], samples[sample])
        return scores

    def close(self) -> None:
        """Ends the processes and all that they started. A later call starts new ones."""
        processes = [*self._idle, *self._importing, *self._calling]
        self._idle, self._importing, self._calling = [], [], {}
        for process in processes:
            process.close()

    def _deal(
        self, calls: collections.deque[tuple[int, int]], samples: Sequence[Sample], may_grow: bool
    ) -> None:
        while calls and self._idle:
            if (process := self._idle.pop()).is_alive:
                sample, function = self._calling[process] = calls.popleft()
                process.ask((function, samples[sample]), self._timeout)
            else:  # It ended between calls, so no sample is to blame.
                process.close()
        wanted = min(len(calls) + len(self._calling), self._most if may_grow else 1)
        while len(self._importing) + len(self._calling) < wanted:
            self._start()

    def _start(self) -> None:
        self._importing.append(process := RewardProcess())
        self._import_next(process)

    def _import_next(self, process: RewardProcess) -> None:
        if process.imported < len(self._rewards):
            process.ask(self._rewards[process.imported], max(self._timeout, IMPORT_SECONDS))
        else:
            self._importing.remove(process)
            self._idle.append(process)

    def _wait(self) -> None:
        """Waits a moment for any reply, and takes those of the processes that are importing."""
        wait([process.connection for process in (*self._importing, *self._calling)], _TICK_SECONDS)
        for process in [process for process in self._importing if process.is_done()]:
            if isinstance(reply := process.reply(), Fault):
                raise _error(self._rewards[process.imported], reply)
            if reply is not None:
                raise InputError(reply)
            process.imported += 1
            self._import_next(process)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def check_rewards(spec: JobSpec) -> None:
    """Raises if one of the job's reward functions cannot be imported, or takes other arguments."""
    if isinstance(objective := spec.objective, GrpoSpec):
        Scorer(objective.rewards, objective.reward_timeout_seconds).close()


def _names(rewards: Sequence[RewardSpec]) -> tuple[str, ...]:
    """The functions' own names. One that comes again gets a number, as in `length` and `length_2`."""
    own = [reward.entry.replace(":", ".").rpartition(".")[2] for reward in rewards]
    names: list[str] = []
    for name in own:
        if name in (*names, *_TAKEN_NAMES):
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            names.append(next(x for x in numbered if x not in (*names, *own)))
        else:
            names.append(name)
    return tuple(names)


def _error(reward: RewardSpec, fault: Fault, sample: Sample | None = None) -> RewardError:
    """The message is one line, since no more of it is shown."""
    start = f"objective.rewards: {reward.entry} {fault.what}"
    detail = fault.detail.partition("\n")[0].rstrip(".")
    if sample is None:
        return RewardError(f"{start} as it was imported. {detail}.", fault.traceback)
    prompt = sample.prompt
    # A chat's first messages are often the same in every record.
    asked = prompt if isinstance(prompt, str) else str(prompt[-1].get("content") if prompt else "")
    texts = f"The prompt was {excerpt(asked)!r}, and the answer {excerpt(sample.answer)!r}."
    whole = f"prompt = {prompt!r}\nanswer = {sample.answer!r}\nfields = {sample.fields!r}\n"
    return RewardError(f"{start} for {sample.label}. {detail}. {texts}", whole + fault.traceback)
