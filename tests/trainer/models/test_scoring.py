"""Sample prompts in a run, and `meshwright eval` on its checkpoints. tests/peers has the harness's tasks."""

import csv
import dataclasses
import json
import math
import sys

import jax
import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.events import Notice, Sampled, Step
from meshwright.hub.tokenizer import Tokenizer
from meshwright.inference.decoding import Generator
from meshwright.inference.export import export
from meshwright.inference.load import with_model
from meshwright.inference.placement import model_on, precision_of
from meshwright.scoring.files import opening_files
from meshwright.scoring.request import Request
from meshwright.scoring.run import score
from meshwright.spec import InputError, parse_job
from meshwright.spec.data import SourceSpec
from meshwright.spec.objective import parse_objective
from meshwright.training import samples
from meshwright_service.cli import main
from tests.trainer.data.corpora import DPO, GRPO, data_job
from tests.trainer.hub.folders import BEGIN, END, START, write_lines, write_tokenizer
from tests.trainer.jobs import attempt, program_for, text_files, tiny_document
from tests.trainer.models.test_export import logits_of, one_device
from tests.trainer.models.test_families import chat_job
from tests.trainer.models.test_generation import mesh_of

pytestmark = pytest.mark.xdist_group("scoring")

PROMPTS = ["1", "2 2 3 <|end|> 5"]
FIELDS = {"instruction": "question", "output": "answer"}


def records(numbers):
    return [{"question": f"{n} " * (1 + n % 4), "answer": "ok " * (1 + n % 3)} for n in numbers]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its folder and its events. It trains LoRA on a quantized base in manual mode, and learns to stop."""
    folder = tmp_path_factory.mktemp("scored")
    settings = {
        "model.layers": 1,
        "model.lora": {"rank": 8, "base": "int8"},
        "data.train": write_lines(folder / "train.jsonl", records(range(60))),
        "data.eval": write_lines(folder / "held.jsonl", records(range(60, 97))),
        "data.fields": FIELDS,
        "data.sequence_length": 40,
        "training.eval_every_steps": 3,
        "training.sample_prompts": PROMPTS,
        "optimizer.learning_rate": 0.03,
        "parallelism.mode": "manual",
        "checkpoint": {"directory": str(folder / "run"), "every_steps": 3},
    }
    return folder, attempt(chat_job(settings, fsdp=2, tensor=2))


def eval_losses(events):
    return {x.step: x.eval_loss for x in events if isinstance(x, Step) and x.eval_loss is not None}


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs `meshwright` in this process, and gives its exit status, output and errors."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["meshwright", *map(str, words)])
        with pytest.raises(SystemExit) as leaving:
            main()
        return leaving.value.code, *capfd.readouterr()

    return run


def test_each_evaluation_answers_the_prompts_as_chats_with_that_steps_weights(run):
    folder, events = run
    answered = {event.step: event for event in events if isinstance(event, Sampled) and event.step}
    saved = with_model(str(folder / "run"), lambda saved: saved, pytest.fail, step=3)
    model, expected = jax.device_get(saved.on(one_device())), []

    for prompt in PROMPTS:
        turns = saved.tokenizer.encode([f"user\n{prompt}".replace("<|end|>", "\0"), "\n", "assistant\n"])
        question = [token for x in turns[0].tolist() for token in (b"<|end|>" if x == 0 else [x])]
        text = given = [START, *question, END, *turns[1], START, *turns[2]]
        while len(text) < len(given) + 128 and text[-1] != END:
            text = [*text, int(logits_of(model, np.pad(text, (0, 192 - len(text))))[len(text) - 1].argmax())]
        expected.append(saved.tokenizer.decode(text[len(given) :]))

    assert list(answered) == [3, 6]
    assert answered[3] == Sampled(3, PROMPTS, expected)
    assert answered[6].answers != expected


def test_prompts_stay_plain_for_a_job_on_text_and_those_that_do_not_fit_are_passed_over(monkeypatch):
    settings = {"data.train": str(text_files()), "data.eval_fraction": 0.1, "training.sample_prompts": ["x"]}
    program, events, asked = program_for(spec := chat_job(settings)), [], []
    monkeypatch.setattr(program, "compile_step", lambda: type("Step", (), {"memory_analysis": list}))
    monkeypatch.setattr(Generator, "__init__", lambda *_: None)
    monkeypatch.setattr(
        Generator, "__call__", lambda _, model, prompts, *a, **k: asked.extend(prompts) or [[]]
    )
    monkeypatch.setattr(Generator, "peak_bytes", 2**30)

    for free in (2**31, 2**31 - 2):
        monkeypatch.setattr(samples, "_free_bytes", lambda free=free: free)
        samples.Sampler(program, open_splits(spec), events.append)(1, program.states.abstract)

    assert asked == [[BEGIN, ord("x")]]
    assert [type(event) for event in events] == [Sampled, Notice]
    assert "they are not answered, since that takes 1.00 GiB" in events[1].text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "nothing is held out"),
        ({"model": None, "task.entry": "a:b", "data.eval_fraction": 0.1}, "built-in"),
    ],
)
def test_prompts_that_would_never_be_answered_are_refused(overrides, message):
    with pytest.raises(InputError, match=rf"training\.sample_prompts: .*{message}"):
        parse_job(tiny_document({"training.sample_prompts": ["a"], **overrides}))


def test_a_file_in_any_format_gets_the_loss_that_the_run_found_at_that_step(run, command, tmp_path):
    folder, events = run
    with open(sheet := tmp_path / "held.csv", "w", newline="") as file:
        csv.writer(file).writerows([FIELDS.values(), *(x.values() for x in records(range(60, 97)))])
    files = ["--data", folder / "held.jsonl", "--data", sheet, "--data", folder / "train.jsonl"]

    status, out, _ = command("eval", folder / "run", *files, "--step", 3, "--batch-size", 5, "--json")

    held, as_sheet, trained = map(json.loads, out.splitlines())
    row = next(event for event in events if isinstance(event, Step) and event.step == 3)
    assert (status, held["file"], held["step"], held["documents"]) == (0, str(folder / "held.jsonl"), 3, 37)
    assert held["loss"] == as_sheet["loss"] == pytest.approx(row.eval_loss, abs=1e-5)
    assert held["bits_per_byte"] == pytest.approx(row.metrics["eval_bits_per_byte"], abs=1e-5)
    assert held["perplexity"] == pytest.approx(math.exp(held["loss"]))
    assert (trained["documents"], trained["loss"] != held["loss"]) == (60, True)


@pytest.mark.parametrize(
    ("objective", "fields"),
    [
        ({"kind": "dpo"}, {"chosen": "good", "rejected": "bad"}),
        ({"kind": "grpo", "rewards": "gone:reward"}, {"prompt": "task"}),
        ({"kind": "gone:Objective"}, {"chosen": "good"}),
    ],
)
def test_after_any_objective_a_file_is_read_as_documents(run, tmp_path, objective, fields):
    saved = with_model(str(run[0] / "run"), lambda saved: saved, pytest.fail)
    chats = write_lines(tmp_path / "a.jsonl", [{"instruction": "a" * 50, "output": "b"}])
    pairs = write_lines(tmp_path / "b.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    job = saved.job.replace("data", fields=fields, eval=(SourceSpec(path=chats, fields=fields),))
    job = job.model_copy(update={"objective": parse_objective(objective)})
    saved = dataclasses.replace(saved, job=job)

    with opening_files(saved, Request("", files={"a": chats})) as (file,):
        assert file.rows[0].targets[file.rows[0].weights > 0].tolist() == [ord("b"), END]
    with (
        pytest.raises(InputError, match=r"--data: .*it is a preference pair.* gives the next-token loss"),
        opening_files(saved, Request("", files={"b": pairs})),
    ):
        pass


@pytest.mark.parametrize("job", [DPO, GRPO], ids=["dpo", "grpo"])
@pytest.mark.parametrize("field", ["question", "prompt"])
def test_prompts_are_chats_if_the_jobs_pairs_or_prompts_are(tmp_path, job, field):
    path = write_lines(tmp_path / "a.jsonl", [{field: "q", "chosen": "a", "rejected": "b"}])
    folder = write_tokenizer(tmp_path / "tokenizer")
    spec = data_job(path, job=job | {"training.sample_prompts": ["x"]}, tokenizer=folder, eval=path)

    (prompt,) = samples._prompts(spec, open_splits(spec), Tokenizer.load("", folder))

    assert prompt[0] == (START if field == "question" else BEGIN)


@pytest.mark.slow
def test_an_export_is_scored_on_a_mesh_in_bf16_with_the_settings_that_it_is_given(run, tmp_path):
    folder, events = run
    with_model(str(folder / "run"), lambda saved: export(saved, tmp_path / "out", dtype="bf16"), pytest.fail)
    settings = {"fields": FIELDS, "sequence_length": 40}
    files, mesh = {"held": str(folder / "held.jsonl")}, mesh_of(fsdp=2, context=2, tensor=2)
    request = Request(str(tmp_path / "out"), precision="bf16", files=files, data_settings=settings)

    (found,) = score(request, pytest.fail, lambda _: mesh)

    assert found["loss"] == pytest.approx(eval_losses(events)[6], abs=0.02)
    assert abs(eval_losses(events)[6] - eval_losses(events)[3]) > 0.04
    saved = with_model(request.source, lambda saved: saved, pytest.fail)
    up = model_on(saved, mesh, "bf16").layers.mlp.up[...]
    assert (up.dtype.name, up.addressable_data(0).size) == ("bfloat16", up.size // 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        assert precision_of(saved) == "bf16"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--data: there is nothing to score"),
        (["--data", "absent.jsonl"], "--data: "),
        (["--data", "BAD"], "bad.jsonl, line 2: "),
        (["--data", "BAD", "--step", "last"], "--step: 'last' is not a step"),
        (["--data", "BAD", "--limit", "3"], "--limit: this has no effect without --tasks"),
        (["--data", "BAD", "--precision", "f16"], "Use f32 or bf16"),
        (["--data", "BAD", "--set", "resources.hosts=2"], "--set: resources.hosts has no effect here"),
        (["--data", "BAD", "--set", "data.sequence_length=0"], "data.sequence_length: "),
        (["--tasks", "a", "--set", "data.text_field=b"], "data.text_field has no effect without --data"),
        (["--tasks", "a"], "Install Meshwright's eval extra"),
    ],
)
def test_bad_input_is_refused_in_one_line(run, command, tmp_path, monkeypatch, words, message):
    bad = write_lines(tmp_path / "bad.jsonl", [*records([1]), {"question": "2", "answer": {"a": 1}}])
    monkeypatch.setitem(sys.modules, "lm_eval", None)

    status, out, errors = command("eval", run[0] / "run", *(bad if x == "BAD" else x for x in words))

    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors
