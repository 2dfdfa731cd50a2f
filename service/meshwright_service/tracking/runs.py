"""Keeps a job's run in a tracker up to date, with one row for each logged step.

No tracker can take a row back. When a job goes back to a checkpoint, the steps that it repeats are not sent
again, since it computes them as before. If its settings have changed, it does not, and gets a new run.
"""

import base64
import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.events import Evaluated, Step
from meshwright.events.series import layer_series_of, series_before_training, series_of
from meshwright.launch.redaction import Redactor
from meshwright.spec import Document
from meshwright.spec.credentials import without_credentials
from meshwright.spec.tracking import MlflowSpec, WandbSpec, host_of, outlet_in
from meshwright_service.jobs import Deliveries, UnknownJob
from meshwright_service.store import Delivery, Entry, Job, Snapshot, State
from meshwright_service.tracking.courier import Courier, one_line
from meshwright_service.tracking.processes import Sender, Senders

_ROWS_AT_ONCE = 200
_LONGEST_PLACE = 5_000
_LEARNING_SECTIONS = ("model", "objective", "task", "data", "training", "optimizer", "environment")
_REPORTING_KEYS = ("log_every_steps", "eval_every_steps", "patience", "sample_prompts")
_NAMES = {"wandb": "W&B", "mlflow": "MLflow"}

_Row = tuple[int, float, dict[str, float]]
"""A step, its time, and its values by name."""


@dataclass(frozen=True)
class _Progress:
    """It is stored as JSON, so a new field needs a default."""

    number: int = 1
    """Which of the job's runs in this tracker it is."""
    target: str = ""
    """A digest of the server and the project that hold the run."""
    known_as: str = ""
    """The tracker's id for the run."""
    place: str = ""
    """Its link, or its folder."""
    step: int = 0
    """The last one that may have reached the tracker. Only the tracker knows if it has."""
    settings: str = ""
    """A digest of those that decide what the job learns."""
    changed_at: int = 0
    """The cursor of the resume that last changed them."""
    old_step: int = 0
    """The last step in the run that was trained before that resume."""


@dataclass(frozen=True)
class _News:
    """A job at one moment."""

    job: Job
    config: Document
    settings: str
    resumed_at: int
    ended_at: float
    entries: list[Entry]
    """The next steps to send. The evaluation before training counts as step 0."""
    kept: dict[int, int]
    """The cursors of the rows at `_Progress.step` and `old_step`, if no later attempt has undone them."""


@dataclass
class _Session:
    """A run that is open in a sender."""

    sender: Sender
    run: str
    begun_with: object
    last_step: int = -1


class Tracker(Courier):
    def __init__(self, delivery: Delivery, deliveries: Deliveries, senders: Senders, home: Path) -> None:
        super().__init__(delivery, deliveries, senders)
        self._kind, self._home = delivery.key.removeprefix("tracking."), home
        self._session: _Session | None = None

    async def _catch_up(self) -> bool:
        while True:
            news = await self._deliveries.read(self._read)
            job, section = news.job, outlet_in(news.job.requested, self._delivery.key)
            if not isinstance(section, WandbSpec | MlflowSpec) or not job.attempt:
                self._let_go()
                return self._is_final(job)
            if job.resume and not self._session:  # Its changes may ask for another run.
                return False
            await self._choose_run(news, section)
            if await self._begin(news, section):
                continue  # Only now is it known which rows the tracker lacks.
            assert self._session is not None
            if news.entries:
                await self._send(self._session, news.entries)
            if len(news.entries) >= _ROWS_AT_ONCE:
                continue
            if job.state.ended:
                await self._end(job.state, news.ended_at)
            self._succeeded()
            return self._is_final(job)

    def _let_go(self) -> None:
        if session := self._session:
            self._session = None
            session.sender.send(session.run, "leave")
            session.sender.release()

    @property
    def _progress(self) -> _Progress:
        return _Progress(**self._delivery.progress)

    def _note(self, **changes: Any) -> None:
        self._keep(progress=vars(dataclasses.replace(self._progress, **changes)))

    def _read(self, snapshot: Snapshot) -> _News:
        """It runs in the thread of the store's reports."""
        job_id, progress, entries = self._delivery.job, self._progress, []
        if (job := snapshot.job(job_id)) is None:
            raise UnknownJob(job_id)
        if session := self._session:
            initial = snapshot.events(job_id, "evaluated", 1) if session.last_step < 0 else []
            entries = initial + snapshot.timed_steps(job_id, session.last_step, _ROWS_AT_ONCE)
        marks = (snapshot.timed_steps(job_id, step - 1, 1) for step in (progress.step, progress.old_step))
        kept = {_row_of(entry)[0]: entry.cursor for found in marks for entry in found}
        config = {key: value for key, value in job.full_spec.items() if key not in ("tracking", "notify")}
        (last_change,) = snapshot.events(job_id, "state", 1)
        settings, resumed_at = _settings_of(job.requested), snapshot.last_resume(job_id)
        return _News(job, without_credentials(config), settings, resumed_at, last_change.time, entries, kept)

    async def _choose_run(self, news: _News, section: WandbSpec | MlflowSpec) -> None:
        """Moves on to a new run if the present one cannot show the job's history."""
        target = _digest(section.model_dump(exclude={"secret", "username"}))
        if not self._progress.target:
            self._note(target=target, settings=news.settings)
        if news.settings != self._progress.settings:
            self._note(settings=news.settings, changed_at=news.resumed_at, old_step=self._progress.step)
        old = self._progress
        is_undone = old.old_step and news.kept.get(old.old_step, old.changed_at) >= old.changed_at
        if not is_undone and target == old.target:
            return
        if self._session:
            await self._end(State.STOPPED, news.ended_at)
        if is_undone:
            self._tell(
                f"{self._delivery.key}: the job repeats steps with other settings, so it gets a new run "
                "with its whole history. The earlier run stays as it is."
            )
        self._keep(progress=vars(_Progress(old.number + 1, target)))
        self._note(settings=old.settings, changed_at=old.changed_at)

    async def _begin(self, news: _News, section: WandbSpec | MlflowSpec) -> bool:
        """Opens the run, unless it is open already with the same description. Returns whether it did."""
        job, progress = news.job, self._progress
        destination = self._deliveries.destination(job, self._delivery.key, section)
        description = {
            "section": section.model_dump(),
            "name": job.name,
            "labels": {"job": job.id, "owner": job.owner} | ({"sweep": job.run.sweep} if job.run else {}),
            "tags": job.tags,
            "config": news.config,
            "started_at": job.created_at,
        }
        if self._session and self._session.begun_with == description:
            return False
        self._let_go()
        self._redactor = _redactor_of(section, destination.secret)
        host = host_of(destination.url) if destination.url else ""
        sender = self._senders.hold(self._kind, host, _variables(section, destination.secret, self._home))
        run = job.id if progress.number == 1 else f"{job.id}-{progress.number}"
        self._session = session = _Session(sender, run, description)
        found = await sender.call(run, "begin", known_as=progress.known_as, **description)
        session.last_step = found["last_step"]
        if (place := one_line(found["place"], _LONGEST_PLACE)) != progress.place:
            self._tell(f"{_NAMES[self._kind]} {'run' if host else 'files'}: {place}")
        self._note(known_as=found["id"], place=place)
        return True

    async def _send(self, session: _Session, entries: list[Entry]) -> None:
        rows, progress = list(map(_row_of, entries)), self._progress
        old = [row[0] for row, entry in zip(rows, entries, strict=True) if entry.cursor < progress.changed_at]
        self._note(step=max(progress.step, rows[-1][0]), old_step=max([progress.old_step, *old]))
        await session.sender.call(session.run, "log", rows=rows)
        session.last_step = rows[-1][0]

    async def _end(self, state: State, time: float) -> None:
        assert self._session is not None
        await self._session.sender.call(self._session.run, "end", state=state.value, time=time)
        self._let_go()

    def _is_final(self, job: Job) -> bool:
        """Whether `job` had ended when it was read, and has not been resumed since."""
        return job.state.ended and self._deliveries.job(job.id).queued_at == job.queued_at


def _row_of(entry: Entry) -> _Row:
    if isinstance(entry.event, Evaluated):
        return 0, entry.time, series_before_training(entry.event)
    assert isinstance(entry.event, Step)
    return entry.event.step, entry.time, series_of(entry.event) | layer_series_of(entry.event)


def _settings_of(requested: Document) -> str:
    sections = {name: requested.get(name) for name in _LEARNING_SECTIONS}
    training = {
        key: value for key, value in (sections["training"] or {}).items() if key not in _REPORTING_KEYS
    }
    return _digest(sections | {"training": training})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _redactor_of(section: WandbSpec | MlflowSpec, secret: str) -> Redactor:
    """A server's error may repeat the request's header, in which a password is encoded."""
    user = section.username if isinstance(section, MlflowSpec) else "api"
    header = base64.b64encode(f"{user}:{secret}".encode(errors="replace")).decode()
    return Redactor({section.secret or "": secret}, [header] if secret else [])


def _variables(section: WandbSpec | MlflowSpec, secret: str, home: Path) -> dict[str, str]:
    """The environment of the tracker's library. Neither library reports to its maker."""
    if isinstance(section, WandbSpec):
        quiet = {"WANDB_ERROR_REPORTING": "false"}
        if section.offline:
            return quiet | {"WANDB_MODE": "offline", "OFFLINE_FOLDER": str(home.absolute() / "wandb")}
        return quiet | {"WANDB_MODE": "online", "WANDB_BASE_URL": section.url, "WANDB_API_KEY": secret}
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_HTTP_REDIRECTS": "false",
        # Only the service tries again, since it first asks the server which rows have arrived.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    }
    if section.username:
        return variables | {"MLFLOW_TRACKING_USERNAME": section.username, "MLFLOW_TRACKING_PASSWORD": secret}
    return variables | ({"MLFLOW_TRACKING_TOKEN": secret} if secret else {})
