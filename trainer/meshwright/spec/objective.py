"""The `objective` section: a class of keys for each built-in kind."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from meshwright.schema.errors import InputError, one_of
from meshwright.schema.fields import Count, NonNegative, Number, Positive, Section, Size, Text
from meshwright.spec.code import ENTRY, EntrySpec, import_named
from meshwright.spec.frozen import FROZEN_KEYS, REFERENCE, FrozenModel, FrozenSpec
from meshwright.spec.mistakes import naming_mistakes

Records = Literal["documents", "pairs", "prompts"]
"""What `data` makes of each record: tokens to predict, a chosen and a rejected answer, or a prompt alone."""


class ObjectiveSpec(Section):
    """What a `model` is trained to do. A task has a loss of its own."""

    # A user's own kind has this class until its class is imported, which then checks the extra keys.
    model_config = ConfigDict(extra="allow")
    records: ClassVar[Records] = "documents"
    needs_reference: ClassVar[bool] = False
    """Whether the loss compares the model with a frozen one: `reference`, or else the starting model."""
    has_dropout: ClassVar[bool] = True
    """False where the loss compares two passes, which dropout would set apart."""

    kind: Text = "next_token"
    """`next_token`, `dpo`, `distill`, `grpo`, or `module:Name` in `code`. Each kind has its own keys."""

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in KINDS and (not ENTRY.fullmatch(kind) or ".py:" in kind):
            raise ValueError(f"{kind[:80]!r} is not known. Use {one_of([*KINDS, 'module:Name'])}")
        return kind

    @property
    def is_users_own(self) -> bool:
        return ":" in self.kind

    @property
    def frozen_models(self) -> dict[str, FrozenSpec]:
        """By their keys. Until the job is prepared, a reference that is left to the default is missing."""
        return {key: x for key in FROZEN_KEYS if isinstance(x := getattr(self, key, None), FrozenSpec)}

    def keys_without_effect(self) -> dict[str, str]:
        """Its keys that the others make idle, each with the reason. A job that gives one is refused."""
        return {}

    def evaluation_keys(self) -> dict[str, Any]:
        """The keys that the evaluation loss depends on. Losses under other values cannot be compared."""
        return self.model_dump(mode="json", exclude={"kind", *FROZEN_KEYS})


class OwnObjectiveSpec(ObjectiveSpec):
    """A user's own kind. Its frozen models are known without its class, for their paths and their sizes."""

    reference: FrozenModel | None = None
    teacher: FrozenModel | None = None


class ObjectiveKeys(ObjectiveSpec):
    """The base of every class that knows its keys."""

    model_config = ConfigDict(extra="forbid")


class NextTokenSpec(ObjectiveKeys):
    """The cross-entropy of each token, given the tokens before it."""

    z_loss: NonNegative = 0.0
    """In training, adds this times `logsumexp(logits)**2` to each token's loss. Evaluation leaves it out."""

    def evaluation_keys(self) -> dict[str, Any]:
        return {}


class DpoSpec(ObjectiveKeys):
    """Direct preference optimization, on pairs of a chosen and a rejected answer."""

    records = "pairs"
    needs_reference = True
    has_dropout = False

    beta: Positive = 0.1
    """The higher it is, the nearer the model stays to the reference."""
    variant: Literal["sigmoid", "ipo", "length_normalized", "robust"] = "sigmoid"
    """The loss on a pair."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The share of pairs that are taken to be labelled the wrong way round. `ipo` has none."""
    reference: FrozenModel | None = None
    """Default: the model as the run begins."""

    def keys_without_effect(self) -> dict[str, str]:
        if self.variant == "ipo":
            return {"label_smoothing": "ipo takes every label to be right"}
        if self.variant == "robust" and not self.label_smoothing:
            return {"variant": "robust is the same as sigmoid while label_smoothing is 0"}
        return {}


class DistillSpec(ObjectiveKeys):
    """The KL divergence from a frozen teacher's prediction of each token."""

    teacher: FrozenModel
    """A model of any family with the same tokenizer."""
    divergence: Literal["forward", "reverse"] = "forward"
    """`forward` is KL(teacher, student), and `reverse` is KL(student, teacher)."""
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 1.0
    """Both models' logits are divided by this, and the divergence is multiplied by its square."""
    next_token_share: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The share of the loss that is the plain cross-entropy of the text."""


class RewardSpec(EntrySpec):
    """An entry of `objective.rewards` that says more than `module:function`."""

    weight: Number = 1.0
    """What its score is multiplied by in the reward."""


def _as_rewards(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [x if isinstance(x, dict | RewardSpec) else {"entry": x} for x in entries]


class GrpoSpec(ObjectiveKeys):
    """Group relative policy optimization: the model answers each prompt several times, for a reward."""

    records = "prompts"
    has_dropout = False

    rewards: Annotated[
        tuple[RewardSpec, ...],
        Field(min_length=1, max_length=16),
        BeforeValidator(_as_rewards, json_schema_input_type=str | RewardSpec | list[str | RewardSpec]),
    ]
    """Functions in `code`, each as `module:function`. An answer's reward is the sum of their scores."""
    reward_timeout_seconds: Annotated[Positive, Field(le=86_400)] = 60.0
    """How long a function may take for one answer."""
    group_size: Annotated[Count, Field(ge=2, le=256)] = 8
    """Answers to each prompt. `training.batch_size` counts prompts."""
    max_new_tokens: Annotated[Count, Field(le=2**17)] = 256
    """An answer is cut off after this many tokens."""
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 1.0
    """The logits are divided by this, in sampling and in the loss."""
    cut_off_answers: Literal["ignore", "train"] = "ignore"
    """Whether an answer that was cut off is in the loss. Its reward always counts in its group's mean."""
    scale_advantages: bool = True
    """Divide each group's advantages by the standard deviation of its rewards."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the reference. With 0, there is no reference."""
    reference: FrozenModel | None = None
    """Default: the model as the run begins."""
    steps_per_generation: Annotated[Count, Field(le=64)] = 1
    """Answer the prompts of this many steps with the same weights. The later steps are then clipped."""
    clip: Annotated[Positive, Field(lt=1)] = 0.2
    """A token stops counting once its probability has moved by this share, the way its advantage asks."""
    clip_high: Positive | None = None
    """The same limit for a rise alone. Default: `clip`."""
    prompts_at_once: Size | None = None
    """The most prompts that a device answers at once. Default: all of its prompts, or the most that fit."""

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.beta > 0

    def keys_without_effect(self) -> dict[str, str]:
        reasons = {} if self.beta else {REFERENCE: "beta is 0"}
        if self.steps_per_generation == 1:
            is_fresh = "with steps_per_generation: 1 no probability has moved, and nothing is clipped"
            reasons |= dict.fromkeys(("clip", "clip_high"), is_fresh)
        return reasons

    def evaluation_keys(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"rewards", "max_new_tokens", "temperature"})

    @field_validator("rewards")
    @classmethod
    def _each_counts(cls, rewards: tuple[RewardSpec, ...]) -> tuple[RewardSpec, ...]:
        for place, each in enumerate(rewards):
            if any((other.entry, other.args) == (each.entry, each.args) for other in rewards[:place]):
                raise ValueError(f"{each.entry[:200]} is listed twice. Keep one, and give it a weight")
        if not any(each.weight for each in rewards):
            raise ValueError("every weight is 0. Raise one")
        return rewards


KINDS: dict[str, type[ObjectiveKeys]] = {
    "next_token": NextTokenSpec,
    "dpo": DpoSpec,
    "distill": DistillSpec,
    "grpo": GrpoSpec,
}


def class_for(values: Any) -> type[ObjectiveSpec]:
    """The class that checks the section's keys: its built-in kind's, or else `OwnObjectiveSpec`."""
    kind = values.get("kind") if isinstance(values, dict) else None
    return NextTokenSpec if kind is None else KINDS.get(str(kind).lower(), OwnObjectiveSpec)


def parse_objective(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    if (section := class_for(values)) is OwnObjectiveSpec:
        return section.model_validate(values)
    kind, values = next(name for name in KINDS if KINDS[name] is section), dict(values)
    for key in [key for key in values if key not in section.model_fields]:
        if not (others := [name for name in KINDS if key in KINDS[name].model_fields]):
            continue
        # A key of another kind that is set to null is left out, like any other.
        if (value := values.pop(key)) is not None:
            problem = {
                "error": ValueError(f"{kind} has no such key. Set kind: {one_of(others)}, or leave it out")
            }
            raise ValidationError.from_exception_data(
                section.__name__, [{"type": "value_error", "loc": (key,), "input": value, "ctx": problem}]
            )
    return section.model_validate(values | ({"kind": kind} if "kind" in values else {}))


def load_objective(objective: ObjectiveSpec) -> ObjectiveKeys:
    """The section as its kind's class. This imports a user's own kind, so the service never calls it."""
    if isinstance(objective, ObjectiveKeys):
        return objective
    found, (module, _, name) = import_named("objective.kind", objective.kind), objective.kind.partition(":")
    if not (isinstance(found, type) and issubclass(found, ObjectiveKeys)):
        raise InputError(f"objective.kind: {module} has no subclass of Objective that is called {name}.")
    if found.__abstractmethods__:
        raise InputError(f"objective.kind: {objective.kind} needs a loss method.")
    if found.records not in ("documents", "pairs"):
        raise InputError(
            f"objective.kind: {objective.kind} has records = {found.records!r}. Use 'documents' or 'pairs'."
        )
    # A class needs no field for its reference.
    values = objective.model_dump(exclude_unset=True, exclude={REFERENCE} - found.model_fields.keys())
    with naming_mistakes(found, "objective"):
        return found.model_validate(values)
