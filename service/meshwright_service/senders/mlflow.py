"""Runs on an MLflow server. The credentials and the limits on requests come from the environment."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

_TAG = "meshwright.run"
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
# The server's own limits.
_LONGEST_NAME = 240
_LONGEST_VALUE = 6_000
_VALUES_AT_ONCE = 1_000

_runs: dict[str, tuple[MlflowClient, str]] = {}


def begin(
    run: str,
    section: dict[str, Any],
    known_as: str,
    name: str,
    labels: dict[str, str],
    tags: list[str],
    config: dict[str, Any],
    started_at: float,
) -> dict[str, Any]:
    """Finds or makes the run. `known_as` is the id that an earlier call returned, if any."""
    client = MlflowClient(section["url"])
    found = _known(client, known_as)
    if found is None:
        experiment = _experiment(client, section["experiment"])
        # The server may have made the run in a call whose answer was lost.
        earlier = client.search_runs([experiment], f"tags.`{_TAG}` = '{run}'", max_results=1)
        found = earlier[0] if earlier else client.create_run(experiment, _ms(started_at), {_TAG: run}, name)
    id, stored = found.info.run_id, found.data.params
    params = {_name(key): value[:_LONGEST_VALUE] for key, value in _flat(config)}
    marks = {f"meshwright.{key}": value for key, value in labels.items()} | {"mlflow.user": labels["owner"]}
    marks |= {_name(f"tag.{tag}"): "true" for tag in tags}
    # A parameter cannot be changed, so a resume's new value becomes a tag.
    for key, first in stored.items():
        tag, now = _name(f"now.{key}"), params.get(key, "null")
        if now != found.data.tags.get(tag, first):
            marks[tag] = now
    client.log_batch(
        id,
        params=[Param(key, value) for key, value in params.items() if key not in stored],
        tags=[RunTag(key, value) for key, value in marks.items()],
    )
    client.update_run(id, "RUNNING", name)
    _runs[run] = client, id
    newest = {metric.key: metric.step for metric in found.data.to_proto().metrics}
    return {
        "id": id,
        "place": f"{section['url']}/#/experiments/{found.info.experiment_id}/runs/{id}",
        "last_step": newest.get("loss", 0 if newest else -1),
    }


def log(run: str, rows: list[tuple[int, float, dict[str, float]]]) -> None:
    """The server stores each request whole or not at all, so no row is split between two if it fits one."""
    (client, id), batch = _runs[run], list[Metric]()
    for step, time, values in rows:
        if len(batch) + len(values) > _VALUES_AT_ONCE:
            client.log_batch(id, batch)
            batch = []
        # The loss goes last, since `begin` tells by it which rows the server has.
        in_order = sorted(values, key=lambda name: name == "loss")
        batch += [Metric(_name(name), values[name], _ms(time), step) for name in in_order]
    client.log_batch(id, batch)


def end(run: str, state: str, time: float) -> None:
    client, id = _runs.pop(run)
    client.set_terminated(id, _STATUSES[state], _ms(time))


def leave(run: str) -> None:
    _runs.pop(run, None)


def _known(client: MlflowClient, id: str) -> Run | None:
    try:
        found = client.get_run(id) if id else None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return found if found and found.info.lifecycle_stage == "active" else None


def _experiment(client: MlflowClient, name: str) -> str:
    if found := client.get_experiment_by_name(name):
        return found.experiment_id
    try:
        return client.create_experiment(name)
    except MlflowException:
        if found := client.get_experiment_by_name(name):  # Another run has just made it.
            return found.experiment_id
        raise


def _flat(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _name(name: str) -> str:
    """One that MLflow takes. If it had to change, a hash keeps it apart from names that changed alike."""
    plain = re.sub(r"[^\w.:/ -]|/(?=[./]|$)", "_", name)[:_LONGEST_NAME]
    return name if plain == name else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
