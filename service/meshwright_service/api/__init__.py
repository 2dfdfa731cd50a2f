"""The gRPC API."""

from meshwright_service.api.server import make_server

__all__ = ["make_server"]
