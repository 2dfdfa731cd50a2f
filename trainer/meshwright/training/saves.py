"""When an attempt saves, and what goes into a checkpoint beside the state."""

import time

from meshwright.checkpoint import Saver
from meshwright.checkpoint.base import Base
from meshwright.checkpoint.host_agreement import from_lead
from meshwright.data import Splits, fingerprint_of
from meshwright.data.stages import Stage as DataStage
from meshwright.events import Report
from meshwright.events.progress import Stage, mark
from meshwright.hub.pretrained import lora_base, model_files
from meshwright.objectives.annotator import Annotator
from meshwright.spec import ResolvedJob
from meshwright.storage import Checkpoint, Claim, Start, reaching
from meshwright.storage.best import Score, best_steps, score_of, scores_of
from meshwright.storage.checkpoint import ANNOTATIONS, MIXTURE, MODEL_FILES
from meshwright.storage.manifest import Standing
from meshwright.training.history import History
from meshwright.training.initial_state import unbounded_arrays
from meshwright.training.program import Program
from meshwright.training.state import State


class Saves:
    """Every host makes the same calls, at the same steps."""

    def __init__(
        self,
        program: Program,
        splits: Splits | None,
        claim: Claim,
        start: Start | None,
        state: State,
        stage: DataStage,
        history: History,
        report: Report,
        annotator: Annotator | None = None,
    ) -> None:
        """`state` is the one that `start` gave."""
        self._spec, self._stage, self._saved_at = program.spec, stage, time.monotonic()
        own = start.checkpoint if start and not start.is_borrowed else None
        files = _files(program.spec, start, stage)
        self._saver = Saver(
            claim,
            program.spec,
            fingerprint_of(splits),
            report,
            unbounded_arrays(program, state),
            lambda: files | history.attachments() | ({ANNOTATIONS: annotator.save()} if annotator else {}),
            program.checksums,
            frozen=program.states.frozen,
            base=Base.of(own, claim),
            scores=_kept_scores(own, claim),
        )
        self.check, self.wait = self._saver.check, self._saver.wait
        self.last_step: int | None = None
        """The last that this attempt began to save."""

    def is_due(self, step: int) -> bool:
        intervals = self._spec.checkpoint.every_steps, self._spec.checkpoint.keep_every_steps
        return step == self._spec.steps or any(every and step % every == 0 for every in intervals)

    def is_overdue(self) -> bool:
        """By this host's clock, so the hosts have yet to agree on it."""
        seconds = self._spec.checkpoint.every_minutes * 60
        return 0 < seconds <= time.monotonic() - self._saved_at or self._saver.wants_to_retry()

    def is_among_best(self, step: int, standing: Standing | None) -> bool:
        """Whether `checkpoint.keep_best` would keep the step, beside the checkpoints that there are."""
        if not (count := self._spec.checkpoint.keep_best) or (score := score_of(step, standing)) is None:
            return False
        return step in best_steps([*self._saver.scores(), score], count)

    def save(self, step: int, state: State, standing: Standing | None) -> None:
        mark(Stage.SAVING)
        self._saver.save(step, self._position_after(step), state, standing)
        self._saved_at, self.last_step = time.monotonic(), step

    def finish(self, step: int, state: State) -> None:
        self._saver.finish(self._position_after(step), state)

    def _position_after(self, step: int) -> int:
        """The padding in the last batch is not counted, so that a run with more epochs passes over no row."""
        position, end = self._stage.positions.after(step), self._stage.end(self._spec)
        return position if end is None else min(position, end)


def _files(spec: ResolvedJob, start: Start | None, stage: DataStage) -> dict[str, bytes]:
    files = {f"{MODEL_FILES}/{name}": x for name, x in (model_files(spec) | lora_base(spec, start)).items()}
    return files | ({MIXTURE: stage.mixture.encode()} if stage.mixture else {})


def _kept_scores(resumed: Checkpoint | None, claim: Claim) -> list[Score]:
    """Those of the checkpoints that earlier attempts left to this one."""

    @reaching("checkpoint.directory")
    def read() -> list[Score]:
        return scores_of(claim.directory.checkpoints())

    return [Score(*score) for score in from_lead(read)] if resumed and resumed.manifest().standing else []
