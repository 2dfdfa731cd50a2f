"""Opening the devices, and holding them to what the job asked for."""

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import jax

from meshwright.events import FailureCode
from meshwright.hardware import chip_of_device_kind, local_platform
from meshwright.launch import Group
from meshwright.launch.slurm_and_mpi import ambient_group
from meshwright.sharding.mesh import count_slices
from meshwright.spec import JobSpec, Offer, resolve_resources
from meshwright.spec.accelerators import describe_unknown, platform_here
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.group import join

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_EXTRAS = {"gpu": "cuda", "tpu": "tpu"}


def open_devices(spec: JobSpec, group: Group | None) -> JobSpec:
    """Joins the group, and returns the spec with its resources set to the devices that are there."""
    asked = spec.resources.accelerator
    platform = platform_here(spec.resources)
    if platform == "cpu":
        peers = group or ambient_group()
        spec = resolve_resources(spec, Offer("cpu", hosts=peers.size if peers else 1))
        jax.config.update("jax_num_cpu_devices", spec.resources.devices_per_host)
    elif platform != local_platform():
        raise _wrong(f"resources.accelerator: this machine offers no {asked}. Use cpu, or another machine.")
    jax.config.update("jax_platforms", _JAX_PLATFORMS[platform])
    join(group, platform, spec.resources.devices_per_host)
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        if platform == "cpu":
            raise
        problem = f"resources.accelerator: JAX cannot open this machine's {platform.upper()}s."
        said = f"JAX said: {error}"
        if importlib.util.find_spec("libtpu" if platform == "tpu" else "jax_plugins"):
            # A killed worker may still hold them, or one may be broken.
            raise WorkerFailure(FailureCode.WORKER_ERROR, f"{problem} {said}") from error
        raise _wrong(f"{problem} Install the {_EXTRAS[platform]} extra, or use cpu. {said}") from error
    return match_devices(spec, devices)


def match_devices(spec: JobSpec, devices: Sequence[Any]) -> JobSpec:
    kind, asked = devices[0].device_kind, spec.resources
    chip = chip_of_device_kind(devices[0].platform, kind)
    if asked.custom_chip and asked.chip.describes(kind):
        chip = asked.chip
    if chip is None:
        raise _wrong(describe_unknown("this machine", kind))
    if asked.accelerator and not asked.chip.describes(kind):
        raise _wrong(
            f"resources.accelerator: the job asks for {asked.accelerator}, but the chips are {kind}."
        )
    cores = len({getattr(device, "core_on_chip", 0) for device in devices})
    if chip.platform == "tpu" and cores != chip.devices_per_chip:
        raise _wrong(
            f"resources.accelerator: a {chip.name} chip is {chip.devices_per_chip} of JAX's devices, but "
            f"each of these is {cores}. A chip in a chips file must be like one with the same number."
        )
    hosts, slices = len({device.process_index for device in devices}), count_slices(devices)
    found = {"hosts": hosts, "devices_per_host": len(devices) // hosts, "slices": slices}
    for key, count in found.items():
        if getattr(asked, key) not in (None, count):
            raise _wrong(f"resources.{key}: the job asks for {getattr(asked, key)}, but there are {count}.")
    topology = None
    if chip.platform == "tpu":
        sides = [len({device.coords[axis] for device in devices}) for axis in range(chip.topology_rank)]
        topology = "x".join(map(str, sides))
        if asked.topology and math.prod(map(int, asked.topology.split("x"))) != math.prod(sides):
            raise _wrong(
                f"resources.topology: the job asks for {asked.topology}, but the slice is {topology}."
            )
    return resolve_resources(
        spec.replace("resources", accelerator=chip.name, **found), Offer(topology=topology)
    )


def _wrong(message: str) -> WorkerFailure:
    return WorkerFailure(FailureCode.WRONG_DEVICES, message)
