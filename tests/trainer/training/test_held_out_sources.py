"""Each held-out source has a loss of its own."""

import jax
import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.data.source_names import source_names
from meshwright.spec.data import SourceSpec
from meshwright.training.held_out import evaluator_for
from meshwright.training.loading import load_feeds
from meshwright.training.program import Program
from tests.trainer import reference
from tests.trainer.jobs import program_for, tiny_job

TEXTS = {"code": "x = [1, 2]; " * 3, "prose": "the lazy dog sleeps " * 11}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)
    return [str(folder / f"{name}.txt") for name in TEXTS]


@pytest.fixture(scope="module")
def model(files):
    """A state, and each file's loss and count of targets by the plain reference."""
    state, found = program_for(spec := tiny_job()).init(), []
    weights = {name.partition(".")[2]: x for name, x in state.items() if name.startswith("parameters.")}
    for file in files:
        rows = jax.tree.map(lambda *x: np.stack(x), *open_splits(tiny_job({"data.eval": file})).held_out)
        loss = jax.jit(lambda weights, rows=rows: reference.mean_loss(spec.model, weights, rows))(weights)
        found.append((float(loss), rows.weights.sum()))
    return state, *zip(*found, strict=True)


@pytest.mark.parametrize("weights", [None, (3, 1), (0, 1)])
def test_one_program_gives_each_sources_loss_and_their_mean(weights, files, model, monkeypatch):
    (state, losses, counts), sizes, compile = model, [], Program.compile_evaluation
    monkeypatch.setattr(Program, "compile_evaluation", lambda self, n: sizes.append(n) or compile(self, n))
    entries = [{"path": x, "weight": w} for x, w in zip(files, weights, strict=True)] if weights else files
    program, splits = program_for(spec := tiny_job({"data.eval": entries})), open_splits(spec)

    metrics = evaluator_for(program, splits, load_feeds(spec, program.task, splits)[1])(state)

    assert [metrics[f"eval_loss.{name}"] for name in TEXTS] == pytest.approx(losses, abs=1e-5)
    assert metrics["eval_loss"] == pytest.approx(np.average(losses, weights=weights or counts), abs=1e-5)
    assert sizes == [8]


def test_the_fingerprint_follows_the_tokens_weights_and_length_but_not_the_order(files):
    def fingerprint(entries, length=23):
        return open_splits(
            tiny_job({"data.eval": entries, "data.sequence_length": length})
        ).held_out_fingerprint

    others = [
        fingerprint(files[:1]),
        fingerprint(files, 24),
        fingerprint([{"path": x, "weight": 1} for x in files]),
    ]

    assert fingerprint(files) == fingerprint(files[::-1])
    assert len({fingerprint(files), *others}) == 4


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (
            ["/d/wiki.jsonl.gz", "gs://b/code/*.parquet", "builtin:python-docs"],
            ["wiki", "code", "python-docs"],
        ),
        (["/d/en/test.txt", "/d/de/test.txt", "/d/<b> x/"], ["en_test", "de_test", "b_x"]),
        (
            [{"path": "hf://datasets/a/gsm8k", "split": x} for x in ("dev", "test")],
            ["gsm8k_dev", "gsm8k_test"],
        ),
        (["/d/a.txt", "/d/a.jsonl", "/d/v1.5.txt"], ["a.1", "a.2", "v1_5"]),
    ],
)
def test_sources_are_named_after_their_files_and_no_two_alike(entries, names):
    assert (
        source_names([SourceSpec(**x) if isinstance(x, dict) else SourceSpec(path=x) for x in entries])
        == names
    )
