"""Where a job's batches come from: its data, or its task's own functions."""

from meshwright.data import Splits
from meshwright.data.batches import Feed
from meshwright.spec import JobSpec
from meshwright.task.definition import Task


def load_feeds(spec: JobSpec, task: Task, splits: Splits | None) -> tuple[Feed, Feed | None]:
    """The feed for training, and the one for evaluation if there is any."""
    if splits is not None:
        held_out = splits.held_out and Feed.of(
            splits.held_out, spec.training.batch_size, limiter=splits.limiter
        )
        return Feed.of(splits.train, mixture=splits.mixture, limiter=splits.limiter), held_out or None
    assert task.batch is not None
    threads = int(task.batch_threads or 1)
    held_out = Feed(task.eval_batch, task.eval_rows, threads=threads) if task.eval_batch else None
    return Feed(task.batch, task.rows, threads=threads), held_out
