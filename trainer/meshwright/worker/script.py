"""Runs a user's function on every host, under the job's mesh."""

import dataclasses
import json
import math
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshwright.events import Finished, Prepared, Report, Result, Started
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, JobSpec, resolve
from meshwright.training.loading import find_entry

MOST_RESULT_BYTES = 2**20
_TOO_LARGE = (
    "script: a result may have at most 1 MiB as JSON. Write larger ones to a file, and return its path."
)


def run_script(spec: JobSpec, report: Report) -> Finished:
    spec = resolve(spec)
    assert spec.script is not None
    function, sizes = find_entry("script", spec.script), spec.mesh
    report(Prepared(spec.document()))
    report(Started(0))
    with jax.set_mesh(make_mesh(sizes.data, sizes.fsdp, sizes.tensor, mode=spec.parallelism.mode)):
        value = function(**spec.script.args)
    result = as_json(value)
    if len(json.dumps(result)) > MOST_RESULT_BYTES:
        raise InputError(_TOO_LARGE)
    report(Result(result))
    return Finished(0, stopped=False)


def as_json(value: Any) -> Any:
    """Arrays become lists. One that is spread over hosts is gathered, so every host must call this."""
    match value:
        case jax.Array() | np.ndarray() | np.generic():
            if value.size > MOST_RESULT_BYTES:
                raise InputError(_TOO_LARGE)
            if isinstance(value, jax.Array) and not value.is_fully_addressable:
                value = multihost_utils.process_allgather(value, tiled=True)
            return as_json(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case dict():
            return {str(key): as_json(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return as_json(value._asdict())
        case list() | tuple():
            return [as_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return as_json({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    raise InputError(
        f"script: its result holds a {type(value).__name__}. Return numbers, text and arrays, in lists and "
        "dictionaries."
    )
