"""The job files and the library's Python in the docs."""

import re
import sys
import types
from pathlib import Path

import pytest

from meshwright.spec import load_job
from tests.trainer.jobs import attempt
from tests.trainer.tasks.runs import curves, task_job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language, *pages):
    return [
        block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def run(page, **names):
    for block in blocks("python", ROOT / "docs" / page):
        exec(block, names)
    return names


def test_every_job_file_is_accepted(tmp_path):
    kinds = set()
    for text in blocks("yaml", *PAGES):
        (tmp_path / "job.yaml").write_text(text)
        kinds.add(load_job(tmp_path / "job.yaml").kind)
    assert kinds == {"model", "task", "script"}


def test_the_sharding_guide_runs():
    names = run("guides/sharding.md")

    assert names["state"][1][0].nu["down"].addressable_shards[0].data.shape == (512, 128)
    assert float(names["roots"][9]) == pytest.approx(3)


def test_the_modes_mix():
    assert run("reference/modes.md")["result"].tolist() == [[128] * 8] * 4


def test_the_task_trains_and_its_checkpoint_is_read_both_ways(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_model", types.SimpleNamespace(**run("guides/your-own-code.md")))
    losses = curves(
        attempt(task_job("my_model:build", tmp_path, {"task.args.width": 4, "training.steps": 99}))
    )[:, 1]

    names = run("reference/checkpoints.md", path=tmp_path / "attempt-000001" / "step-000000099")

    assert losses[-10:].mean() < losses[:10].mean() / 4
    assert names["weights"]["w"].tolist() == names["arrays"]["parameters.w"].tolist()
