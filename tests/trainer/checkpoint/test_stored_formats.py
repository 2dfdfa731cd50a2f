"""Checkpoints as each released format wrote them. The folders under stored/ are never written again."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import meshwright as mw
from meshwright.spec import InputError, JobSpec
from meshwright.storage import CheckpointDirectory, locate, start_at
from tests.trainer.jobs import attempt, losses_of

STORED = Path(__file__).with_name("stored")

# The last two have LoRA. That of format 2 also has held-out data and a moving average.
every_format = pytest.mark.parametrize("name", ["format-1", "format-1-lora", "format-2"])


def stored_run(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    spec = JobSpec.model_validate(CheckpointDirectory(run).starting_point().manifest().spec)
    spec = spec.replace("checkpoint", directory=str(run)).replace("training", steps=12)
    return run, spec.replace("data", train=(str(run / "text.txt"),), cache=str(tmp_path / "cache"))


def test_a_stored_run_goes_on_with_other_tokens_by_the_key_that_its_refusal_names(tmp_path):
    run, spec = stored_run("format-1", tmp_path)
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


def test_lora_in_format_1_goes_on_in_format_2_with_the_same_frozen_weights(tmp_path):
    run, spec = stored_run("format-1-lora", tmp_path)
    before = mw.restore(run)

    attempt(spec)

    old, new = CheckpointDirectory(run).checkpoints()
    assert (old.base(), new.base().path.parent) == (None, new.path.parent)
    old.delete()
    np.testing.assert_array_equal(mw.restore(run)["embedding"], before["embedding"])


def test_format_2_holds_the_best_step_and_the_moving_average(tmp_path):
    run, _ = stored_run("format-2", tmp_path)
    arrays = start_at(locate(run), "best").checkpoint.path / "arrays"
    name = "ema.layers.attention.query_lora_b"

    as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray)}
    reading = ocp.args.PyTreeRestore({name: 0}, as_numpy, partial_restore=True)
    expected = ocp.PyTreeCheckpointer().restore(arrays, reading)[name]

    np.testing.assert_array_equal(
        mw.restore(run, step="best")["layers"]["attention"]["query_lora_b"], expected
    )
