"""`meshwright check`: tests the kernels, chips and links, here or on a service's nodes."""

from typing import Any

from meshwright.diagnosis.local import check_here
from meshwright.diagnosis.report import report
from meshwright_service.cli.terminal import say, tell


def check(cluster: bool, overrides: dict[str, Any], save: str | None, json_output: bool) -> int:
    if cluster:
        from meshwright_service.cli.check_cluster import check_cluster

        outcomes, coverage = check_cluster(overrides, save)
        return report(outcomes, [coverage], save, json_output, say, tell)
    outcome = check_here(overrides, save, tell)
    return 0 if outcome is None else report([outcome], [], save, json_output, say, tell)
