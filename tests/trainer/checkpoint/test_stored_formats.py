"""Checkpoints as each released format wrote them. The folders under stored/ are never written again."""

import json
import re
import shutil
from pathlib import Path

import pytest

from meshwright.spec import InputError, JobSpec
from meshwright.storage import CheckpointDirectory
from tests.trainer.jobs import attempt, losses_of

STORED = Path(__file__).with_name("stored")

every_format = pytest.mark.parametrize("name", ["format-1"])


def stored_run(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    spec = JobSpec.model_validate(CheckpointDirectory(run).starting_point().manifest().spec)
    spec = spec.replace("checkpoint", directory=str(run)).replace("training", steps=12)
    return run, spec.replace("data", train=(str(run / "text.txt"),), cache=str(tmp_path / "cache"))


@every_format
def test_a_stored_run_goes_on_with_other_tokens_by_the_key_that_its_refusal_names(name, tmp_path):
    run, spec = stored_run(name, tmp_path)
    (run / "text.txt").write_text((run / "text.txt").read_text().upper())
    with pytest.raises(InputError, match="not the text") as refusal:
        attempt(spec)

    accepting = spec.replace(
        "data", accept_tokens=re.search(r"data\.accept_tokens=(\w+)", str(refusal.value))[1]
    )

    assert list(losses_of(attempt(accepting))) == list(range(4, 13))


@every_format
def test_a_stored_run_goes_on_with_the_losses_that_it_had_then(name, tmp_path):
    """This also holds the order of the rows, which a new version of Grain could change."""
    run, spec = stored_run(name, tmp_path)

    expected = {int(step): loss for step, loss in json.loads((run / "next-losses.json").read_text()).items()}
    assert losses_of(attempt(spec)) == pytest.approx(expected, abs=1e-5)
