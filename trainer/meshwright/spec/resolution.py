"""Fills in what a job leaves open: first the hardware, then the choices that depend on it."""

import math
from dataclasses import dataclass

from meshwright.hardware import CHIPS, Chip, cpu_has_bf16
from meshwright.spec.arithmetic import check_mesh
from meshwright.spec.errors import InputError, one_of
from meshwright.spec.job import JobSpec, MeshSpec, ResourcesSpec

_TPU_CHIPS_PER_HOST = 4
_MOST_CPU_DEVICES_PER_HOST = 256
_ASSUMED_MEMORY_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Offer:
    """The hardware that is there, which a job gets wherever its `resources` are silent."""

    accelerator: str = "cpu"
    hosts: int = 1
    devices_per_host: int = 1
    topology: str | None = None


def resolve_resources(spec: JobSpec, offer: Offer | None = None) -> JobSpec:
    """Sets `accelerator`, `hosts` and `devices_per_host`, and checks that a mesh fits them."""
    offer, asked = offer or Offer(), spec.resources
    chip = CHIPS[asked.accelerator or offer.accelerator]
    if chip.platform == "tpu":
        topology = asked.topology or offer.topology
        hosts, devices_per_host = _tpu_hosts(asked, chip, topology)
    else:
        for key in ("topology", "slices"):
            if getattr(asked, key) not in (None, 1):
                raise InputError(f"resources.{key}: only TPUs have this, not {chip.name}. Leave it out.")
        topology, hosts = None, asked.hosts or offer.hosts
        devices_per_host = asked.devices_per_host or _implied_by_mesh(spec, hosts) or offer.devices_per_host
        if chip.platform == "cpu" and devices_per_host > _MOST_CPU_DEVICES_PER_HOST:
            raise InputError(
                f"resources.devices_per_host: a cpu host has at most {_MOST_CPU_DEVICES_PER_HOST} devices, "
                f"not {devices_per_host}."
            )
    spec = spec.replace(
        "resources", accelerator=chip.name, hosts=hosts, devices_per_host=devices_per_host, topology=topology
    )
    _choose_mesh(spec)
    return spec


def resolve(spec: JobSpec, previous: JobSpec | None = None) -> JobSpec:
    """Makes each open choice, for a spec whose resources are resolved.

    `previous` is the resolved spec of the checkpoint that the job goes on from. Its precision is always kept,
    and its mesh and remat are kept on the same hardware.
    """
    if spec.script:
        return spec.replace("parallelism", mesh=_choose_mesh(spec))
    precision, remat = spec.training.precision, spec.training.remat
    if previous is not None:
        precision = previous.training.precision if precision == "auto" else precision
        if _same_work(spec, previous):
            spec = spec.replace("parallelism", mesh=spec.parallelism.mesh or previous.mesh)
            if remat == "auto" and spec.training.microbatch_size == previous.training.microbatch_size:
                remat = previous.training.remat
    if precision == "auto" and spec.model:
        precision = "bf16" if spec.resources.chip.platform != "cpu" or cpu_has_bf16() else "f32"
    spec = spec.replace("parallelism", mesh=_choose_mesh(spec)).replace("training", precision=precision)
    return spec.replace("training", remat=_choose_remat(spec) if remat == "auto" else remat)


def _same_work(spec: JobSpec, previous: JobSpec) -> bool:
    same_hardware = spec.resources.model_dump() == previous.resources.model_dump()
    return same_hardware and spec.training.batch_size == previous.training.batch_size


def _implied_by_mesh(spec: JobSpec, hosts: int) -> int | None:
    mesh = spec.parallelism.mesh
    if mesh is None or -1 in mesh.sizes.values():
        return None
    return math.ceil(math.prod(mesh.sizes.values()) / hosts)


def _tpu_hosts(asked: ResourcesSpec, chip: Chip, topology: str | None) -> tuple[int, int]:
    example = "4x4" if chip.topology_rank == 2 else "2x2x4"
    if topology is None or topology.count("x") + 1 != chip.topology_rank:
        raise InputError(f"resources.topology: {chip.name} needs the shape of a slice, such as {example}.")
    chips = math.prod(map(int, topology.split("x")))
    usual = chips if chips <= chip.most_chips_on_one_host else _TPU_CHIPS_PER_HOST
    if chips % usual:
        raise InputError(
            f"resources.topology: {topology} is not made of whole hosts. Use one like {example}."
        )
    # An eight-chip slice is sold both as one host and as two.
    sizes = dict.fromkeys([usual, _TPU_CHIPS_PER_HOST] if usual == 8 else [usual])
    shapes = [(asked.slices * chips // size, size) for size in sizes]
    for hosts, size in shapes:
        if asked.hosts in (None, hosts) and asked.devices_per_host in (None, size):
            return hosts, size
    key = "hosts" if asked.hosts not in (None, *(hosts for hosts, _ in shapes)) else "devices_per_host"
    raise InputError(
        f"resources.{key}: {asked.slices} x {chip.name} {topology} is "
        f"{one_of(f'{hosts} hosts of {size} chips' for hosts, size in shapes)}. Leave the key out."
    )


def _choose_mesh(spec: JobSpec) -> MeshSpec:
    resources = spec.resources
    devices, slices = resources.devices, resources.slices
    if spec.parallelism.mesh is None:
        fsdp = math.gcd(devices // slices, spec.model.width if spec.model else 0)
        sizes = MeshSpec(data=devices // fsdp, fsdp=fsdp).sizes
    else:
        sizes = spec.parallelism.mesh.sizes
        fixed = abs(math.prod(sizes.values()))
        sizes = {axis: max(devices // fixed, 1) if size == -1 else size for axis, size in sizes.items()}
    if (product := math.prod(sizes.values())) != devices:
        shape = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
        raise InputError(
            f"parallelism.mesh: {shape} is {product} devices, but the job has {devices} (hosts: "
            f"{resources.hosts}, devices_per_host: {resources.devices_per_host}). Use sizes that multiply "
            f"to {devices}, such as {{data: {devices}}}, or leave the mesh out."
        )
    if sizes["data"] % slices:
        raise InputError(
            f"parallelism.mesh.data: only this axis crosses slices, so it must be a multiple of "
            f"resources.slices. Use {slices}."
        )
    mesh = MeshSpec(**sizes)
    check_mesh(spec, mesh)
    return mesh


def _choose_remat(spec: JobSpec) -> str:
    """Keeps activations only where a rough count says that they fit with much to spare."""
    if not (spec.model and spec.data):
        return "none"
    model, mesh, length = spec.model, spec.mesh, spec.data.sequence_length
    chip = spec.resources.chip
    rows = spec.training.batch_size // mesh.batch_shards // spec.microbatches
    split = 4 * model.heads * model.head_width + 5 * model.mlp_width
    if chip.platform == "cpu" or (chip.platform == "gpu" and spec.training.precision == "f32"):
        split += 2 * model.heads * length  # Without a fused kernel the scores are kept too.
    values = model.layers * rows * length * (8 * model.width + split // mesh.tensor)
    activations = values * (2 if spec.training.precision == "bf16" else 4)
    state_and_gradients = 16 * model.parameter_count // (mesh.fsdp * mesh.tensor)
    fits = state_and_gradients + activations < 0.5 * (chip.memory_bytes or _ASSUMED_MEMORY_BYTES)
    return "none" if fits else "full"
