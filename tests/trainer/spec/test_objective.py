"""The `objective` section's checks, and what may change in it on a resume."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from meshwright.spec import InputError, apply_overrides, check_change, load_job, parse_job, resolve_resources
from meshwright.spec.default_choices import same_work
from meshwright.spec.meshes import possible_meshes

JOB = {"model": {}, "data": {"train": "/a.jsonl"}, "training": {"steps": 9}}
DPO = {"objective.kind": "dpo"}
DISTILL = {"objective.kind": "distill", "objective.teacher": {"path": "org/teacher"}}
GRPO = {"objective.kind": "grpo", "objective.rewards": "mine:score", "code": "/code"}
OWN = {"objective.kind": "mine:Objective", "objective.teacher": "/teacher", "objective.any": [1]}
GPT2 = {"model.family": "gpt2", "model.max_length": 64}
SCHEMA = json.loads((Path(__file__).parents[3] / "protos/meshwright_protos/v1/job.schema.json").read_text())


def job(overrides):
    return parse_job(apply_overrides(JOB, overrides))


def with_teacher(**sizes):
    """A teacher as preparing leaves it."""
    model = job({"model": sizes}).document()["model"]
    return DISTILL | {"objective.teacher": {"path": "/teacher", "base": "bf16", "model": model}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"objective.beta": 0.1}, "objective.beta: next_token has no such key. Set kind: dpo or grpo"),
        (DPO | {"objective.z_loss": 1}, "objective.z_loss: dpo has no such key. Set kind: next_token"),
        (DPO | {"objective.betta": 1}, "objective.betta: unknown key. Did you mean beta?"),
        (DPO | {"objective.loss_type": "ipo"}, "Did you mean variant?"),
        (DPO | {"objective.learning_rate": 1}, "Did you mean learning_rate, under optimizer?"),
        (DPO | {"training.beta": 1}, "Did you mean beta, under objective?"),
        (DPO | {"objective.zzz": 1}, "Use kind, beta, variant, label_smoothing or reference."),
        (DPO | {"objective.reference": {"pretrained": "a/b"}}, "Did you mean path?"),
        (GRPO | {"objective.num_generations": 4}, "Did you mean group_size?"),
        (GRPO | {"objective.rewards": {"entry": "a:b", "wieght": 2}}, "Did you mean weight?"),
        ({"objective.kind": "distill"}, "objective.teacher: this key is required."),
        (GRPO | {"objective.rewards": ["a:b", "c:d", "a:b"]}, "objective.rewards: a:b is listed twice"),
        (GRPO | {"objective.rewards": {"entry": "a:b", "weight": 0}}, "objective.rewards: every weight is 0"),
        (GRPO | {"code": None}, "code: objective.rewards needs the module mine. Set code"),
        (DPO | {"code": "/code"}, "code: a built-in model runs none of it"),
        (
            DISTILL | {"objective.teacher": "https://me:pw@a.b/c"},
            "objective.teacher: https:// is not supported",
        ),
        (DISTILL | {"objective.teacher.step": 3}, "objective.teacher.step: this is for a job's directory"),
        (DISTILL | {"objective.teacher": {"path": "/a", "revision": "v1"}}, "teacher.revision: this is for"),
        (DISTILL | {"objective.teacher.family": "llama"}, "objective.teacher.family: a built-in family is"),
        (DPO | {"objective.reference": "builtin:sft"}, "Use builtin:start or builtin:base."),
        (DPO | {"objective.reference": "builtin:base"}, "builtin:base is the base of model.lora"),
        (
            DPO | {"model.lora": {}, "objective.reference": {"path": "builtin:base", "base": "int8"}},
            "objective.reference.base: builtin:base shares LoRA's frozen weights",
        ),
        (
            GRPO | GPT2 | {"objective.max_new_tokens": 24, "data.sequence_length": 41},
            "data.sequence_length: this gpt2 has 64 positions, for a prompt and its answer together. Use 40 ",
        ),
        (GRPO | GPT2, "objective.max_new_tokens: this gpt2 has 64 positions"),
        (
            with_teacher(family="gpt2", max_length=64) | {"data.sequence_length": 65},
            "data.sequence_length: objective.teacher has 64 positions",
        ),
        (
            with_teacher(heads=2) | {"parallelism.mesh.tensor": 4},
            "parallelism.mesh.tensor: 4 does not divide heads of objective.teacher (2). Use 1 or 2.",
        ),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        job(overrides)


@pytest.mark.parametrize(
    ("others", "key", "value", "remedy"),
    [
        (DPO | {"objective.variant": "ipo"}, "objective.label_smoothing", 0.1, {"objective.variant": None}),
        (DPO, "objective.variant", "robust", {"objective.label_smoothing": 0.1}),
        (GRPO, "objective.reference", "org/model", {"objective.beta": 0.1}),
        (GRPO, "objective.clip", 0.3, {"objective.steps_per_generation": 2}),
        (GRPO, "objective.clip_high", 0.3, {"objective.steps_per_generation": 2}),
        (DPO, "model.dropout", 0.1, DISTILL),
        (GRPO, "model.dropout", 0.1, {"model.dropout": 0}),
    ],
)
def test_a_key_is_refused_only_while_it_has_no_effect(others, key, value, remedy):
    with pytest.raises(InputError, match=f"{re.escape(key)}: this has no effect"):
        job(others | {key: value})
    job(others | {key: value} | remedy)


@pytest.mark.parametrize("overrides", [DPO, DISTILL, GRPO, OWN, with_teacher(family="qwen3", heads=2)])
def test_a_stored_job_parses_again_and_fits_the_schema(overrides):
    stored = json.loads(json.dumps(job(overrides).document()))

    assert parse_job(stored).document() == stored
    jsonschema.validate(stored, SCHEMA)
    jsonschema.validate(apply_overrides(JOB, overrides), SCHEMA)


@pytest.mark.parametrize("section", [{"beta": 1}, {"kind": "dpo", "z_loss": 1}, {"kind": "distill"}])
def test_the_schema_holds_each_kind_to_its_own_keys(section):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(JOB | {"objective": section}, SCHEMA)


def test_a_file_s_paths_texts_and_arguments_are_read_as_elsewhere(tmp_path):
    def read(section):
        (tmp_path / "job.yaml").write_text(
            f"model: {{}}\ndata: {{train: a.jsonl}}\ntraining: {{steps: 1}}\n{section}"
        )
        return load_job(tmp_path / "job.yaml").objective

    (tmp_path / "007").mkdir()
    named = read("objective: {kind: dpo, reference: {path: org/model, revision: 1.10}}").reference
    rewards = read("code: .\nobjective: {kind: grpo, rewards: [{entry: 'a:b', args: {by: {0: 1}}}]}").rewards

    assert (named.path, named.revision) == ("org/model", "1.10")
    assert read("objective: {kind: distill, teacher: 007}").teacher.path == str(tmp_path / "007")
    assert read("objective: {kind: 'a:B', teacher: {path: ./run}}").teacher.path == str(tmp_path / "run")
    assert read("objective: {kind: dpo, reference: 'gs://b/run'}").reference.path == "gs://b/run"
    assert rewards[0].args == {"by": {0: 1}}


def test_the_planner_gets_only_meshes_that_split_the_teacher_too():
    def sizes(overrides, axis):
        hardware = {"resources": {"accelerator": "cpu", "devices_per_host": 8}, "data.sequence_length": 64}
        return {
            mesh.all_sizes[axis] for mesh in possible_meshes(resolve_resources(job(overrides | hardware)))
        }

    experts = {"model": {"family": "mixtral", "experts": {"count": 8}}}
    assert sizes({}, "tensor") == {1, 2, 4}
    assert sizes(with_teacher(heads=2), "tensor") == {1, 2}
    assert sizes(with_teacher(width=36, heads=2), "fsdp") == {1, 2, 4}
    assert sizes(experts | with_teacher(family="mixtral", experts={"count": 2}), "expert") == {1, 2}


NAMED = {"objective.reference": {"path": "org/model"}}
DEFAULT = {"objective.reference": {"path": "builtin:start", "base": "bf16"}}
KL = GRPO | {"objective.beta": 0.1}


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, DPO, "objective.kind: the job was trained with next_token, and cannot go on with dpo"),
        (GRPO, KL, "objective.beta: the reference is the model as the run began"),
        (DPO | DEFAULT, DPO | NAMED, "objective.reference.path: the job was trained with builtin:start"),
        (DPO | NAMED, DPO, "objective.reference: the job was trained with org/model"),
        (with_teacher(), DISTILL, "objective.teacher.path: the job was trained with /teacher"),
        (
            with_teacher(),
            DISTILL | {"objective.teacher": {"path": "/teacher", "base": "int8"}},
            "objective.teacher.base: the job was trained with bf16",
        ),
    ],
)
def test_a_resume_keeps_its_kind_and_its_frozen_models(before, after, message):
    with pytest.raises(InputError, match=re.escape(message) + r".*checkpoint\.start_from\.weights_only"):
        check_change(job(before), job(after))


@pytest.mark.parametrize(
    ("before", "after", "change", "is_same_work"),
    [
        (DPO | DEFAULT, DPO | {"objective.beta": 0.2}, "beta was 0.1, and is now 0.2", True),
        (KL | DEFAULT, GRPO, "beta was 0.1, and is now 0.0", False),
        (GRPO, KL | NAMED, "beta was 0.0, and is now 0.1", False),
        (GRPO, GRPO | {"objective.group_size": 4}, "group_size was 8, and is now 4", False),
    ],
)
def test_another_key_may_change_with_a_note_and_a_new_size_is_planned_again(
    before, after, change, is_same_work
):
    assert check_change(job(before), job(after)) == [
        f"The checkpoint was trained with other settings. objective.{change}."
    ]
    assert same_work(job(before), job(after)) == is_same_work
