"""The job once every choice is made. Preparing makes it, and workers only read it."""

from typing import Any, Self

from pydantic import model_validator

from meshwright.schema.fields import Size
from meshwright.spec.job import JobSpec, ParallelismSpec, ResourcesSpec
from meshwright.spec.mesh_axes import MeshSpec


class ResolvedResources(ResourcesSpec):
    accelerator: str
    hosts: Size
    devices_per_host: Size


class ResolvedParallelism(ParallelismSpec):
    mesh: MeshSpec


class ResolvedJob(JobSpec):
    """Its document has the job file's format. Reading one with `open_keys` fails."""

    parallelism: ResolvedParallelism
    resources: ResolvedResources

    @model_validator(mode="after")
    def _has_no_open_key(self) -> Self:
        if keys := open_keys(self):
            raise ValueError(f"the job is not resolved, since it leaves open {', '.join(keys)}")
        return self

    @classmethod
    def candidate(cls, spec: JobSpec, mesh: MeshSpec, **training: Any) -> Self:
        """One way to run `spec`. Its `open_keys` are not checked, since a plan needs no count of steps."""
        sections = dict(spec.replace("training", **training))
        sections["parallelism"] = ResolvedParallelism.model_validate(dict(spec.parallelism) | {"mesh": mesh})
        sections["resources"] = ResolvedResources.model_validate(dict(spec.resources))
        return cls.model_construct(set(spec.model_fields_set), **sections)

    @property
    def mesh(self) -> MeshSpec:
        return self.parallelism.mesh

    @property
    def microbatches(self) -> int:
        return self.microbatches_for(self.training.batch_size // self.mesh.batch_shards)


def open_keys(spec: JobSpec) -> list[str]:
    """What preparing has yet to decide. A task may keep `precision: auto`, which leaves it as written."""
    resources, training = spec.resources, spec.training
    is_open = {
        "resources": None in (resources.accelerator, resources.hosts, resources.devices_per_host),
        "parallelism.mesh": spec.parallelism.mesh is None or -1 in spec.parallelism.mesh.sizes.values(),
        "model": spec.model and not spec.model.is_filled_in,
        "data.sequence_length": spec.data and not spec.data.has_length,
        "training.steps": not spec.script and training.steps is None,
        "training.remat": not spec.script and training.remat == "auto",
        "training.precision": spec.model and training.precision == "auto",
    }
    return [key for key in is_open if is_open[key]]
