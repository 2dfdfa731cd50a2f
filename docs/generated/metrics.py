"""The table of Prometheus metrics."""

from collections.abc import Iterator

from meshwright_service.dashboard.prometheus import GAUGES


def parts() -> Iterator[str]:
    yield "\n| `meshwright_` | labels | meaning |\n|---|---|---|\n"
    for name, (labels, meaning) in GAUGES.items():
        own = ", ".join(f"`{label}`" for label in labels if label not in ("job_id", "job_name"))
        yield f"| `{name}` | {own} | {meaning} |\n"
