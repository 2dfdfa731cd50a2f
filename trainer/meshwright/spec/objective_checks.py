"""Checks between the `objective` section and the rest of a job."""

from meshwright.schema.errors import InputError
from meshwright.spec.code import ENTRY
from meshwright.spec.frozen import BASE, START, FrozenSpec
from meshwright.spec.job import JobSpec
from meshwright.spec.objective import GrpoSpec, Records, load_objective
from meshwright.spec.urls import check_location


def check_frozen_models(spec: JobSpec) -> None:
    for name, frozen in spec.objective.frozen_models.items():
        key = f"objective.{name}"
        check_location(key, frozen.path)
        if frozen.path.lower().startswith("builtin:") and not frozen.is_own:
            raise InputError(f"{key}: {frozen.path[:80]!r} is not known. Use {START} or {BASE}.")
        if frozen.revision and not frozen.is_hub_name:
            raise InputError(f"{key}.revision: this is for a Hugging Face name. Leave it out.")
        if frozen.step and (frozen.is_hub_name or frozen.is_own):
            raise InputError(
                f"{key}.step: this is for a job's directory, and {frozen.path} is not one. Check the path, "
                "or leave it out."
            )
        if frozen.family and (not ENTRY.fullmatch(frozen.family) or ".py:" in frozen.family):
            raise InputError(
                f"{key}.family: a built-in family is read from the model's files. Leave it out, or use "
                "module:Name."
            )
        if frozen.is_own:
            _check_own(key, frozen, spec)
        model = spec.known_model if frozen.is_own else frozen.known_model
        for each in model.architecture().parameters() if model and frozen.base == "nf4" else ():
            if each.is_projection and each.is_adaptable and each.shape[-1] % 2:
                raise InputError(
                    f"{key}.base: nf4 pairs up outputs, and {each.name} has {each.shape[-1]}. Use int8."
                )


def _check_own(key: str, frozen: FrozenSpec, spec: JobSpec) -> None:
    for name in ("family", "model"):
        if getattr(frozen, name):
            raise InputError(f"{key}.{name}: {frozen.path} is the job's own model. Leave it out.")
    has_lora = spec.model and spec.model.lora
    if has_lora and frozen.base != "auto":
        raise InputError(f"{key}.base: {frozen.path} shares LoRA's frozen weights. Use model.lora.base.")
    may_inherit_lora = spec.checkpoint.start_from and not (spec.model and spec.model.is_filled_in)
    if frozen.path == BASE and not (has_lora or may_inherit_lora):
        raise InputError(f"{key}: {BASE} is the base of model.lora, which this job lacks. Use {START}.")


def check_positions(spec: JobSpec, records: Records | None = None) -> None:
    """A model that learns its positions has only so many, and with `grpo` the answers need some.

    A row of pairs may be longer, since it holds both answers: each pair is checked as the data is read.
    A user's objective is checked only once its class is imported, which gives its `records`.
    """
    records = records or (None if spec.objective.is_users_own else spec.objective.records)
    if spec.data is None or records in (None, "pairs"):
        return
    answer = _answer_length(spec)
    length = spec.data.sequence_length if spec.data.has_length else 1
    for key, model in spec.known_models.items():
        if (positions := model.architecture().most_positions) is None or length + answer <= positions:
            continue
        problem = f"{f'this {model.family}' if key == 'model' else key} has {positions} positions"
        if not answer:
            raise InputError(f"data.sequence_length: {problem}. Use no more.")
        problem += ", for a prompt and its answer together"
        if answer < positions:
            raise InputError(f"data.sequence_length: {problem}. Use {positions - answer} or fewer.")
        raise InputError(f"objective.max_new_tokens: {problem}. Use fewer, such as {positions // 2}.")


def within_positions(spec: JobSpec, length: int) -> int:
    """A default `data.sequence_length`, cut to what `check_positions` allows."""
    if load_objective(spec.objective).records == "pairs":
        return length
    return min(length, most_positions(spec) or length)


def most_positions(spec: JobSpec) -> int | None:
    """How many learnt positions the data may take in each of the job's models. None if none has a limit."""
    limits = filter(None, (model.architecture().most_positions for model in spec.known_models.values()))
    return min((positions - _answer_length(spec) for positions in limits), default=None)


def _answer_length(spec: JobSpec) -> int:
    return spec.objective.max_new_tokens if isinstance(spec.objective, GrpoSpec) else 0


def check_rewards_have_code(spec: JobSpec) -> None:
    environment = spec.environment
    has_code = spec.code or environment.pip or "PYTHONPATH" in environment.variables
    if isinstance(spec.objective, GrpoSpec) and not has_code:
        module = spec.objective.rewards[0].entry.partition(":")[0]
        raise InputError(
            f"code: objective.rewards needs the module {module[:200]}. Set code to the folder that holds it, "
            "or name its package in environment.pip."
        )
