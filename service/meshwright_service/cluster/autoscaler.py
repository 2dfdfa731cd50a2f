"""Shows Ray's autoscaler a request for hosts, and reads its answer."""

import time
from collections.abc import Sequence
from typing import Any

from ray.autoscaler.sdk import request_resources
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from meshwright_service.cluster.demand import DemandSearch
from meshwright_service.cluster.interface import Need, Wish
from meshwright_service.cluster.resources import demand_of

_CALL_SECONDS = 10


class Autoscaler:
    """Only autoscaler v2 answers. Version 1 meets as much of a request as it can, so the first one stays."""

    def __init__(self) -> None:
        self._search = DemandSearch()
        self._shown: tuple[Wish, ...] | None = None
        self._version_when_shown = 0
        """The version of Ray's cluster state when the request was made. Later versions include it."""

    @property
    def refused(self) -> frozenset[str]:
        return self._search.refused

    def ask_for(self, needs: Sequence[Need]) -> None:
        """Updates the request. Call it repeatedly, since each answer may lead to another request."""
        now = time.monotonic()
        if self._shown:
            answer = _status().autoscaling_state
            if answer.last_seen_cluster_resource_state_version > self._version_when_shown:
                self._search.note_answer(not answer.infeasible_cluster_resource_constraints, now)
        self._show(self._search.request(needs, now))

    def close(self) -> None:
        if self._shown:
            self._show(())  # Nobody would use the nodes that came for waiting jobs.

    def _show(self, wishes: tuple[Wish, ...]) -> None:
        if wishes != self._shown:
            self._shown = None  # If a call fails, Ray may have either request.
            bundles, selectors = demand_of(wishes)
            request_resources(bundles=bundles, bundle_label_selectors=selectors or None)
            self._version_when_shown = _status().cluster_resource_state.cluster_resource_state_version
            self._shown = wishes


def _status() -> Any:
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(_CALL_SECONDS))
