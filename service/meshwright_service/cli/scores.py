"""`meshwright eval`: runs a request here or as a job, and prints its scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshwright.launch.installation import own_imports
from meshwright.scoring.request import Request, scoring_job, split_overrides
from meshwright.spec import InputError, anchor_paths
from meshwright_client import Client
from meshwright_service.cli.sources import Source, absolute, precision_named
from meshwright_service.cli.terminal import say_json, say_table, tell
from meshwright_service.cli.watch import follow, report_end


def evaluate(
    source: Source,
    files: Sequence[str],
    tasks: Sequence[str],
    task_folders: Sequence[str],
    samples_file: str | None,
    precision: str | None,
    overrides: dict[str, Any],
    cluster: bool,
    json_output: bool,
    **options: Any,
) -> int:
    """`options` are further fields of the `Request`. Returns the exit status."""
    data_settings, for_job = split_overrides(overrides, cluster)
    if "" in files:
        raise InputError("--data: the path is empty. Give a file.")
    paths = anchor_paths({"data": {"eval": [*files]}}, Path.cwd())["data"]["eval"]
    request = Request(
        source.location,
        source.step,
        source.family,
        precision_named(precision),
        files=dict(zip(files, paths, strict=True)),
        data_settings=data_settings,
        tasks=[name for names in tasks for name in map(str.strip, names.split(",")) if name],
        task_folders=[*map(absolute, task_folders)],
        samples_file=samples_file and absolute(samples_file),
        **options,
    )
    request.check()
    if not cluster:
        with own_imports():
            from meshwright_service.cli import models

        say_scores(models.score(source, request), json_output)
        return 0
    with Client(notify=tell) as client:
        job = client.submit(scoring_job(request, source.code, for_job))
        tell(f"Job {job.id} scores the model.")
        try:
            status = follow(job, json_output)
        except KeyboardInterrupt:
            tell(f"Job {job.id} goes on. `meshwright status {job.id}` will show its scores.")
            raise
    if status.state != "succeeded":
        return report_end(status, json_output) or 1
    say_scores(status.result, json_output)
    return 0


def say_scores(results: list[dict[str, Any]], json_output: bool) -> None:
    for each in results:
        for notice in each.get("notices", ()):
            tell(f"{each['file']}: {notice}")
    if json_output:
        for each in results:
            say_json(each)
    elif results:
        step = results[0]["step"]
        tell(f"Scored {'the model' if step is None else f'step {step}'} in {results[0]['precision']}.")
        rows = [row for each in results for row in _rows(each)]
        say_table(("NAME", "DOCUMENTS", "METRIC", "VALUE", "STDERR"), rows)


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """A metric's error bar, such as `exact_match_stderr,strict`, goes on the metric's line."""
    of_file = {key: result[key] for key in ("loss", "perplexity", "bits_per_byte") if key in result}
    metrics, documents = result.get("metrics", of_file), result["documents"]
    for key, value in metrics.items():
        metric, comma, its_filter = key.partition(",")
        if not metric.endswith("_stderr"):
            figures = (value, metrics.get(f"{metric}_stderr{comma}{its_filter}"))
            texts = ("-" if figure is None else f"{figure:.4f}" for figure in figures)
            yield result.get("file") or result["task"], f"{documents:,}" if documents else "-", key, *texts
