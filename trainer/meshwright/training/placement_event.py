"""Tells where a program's devices and parameters lie, for the dashboard to draw."""

import math

from meshwright.events import Placed
from meshwright.sharding.layout import names_in
from meshwright.training.program import Program

MOST_ARRAYS = 500


def placement(program: Program) -> Placed:
    """It lists only the `MOST_ARRAYS` largest arrays."""
    abstract = program.states.abstract
    names = sorted(program.states.names, key=lambda name: -math.prod(abstract[name].shape))
    arrays = []
    for name in names[:MOST_ARRAYS]:
        array = abstract[name]
        parts = [*array.sharding.spec, *[None] * array.ndim][: array.ndim]
        arrays.append(
            {
                "name": name.removeprefix("parameters."),
                "shape": list(array.shape),
                "bytes": math.prod(array.shape) * array.dtype.itemsize,
                "axes": [list(names_in(part)) for part in parts],
            }
        )
    processes = [device.process_index for device in program.mesh.devices.flat]
    return Placed(dict(program.mesh.shape), processes, arrays)
