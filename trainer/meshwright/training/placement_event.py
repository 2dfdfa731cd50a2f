"""Tells where a program's devices and parameters lie, for the dashboard to draw."""

from meshwright.events import Placed
from meshwright.training.program import Program

MOST_ARRAYS = 500


def placement(program: Program) -> Placed:
    """The event lists only the `MOST_ARRAYS` largest arrays."""
    abstract = program.states.abstract
    names = sorted(program.states.names, key=lambda name: -abstract[name].size)
    arrays = [
        {
            "name": name.removeprefix("parameters."),
            "shape": list(abstract[name].shape),
            "bytes": abstract[name].size * abstract[name].dtype.itemsize,
            "axes": [list(axes) for axes in program.states.split(name)],
        }
        for name in names[:MOST_ARRAYS]
    ]
    processes = [device.process_index for device in program.mesh.devices.flat]
    return Placed(dict(program.mesh.shape), processes, arrays)
