"""A reference and a teacher: where their weights come from, and that a run keeps them."""

import itertools
import json
import re
import shutil
import sys

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import meshwright as mw
from meshwright.data.tokenizing import Share
from meshwright.events import Planned, Step
from meshwright.hub.config import config_of
from meshwright.inference.export import export
from meshwright.inference.load import with_model
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright.storage import CheckpointDirectory, CheckpointError
from meshwright.worker import planning
from meshwright.worker.prepare import open_inputs, prepare
from tests.trainer import reference
from tests.trainer.hub.folders import model_with, write_tokenizer
from tests.trainer.jobs import RARELY, attempt, batches_for, program_for, tiny_document, tiny_job
from tests.trainer.objectives.post_training import dpo_job, figures, grpo_job

OWN = "tests.trainer.objectives.watching:"
REFERENCE, TEACHER = {"objective.kind": f"{OWN}Reference"}, {"objective.kind": f"{OWN}Teacher"}
STEPS = 3
FAST = {"model.layers": 1, "training.steps": STEPS, "optimizer.learning_rate": 0.03}
LORA = {"model.lora": {"rank": 2, "alpha": 8}}


def prepared(directory, overrides, **mesh):
    """The job as a service's worker gets it."""
    settings = FAST | {"checkpoint.directory": str(directory), "parallelism.mesh": mesh} | overrides
    found = prepare(*open_inputs(resolve_resources(parse_job(tiny_document(settings))), Share()), None)
    document = json.loads(json.dumps(resolve(found.spec, found.previous).document()))
    return parse_job(document, may_be_prepared=True).with_family()


def run(directory, overrides, until=None, **mesh):
    """The frozen model's loss at each step, and the trained one's."""
    rows = [x for x in attempt(prepared(directory, overrides, **mesh), until_step=until) if type(x) is Step]
    return [row.metrics.get("frozen") for row in rows], [row.loss for row in rows]


def starting(source, weights_only=True):
    return {"checkpoint.start_from": {"path": str(source), "weights_only": weights_only}}


def newest(directory):
    return CheckpointDirectory(directory).checkpoints()[-1]


def frozen_types(directory):
    arrays = newest(directory).manifest().arrays
    return {name: record.dtype for name, record in arrays.items() if name.startswith("frozen.")}


@pytest.fixture(scope="module")
def losses_in():
    """From a checkpoint to its weights' textbook loss on each step's rows, with LoRA's updates merged."""
    program = program_for(tiny_job(FAST))
    batches = jax.device_get(list(itertools.islice(batches_for(program), STEPS)))
    textbook = jax.jit(lambda weights: [reference.mean_loss(program.spec.model, weights, x) for x in batches])

    def losses(directory, **which):
        weights = flatten_dict(jax.device_get(mw.restore(directory, **which)), sep=".")
        for name in [name.removesuffix("_lora_a") for name in weights if name.endswith("_lora_a")]:
            a, b = weights.pop(f"{name}_lora_a"), weights.pop(f"{name}_lora_b")
            weights[name] = weights[name] + 4 * np.stack(
                [np.tensordot(*x, 1) for x in zip(a, b, strict=True)]
            )
        return pytest.approx(list(map(float, textbook(weights))), abs=2e-5)

    return losses


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A job's directory, with a checkpoint of each step and a moving average."""
    directory = tmp_path_factory.mktemp("tuned")
    run(directory, {"checkpoint.every_steps": 1, "training.ema_decay": 0.5, "model.dropout": 0.1})
    return directory


@pytest.fixture(scope="module")
def exported(tuned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "model"
    with_model(str(tuned), lambda saved: export(saved, folder), print)
    return folder


def test_the_reference_is_the_starting_model_even_once_its_source_is_gone(
    tuned, losses_in, tmp_path, monkeypatch
):
    job = REFERENCE | starting(shutil.copytree(tuned, tmp_path / "source")) | {"model.dropout": 0}
    first, losses = run(tmp_path / "run", job, until=1)
    shutil.rmtree(tmp_path / "source")
    rest, later = run(tmp_path / "run", job)

    assert first + rest == losses_in(tuned)
    assert first == losses
    assert later[-1] < rest[-1] - 0.01
    checkpoint, names = newest(tmp_path / "run"), frozen_types(tmp_path / "run").keys()
    assert names == {
        f"frozen.reference.{name}" for name in flatten_dict(mw.restore(tmp_path / "run"), sep=".")
    }
    assert checkpoint.base().manifest().arrays.keys() == names
    assert len(list((tmp_path / "run").glob("*/base-*"))) == 1
    assert not list(checkpoint.path.glob("arrays/frozen*"))
    monkeypatch.setitem(sys.modules, OWN.removesuffix(":"), None)  # Exporting must not import it.
    with_model(str(tmp_path / "run"), lambda saved: export(saved, tmp_path / "out"), print)
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.slow
def test_lora_copies_only_what_it_trains_and_a_resume_keeps_that_choice(tuned, losses_in, tmp_path):
    job = REFERENCE | LORA | {"model.dropout": 0}
    new, _ = run(tmp_path / "new", job | starting(tuned))
    again, _ = run(tmp_path / "again", job | starting(tmp_path / "new"), until=1)
    rest, _ = run(tmp_path / "again", job)

    assert new == losses_in(tuned)
    assert not frozen_types(tmp_path / "new")
    assert (
        prepared(
            tmp_path / "on", job | starting(tmp_path / "new", False) | {"training.steps": 9}
        ).objective.reference.path
        == "builtin:base"
    )
    assert again + rest == losses_in(tmp_path / "new") != new
    assert {name[-7:] for name in frozen_types(tmp_path / "again")} == {"_lora_a", "_lora_b"}


@pytest.mark.parametrize("mode", [pytest.param(x, marks=RARELY) for x in ("auto", "explicit", "manual")])
def test_weights_that_lora_trains_whole_are_copied(mode, tuned, losses_in, tmp_path):
    lora = {"model.lora": {"rank": 2, "train_also": ["norms", "output"]}, "parallelism.mode": mode}

    assert run(tmp_path, REFERENCE | lora | starting(tuned), fsdp=2, tensor=2)[0] == losses_in(tuned)
    names = {"unembedding", "final_norm", "layers.attention_norm", "layers.mlp_norm"}
    assert frozen_types(tmp_path).keys() == {f"frozen.reference.{name}" for name in names}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"model.family": "gpt2", "model.kv_heads": None, "model.max_length": 32}, marks=RARELY),
        pytest.param({"model.family": "qwen3_moe", "model.experts": {"balance": "bias"}}, marks=RARELY),
    ],
)
def test_a_copy_in_bf16_changes_no_product_and_is_saved_once(model, tmp_path):
    job = REFERENCE | model | {"training.precision": "bf16", "checkpoint.every_steps": 1}
    frozen, losses = run(tmp_path, job)

    assert frozen[0] == losses[0]
    types = frozen_types(tmp_path)
    assert (
        types["frozen.reference.layers.attention.query"] == types["frozen.reference.embedding"] == "bfloat16"
    )
    assert types["frozen.reference.final_norm"] == "float32"
    assert len(list(tmp_path.glob("*/base-*"))) == 1
    in_f32 = prepared(tmp_path, job | {"training.precision": "f32", "training.steps": 9})
    assert in_f32.objective.reference.base == "bf16"


@pytest.mark.parametrize(
    ("mode", "source"),
    [
        pytest.param("manual", "folder", marks=RARELY),
        pytest.param("explicit", "step", marks=RARELY),
        pytest.param("auto", "directory", marks=RARELY),
    ],
)
def test_a_teacher_of_another_family_gives_its_textbook_loss(
    mode, source, tuned, exported, losses_in, tmp_path
):
    teacher = {"folder": str(exported), "directory": str(tuned), "step": {"path": str(tuned), "step": 1}}
    student = {"model": {"family": "gpt2", "layers": 1, "width": 16, "heads": 2, "max_length": 32}}
    job = TEACHER | student | {"objective.teacher": teacher[source], "parallelism.mode": mode}

    frozen, _ = run(tmp_path, job | {"training.microbatch_size": 2}, fsdp=2, tensor=2)

    assert frozen == losses_in(tuned, step=1 if source == "step" else None)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_teacher_with_lora_is_kept_by_a_run_that_goes_on_elsewhere(tuned, losses_in, tmp_path):
    run(tmp_path / "teacher", LORA | starting(tuned))
    job, expected = (
        TEACHER | {"objective.teacher": str(tmp_path / "teacher")},
        losses_in(tmp_path / "teacher"),
    )
    first, _ = run(tmp_path / "a", job, until=1)
    shutil.rmtree(tmp_path / "teacher")
    rest, _ = run(
        tmp_path / "b", job | starting(tmp_path / "a", False) | {"training.precision": "auto"}, fsdp=4
    )

    assert first + rest == expected
    assert newest(tmp_path / "b").base().manifest().arrays == newest(tmp_path / "a").base().manifest().arrays
    # Only the weights go into a job with another objective.
    run(tmp_path / "c", starting(tmp_path / "b"))
    assert newest(tmp_path / "c").base() is None


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("source", "base", "codes"), [("folder", "int8", "int8"), ("run", "nf4", "uint8")])
def test_a_teacher_may_be_quantized(source, base, codes, tuned, exported, losses_in, tmp_path):
    teacher = {"path": str(tuned if source == "run" else exported), "base": base}

    frozen, _ = run(tmp_path, TEACHER | {"objective.teacher": teacher})

    assert frozen == pytest.approx(losses_in(tuned).expected, abs=0.05)
    assert frozen_types(tmp_path)["frozen.teacher.layers.mlp.up_codes"] == codes


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_resume_may_drop_the_reference_and_take_up_only_a_named_one(tuned, losses_in, tmp_path):
    job = {"objective.kind": f"{OWN}Optional", "objective.watches": True}
    run(tmp_path, job, until=1)
    assert run(tmp_path, job | {"objective.watches": False}, until=2)[0] == [None]

    with pytest.raises(
        InputError, match=r"objective\.reference: the reference is the model as the run began"
    ):
        prepared(tmp_path, job)
    (last,), _ = run(tmp_path, job | {"objective.reference": str(tuned), "training.ema_decay": 0.9})
    assert last == pytest.approx(losses_in(tuned).expected[-1], abs=2e-5)


def test_preparing_settles_a_directory_s_step_and_architecture(tuned, tmp_path):
    teacher = prepared(tmp_path, TEACHER | {"objective.teacher": str(tuned)}).objective.teacher

    assert (teacher.step, teacher.base, teacher.model.width, teacher.model.family) == (
        STEPS,
        "f32",
        32,
        "llama",
    )


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_a_tuned_model_s_dropout_and_objective_are_not_inherited(kind, tuned, tmp_path):
    section = {"kind": "grpo", "rewards": "a:b", "beta": 0.1} if kind == "grpo" else {"kind": "dpo"}
    job = FAST | starting(tuned) | {"objective": section, "checkpoint.directory": str(tmp_path)}
    job |= {"code": "/code"} if kind == "grpo" else {}
    with pytest.MonkeyPatch.context() as patch:  # The tiny job's text has neither pairs nor prompts.
        patch.setattr("meshwright.worker.prepare.open_splits", lambda *_: None)
        spec, _ = open_inputs(resolve_resources(parse_job(tiny_document(job))), Share())

    assert (spec.objective.kind, spec.objective.reference.path) == (kind, "builtin:start")
    assert spec.model.dropout == 0
    assert parse_job(spec.document()).document() == spec.document()


def test_a_source_that_cannot_serve_is_refused_by_its_key(tuned, exported, tmp_path):
    def refused(teacher, message, overrides={}):  # noqa: B006
        with pytest.raises(InputError, match=re.escape(message)):
            prepared(tmp_path / "run", TEACHER | {"objective.teacher": teacher} | overrides)

    other = shutil.copytree(exported, tmp_path / "other")
    tokenizer = {"data.tokenizer": write_tokenizer(other), "model.vocab_size": None}
    refused(str(tmp_path / "none"), "objective.teacher: " + f"{tmp_path}/none holds neither a checkpoint nor")
    refused({"path": str(tuned), "step": 9}, "objective.teacher.step: ")
    refused({"path": str(exported), "step": 1}, "objective.teacher.step: " + f"{exported} is a Hugging Face")
    refused(
        {"path": str(tuned), "family": "a:B"}, "objective.teacher.family: the checkpoint has the built-in"
    )
    refused(str(exported), "teacher: the id 256 is 'th' in the job's tokenizer, and no token", tokenizer)
    refused(str(tuned), f"objective.teacher: {tuned} has rows for 257 tokens, and the job has 265", tokenizer)
    np.save(tmp_path / "ids.npy", np.arange(300))
    ids = {"data.train": str(tmp_path / "ids.npy"), "model.vocab_size": 300}
    refused(str(tuned), "has the token id 299, and objective.teacher has 257 tokens", ids)
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    refused(str(other), f"objective.teacher: {other}: model.layers.0.mlp.")
    refused(str(tuned), "objective.teacher: unknown key", {"objective.kind": f"{OWN}Plain"})
    refused(None, "objective.teacher: this key is required")
    plain = {"objective.kind": f"{OWN}Plain", "objective.reference": str(tuned)}
    refused(None, "objective.reference: this has no effect", plain)


def test_damage_to_a_teacher_s_checkpoint_is_not_taken_for_the_job_s_own(tuned, tmp_path):
    source = shutil.copytree(tuned, tmp_path / "source")
    for file in newest(source).path.glob("arrays/ema.final_norm/**/0"):
        file.write_bytes(b"")

    with pytest.raises(CheckpointError, match=rf"^objective\.teacher: {source}") as failure:
        run(tmp_path / "run", TEACHER | {"objective.teacher": str(source)} | starting(tuned))
    assert failure.type is CheckpointError


def test_a_loss_that_asks_for_a_reference_is_told_how_to_get_one():
    with pytest.raises(InputError, match=r"asks for a reference, and has none\. Set needs_reference"):
        program_for(tiny_job({"objective.kind": f"{OWN}Forgetful"})).trace_step()


@pytest.mark.slow
def test_a_plan_counts_a_teacher_from_its_config_alone(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(
        json.dumps(config_of(model_with(preset="llama3.1-8b"), "bfloat16", {}))
    )
    document = {
        "model": {"preset": "llama3.2-1b"},
        "objective": {"kind": f"{OWN}Teacher", "teacher": str(tmp_path)},
        "data": {"train": "builtin:random", "sequence_length": 1024},
        "training": {"steps": 9, "remat": "full"},
        "parallelism": {"mesh": {"fsdp": 8}},
        "resources": {"accelerator": "h100", "devices_per_host": 8},
    }
    monkeypatch.setattr(planning, "use_virtual_devices", lambda spec: None)
    events = []

    planning.report_plan(resolve_resources(parse_job(document)), False, events.append)

    (memory,) = (event.plan["memory"] for event in events if isinstance(event, Planned))
    assert memory["frozen"] == pytest.approx(8.03e9 * 2 / 8, rel=0.01)
    assert memory["parameters"] == pytest.approx(1.236e9 * 4 / 8, rel=0.01)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_dpo_and_grpo_begin_level_with_a_tuned_model(lora, tmp_path):
    tokenizer = {"data.tokenizer": write_tokenizer(tmp_path / "tokenizer"), "model.vocab_size": None}
    # A model that had learnt the text would give only answers with equal rewards.
    run(tmp_path / "tuned", lora | tokenizer | {"objective.z_loss": 0.01, "optimizer.learning_rate": 1e-3})
    saved = newest(tmp_path / "tuned").manifest().arrays
    trained = [name for name in saved if name.startswith("parameters.") and (not lora or "_lora_" in name)]
    job = starting(tmp_path / "tuned") | {"model": None, "data.tokenizer": None, "data.eval": None}
    job |= {"training.steps": 2, "optimizer.learning_rate": 0.03}

    grpo = {"objective.beta": 0.1, "objective.cut_off_answers": "train"}  # Few answers end in 6 tokens.
    for make, settings, metric in ((dpo_job, {}, "margin"), (grpo_job, grpo, "kl")):
        spec, _ = open_inputs(make(tmp_path / metric, job | settings), Share())
        steps = figures(attempt(spec))

        assert steps[1]["norm"] > 0
        assert abs(steps[1][metric]) < 1e-6 < 1e-4 < abs(steps[2][metric]), steps
        frozen = newest(tmp_path / metric).base().manifest().arrays
        assert {name: x for name, x in frozen.items() if name.startswith("frozen.")} == {
            name.replace("parameters.", "frozen.reference."): saved[name] for name in trained
        }
