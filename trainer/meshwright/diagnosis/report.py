"""The end of a check: its verdicts as text or JSON, and its exit status."""

import collections
import dataclasses
import json
from collections.abc import Callable, Sequence

from meshwright.diagnosis.chips_file import measured_chip, save_chip
from meshwright.diagnosis.figures import Figures
from meshwright.diagnosis.job import Outcome
from meshwright.diagnosis.verdicts import Check, judge
from meshwright.spec import InputError

Write = Callable[[str], None]


def report(
    outcomes: Sequence[Outcome],
    more: Sequence[Check],
    save: str | None,
    json_output: bool,
    say: Write,
    tell: Write,
) -> int:
    """Prints verdicts with `say` and notes with `tell`. It saves the chip last, since that may fail."""
    rows = [(outcome.group, check) for outcome in outcomes for check in _checks(outcome)]
    rows += [("", check) for check in more]
    titles = [f"{group}: {check.name}" if group else check.name for group, check in rows]
    for title, (group, check) in zip(titles, rows, strict=True):
        if json_output:
            say(json.dumps({**dataclasses.asdict(check), "group": group or None}))
        else:
            say(f"{'ok' if check.ok else 'FAILED':6}  {title:{max(map(len, titles))}}  {check.detail}")
    if save is not None:
        _save(save, outcomes, tell)
    return 0 if all(check.ok for _, check in rows) else 1


def _checks(outcome: Outcome) -> list[Check]:
    if outcome.figures is None:
        return [Check("run", False, outcome.failure)]
    return judge(_with_distinct_names(outcome.figures), outcome.chip)


def _with_distinct_names(figures: Figures) -> Figures:
    counts = collections.Counter(host.name for host in figures.hosts)
    hosts = tuple(
        dataclasses.replace(host, name=f"{host.name} (host {index})") if counts[host.name] > 1 else host
        for index, host in enumerate(figures.hosts)
    )
    return dataclasses.replace(figures, hosts=hosts)


def _save(name: str, outcomes: Sequence[Outcome], tell: Write) -> None:
    accelerators = [(x.figures, x.chip) for x in outcomes if x.figures and x.figures.platform != "cpu"]
    if not accelerators:
        tell("Nothing was saved, since no accelerator was measured.")
        return
    entry = measured_chip(*max(accelerators, key=lambda each: len(each[0].chips)))
    try:
        path = save_chip(name, entry)
    except (InputError, OSError):
        tell(f"The entry that could not be saved: {json.dumps({name: entry})}")
        raise
    tell(f"Saved {name.lower()} in {path}. Plan with it by --set resources.accelerator={name.lower()}")
