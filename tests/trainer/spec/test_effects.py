"""A key or a task's attribute that would have no effect is refused."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import optax
import pytest

from meshwright.spec import InputError, apply_overrides, check_change, parse_job, resolve_resources
from meshwright.spec.changes import changed_settings
from meshwright.task.definition import Task, as_task
from meshwright.worker.planning import settle
from meshwright.worker.prepare import Preparation

MODEL = {"model": {}, "data": {"train": "/a.txt"}, "training": {"steps": 9}}
TASK = {"task": {"entry": "a:b"}, "training": {"steps": 9}}


@pytest.mark.parametrize(
    ("others", "key", "value"),
    [
        ({"optimizer.name": "sgd"}, "optimizer.beta2", 0.95),
        ({"optimizer.name": "adafactor"}, "optimizer.beta1", 0.5),
        ({"optimizer.schedule": "constant"}, "optimizer.final_learning_rate", 0),
        ({"optimizer.schedule": "constant"}, "optimizer.decay_steps", 5),
        ({"model.family": "gpt2"}, "model.rope_theta", 5e5),
        ({"model.family": "qwen2"}, "model.attention_bias", False),
        ({"model.rope_scaling": {"kind": "linear", "factor": 2}}, "model.rope_scaling.original_length", 64),
        ({}, "data.text_field", "body"),
        ({"data.train": [{"path": "/a.jsonl", "text_field": "a"}]}, "data.fields", {"text": "b"}),
        ({"data.train": {"path": "/a.npy"}}, "data.train.text_field", "body"),
        ({"data.train": {"path": "builtin:random"}}, "data.train.split", "test"),
        ({"model": None, "task.entry": "a:b"}, "data.chat_template", "{{ messages }}"),
        ({"data.cache": "/cache"}, "data.reads_per_second", 9000),
        ({}, "resources.custom_chip", {"name": "mine", "like": "h100"}),
    ],
)
def test_a_key_with_no_effect_is_refused_and_the_full_spec_without_it_is_not(others, key, value):
    full = parse_job(job := apply_overrides(MODEL, others)).document()
    assert parse_job(full).document() == full

    with pytest.raises(InputError, match=f"{re.escape(key)}: this has no effect"):
        parse_job(apply_overrides(job, {key: value}))


def test_a_stored_spec_opens_with_a_key_that_has_no_effect():
    stored = apply_overrides(parse_job(MODEL).document(), {"optimizer.name": "sgd", "optimizer.beta2": 0.5})
    assert parse_job(stored, may_be_prepared=True).optimizer.beta2 == 0.5
    with pytest.raises(InputError, match=r"optimizer\.beta2"):
        parse_job(stored)


STORED = json.loads(Path(__file__).with_name("stored_specs.json").read_text())
"""Jobs as they were sent to version 0.1.0, and the full specs that it stored."""


@pytest.mark.parametrize("name", STORED)
def test_a_job_of_an_earlier_release_opens_and_resumes_unchanged(name):
    before = parse_job(STORED[name]["spec"], may_be_prepared=True)
    resumed = resolve_resources(parse_job(STORED[name]["requested"], before=before))

    assert before.document() == STORED[name]["spec"]
    assert check_change(before, resumed) == changed_settings(before, resumed) == []


@pytest.mark.parametrize("name", ["gpt2 with sgd", "lora", "preset", "script"])
def test_a_full_spec_of_an_earlier_release_can_be_submitted(name):
    assert parse_job(STORED[name]["spec"]).document() == STORED[name]["spec"]


def test_a_resume_keeps_a_key_with_no_effect_and_cannot_change_it():
    job = STORED["keys with no effect"]
    before = parse_job(job["spec"], may_be_prepared=True)
    with pytest.raises(InputError, match=r"optimizer\.beta2: this has no effect"):
        parse_job(apply_overrides(job["requested"], {"optimizer.beta2": 0.6}), before=before)

    previous = parse_job(STORED["task"]["spec"], may_be_prepared=True)
    prepared({"weight_decay": 10}, optax.adamw, previous)
    with pytest.raises(InputError, match=r"optimizer\.weight_decay: this has no effect"):
        prepared({"weight_decay": 5}, optax.adamw, previous)


def prepared(settings, optimizer, previous=None):
    """As a worker gets the job from the service, and hands it back."""
    sent = resolve_resources(parse_job(TASK | {"optimizer": settings})).document()
    preparation = Preparation(parse_job(sent, may_be_prepared=True), None, [], previous)
    return settle(preparation, Task(init=None, loss=None, optimizer=optimizer), False, print).document()


@pytest.mark.parametrize(
    ("optimizer", "key", "value"),
    [
        (optax.adamw, "weight_decay", 0),
        (optax.adamw, "weight_decay", 0.1),
        (optax.lion, "name", "adamw"),
        (optax.sgd(0.1), "beta1", 0.5),
        (optax.sgd(0.1), "learning_rate", 3e-4),
        (optax.sgd(0.1), "warmup_steps", 2),
    ],
)
def test_a_key_beside_a_tasks_own_optimizer_is_refused_even_at_its_default(optimizer, key, value):
    with pytest.raises(InputError, match=rf"optimizer\.{key}: this has no effect"):
        prepared({key: value}, optimizer)


def test_a_tasks_full_spec_has_the_keys_with_an_effect_and_can_be_submitted_again():
    constant = {"schedule": "constant"}
    shown = [
        prepared(*case)["optimizer"] for case in [({}, optax.sgd(0.1)), (constant, optax.sgd), ({}, None)]
    ]

    assert shown[0] == {"clip_norm": 1}
    assert shown[1] == {"learning_rate": 3e-4, "schedule": "constant", "warmup_steps": 0, "clip_norm": 1}
    assert shown[2] == parse_job(MODEL).document()["optimizer"]
    assert prepared(shown[1], optax.sgd)["optimizer"] == shown[1]
    assert prepared(shown[2], optax.sgd(0.1))["optimizer"] == shown[2]


def test_a_task_keeps_the_jobs_optimizer_on_a_resume():
    previous = parse_job(TASK | {"optimizer": {"name": "lion"}})
    prepared({}, optax.sgd, previous)
    with pytest.raises(InputError, match=r"optimizer\.name: the job was trained with lion"):
        prepared({}, None, previous)


def loss(model, batch, keys):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("eval_los", loss, "eval_loss"),
        ("evalLoss", loss, "eval_loss"),
        ("eval_loss_fn", loss, "eval_loss"),
        ("eval_batches", lambda rows: rows, "eval_batch"),
        ("eval_batches", lambda rows, keys: rows, "eval_batch"),
        ("on_eval", lambda step, model: None, "on_evaluation"),
        ("batch_thread", 8, "batch_threads"),
        ("optimiser", optax.sgd(0.1), "optimizer"),
        ("trianable", lambda path: True, "trainable"),
        ("rule", {"kernel": None}, "rules"),
        ("row", 1000, "rows"),
        ("own_collective", True, "own_collectives"),
    ],
)
def test_a_near_miss_for_an_attribute_is_refused(name, value, meant):
    with pytest.raises(InputError, match=rf"Task\.{name}: .* Did you mean {meant}\?"):
        as_task(SimpleNamespace(init=print, loss=loss, **{name: value}))


def test_a_tasks_ordinary_attributes_are_left_alone():
    class Mine:
        weight, rule, roles, batches, eval_losses, row, cols, batch_size = (
            0.5,
            True,
            ("user",),
            (),
            (),
            0,
            8,
            8,
        )
        init, loss, loss_fn, eval_loss = print, staticmethod(loss), staticmethod(loss), None

        def patch(self, image):
            raise NotImplementedError

        @property
        def costly(self):
            raise NotImplementedError

    assert as_task(Mine()).loss is loss
