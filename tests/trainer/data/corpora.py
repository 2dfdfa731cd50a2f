"""Opening data as a job does, and reading back what its rows hold."""

import hashlib
import os

import numpy as np

from meshwright.data import open_splits
from meshwright.data.description import examples_of
from meshwright.data.tokenizing import Share
from meshwright.hub.pretrained import settle_model
from tests.trainer.jobs import SCRATCH, tiny_job


def own_cache():
    """The running test's. Opening a cache reads all of its leases, so one for all tests grows slow."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    return str(SCRATCH / "data-by-test" / hashlib.sha256(test.encode()).hexdigest()[:16])


DPO = {"objective": {"kind": "dpo"}}
GRPO = {"objective": {"kind": "grpo", "rewards": "rewards:length", "max_new_tokens": 8}, "code": "/"}


def data_job(train, vocab_size=300, job=None, **data):
    """`job` has keys outside `data`."""
    paths = train if isinstance(train, list) else str(train)
    data = {"train": paths, "sequence_length": 200, "cache": own_cache(), **data}
    return settle_model(
        tiny_job({"model.vocab_size": vocab_size, **(job or {})} | {f"data.{k}": v for k, v in data.items()})
    )[0]


def opened(train, report=lambda _: None, **data):
    return open_splits(data_job(train, **data), Share(report=report))


def examples(train, **data):
    """Each one's text, and what is trained on."""
    spec = data_job(train, **data)
    return [(example.text, example.trained) for example in examples_of(spec, open_splits(spec))]


def pieces(rows):
    """Each segment's tokens with its last target, and which of them are trained on."""
    found = []
    for row in rows:
        for segment in np.unique(row.segment_ids[row.segment_ids > 0]):
            at = row.segment_ids == segment
            assert row.positions[at].tolist() == list(range(at.sum()))
            assert row.tokens[at][1:].tolist() == row.targets[at][:-1].tolist()
            found.append(
                ([row.tokens[at][0].item(), *row.targets[at].tolist()], [0, *row.weights[at].tolist()])
            )
    return found


def texts(rows):
    return sorted(bytes(tokens).decode() for tokens, _ in pieces(rows))


def pairs_in(rows):
    """Each pair's two sides, as a model sees them: the tokens, and which of them are trained on."""
    found = []
    for row in rows:
        for segment in np.unique(row.segment_ids[row.segment_ids > 0]):
            tokens, targets, _, positions, weights = (x[row.segment_ids == segment] for x in row)
            (fork,) = np.flatnonzero(np.diff(positions) != 1) + 1
            sides = []
            for at in (np.arange(fork), np.r_[: positions[fork], fork : len(tokens)]):
                assert positions[at].tolist() == list(range(len(at)))
                assert tokens[at][1:].tolist() == targets[at][:-1].tolist()
                sides.append(([tokens[0].item(), *targets[at].tolist()], [0, *weights[at].tolist()]))
            found.append(sides)
    return found
