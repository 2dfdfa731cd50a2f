"""A job's logged steps: reduced to what a chart can show, or whole as CSV."""

import collections
import csv
import io
import itertools
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import orjson
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

from meshwright.events import Evaluated
from meshwright.events.series import series_before_training, table_header, table_row
from meshwright_service.dashboard.access import Caller
from meshwright_service.dashboard.pages import Position
from meshwright_service.dashboard.threads import shown_job
from meshwright_service.jobs import Jobs, Principal, UnknownJob
from meshwright_service.store import Snapshot
from meshwright_service.store.summaries import NO_END, Block, Spread, merged, peaks_of

_COLUMNS = 600
_MOST_LAYER_POINTS = 10_000
"""In the lines of all layers together, which share one chart."""
_MOST_MARKS = 200
_ROWS_AT_ONCE = 2_000


def add_routes(app: FastAPI, jobs: Jobs) -> None:
    @app.get("/jobs/{job_id}/curves")
    async def curves(
        caller: Caller, job_id: str, first: Position = 0, last: Position = NO_END, seen: int = -1
    ) -> Response:
        """Sends no curves if the job's `version` is still `seen`."""

        def read(snapshot: Snapshot) -> bytes:
            if snapshot.missing([job_id]):
                raise UnknownJob(job_id)
            if (version := snapshot.version(job_id)) == seen:
                return b""
            return orjson.dumps({"version": version, **_curves(snapshot, job_id, first, last)})

        body = await jobs.read(caller, read)
        return Response(body, 200 if body else 204, media_type="application/json")

    @app.get("/jobs/{job_id}/expert-loads.json")
    async def expert_loads(caller: Caller, job_id: str) -> Response:
        return Response(orjson.dumps(await jobs.expert_loads(caller, job_id)), media_type="application/json")

    @app.get("/jobs/{job_id}/metrics.csv")
    async def table(caller: Caller, job_id: str) -> Response:
        job = await shown_job(jobs, caller, job_id)
        name = f'attachment; filename="{job.id}.csv"'
        return StreamingResponse(
            _csv(jobs, caller, job_id), media_type="text/csv", headers={"Content-Disposition": name}
        )


def _curves(snapshot: Snapshot, job_id: str, first: int, last: int) -> dict[str, Any]:
    # A line needs two steps, so a range with fewer grows to the nearest ones.
    nearest = snapshot.nearest_steps(job_id, first, last)
    first, last = min([first, *nearest]), max([last, *nearest])
    blocks = list(_columns(snapshot.blocks(job_id, first, last)))
    if first == 0 and (initial := snapshot.initial_evaluation(job_id)):
        blocks.insert(0, _step_zero(initial))
    names = dict.fromkeys(name for block in blocks for name in block.series)
    starts = [attempt for attempt in snapshot.attempts(job_id) if attempt.first_step is not None]
    saves = [
        checkpoint.step for checkpoint in snapshot.checkpoints(job_id) if first <= checkpoint.step <= last
    ]
    curves: dict[str, Any] = {
        "end": blocks[-1].last_step if blocks else 0,
        "nearest": nearest,
        "series": {name: _series(name, blocks) for name in names},
        "restarts": [attempt.first_step for attempt in starts[1:][-_MOST_MARKS:]],
        "checkpoints": saves[:: len(saves) // _MOST_MARKS + 1],
    }
    if (best := snapshot.best_checkpoint(job_id)) is not None:
        curves["best"] = best
    if layers := _layer_lines(blocks):
        curves["layers"] = layers
    return curves


def _step_zero(initial: Evaluated) -> Block:
    values = series_before_training(initial)
    series = {name: Spread(x, 0, x, 0, x, 1) if math.isfinite(x) else None for name, x in values.items()}
    return Block(0, 0, series, {})


def _layer_lines(blocks: Sequence[Block]) -> list[dict[str, Any]]:
    """Each layer's imbalance. Where steps must be left out, the highest of each group stays."""
    if not (count := max((len(block.peaks) for block in blocks), default=0)):
        return []
    columns, width = max(_MOST_LAYER_POINTS // count, 1), 1
    if len(blocks) > columns:
        width = (blocks[-1].last_step - blocks[0].first_step) // columns + 1
    lines = collections.defaultdict(list)
    for _, group in itertools.groupby(blocks, lambda block: block.last_step // width):
        for layer, (ratio, step) in peaks_of(group).items():
            lines[layer].append((step, ratio))
    return [{"layer": layer, "points": points} for layer, points in sorted(lines.items())]


def _columns(blocks: Sequence[Block]) -> Sequence[Block]:
    """Merges blocks of steps until there is about one for every two pixels."""
    if len(blocks) <= 2 * _COLUMNS:
        return blocks
    width = (blocks[-1].last_step - blocks[0].first_step) // _COLUMNS + 1
    return [merged(list(group)) for _, group in itertools.groupby(blocks, lambda b: b.last_step // width)]


def _series(name: str, blocks: Sequence[Block]) -> dict[str, Any]:
    """`points` are steps as they were logged. Where some are left out, `means` has the averages of all."""
    points: list[tuple[int, float | None]] = []
    means, is_reduced = [], False
    for block in (block for block in blocks if name in block.series):
        if (spread := block.series[name]) is None:
            points.append((block.last_step, None))
            continue
        points += sorted({(spread.low_step, spread.low), (spread.high_step, spread.high)})
        middle = (block.first_step + block.last_step) // 2 if spread.values > 1 else spread.low_step
        means.append((middle, spread.mean))
        is_reduced |= spread.values > 1
    return {"points": points, "means": means if is_reduced else None}


async def _csv(jobs: Jobs, caller: Principal, job_id: str) -> AsyncIterator[str]:
    blocks = await jobs.read(caller, lambda snapshot: snapshot.blocks(job_id, 0, NO_END))
    layers = (layer for block in blocks for layer in block.peaks)
    header, after = table_header((name for block in blocks for name in block.series), layers), 0

    def read(snapshot: Snapshot) -> tuple[str, int]:
        steps = snapshot.steps(job_id, after, _ROWS_AT_ONCE)
        return _lines(table_row(step, header) for step in steps), steps[-1].step if steps else 0

    text = _lines([header])
    while text:
        yield text
        text, after = await jobs.read(caller, read)


def _lines(rows: Iterable[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()
