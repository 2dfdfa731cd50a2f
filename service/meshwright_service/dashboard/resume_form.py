"""From the fields of the resume form to overrides of a job's keys."""

import math
from typing import Any

from meshwright.spec import InputError, parse_override
from meshwright.spec.mesh_axes import CROSS_SLICE_AXIS, MESH_AXES, axes_splitting
from meshwright_service.dashboard.forms import number_in
from meshwright_service.dashboard.job_files import bounded_json
from meshwright_service.store import Job

_HARDWARE = ("resources.hosts", "resources.devices_per_host", "resources.slices")
_MOST_OVERRIDES = 100


def offered_axes(job: Job) -> list[str]:
    """Every mesh axis, but none for experts where the model has none."""
    is_dense = "model" in job.spec and not job.spec["model"].get("experts")
    useless = axes_splitting("experts") if is_dense else ()
    return [axis for axis in MESH_AXES if axis in job.mesh or axis not in useless]


def overrides_json(fields: dict[str, str], job: Job) -> str:
    overrides: dict[str, Any] = {
        key: number
        for key in (*_HARDWARE, "training.steps", "training.patience")
        if (number := number_in(fields, key)) is not None
    }
    if "training.epochs" in fields:
        overrides["training.epochs"] = fields["training.epochs"][:30]
    more, spec = _other_changes(fields.get("more", "")), job.full_spec
    before = spec["resources"]
    after = before | {key.partition(".")[2]: overrides[key] for key in _HARDWARE if key in overrides}
    if given := {axis: size for axis in MESH_AXES if (size := number_in(fields, axis)) is not None}:
        mesh = spec["parallelism"].get("mesh", {})
        devices = after["hosts"] * after["devices_per_host"] * after["slices"] // before["slices"]
        # The mesh cannot be completed for a size below 1, or if "Other changes" sets the hardware.
        # It is then passed on as it is, for admission to check.
        if min(devices, *given.values()) < 1 or any(key.startswith("resources") for key in more):
            overrides["parallelism.mesh"] = {axis: abs(size) for axis, size in mesh.items()} | given
        else:
            overrides["parallelism.mesh"] = _completed(given, mesh, devices, after["slices"])
    elif (job.requested.get("parallelism") or {}).get("mesh") and after != before:
        overrides["parallelism.mesh"] = None
    return bounded_json(overrides | more)


def _other_changes(text: str) -> dict[str, Any]:
    if len(lines := [line for line in text.splitlines() if line.strip()]) > _MOST_OVERRIDES:
        raise InputError(f"Other changes: expected at most {_MOST_OVERRIDES} lines.")
    try:
        return dict(map(parse_override, lines))
    except InputError as error:
        raise InputError(f"Other changes: {str(error).removeprefix('--set ')}") from None


def _completed(given: dict[str, int], before: dict[str, int], devices: int, slices: int) -> dict[str, int]:
    """Each empty axis keeps as much of its size as still fits, and the outermost takes what is left.

    An optional axis that is neither in use nor given stays out.
    """
    axes = [name for name, axis in MESH_AXES.items() if not axis.is_optional or name in before | given]
    empty, product = [axis for axis in axes if axis not in given], math.prod(given.values())
    if devices % product or (not empty and product != devices):
        shape = " \N{MULTIPLICATION SIGN} ".join(f"{axis} {size}" for axis, size in given.items())
        noun = "devices" if devices > 1 else "device"
        raise InputError(
            f"Mesh: {shape} does not fit the job's {devices} {noun}. Use sizes that "
            f"{'divide' if empty else 'multiply to'} {devices}, change the hardware, "
            "or empty the mesh's fields."
        )
    mesh, left = dict(given), devices // product
    for axis in reversed(empty[1:]):
        # The axis that crosses slices must be left a multiple of their number.
        free = left // math.gcd(left, slices) if CROSS_SLICE_AXIS in empty else left
        mesh[axis] = math.gcd(before.get(axis, 1), free)
        left //= mesh[axis]
    return {axis: mesh.get(axis, left) for axis in axes}
