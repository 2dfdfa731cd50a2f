"""The dashboard: pages rendered on the server, and one script that keeps them live."""

from meshwright_service.dashboard.app import make_dashboard

__all__ = ["make_dashboard"]
