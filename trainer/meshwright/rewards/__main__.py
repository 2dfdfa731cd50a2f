"""A reward process. It answers each request of its scorer, on its main thread, where signals work."""

import asyncio
import contextlib
import decimal
import faulthandler
import functools
import inspect
import math
import numbers
import os
import random
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from meshwright.launch.user_code import user_failure
from meshwright.rewards.calls import SHOW_STACK, Fault, Sample, excerpt
from meshwright.spec import InputError
from meshwright.spec.code import import_named
from meshwright.spec.objective import RewardSpec

_FORM = "(prompt, answer, fields)"


def serve(connection: Connection) -> None:
    """A request is a `RewardSpec` to import, or a function's number and a `Sample` to call it with."""
    sys.path[:] = connection.recv()
    folder, loop = sys.path[0], asyncio.new_event_loop()  # A worker puts the job's code first.
    functions: list[Callable[..., Any]] = []
    reply: float | str | Fault | None
    while True:
        request = connection.recv()
        try:
            if isinstance(request, RewardSpec):
                reply = _load(request, functions)
            else:
                reply = _score(functions[request[0]], request[1], loop)
        except BaseException as error:
            failure = user_failure(error, folder)
            reply = Fault("raised an error", failure.message, failure.traceback)
        connection.send(reply)


def _load(reward: RewardSpec, functions: list[Callable[..., Any]]) -> str | None:
    """Adds the function to `functions`, or returns what is wrong with the job's entry."""
    module, _, name = reward.entry.partition(":")
    try:
        found = import_named("objective.rewards", reward.entry)
    except InputError as error:
        return str(error)
    if not callable(found) or isinstance(found, type):
        return f"objective.rewards: the module {module} has no function {name}."
    functions.append(functools.partial(found, **reward.args))
    signature = inspect.signature(found)
    form = f"Write it as `def {name.rpartition('.')[2]}{_FORM}`, which returns one answer's score"
    if {"completions", "prompts"} & (signature.parameters.keys() - reward.args.keys()):
        return (
            f"objective.rewards: {reward.entry} takes a list of completions, as in TRL. {form}. "
            'A column such as `solution` is `fields["solution"]`.'
        )
    try:
        signature.bind("prompt", "answer", "fields", **reward.args)
    except TypeError as error:
        return f"objective.rewards: {reward.entry}: {error}. {form}. The keys of its `args` come after those."
    return None


def _score(function: Callable[..., Any], sample: Sample, loop: asyncio.AbstractEventLoop) -> float | Fault:
    random.seed(int(sample.seed))
    np.random.seed(int(sample.seed) % 2**32)
    value = function(sample.prompt, sample.answer, sample.fields)
    if inspect.isawaitable(value):
        value = loop.run_until_complete(value)
    if value is None:
        return math.nan
    number = value.item() if getattr(value, "shape", None) == () else value
    with contextlib.suppress(OverflowError):
        if isinstance(number, numbers.Real | decimal.Decimal) and math.isfinite(number):
            return float(number)
    shown = excerpt(" ".join(repr(value).split()))
    return Fault(f"returned {shown}", "Return a finite number, a bool, or None where it does not apply")


def _outlast_preemption() -> None:
    """Slurm and systemd signal all of a job's processes, and the worker needs scores until it has saved.

    Unlike an ignored signal, a handler is not passed on to the programs that a function starts.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        before = signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, before))


if __name__ == "__main__":
    _outlast_preemption()
    faulthandler.enable()
    faulthandler.register(SHOW_STACK, chain=True)
    os.set_inheritable(_descriptor := int(sys.argv.pop()), False)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(_descriptor))
