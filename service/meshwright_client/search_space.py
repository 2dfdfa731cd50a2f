"""The values that a sweep tries, and the runs that they make."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from meshwright_client.discovery import input_error

MOST_RUNS = 1000

_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})\.\.({_NUMBER})(?::(\d{{1,9}}))?", re.ASCII)
_LONGEST_NUMBER = 40


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, with four or more digits. They are whole if both ends are.

    With `log`, each factor of ten gets an equal share. With `points`, there are so many at equal distances.
    Without it, the range can only be drawn from at random.
    """

    low: float
    high: float
    log: bool = False
    points: int | None = None

    def at(self, share: float) -> float:
        if isinstance(self.low, int) and isinstance(self.high, int):
            return round(self._between(share))
        largest = max(abs(self.low), abs(self.high))
        digits = 4 + math.floor(math.log10(max(largest / (self.high - self.low), 1)))
        return float(min(max(float(f"{self._between(share):.{digits}g}"), self.low), self.high))

    def _between(self, share: float) -> float:
        if self.log:
            return self.low ** (1 - share) * self.high**share
        return self.low * (1 - share) + self.high * share


Over = Mapping[str, Iterable[Any] | Range]


def parse_over(texts: Iterable[str]) -> dict[str, list[Any] | Range]:
    """Each text is `KEY=A,B,C` with YAML values, or a range: `KEY=0..0.2` or `KEY=log:1e-5..1e-2:16`."""
    from meshwright.spec import parse_override

    over: dict[str, list[Any] | Range] = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        if not (key and values):
            raise input_error(f"--over {text[:200]!r}: expected KEY=VALUES, such as training.seed=1,2,3.")
        if key in over:
            raise input_error(f"--over {key[:200]}: it is given twice. List all of its values at once.")
        if len(values) <= 2 * _LONGEST_NUMBER and (found := _RANGE.fullmatch(values)):
            low, high = (int(end) if end.lstrip("+-").isdigit() else float(end) for end in found.group(2, 3))
            over[key] = Range(low, high, bool(found[1]), int(found[4]) if found[4] else None)
        else:
            try:
                over[key] = parse_override(f"{key}=[{values}]")[1]
            except ValueError as error:
                raise input_error(str(error).replace("--set", "--over", 1)) from None
    return over


def runs_of(over: Over, random: int | None = None, seed: int = 0) -> list[dict[str, Any]]:
    """Every combination, or with `random` so many of them, which `seed` decides."""
    if not over:
        raise input_error("--over: a sweep needs a key to vary, such as optimizer.learning_rate=1e-4,3e-4.")
    choices = {key: _choices(key, values) for key, values in over.items()}
    lists = {key: values for key, values in choices.items() if isinstance(values, list)}
    size = math.prod(map(len, lists.values())) if len(lists) == len(choices) else math.inf
    if random is None:
        for key in choices.keys() - lists.keys():
            raise input_error(f"--over {key}: a range needs --random N, or its points, as in 0..0.2:5.")
        if size > MOST_RUNS:
            raise input_error(
                f"--over: the grid has {size:,} runs, and a sweep at most {MOST_RUNS:,}. "
                "Give fewer values, or use --random N."
            )
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    if not 2 <= random <= min(size, MOST_RUNS):
        raise input_error(f"--random: expected 2 to {min(size, MOST_RUNS):,} runs here, got {random:,}.")
    draws, runs = Random(seed), {}
    for _ in range(100 * random):
        run = {
            key: draws.choice(values) if isinstance(values, list) else values.at(draws.random())
            for key, values in choices.items()
        }
        runs[repr(run)] = run
        if len(runs) == random:
            return list(runs.values())
    raise input_error(f"--random: the ranges give only about {len(runs)} different runs. Use that or fewer.")


def value_text(value: Any) -> str:
    """A value as a run's name has it."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, separators=(",", ":"))


def _choices(key: str, values: Iterable[Any] | Range) -> list[Any] | Range:
    if isinstance(values, Range):
        is_finite = math.isfinite(values.low) and math.isfinite(values.high)
        if not (is_finite and values.low < values.high) or (values.log and values.low <= 0):
            raise input_error(f"--over {key}: a range goes from low to high, and with log from above 0.")
        if (points := values.points) is None:
            return values
        if not 2 <= points <= MOST_RUNS:
            raise input_error(f"--over {key}: a range has 2 to {MOST_RUNS:,} points, not {points:,}.")
        low, high = values.low, values.high
        values = [low, *(values.at(index / (points - 1)) for index in range(1, points - 1)), high]
        if not (isinstance(low, int) and isinstance(high, int)):
            values = list(map(float, values))
        elif len(set(values)) < points:
            raise input_error(
                f"--over {key}: the range gives only {len(set(values))} different whole numbers. "
                f"Use fewer points, or for fractions write it as {low}..{high}.0."
            )
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise input_error(f"--over {key}: expected a list of values or a Range.")
    if not (distinct := list({repr(value): value for value in values}.values())):
        raise input_error(f"--over {key}: it has no values.")
    return distinct
