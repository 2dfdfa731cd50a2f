"""A job's held-out rows: the evaluator for them, and what tells them from other rows."""

import hashlib

import jax

from meshwright.checkpoint.host_agreement import from_lead, on_every_host
from meshwright.data import Splits
from meshwright.data.batches import Feed
from meshwright.objectives.annotator import Annotator
from meshwright.training.evaluation import Evaluator, Source
from meshwright.training.program import Program


def evaluator_for(
    program: Program, splits: Splits | None, feed: Feed | None, annotator: Annotator | None = None
) -> Evaluator | None:
    """`feed` has all held-out rows. None if there are none."""
    if feed is None:
        return None
    if splits is None:
        return Evaluator(program, feed)
    sources = [
        Source(name, Feed.of(rows, program.spec.training.batch_size, limiter=splits.limiter), scale, rows)
        for name, rows, scale in zip(
            splits.held_out_names, splits.held_out_sources, splits.held_out_scales, strict=True
        )
    ]
    return Evaluator(
        program, sources or [Source("", feed, rows=splits.held_out)], splits.bytes_per_token, annotator
    )


def identity_of(splits: Splits | None, feed: Feed | None) -> str | None:
    """It changes if evaluation losses can no longer be compared with earlier ones. Every host must call this.

    A task's own rows are not read through, so only their count and the first of them tell.
    """
    if feed is None:
        return None
    if splits is not None:
        return splits.held_out_fingerprint

    def first_row() -> str:
        digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(feed.first_row())))
        return digest.hexdigest()[:16]

    # A row that is drawn anew at each call would make every restart look like a change.
    first, again = on_every_host(lambda: (first_row(), first_row()))
    return from_lead(lambda: f"{feed.rows} rows" + (f" from {first}" if first == again else ""))
