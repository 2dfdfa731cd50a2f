"""Lets all hosts reach one decision about checkpoint files, even when the work failed on some of them.

It goes through the coordinator's key-value store, so it compiles nothing, works from a background
thread while the devices train, and needs nothing of the disk or bucket that may be the trouble.
"""

import collections
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import distributed  # JAX has no public way to its key-value store.

from meshwright.schema.errors import InputError, RewardError
from meshwright.storage import CheckpointError, DamageError, StorageError

_Result = TypeVar("_Result")

# If hosts raise different errors, the earliest in this tuple wins, so an outage is never taken for damage.
_SHARED_ERRORS = (RewardError, InputError, StorageError, DamageError, CheckpointError)
# In effect no time-out: the supervisor detects a host that hangs, and JAX detects one that dies.
_WAIT_MILLISECONDS = 24 * 3600 * 1000
_rounds: collections.Counter[str] = collections.Counter()


def agree(topic: str, work: Callable[[], Any], decide: Callable[[list[Any]], Any]) -> Any:
    """Runs `work` on each host and `decide` on the lead, over all results. Every host gets the decision.

    Both must return JSON's types. If either raises one of `_SHARED_ERRORS`, every host raises it.
    Every host must make the same calls for a `topic`, from one thread at a time.
    """
    if jax.process_count() == 1:
        return decide([work()])
    client, host = distributed.global_state.client, jax.process_index()
    assert client is not None
    _rounds[topic] += 1
    last, key = (f"meshwright/{topic}/{_rounds[topic] - back}" for back in (1, 0))

    def get(name: object) -> Any:
        return json.loads(client.blocking_key_value_get(f"{key}/{name}", _WAIT_MILLISECONDS))

    client.key_value_set(f"{key}/{host}", json.dumps(_outcome(work)))
    if host == 0:
        outcomes = [get(other) for other in range(jax.process_count())]
        client.key_value_delete(last)
        if failures := [outcome for outcome in outcomes if "error" in outcome]:
            decision = min(failures, key=lambda failure: failure["error"])
        else:
            decision = _outcome(lambda: decide([outcome["value"] for outcome in outcomes]))
        client.key_value_set(f"{key}/decision", json.dumps(decision))
    if "error" in (decision := get("decision")):
        raise _SHARED_ERRORS[decision["error"]](*decision["arguments"])
    return decision["value"]


def from_lead(decide: Callable[[], Any]) -> Any:
    """Runs `decide` on the lead. Every host gets its result, or raises its error."""
    return agree("main", lambda: None, lambda _: decide())


def on_every_host(work: Callable[[], _Result]) -> _Result:
    """Runs `work` on every host and returns this host's result. If any host raises, all do."""
    results = []
    agree("main", lambda: results.append(work()), lambda _: None)
    return results[0]


def _outcome(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except _SHARED_ERRORS as error:
        kind = next(index for index, kind in enumerate(_SHARED_ERRORS) if isinstance(error, kind))
        details = [error.details] if isinstance(error, RewardError) else []
        return {"error": kind, "arguments": [str(error), *details]}
