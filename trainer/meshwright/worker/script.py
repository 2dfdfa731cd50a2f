"""Runs a user's function on every host, under the job's mesh."""

import dataclasses
import functools
import json
import math
import os
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshwright.events import Finished, Prepared, Report, Result, Started
from meshwright.events.progress import Stage, mark
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, JobSpec, resolve
from meshwright.task.entry import find_entry

MOST_RESULT_BYTES = 2**20
_TOO_LARGE = (
    "script: a result may have at most 1 MiB as JSON. Write larger ones to a file, and return its path."
)


def run_script(spec: JobSpec, report: Report) -> Finished:
    spec = resolve(spec)
    assert spec.script is not None
    function, mesh = find_entry("script", spec.script), spec.mesh
    report(Prepared(spec.document()))
    report(Started(0))
    mark(Stage.SCRIPT)
    with jax.set_mesh(make_mesh(**mesh.sizes, mode=spec.parallelism.mode)):
        try:
            value = function(**spec.script.args)
        except SystemExit as leaving:
            if leaving.code:
                raise
            value = None
    _check_hosts_gather_alike(value)
    result = as_json(value, lambda array: multihost_utils.process_allgather(array, tiled=True))
    if len(json.dumps(result)) > MOST_RESULT_BYTES:
        raise InputError(_TOO_LARGE)
    report(Result(result))
    return Finished(0, stopped=False)


def _check_hosts_gather_alike(value: Any) -> None:
    """A host that gathers an array alone would wait for ever."""
    shapes = []
    as_json(value, lambda array: shapes.append(array.shape) or np.zeros(0))  # type: ignore[func-returns-value]
    if len(set(multihost_utils.process_allgather(np.uint32(zlib.crc32(str(shapes).encode()))).flat)) > 1:
        raise InputError("script: an array that is spread over the hosts must be returned by every host.")


def as_json(value: Any, gather: Callable[[jax.Array], np.ndarray]) -> Any:
    """Arrays become lists. `gather` fetches one that is spread over hosts."""
    convert = functools.partial(as_json, gather=gather)
    match value:
        case jax.Array() | np.ndarray() | np.generic():
            if value.size > MOST_RESULT_BYTES:
                raise InputError(_TOO_LARGE)
            if isinstance(value, jax.Array) and not value.is_fully_addressable:
                value = gather(value)
            return convert(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case dict():
            return {str(key): convert(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return convert(value._asdict())
        case list() | tuple():
            return [convert(item) for item in value]
    if dataclasses.is_dataclass(value):
        return convert({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    raise InputError(
        f"script: its result holds a {type(value).__name__}. Return numbers, text and arrays, in lists and "
        "dictionaries."
    )
