"""The dashboard: pages rendered on the server, scripts that keep them live, and metrics for Prometheus."""

from meshwright_service.dashboard.access import Keys, viewing_key
from meshwright_service.dashboard.app import make_dashboard
from meshwright_service.dashboard.prometheus import Health

__all__ = ["Health", "Keys", "make_dashboard", "viewing_key"]
