"""Where each source resumes after a checkpoint, when the sources, their tokens or the row length change."""

import bisect
import dataclasses
from dataclasses import dataclass

from meshwright.data.digests import digest
from meshwright.data.mixture import Mixture
from meshwright.data.skip_steps import Positions
from meshwright.data.splits import FINGERPRINT_SEPARATOR, Splits
from meshwright.schema.fields import LARGEST_COUNT
from meshwright.spec import InputError, JobSpec
from meshwright.storage import Checkpoint
from meshwright.storage.checkpoint import MIXTURE


@dataclass(frozen=True)
class Stage:
    """How a run draws its rows from here on."""

    mixture: Mixture | None
    """None for a task's own batches."""
    positions: Positions
    notes: list[str]

    def end(self, spec: JobSpec) -> int | None:
        """The position at which the job's epochs are over. The last batch is filled with padding."""
        return self.mixture.end_of(spec.training.epochs) if self.mixture and spec.training.epochs else None

    def steps(self, spec: JobSpec) -> int:
        """The number of steps in the whole run."""
        if (end := self.end(spec)) is None:
            return spec.steps
        remaining = range(LARGEST_COUNT - self.positions.step)
        if (count := bisect.bisect_left(remaining, end, key=self.positions.of_batch)) == len(remaining):
            raise InputError(f"training.epochs: that is over {LARGEST_COUNT:,} steps. Use fewer.")
        return self.positions.step + count


def stage_after(
    checkpoint: Checkpoint | None, spec: JobSpec, splits: Splits | None, remedy: str = "start a new job"
) -> Stage:
    """The stage that follows `checkpoint`. Changed tokens are refused, unless `data.accept_tokens` is set."""
    manifest = checkpoint and checkpoint.manifest()
    step, position = (manifest.step, manifest.data_position) if manifest else (0, 0)
    positions = Positions(step, position, spec.training.batch_size, spec.data.skip_steps if spec.data else ())
    if manifest and manifest.data_fingerprint and not splits:
        raise InputError(
            f"data: {checkpoint and checkpoint.path} was trained on data.train. Bring that back, or {remedy}."
        )
    if not (checkpoint and manifest and splits and spec.data):
        return Stage(splits.mixture if splits else None, positions, [])
    before, earlier = JobSpec.model_validate(manifest.spec), Mixture.decode(checkpoint.attachment(MIXTURE))
    old, new = (each.split(FINGERPRINT_SEPARATOR) for each in (manifest.data_fingerprint, splits.fingerprint))
    origins, notes = _origins(old, new), []
    is_changed = len(set(origins) - {None}) < len(old)
    if is_changed and spec.data.accept_tokens != (acceptance := f"t{digest(splits.fingerprint)[:8]}"):
        paths = ", ".join(source.path for source in before.data.sources["data.train"]) if before.data else ""
        tokenizer = "that it holds" if before.inherits_tokenizer else before.tokenizer
        raise InputError(
            f"data.train: this is not the text that {checkpoint.path} was trained on, or not tokenized "
            f"alike. That was {manifest.data_fingerprint} from {paths} by the tokenizer "
            f"{tokenizer}, and this is {splits.fingerprint}. To go on with these tokens from a new "
            f"epoch, with the same step and optimizer, set data.accept_tokens={acceptance} and resume. "
            f"Otherwise bring that back, or {remedy}."
        )
    was, now = before.data.sequence_length if before.data else 0, spec.data.sequence_length
    if was != now:
        notes.append(f"data.sequence_length was {was}, and is now {now}. Each source begins a new epoch.")
    for index, origin in enumerate(origins):
        if origin is None:
            what = "has other tokens, and begins its first epoch" if is_changed else "joins the mixture"
            label = splits.train_sources[index].label if splits.train_sources else splits.fingerprint
            notes.append(f"data.train: {label} {what} after step {step}.")
    if is_changed and None not in origins:
        notes.append(f"data.train: a source is taken out after step {step}.")
    if notes:
        notes[-1] += " The step and the optimizer are kept" + (
            ", and each other source keeps its place." if len(new) > 1 and was == now else "."
        )
    return Stage(continued_mixture(earlier, splits.mixture, position, origins, was != now), positions, notes)


def continued_mixture(
    earlier: Mixture, fresh: Mixture, position: int, origins: list[int | None], restart: bool
) -> Mixture:
    """Continues `earlier` from `position` with the shares of `fresh`. No row is repeated or left out.

    `origins` has each source's index in `earlier`, or None. `restart` begins a new epoch of every source,
    and keeps only the count of its whole epochs.
    """
    if origins == list(range(len(earlier.shares))) and earlier.shares == fresh.shares and not restart:
        return dataclasses.replace(earlier, sizes=fresh.sizes)
    given, used, orders = earlier.used_before(position), [], []
    for index, (origin, size) in enumerate(zip(origins, fresh.sizes, strict=True)):
        if origin is None or restart:
            epochs = (
                given[origin] // earlier.sizes[origin] if origin is not None and earlier.sizes[origin] else 0
            )
            used.append(epochs * size)
            orders.append(f" source {index} from {position}")
        else:
            used.append(given[origin])
            orders.append(earlier.orders[origin])
    return Mixture(fresh.sizes, fresh.shares, position, tuple(used), tuple(orders))


def _origins(old: list[str], new: list[str]) -> list[int | None]:
    """For each new fingerprint, the index of an equal old one, or None. Each old one is matched once."""
    left: dict[int, str] = dict(enumerate(old))
    origins = []
    for fingerprint in new:
        origins.append(origin := next((index for index, each in left.items() if each == fingerprint), None))
        left.pop(-1 if origin is None else origin, None)
    return origins
