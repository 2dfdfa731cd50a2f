"""What a sweep's page plots: each run's score against each key, on the axes that suit them."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

from meshwright_client.search_space import value_text
from meshwright_service.dashboard.sweep_form import MOST_KEYS
from meshwright_service.jobs import Ranking
from meshwright_service.store import State

Scale = Literal["linear", "logarithmic", "category"]
"""By the names that Chart.js has for them."""

_LEAST_LOG_RATIO = 8
_LARGEST_NUMBER = 1e100
_LONGEST_LABEL = 80


def plots_of(ranking: Ranking) -> dict[str, Any]:
    """`runs` has those with a score, the best first. Each axis has their places on it, in the same order.

    An axis covers the values of all runs, so that it stays as it is while the scores come in.
    """
    runs = [(job, job.run, ranking.score_of(job)) for job in ranking.runs if job.run]
    scored = [(job, run, score) for job, run, score in runs if score is not None]
    in_order = sorted((run for _, run, _ in runs), key=lambda run: run.index)
    axes = []
    for key in ranking.sweep.keys[:MOST_KEYS]:
        values, places = (
            [run.values.get(key) for run in in_order],
            [run.values.get(key) for _, run, _ in scored],
        )
        if (scale := scale_of(values)) == "category":
            order = {text: place for place, text in enumerate(dict.fromkeys(map(value_text, values)))}
            ticks: list[Any] = [text[:_LONGEST_LABEL] for text in order]
            places = [order[value_text(value)] for value in places]
        else:
            ticks = sorted(set(values))
        axes.append({"key": key, "scale": scale, "values": ticks, "places": places})
    scores = [score for _, _, score in scored]
    return {
        "scale": "logarithmic" if _is_wide(scores) else "linear",
        "runs": [
            {"id": job.id, "score": score, "step": job.step, "finished": job.state is State.SUCCEEDED}
            for job, _, score in scored
        ],
        "axes": axes,
    }


def scale_of(values: Sequence[Any]) -> Scale:
    """Logarithmic where that spreads the values more evenly: for 1, 10, 100, but not for 1, 2, ..., 100."""
    if not values or not all(type(x) in (int, float) and abs(x) < _LARGEST_NUMBER for x in values):
        return "category"
    if not _is_wide(values):
        return "linear"
    distinct = set(values)
    low, middle, high = min(distinct), statistics.median(distinct), max(distinct)
    is_log = abs(middle - math.sqrt(low * high)) < abs(middle - (low + high) / 2)
    return "logarithmic" if is_log else "linear"


def _is_wide(numbers: Sequence[float]) -> bool:
    return bool(numbers) and 0 < _LEAST_LOG_RATIO * min(numbers) <= max(numbers)
