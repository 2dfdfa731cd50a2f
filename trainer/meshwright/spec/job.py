"""The job file's schema. Each key's docstring is its entry in the reference and in the JSON Schema."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator

from meshwright.families import Family
from meshwright.families.config import ModelSpec
from meshwright.hardware import CHIPS, Chip
from meshwright.hardware.custom import check_definition, define_chip, find_definition, is_built_in
from meshwright.schema.divisors import divisors
from meshwright.schema.fields import Count, Integer, Natural, NonNegative, Positive, Section, Size, Text
from meshwright.spec.code import EntrySpec, EnvironmentSpec
from meshwright.spec.data import BYTES, DataSpec
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.spec.model import load_family, parse_model
from meshwright.spec.objective import GrpoSpec, NextTokenSpec, ObjectiveSpec, parse_objective
from meshwright.spec.optimizer import OptimizerSpec
from meshwright.spec.recovery import RecoverySpec
from meshwright.spec.tags import Tags
from meshwright.spec.tracking import Notify, TrackingSpec, without_webhook

TRAINING_SECTIONS = ("data", "training", "optimizer", "checkpoint")
MOST_HOSTS = 16_384
MOST_DEVICES_PER_HOST = 4096

Prompt = Annotated[str, Field(min_length=1, max_length=10_000)]


class TrainingSpec(Section):
    """How long to train, and how a step is computed."""

    steps: Count | None = None
    """Optimizer steps in the whole run. Give this or `epochs`."""
    epochs: Annotated[Positive, Field(le=1e6)] | None = None
    """How many times each row is trained on in the whole run. The steps are counted from the data."""
    batch_size: Size = 8
    """Rows in a step, over all devices."""
    microbatch_size: Size | None = None
    """The most rows that a device works on at once. Default: all of its rows, or the most that fit."""
    precision: Literal["auto", "bf16", "f32", "fp8"] = "auto"
    """Trained weights stay f32. `auto` is `bf16` unless the CPU lacks it, and leaves a task as written."""
    remat: Literal["auto", "none", "projections", "attention", "attended", "full", "offload"] = "auto"
    """What the backward pass [keeps and recomputes](planner.md#remat). With `auto`, the planner chooses."""
    eval_every_steps: Count | None = None
    """How often to evaluate. The last step is always evaluated, if there is held-out data."""
    patience: Count | None = None
    """End the run after this many evaluations in a row that are no better than the best."""
    sample_prompts: Annotated[tuple[Prompt, ...], Field(min_length=1, max_length=32)] | None = None
    """Prompts that the model answers at each evaluation, for the job's page."""
    ema_decay: Annotated[Positive, Field(lt=1)] | None = None
    """Keep a moving average of the trained weights, which is then what is evaluated and exported."""
    log_every_steps: Count = 10
    """How often to report metrics. The last step and evaluated ones are always reported."""
    seed: Natural = 0
    """Decides the starting weights and the order of the data."""

    @property
    def computes_in_bf16(self) -> bool:
        return self.precision in ("bf16", "fp8")


class ParallelismSpec(Section):
    """How the work is spread over devices."""

    mesh: MeshSpec | None = None
    """Default: the planner's choice. For a script, `fsdp` within a slice and `data` across slices."""
    mode: Literal["auto", "explicit", "manual"] = "auto"
    """Who decides on communication: the compiler, the arrays' types, or written collectives."""


class ResourcesSpec(Section):
    """The hardware to run on."""

    accelerator: Annotated[str, Field(json_schema_extra={"examples": list(CHIPS)})] | None = None
    """Or a chip from your chips file. `gpu` is any NVIDIA GPU. Default: what is there."""
    hosts: Size | None = None
    """Worker processes, over all slices: at most 16,384. Default: 1, or what `topology` implies."""
    min_hosts: Size | None = None
    """Under a service, go on with as few hosts as this, and grow again when more are free. Not for TPUs."""
    devices_per_host: Size | None = None
    """Default: what the mesh or `topology` implies; else a host's devices, or 1 on `cpu`."""
    topology: Annotated[str, Field(pattern=r"^[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}$")] | None = None
    """The shape of a TPU slice in chips, such as `4x4`."""
    slices: Size = 1
    """How many TPU slices."""
    min_slices: Size | None = None
    """As `min_hosts`, for TPUs. A slice cannot shrink."""
    custom_chip: dict[str, Any] | None = None
    """The `name` and figures of an `accelerator` that is not built in. Default: from your chips file."""

    @model_validator(mode="before")
    @classmethod
    def _find_the_chip(cls, values: Any) -> Any:
        """Copies a chip's entry into the job, so that workers and checkpoints need no chips file."""
        if not isinstance(values, dict):
            return values
        values, key = dict(values), "custom_chip"
        name, entry = values.get("accelerator"), values.pop(key, None)
        try:
            if not isinstance(entry, dict | None):
                raise ValueError("expected a section of keys")
            entry = entry and check_definition(entry)
            key = "accelerator"
            if isinstance(name, str | int | float):
                values[key] = name = str(name).lower()
                if entry and entry["name"] == name:
                    values["custom_chip"] = entry
                elif not is_built_in(name):
                    values["custom_chip"] = find_definition(name)
        except ValueError as error:
            problem = {"error": ValueError(str(error).removesuffix("."))}
            raise ValidationError.from_exception_data(
                cls.__name__, [{"type": "value_error", "loc": (key,), "input": name, "ctx": problem}]
            ) from None
        return values

    @property
    def chip(self) -> Chip:
        """Of a spec that names its accelerator, as a resolved one does."""
        assert self.accelerator is not None
        if self.custom_chip and self.custom_chip["name"] == self.accelerator:
            return define_chip(self.custom_chip)
        return CHIPS[self.accelerator]

    @property
    def devices(self) -> int:
        """Once `resolve_resources` has set the hosts and their devices."""
        assert self.hosts is not None
        assert self.devices_per_host is not None
        return self.hosts * self.devices_per_host


class StartFromSpec(Section):
    """Another run's checkpoint, which is used while `checkpoint.directory` has none. It is only read."""

    path: Text
    """One checkpoint, or a job's directory for its newest good one."""
    step: Count | Literal["best"] | None = None
    """Which of the directory's checkpoints: a step, or `best` by evaluation loss."""
    weights_only: bool = False
    """Begin at step 0 with a new optimizer, on any data. Otherwise go on as that run would."""


class CheckpointSpec(Section):
    """When and where the state is saved. It is also saved at the last step and on a stop."""

    directory: Text | None = None
    """A folder that every host sees, or a `gs://` or `s3://` URL. Default: under the service's storage."""
    every_steps: Count | None = None
    """Save at each multiple of this."""
    every_minutes: NonNegative = 10.0
    """Save when this long has passed since the last save. 0 turns it off."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every_steps: Count | None = None
    """Save at each multiple of this too, and keep those for good."""
    keep_best: Count | None = None
    """Also save and keep this many of the evaluated steps: those with the lowest evaluation loss."""
    retry_seconds: Positive = 300.0
    """How long the save at the last step or at a stop is retried. Other saves are retried without end."""
    start_from: StartFromSpec | None = None


class JobSpec(Section):
    """A job has exactly one of `model`, `task` and `script`."""

    version: Literal[1] = 1
    """The version of this format."""
    name: Annotated[Text, Field(max_length=200)] = "job"
    """A label."""
    priority: Annotated[Integer, Field(ge=-1000, le=1000)] = 0
    """A higher priority goes first, and may displace a lower one, which saves and waits."""
    tags: Tags | None = None
    """Up to 20 words, such as a project's name, by which jobs are listed and chip-hours are added up."""
    time_limit_hours: Annotated[Positive, Field(le=1e6)] | None = None
    """Save and stop once the job has held its hosts for this long. A resume begins the count again."""
    model: Annotated[SerializeAsAny[ModelSpec | None], BeforeValidator(parse_model)] = None
    objective: Annotated[SerializeAsAny[ObjectiveSpec], BeforeValidator(parse_objective)] = NextTokenSpec()
    task: EntrySpec | None = None
    """A function that returns your own model as a `meshwright.Task`."""
    script: EntrySpec | None = None
    """A function to run on all hosts, under the job's mesh."""
    code: Text | None = None
    """A folder that is sent with the job. Workers import from it and run in it."""
    environment: EnvironmentSpec = EnvironmentSpec()
    data: DataSpec | None = None
    training: TrainingSpec = TrainingSpec(steps=1)
    optimizer: OptimizerSpec = OptimizerSpec()
    parallelism: ParallelismSpec = ParallelismSpec()
    resources: ResourcesSpec = ResourcesSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    recovery: RecoverySpec = RecoverySpec()
    tracking: TrackingSpec | None = None
    notify: Notify = None

    @model_validator(mode="wrap")
    @classmethod
    def _leave_the_model_to_the_checkpoint(cls, values: Any, handler: Any) -> "JobSpec":
        """With `start_from`, the whole model may be left out, and a preset's values do not count as given."""
        spec: JobSpec = handler(values)
        if not (isinstance(values, dict) and spec.checkpoint.start_from and spec.kind == "model"):
            return spec
        if spec.model is None:
            return handler(values | {"model": {}})
        if spec.model.preset and isinstance(written := values["model"], dict):
            for section, keys in ((spec.model, written), (spec.model.experts, written.get("experts"))):
                if section and isinstance(keys, dict):
                    section.model_fields_set.intersection_update(key for key in keys if keys[key] is not None)
        return spec

    def document(self) -> dict[str, Any]:
        """Every key with its value, defaults included, as JSON types. Those still open are left out.

        Workers and checkpoints get this, so a webhook's URL has only its host.
        """
        unused: dict[str, Any] = dict.fromkeys(TRAINING_SECTIONS if self.script else (), True)
        if "objective" not in self.model_fields_set:  # A task has none, and a stored job stays as it was.
            unused["objective"] = True
        if self.data and not self.data.has_length:
            unused["data"] = {"sequence_length"}
        if self.task:  # The task may have an optimizer of its own, beside which only the given keys matter.
            unused["optimizer"] = _left_out(self.optimizer)
        unused["model"] = {key: True for key, _ in self.model or () if self.leaves_open(key)}
        if self.model and self.checkpoint.start_from and not self.known_model:
            parts = {key: _left_out(part) for key, part in self.model if isinstance(part, Section)}
            unused["model"] = parts | unused["model"]
        elif self.model and self.model.experts and not self.known_model:  # A config or a family has the rest.
            unused["model"] = {"experts": _left_out(self.model.experts)} | unused["model"]
        return without_webhook(self.model_dump(mode="json", exclude_none=True, exclude=unused))

    def given(self) -> dict[str, Any]:
        """Only the keys that were given, so that defaults still follow the keys they derive from."""
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, section: str, **values: Any) -> "JobSpec":
        """A copy with some keys of one section changed. The values are not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_family(self) -> Self:
        """The job with each of its models as its family's class. This imports a user's own family."""
        if not self.model:
            return self
        sections: dict[str, Any] = {"model": load_family(self.model)}
        frozen = {
            key: each.model_copy(update={"model": load_family(each.model)})
            for key, each in self.objective.frozen_models.items()
            if each.model
        }
        if frozen:
            sections["objective"] = self.objective.model_copy(update=frozen)
        return self.model_copy(update=sections)

    @property
    def kind(self) -> Literal["model", "task", "script"]:
        return "script" if self.script else "task" if self.task else "model"

    @property
    def runs_user_code(self) -> bool:
        """Such a job is rehearsed while it is prepared, always traced, and blamed for its exceptions."""
        return self.model is None or self.has_own_classes or isinstance(self.objective, GrpoSpec)

    @property
    def has_own_family(self) -> bool:
        """Whether the model or a frozen one is of the user's family, whose sizes only a worker can know."""
        is_named = any(each.family for each in self.objective.frozen_models.values())
        return is_named or bool(self.model and self.model.is_users_own)

    @property
    def has_own_classes(self) -> bool:
        """Whether reading the job's keys imports the user's code."""
        return self.has_own_family or self.objective.is_users_own

    @property
    def row_length(self) -> int:
        """The tokens in a row of the step. With `grpo`, a row holds a prompt and all its answers."""
        assert self.data is not None
        length, objective = self.data.sequence_length, self.objective
        if not isinstance(objective, GrpoSpec):
            return length
        answers = objective.group_size * objective.max_new_tokens
        # So the meshes that can split a prompt's length can split the row too.
        return length + answers + -answers % math.gcd(length, 384)

    @property
    def inherits_tokenizer(self) -> bool:
        return bool(self.checkpoint.start_from and self.data and not self.data.tokenizer)

    @property
    def tokenizer(self) -> str:
        """The one that the job names. If it `inherits_tokenizer`, the checkpoint's comes first."""
        return (self.data and self.data.tokenizer) or (self.model and self.model.pretrained) or BYTES

    def leaves_open(self, key: str) -> bool:
        """Whether a checkpoint, a pretrained model, a tokenizer or a user's family decides a `model` key."""
        if self.model is None or key in self.model.model_fields_set:
            return False
        if self.checkpoint.start_from or self.model.awaits_config or not isinstance(self.model, Family):
            return True
        return key == "vocab_size" and self.tokenizer != BYTES

    @property
    def known_model(self) -> Family | None:
        """The model, if its family's class and its sizes are known."""
        if not isinstance(self.model, Family) or self.model.awaits_config:
            return None
        return None if self.checkpoint.start_from and not self.model.has_sizes else self.model

    @property
    def known_models(self) -> dict[str, Family]:
        """`known_model` and the frozen models that are known as well, by keys such as `objective.teacher`."""
        frozen = {f"objective.{key}": x.known_model for key, x in self.objective.frozen_models.items()}
        return {key: model for key, model in ({"model": self.known_model} | frozen).items() if model}

    @property
    def steps(self) -> int:
        """It is 0 for a script, and for a run of `epochs` until its data is prepared."""
        return 0 if self.script else self.training.steps or 0

    def microbatches_for(self, rows: int) -> int:
        """The fewest equal parts of a device's rows that respect `microbatch_size`."""
        most = min(self.training.microbatch_size or rows, rows)
        return rows // max(size for size in divisors(rows) if size <= most)


def _left_out(section: Section) -> set[str]:
    return set(type(section).model_fields) - section.model_fields_set
