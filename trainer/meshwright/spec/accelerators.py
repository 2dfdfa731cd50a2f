"""The platform of a job that names no accelerator. An unknown accelerator is an error, never the CPU."""

from meshwright.hardware import Platform, local_platform, unknown_accelerator
from meshwright.hardware.custom import users_file
from meshwright.schema.errors import InputError
from meshwright.spec.job import ResourcesSpec


def platform_here(resources: ResourcesSpec) -> Platform:
    """The platform that the job names, or else this machine's."""
    if resources.accelerator:
        return resources.chip.platform
    if name := unknown_accelerator():
        raise InputError(describe_unknown("this machine", name, str(users_file())))
    return local_platform()


def describe_unknown(owner: str, name: str, chips_file: str = "your chips file") -> str:
    """The error message for the unknown accelerator `name`, which `owner` has."""
    if name.lower().startswith("tpu"):
        advice = (
            f"Describe it in {chips_file}, as in `mine: {{like: tpu7x, device_kind: KIND}}` with JAX's name "
            "for it and the figures that differ, and set this key to that name."
        )
    else:
        advice = "Meshwright trains on TPUs and NVIDIA GPUs."
    return (
        f"resources.accelerator: {owner} has an accelerator that is not known: {name}. {advice} "
        "To train on the CPU, use cpu."
    )
