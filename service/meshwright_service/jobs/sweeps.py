"""What a user can do with sweeps, and the loop that moves their runs on. All of its state is in the store."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.spec import Document, InputError
from meshwright_service.jobs import admission, halving, sweep_runs
from meshwright_service.jobs.errors import Conflict, Denied, UnknownJob, UnknownSweep
from meshwright_service.jobs.intake import Intake, Request, in_parts
from meshwright_service.jobs.operations import Jobs
from meshwright_service.jobs.permissions import Act, Principal, action, check
from meshwright_service.scheduler import Reason, request_stop
from meshwright_service.store import Job, Role, Run, Snapshot, State, Store, StoreFull, Sweep, Update

_LOG = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.05
_RECHECK_SECONDS = 5.0


@dataclass(frozen=True)
class Ranking:
    sweep: Sweep
    metric: str
    """The field of a job that is its score."""
    runs: list[Job]
    """The best first, and those with no score last."""

    @classmethod
    def read(cls, snapshot: Snapshot, sweep: Sweep) -> "Ranking":
        runs = snapshot.runs(sweep)
        metric = halving.metric_of(runs)
        runs.sort(key=lambda job: halving.cost_of(job, metric))
        return cls(sweep, metric, runs)

    def score_of(self, job: Job) -> float | None:
        return halving.score_of(job, self.metric)

    @property
    def state(self) -> State:
        if any(job.state is State.STOPPING and job.gang and _is_sweeps_stop(job) for job in self.runs):
            return State.STOPPING
        if not all(job.state.ended for job in self.runs):
            return State.RUNNING
        if any(job.reason_code == Reason.SWEEP_STOPPED for job in self.runs):
            return State.STOPPED
        if any(job.state is State.SUCCEEDED for job in self.runs):
            return State.SUCCEEDED
        return State.STOPPED if any(map(_is_resumable, self.runs)) else State.FAILED


class Sweeps:
    def __init__(self, store: Store, intake: Intake, jobs: Jobs) -> None:
        self._store, self._intake, self._jobs = store, intake, jobs
        self._due = asyncio.Event()
        self._resuming: list[str] = []
        """Sweeps whose runs are not compared for now, since some have yet to be resumed."""

    async def submit(
        self,
        caller: Principal,
        spec_json: str,
        runs_json: Sequence[str],
        with_halving: bool = False,
        request_id: str = "",
        code: bytes = b"",
        force: bool = False,
    ) -> Ranking:
        """`runs_json` has an object for each run, from dotted keys to values. All runs are made, or none."""
        check(caller, Act.SUBMIT)
        intake = self._intake

        def parse() -> tuple[Document, list[Document], Request]:
            base, runs = (
                admission.parse_object("spec_json", spec_json),
                sweep_runs.parse_runs(spec_json, runs_json),
            )
            return base, runs, Request.of(caller, request_id, [base, runs, with_halving, force], code)

        base, runs, request = await intake.in_thread(parse)
        if earlier := intake.earlier(request):
            return await self.get(caller, earlier)
        sweep, jobs = await intake.in_thread(self._admit, caller, base, runs, with_halving, code)

        def create() -> None:
            now = time.time()
            for job in jobs:
                intake.check_directory(caller, job)
            updates = [intake.first_update(job, force, now) for job in jobs]
            record = action(caller, Act.SUBMIT, sweep.id, f"{sweep.name}, {sweep.size} runs")
            made = dataclasses.replace(sweep, created_at=now)
            self._store.create_sweep(made, updates, request.id, request.digest, record)

        return await self.get(caller, await intake.with_code(sweep.id, code, request, create))

    async def get(self, caller: Principal, sweep_id: str) -> Ranking:
        check(caller, Act.LOOK)
        sweep = self._stored(sweep_id)
        return await self._store.reports.read(lambda snapshot: Ranking.read(snapshot, sweep))

    async def page(
        self, caller: Principal, before: int | None, limit: int
    ) -> tuple[list[Ranking], int | None]:
        """From the newest down, and the `before` of the next page if there is one."""
        check(caller, Act.LOOK)
        found, following = await self._store.reports.read(lambda snapshot: snapshot.sweeps(before, limit))
        rankings = []
        for sweep in found:  # One at a time, so that other reports get their turn.
            with contextlib.suppress(UnknownSweep):
                rankings.append(await self.get(caller, sweep.id))
        return rankings, following

    def stop(self, caller: Principal, sweep_id: str, now: bool = False) -> None:
        sweep = self._stored(sweep_id)
        check(caller, Act.STOP, sweep.owner)
        updates = [Update(job, time.time()) for job in self._live_runs(sweep)]
        for update in updates:
            request_stop(update, now, Reason.SWEEP_STOPPED, f"Its sweep was stopped by {caller.name}.")
        if updates:
            self._store.save(*updates, is_vital=True, action=action(caller, Act.STOP, sweep.id))

    async def resume(self, caller: Principal, sweep_id: str) -> list[str]:
        """Resumes every stopped run but those that halving stopped. Returns why any could not be resumed."""
        sweep = self._stored(sweep_id)
        check(caller, Act.RESUME, sweep.owner)
        ranking = await self.get(caller, sweep_id)
        if ranking.state is State.STOPPING:
            raise Conflict(f"Sweep {sweep.id} is stopping. Resume it once it has stopped.")
        if not (stopped := sorted(filter(_is_resumable, ranking.runs), key=_index_of)):
            raise Conflict(f"Sweep {sweep.id} is {ranking.state}, and has no stopped run to resume.")
        return await asyncio.shield(self._resume(caller, sweep, stopped))

    async def delete(self, caller: Principal, sweep_id: str, with_checkpoints: bool) -> int:
        """Deletes its runs too. Returns how many checkpoints went with them."""
        sweep = self._stored(sweep_id)
        check(caller, Act.DELETE, sweep.owner)
        if self._live_runs(sweep):
            raise Conflict(f"Sweep {sweep.id} is running. Only a sweep that has ended can be deleted.")
        return await asyncio.shield(self._delete(caller, sweep, with_checkpoints))

    async def tend(self) -> None:
        """Moves waiting runs on whenever their sweep has news, until it is cancelled."""
        due, seen = self._due, dict[str, list[object]]()
        self._store.listen(lambda job_id: due.set())
        while True:
            due.clear()
            try:
                before, seen = seen, self._waiting_sweeps()
                for sweep_id in (sweep_id for sweep_id in seen if seen[sweep_id] != before.get(sweep_id)):
                    await self._move_on(self._stored(sweep_id))
            except Exception as error:
                seen = {}
                if not isinstance(error, StoreFull | UnknownSweep):
                    _LOG.exception("Sweeps will be looked at again.")
                await asyncio.sleep(_RECHECK_SECONDS)
                continue
            await asyncio.sleep(_PAUSE_SECONDS)
            await due.wait()

    def _waiting_sweeps(self) -> dict[str, list[object]]:
        """For each sweep with a run that waits, a value that changes when a move may have become possible."""
        states: dict[str, list[object]] = {}
        waiting = set()
        for job in self._store.live_jobs():
            if run := job.run:
                states.setdefault(run.sweep, []).append(
                    (run, job.state, job.reason_code, halving.has_compiled(job))
                )
                if run.is_held or job.reason_code == Reason.WAITING_FOR_SWEEP:
                    waiting.add(run.sweep)
        return {sweep_id: states[sweep_id] for sweep_id in waiting.difference(self._resuming)}

    async def _move_on(self, sweep: Sweep) -> None:
        moves = await self._store.reports.read(
            lambda snapshot: halving.next_moves(sweep, snapshot.runs(sweep))
        )
        # A run may have been stopped meanwhile.
        live, now = {job.id: job for job in self._live_runs(sweep)}, time.time()
        updates = []
        for job, score in [*((job, None) for job in moves.releases), *moves.promotions]:
            if job.id in live and (run := live[job.id].run):
                updates.append(update := Update(live[job.id], now))
                scores = run.scores if score is None else (*run.scores, score)
                update.set(run=dataclasses.replace(run, is_held=False, scores=scores))
                if score is not None:
                    # From its old place in line, it would displace the job that has just got its hosts.
                    update.set(queued_at=now)
                    update.set_recovery(turns=(None, None))
                if update.job.reason_code == Reason.WAITING_FOR_SWEEP:
                    update.move(State.QUEUED)
        if updates:
            self._store.save(*updates)
        for job, why in (pair for pair in moves.stops if pair[0].id in live):
            self._jobs.stop(Principal(f"sweep {sweep.id}", Role.ADMIN), job.id, why=(Reason.HALVED, why))

    def _admit(
        self, caller: Principal, base: Document, runs: list[Document], with_halving: bool, code: bytes
    ) -> tuple[Sweep, list[Job]]:
        sweep_id, keys, files = (
            f"s{secrets.token_hex(5)}",
            sweep_runs.varied_keys(runs),
            admission.files_in(code),
        )
        if not keys:
            raise InputError("runs: all are the same. Give a key two or more values.")
        rungs, programs, jobs = halving.rungs_for(len(runs)) if with_halving else 0, dict[str, int](), []
        for index, values in enumerate(runs):
            label = sweep_runs.label_of(values, keys)
            try:
                document = sweep_runs.document_of(base, values, label, f"{sweep_id}-{index}")
                job = self._intake.admit(caller, document, files)
            except (InputError, Denied) as error:
                raise type(error)(f"{error} (In the run with {label[:200]}.)") from None
            if job.is_script and with_halving:
                raise InputError("halving: a script has no loss to compare. Leave it out.")
            program = programs.setdefault(sweep_runs.program_of(values, job.spec), index)
            is_held = program != index and not job.is_script
            jobs.append(dataclasses.replace(job, run=Run(sweep_id, index, values, program, is_held, rungs)))
        return Sweep(sweep_id, sweep_runs.name_of(base), caller.name, 0, tuple(keys), len(jobs), rungs), jobs

    async def _resume(self, caller: Principal, sweep: Sweep, runs: Sequence[Job]) -> list[str]:
        errors = []
        self._resuming.append(sweep.id)
        try:
            for job in runs:
                try:
                    await self._jobs.resume(caller, job.id, None, "")
                except (InputError, Conflict, Denied, UnknownJob) as error:
                    errors.append((job, error))
        finally:
            self._resuming.remove(sweep.id)
            self._due.set()
        if len(errors) == len(runs):
            raise errors[0][1]
        record = action(caller, Act.RESUME, sweep.id, f"{len(runs) - len(errors)} of its runs")
        self._store.save(is_vital=True, action=record)
        return [f"Run {job.id} was not resumed. {error}" for job, error in errors]

    async def _delete(self, caller: Principal, sweep: Sweep, with_checkpoints: bool) -> int:
        count = 0
        for job in (await self.get(caller, sweep.id)).runs:
            with contextlib.suppress(UnknownJob):
                count += await self._jobs.delete(caller, job.id, with_checkpoints)
        await in_parts(self._store.delete_sweep(sweep.id, action(caller, Act.DELETE, sweep.id, sweep.name)))
        return count

    def _stored(self, sweep_id: str) -> Sweep:
        if (sweep := self._store.sweep(sweep_id)) is None:
            raise UnknownSweep(sweep_id)
        return sweep

    def _live_runs(self, sweep: Sweep) -> list[Job]:
        return [job for job in self._store.live_jobs() if job.run and job.run.sweep == sweep.id]


def _is_sweeps_stop(job: Job) -> bool:
    return job.gang is not None and job.gang.stops_for[0] == Reason.SWEEP_STOPPED


def _is_resumable(job: Job) -> bool:
    return job.state is State.STOPPED and job.reason_code != Reason.HALVED


def _index_of(job: Job) -> int:
    return job.run.index if job.run else 0
