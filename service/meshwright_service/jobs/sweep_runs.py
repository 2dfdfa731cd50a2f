"""From a job and the values to try to the job of each run."""

import itertools
import json
from collections.abc import Sequence

from meshwright.spec import Document, InputError, apply_overrides
from meshwright.spec.credentials import HIDDEN, hide_credentials, without_credentials
from meshwright.spec.optimizer import NUMBER_KEYS, OptimizerSpec
from meshwright_client.search_space import MOST_RUNS, value_text
from meshwright_service.jobs import admission

_LONGEST_NAME = 200
_MOST_BYTES = 16 * 2**20
_FIXED_KEYS = ("name", "code", "checkpoint.directory", "notify.url")
_UNCOMPILED_KEYS = {"training.seed", *(f"optimizer.{key}" for key in NUMBER_KEYS)}


def parse_runs(spec_json: str, runs_json: Sequence[str]) -> list[Document]:
    """Each run's values, by dotted key."""
    if not 2 <= len(runs_json) <= MOST_RUNS:
        raise InputError(f"runs: a sweep has 2 to {MOST_RUNS:,} runs, and this has {len(runs_json):,}.")
    if len(runs_json) * len(spec_json) + sum(map(len, runs_json)) > _MOST_BYTES:
        raise InputError(
            f"runs: a sweep's jobs may have {_MOST_BYTES // 2**20} MiB together. Use fewer runs."
        )
    runs = [admission.parse_object(f"runs_json[{index}]", text) for index, text in enumerate(runs_json)]
    for key in (key for values in runs for key in values):
        if any(f"{fixed}.".startswith(f"{key}.") for fixed in _FIXED_KEYS):
            raise InputError(f"{key}: a sweep cannot vary this. Set it in the job file.")
    for values in runs:
        for key, later in itertools.pairwise(sorted(values, key=lambda key: key.split("."))):
            if later.startswith(f"{key}."):
                raise InputError(f"{later[:200]}: it is a part of {key[:200]}. Vary only one of the two.")
    return runs


def varied_keys(runs: Sequence[Document]) -> list[str]:
    keys = dict.fromkeys(key for values in runs for key in values)
    return [key for key in keys if len({json.dumps(values.get(key)) for values in runs}) > 1]


def label_of(values: Document, keys: Sequence[str]) -> str:
    """Such as `learning_rate=0.001,seed=2`. A key keeps as much of its path as tells it from the others."""

    def short(key: str) -> str:
        parts = key.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next((end for end in ends if sum(f".{other}".endswith(f".{end}") for other in keys) == 1), key)

    # A name may be cut within a password, which nothing would then find. No job may hold `HIDDEN` itself.
    values = without_credentials(values)
    return ",".join(f"{short(key)}={value_text(values.get(key))}" for key in keys).replace(HIDDEN, "*")


def name_of(base: Document) -> str:
    """The sweep's name, with which those of its runs begin."""
    return hide_credentials(str(base.get("name") or "job")).replace(HIDDEN, "*")[: _LONGEST_NAME // 2]


def document_of(base: Document, values: Document, label: str, folder: str) -> Document:
    """If the job names a `checkpoint.directory`, the run's checkpoints go in `folder` below it."""
    name = f"{name_of(base)}/{label}"[:_LONGEST_NAME]
    document = apply_overrides(base, values | {"name": name})
    if isinstance(section := document.get("checkpoint"), dict) and isinstance(section.get("directory"), str):
        section["directory"] = f"{section['directory'].rstrip('/')}/{folder}"
    return admission.parse_object("the run's job", json.dumps(document))


def program_of(values: Document, spec: Document) -> str:
    """It is the same for runs that share a compiled step. `spec` is the run's whole job."""
    shaping = {key: values[key] for key in values.keys() - _UNCOMPILED_KEYS}
    is_stateless = OptimizerSpec.model_validate(spec.get("optimizer", {})).is_stateless
    return json.dumps([shaping, is_stateless], sort_keys=True)
