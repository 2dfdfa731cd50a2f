"""Checkpoints as each released format wrote them. The folders under stored/ are never written again."""

import json
import shutil
from pathlib import Path

import pytest

from meshwright.spec import JobSpec
from meshwright.storage import CheckpointDirectory
from tests.trainer.jobs import attempt, losses_of

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["format-1"])
def test_a_stored_run_goes_on_with_the_losses_that_it_had_then(name, tmp_path):
    """This also holds the order of the rows, which a new version of Grain could change."""
    run = shutil.copytree(STORED / name, tmp_path / "run")
    spec = JobSpec.model_validate(CheckpointDirectory(run).starting_point().manifest().spec)
    spec = spec.replace("checkpoint", directory=str(run)).replace("training", steps=12)
    spec = spec.replace("data", train=(str(run / "text.txt"),), cache=str(tmp_path / "cache"))

    expected = {int(step): loss for step, loss in json.loads((run / "next-losses.json").read_text()).items()}
    assert losses_of(attempt(spec)) == pytest.approx(expected, abs=1e-5)
