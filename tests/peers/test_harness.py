"""`meshwright eval --tasks` against lm-evaluation-harness on our export, through transformers."""

import json
import random

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from meshwright.inference.export import export
from meshwright.scoring.request import Request
from meshwright.scoring.run import score
from meshwright.spec import InputError
from tests.peers.models import mesh_of
from tests.service.command_line import meshwright, objects
from tests.trainer.hub.folders import write_lines
from tests.trainer.jobs import attempt
from tests.trainer.models.test_export import opened
from tests.trainer.models.test_families import chat_job

pytestmark = [pytest.mark.peers, pytest.mark.xdist_group("harness")]

WORDS = ["cat", "dog", "the owl", "a café", "bee", "in"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "word",
        "generation_kwargs": {"until": [".", "\n\n"], "max_gen_toks": 24, "do_sample": False},
        "filter_list": [
            {"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "begin": {
        "output_type": "generate_until",
        "doc_to_target": "word",
        "gen_prefix": "Well ",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{ question * 12 }}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def documents(count, seed):
    """The answer is the question's last word."""
    draws = random.Random(seed)
    for _ in range(count):
        words, choices = draws.choices(WORDS, k=draws.randint(1, 4)), draws.sample(WORDS, 3)
        label = draws.randrange(3)
        question = " ".join([*words[1:], choices[label]]) + "?"
        yield {"question": question, "choices": choices, "label": label, "word": choices[label]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a run that has half learnt the tasks, the run's export, and the tasks."""
    folder = tmp_path_factory.mktemp("harness")
    texts = [{"text": f"{x['question']} {x['word']}. and so on"} for x in documents(400, 0)]
    settings = {
        "data.train": write_lines(folder / "train.jsonl", texts),
        "data.sequence_length": 64,
        "model.max_length": 128,
        "training": {"steps": 120, "batch_size": 8, "precision": "f32"},
        "optimizer": {"learning_rate": 0.01},
        "checkpoint.directory": str(folder / "run"),
    }
    attempt(chat_job(settings))
    export(opened(folder / "run"), folder / "export")
    files = {"test": write_lines(folder / "tasks" / "test.jsonl", documents(20, 1))}
    data = {"data_files": files, "cache_dir": str(folder / "datasets")}
    for name, keys in TASKS.items():
        shared = {
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "doc_to_text": "question",
        }
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | keys))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The library for data sets would otherwise count each load at a host of its own."""
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


def assert_as_through_transformers(folder, results, samples_file, **options):
    theirs = lm_eval.simple_evaluate(
        HFLM(str(folder / "export"), device="cpu", dtype="float32"),
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=folder / "tasks", include_defaults=False),
        **options,
    )
    assert sorted(each["task"] for each in results) == sorted(TASKS)
    samples = [json.loads(line) for line in samples_file.read_text().splitlines()]
    for each in results:
        scores, expected = theirs["results"][each["task"]], theirs["samples"][each["task"]]
        named = {key.removesuffix(",none"): x for key, x in scores.items() if "," in key and x != "N/A"}
        assert each["metrics"] == pytest.approx(named, rel=1e-5)
        own = [sample for sample in samples if sample["task"] == each["task"]]
        assert each["documents"] == len(own) == len(expected)
        assert [x["prompt_hash"] for x in own] == [x["prompt_hash"] for x in expected]
        answers = [[sample["resps"] for sample in side] for side in (own, expected)]
        if TASKS[each["task"]]["output_type"] == "generate_until":
            assert answers[0] == answers[1]
        else:  # A choice has its log-likelihood, and whether it is greedy.
            np.testing.assert_allclose(*(np.array(x, float) for x in answers), rtol=1e-5, atol=1e-3)
    return samples


def test_the_command_gives_the_harnesss_scores_likelihoods_and_texts(folder, tmp_path):
    flags = ("--tasks", ",".join(TASKS), "--include-path", folder / "tasks", "--samples", tmp_path / "out")

    results = objects(meshwright("eval", folder / "run", *flags, "--json"))

    samples = assert_as_through_transformers(folder, results, tmp_path / "out")
    scores = {each["task"]: each["metrics"] for each in results}
    assert scores["choose"]["acc"] > 0.5
    assert scores["write"]["exact_match,trimmed"] > 0
    assert len({x["resps"][0][0] for x in samples if x["task"] == "write"}) > 2


def test_so_do_few_shot_chats_that_are_cut_to_the_models_length_on_a_mesh(folder, tmp_path):
    request = Request(
        str(folder / "run"),
        batch_size=4,
        tasks=list(TASKS),
        task_folders=[str(folder / "tasks")],
        few_shot=2,
        limit=7,
        chat_template=True,
        system="Say the last word.",
        samples_file=str(tmp_path / "out"),
    )

    results = score(request, pytest.fail, lambda _: mesh_of(fsdp=2, tensor=2))

    options = {
        "num_fewshot": 2,
        "limit": 7,
        "apply_chat_template": True,
        "system_instruction": request.system,
    }
    assert_as_through_transformers(folder, results, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generation_kwargs": {"until": ["."], "num_beams": 4}}, "other has num_beams: 4"),
        ({"generation_kwargs": {"until": ["."], "max_gen_toks": 128}}, "--max-length: .* Use 129 or more"),
        ({"unsafe_code": True}, "--run-unsafe-code"),
        ({"dataset_kwargs": {"data_files": {"test": "/absent.jsonl"}}}, "--tasks: .*absent.jsonl"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused(folder, tmp_path, keys, message):
    task = json.loads((folder / "tasks" / "write.yaml").read_text()) | {"task": "other"} | keys
    (tmp_path / "other.yaml").write_text(json.dumps(task))

    with pytest.raises(InputError, match=message):
        score(Request(str(folder / "run"), tasks=["other"], task_folders=[str(tmp_path)]), pytest.fail)
