"""What may differ between a checkpoint's job and the job that goes on from it."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from meshwright.families.config import ORIGIN_KEYS
from meshwright.families.storage import CODE_TYPES
from meshwright.schema.errors import InputError
from meshwright.spec.argument_keys import with_real_keys
from meshwright.spec.credentials import hide_credentials, without_credentials
from meshwright.spec.frozen import FROZEN_KEYS, REFERENCE, FrozenSpec
from meshwright.spec.job import JobSpec
from meshwright.spec.json_values import Place, dotted
from meshwright.spec.objective import GrpoSpec

_FIXED_KEYS = (
    ("data", "eval_fraction"),
    ("training", "seed"),
)
FREE_MODEL_KEYS = {*ORIGIN_KEYS, "dropout", "experts.balance_weight"}
_FREE_FOR_WEIGHTS = ("lora.train_also", "lora.adapter")
_MOST_DIFFERENCES = 20
_LONGEST_VALUES = 400
_LEFT_OUT = object()


def check_change(
    before: JobSpec,
    after: JobSpec,
    otherwise: str = "start a new job with another checkpoint.directory",
    *,
    step: int | None = None,
) -> list[str]:
    """Refuses a change to the model or to the order of the data, and returns notes on the other changes.

    `step` is that of the checkpoint. The training data is compared by its tokens when it is read, so that its
    files may move.
    """
    remedy = f"Change it back, or {otherwise}."
    if before.kind != after.kind:
        raise InputError(f"{after.kind}: the job was trained as a {before.kind}. {remedy}")
    check_objective_change(before, after)
    old, new = without_credentials([_stored(before), _stored(after)])
    keys = [("model", key) for key in _known_changes(before, after) if key not in FREE_MODEL_KEYS]
    may_have_moved = all(
        spec.model and os.path.isabs(spec.model.pretrained or "") for spec in (before, after)
    )
    if not may_have_moved and not after.leaves_open("pretrained"):
        keys.append(("model", "pretrained"))
    keys += _FIXED_KEYS
    if _adds_tokens(after) or not after.inherits_tokenizer:  # An inherited tokenizer has them already.
        keys.append(("data", "added_tokens"))
    # A task that names no optimizer may have its own, which shows only once it is loaded.
    if not after.task or "name" in after.optimizer.model_fields_set:
        keys.append(("optimizer", "name"))
    if differences := _differences(old, new, keys):
        raise InputError(f"{differences} {remedy}")
    notes = []
    if before.steps and after.steps and (was := _schedule(before)) != (now := _schedule(after)):
        notes.append(f"This reshapes the learning-rate schedule. It was {was}, and is now {now}.")
        if step:
            last, first = (
                before.optimizer.rate_at(step, before.steps),
                after.optimizer.rate_at(step + 1, after.steps),
            )
            notes[-1] += f" The rate goes from {last:.3g} at step {step} to {first:.3g} at step {step + 1}."
    if changed := changed_settings(before, after):
        notes.append(f"The checkpoint was trained with other settings. {' '.join(changed)}")
    return notes


def check_objective_change(before: JobSpec, after: JobSpec) -> None:
    """Refuses another kind of objective, and another reference or teacher."""
    old, new = before.objective, after.objective
    remedy = "or begin a new run from its weights, with checkpoint.start_from.weights_only."
    if old.kind != new.kind:
        raise InputError(
            f"objective.kind: the job was trained with {old.kind}, and cannot go on with {new.kind}. "
            f"Change it back, {remedy}"
        )
    held, named = old.frozen_models, new.frozen_models
    is_own = named[REFERENCE].is_own if REFERENCE in named else new.needs_reference
    if is_own and not (REFERENCE in held or old.needs_reference):
        key = "beta" if isinstance(new, GrpoSpec) else REFERENCE
        raise InputError(
            f"objective.{key}: the reference is the model as the run began, and the job was trained without "
            f"keeping that. Change it back, name a model in objective.reference, {remedy}"
        )
    for key in sorted(held.keys() & named.keys()):
        for name, was, now in _frozen_changes(held[key], named[key]):
            raise InputError(
                f"objective.{key}.{name}: the job was trained with {was}, and cannot go on with {now}. Its "
                f"checkpoints hold the {key}, whose source is not read again. Change it back, {remedy}"
            )
    if is_own and REFERENCE not in named and REFERENCE in held and not held[REFERENCE].is_own:
        raise InputError(
            f"objective.reference: the job was trained with {held[REFERENCE].path}, and cannot go on with "
            f"the default. Give it again, {remedy}"
        )


def _frozen_changes(was: FrozenSpec, now: FrozenSpec) -> Iterator[tuple[str, Any, Any]]:
    """A key that is left open follows the checkpoint. Until `was` is prepared, its own keys may be open."""
    if hide_credentials(was.path) != hide_credentials(now.path):
        yield "path", hide_credentials(was.path), hide_credentials(now.path)
    commit = was.model and was.model.revision
    if commit and now.revision not in (None, was.revision, commit):
        yield "revision", was.revision or commit, now.revision
    if was.model and now.step not in (None, "best", was.step):
        yield "step", was.step, now.step
    if "auto" not in (was.base, now.base) and was.base != now.base:
        yield "base", was.base, now.base
    if was.model and was.family != now.family:  # A checkpoint does not choose what is imported.
        yield "family", was.family, now.family


def changed_settings(before: JobSpec, after: JobSpec) -> list[str]:
    """A sentence for each key that may change on a resume, and that changes what is learnt."""
    # A manifest holds no credentials, and a new password makes no other run.
    old, new = with_real_keys(without_credentials([_settings(before), _settings(after)]))
    changed = _known_changes(before, after)
    for key, setting in (("dropout", "dropout"), ("experts.balance_weight", "experts")):
        if key not in changed:
            old["model"][setting] = new["model"][setting]
    if after.training.precision == "auto":  # The checkpoint's is kept.
        old["training"]["precision"] = "auto"
    found: list[str] = []
    for place, was, now in _changes(old, new, ()):
        if len(found) == _MOST_DIFFERENCES:
            return [*found, "More keys differ."]
        values = f"was {_shown(was)}, and is now {_shown(now)}"
        # A variable may hold a secret, and so may a long value, which must not be cut.
        is_shown = place[0] != "environment" and len(values) <= _LONGEST_VALUES
        found.append(f"{dotted(place)} {values if is_shown else 'differs'}.")
    return found


def check_weights_fit(before: JobSpec, after: JobSpec) -> None:
    """Compares the shapes of two models. A task's arrays are compared as they are restored."""
    if not (before.model and after.model):
        return
    old, new = _stored(before), _stored(after)
    keys = [("model", key) for key in after.model.shape_keys]
    if lora := before.model.lora:  # Floats can be stored anew in any form, but codes cannot.
        changed = (key for key in _lora_changes(before, after) if key not in _FREE_FOR_WEIGHTS)
        keys += [("model", key) for key in changed if key != "lora.base" or lora.base in CODE_TYPES]
    if _adds_tokens(after) and after.model.vocab_size > before.model.vocab_size:
        keys = [key for key in keys if key != ("model", "vocab_size")]
    old["model"]["experts"], new["model"]["experts"] = (
        x.expert_shapes() or None for x in (before.model, after.model)
    )
    keys += [("model", key) for key in _experts_keys(old["model"], new["model"])]
    if differences := _differences(old, new, keys):
        raise InputError(f"{differences} Leave it out, or use another checkpoint.start_from.")


def late_skips(before: JobSpec, after: JobSpec, step: int) -> list[str]:
    """Notes on new ranges in `data.skip_steps` that a run which goes on from `step` has already entered."""
    old = set(before.data.skip_steps if before.data else ())
    new = after.data.skip_steps if after.data else ()
    return [
        f"data.skip_steps: [{first}, {last}] passes over nothing, since step {first} is done. "
        "Resume from an earlier step."
        for first, last in new
        if first <= step and (first, last) not in old
    ]


def changed_model_keys(before: JobSpec, after: JobSpec) -> list[str]:
    """Leaves out the keys that `after` has yet to decide. Those of the experts are like `experts.count`."""
    if not (before.model and after.model):
        return []
    old, new = _stored(before)["model"], _stored(after)["model"]
    # A family may have gained a key since. It has changed only if it differs from its default.
    keys = [
        key for key in old | after.model.model_dump(exclude_defaults=True) if key not in ("experts", "lora")
    ]
    keys += [*_experts_keys(old, new), *_lora_changes(before, after)]
    if _adds_tokens(after) and after.model.vocab_size < before.model.vocab_size:  # It has yet to grow.
        keys.remove("vocab_size")
    return [key for key in keys if _at(old, key) != _at(new, key) and not _leaves_open(after, key)]


def _experts_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The keys to compare: each of the section's own if both models have it, and else the section."""
    if old.get("experts") and new.get("experts"):
        return [f"experts.{key}" for key in old["experts"] | new["experts"]]
    return ["experts"]


def _lora_changes(before: JobSpec, after: JobSpec) -> list[str]:
    assert before.model is not None
    assert after.model is not None
    was, now = before.model.lora, after.model.lora
    if not (was and now):
        return ["lora"] if was or now else []
    same = {"adapter_revision"}
    # `auto` follows the checkpoint. A checkpoint whose own job has it is in f32.
    if now.base == "auto" or (was.base, now.base) == ("auto", "f32"):
        same.add("base")
    # The checkpoint has the adapter's weights, so the job need not name it, and its folder may move.
    if not now.adapter or (os.path.isabs(now.adapter) and os.path.isabs(was.adapter or "")):
        same.add("adapter")
    if (now.adapter and after.model.awaits_config) or (after.checkpoint.start_from and not after.known_model):
        same |= {"rank", "alpha", "targets", "train_also"} - now.model_fields_set
    if _adds_tokens(after) and now.train_also is None:
        same.add("train_also")
    return [
        f"lora.{key}" for key, old in was if key not in same and (old or None) != (getattr(now, key) or None)
    ]


def _adds_tokens(spec: JobSpec) -> bool:
    return bool(spec.data and spec.data.added_tokens)


def _leaves_open(spec: JobSpec, key: str) -> bool:
    """Beside a pretrained model or a checkpoint, `experts` may be given in part."""
    section, _, inner = key.partition(".")
    if section == "experts" and inner and spec.model and not spec.known_model:
        return inner not in getattr(spec.model, section).model_fields_set or spec.leaves_open(section)
    return spec.leaves_open(section)


def _at(values: dict[str, Any], key: str) -> Any:
    section, _, inner = key.partition(".")
    return values[section].get(inner) if inner else values.get(section)


def _known_changes(before: JobSpec, after: JobSpec) -> list[str]:
    """Only a worker has the class that can compare a family's own keys with their stored form."""
    unchecked = (after.model and after.model.model_extra) or {}
    # Once a model is settled, a key that it still leaves out, such as `lora`, is off.
    is_settled = before.model and before.model.is_filled_in
    changed = [key for key in changed_model_keys(before, after) if key not in unchecked]
    return [key for key in changed if is_settled or not _leaves_open(before, key)]


def _stored(spec: JobSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", exclude_none=True)


def _settings(spec: JobSpec) -> dict[str, Any]:
    """Leaves out the hardware, the layout, and how often the job logs and saves."""
    experts = spec.model and spec.model.experts
    settings: dict[str, Any] = {
        "model": {
            "dropout": spec.model and spec.model.dropout,
            "experts": experts and {"balance_weight": experts.balance_weight},
        },
        "objective": spec.objective.model_dump(exclude=set(FROZEN_KEYS)),
        "task": spec.task and spec.task.model_dump(),
        "training": spec.training.model_dump(
            include={"batch_size", "precision", "ema_decay"}, exclude_none=True
        ),
        "optimizer": spec.optimizer.model_dump(exclude_none=True),
    }
    if spec.runs_user_code:
        settings |= {"code": spec.code, "environment": spec.environment.model_dump(include={"variables"})}
    if spec.data:
        weights = [getattr(entry, "weight", None) for entry in spec.data.train]
        mixture = weights if len(weights) > 1 and any(weights) else None
        settings["data"] = {"skip_steps": spec.data.skip_steps, "train": {"weight": mixture}}
    return settings


def _changes(was: Any, now: Any, place: Place) -> Iterator[tuple[Place, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _changes(was.get(key, _LEFT_OUT), now.get(key, _LEFT_OUT), (*place, str(key)))
    elif was != now:
        yield place, was, now


def _shown(value: Any) -> str:
    return "left out" if value is _LEFT_OUT else json.dumps(value, ensure_ascii=False)


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[tuple[str, str]]) -> str:
    sentences = []
    for section, key in keys:
        was, now = (_at(values.get(section, {}), key) for values in (old, new))
        if was != now:
            sentences.append(f"{section}.{key}: the job was trained with {was}, and cannot go on with {now}.")
    return " ".join(sentences)


def _schedule(spec: JobSpec) -> str:
    optimizer = spec.optimizer
    text = f"{optimizer.learning_rate:g} from step {optimizer.peak_step(spec.steps)}"
    if optimizer.schedule == "constant":
        return text
    start, end = optimizer.decay_span(spec.steps)
    how = {"linear": " in a line", "wsd": f" from step {start}"}.get(optimizer.schedule, "")
    return f"{text} falling{how} to {optimizer.final_learning_rate:g} at step {end}"
