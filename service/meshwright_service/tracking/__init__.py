"""Sends jobs' steps to trackers, and their news to webhooks. It follows the store, so it holds up no job."""

from meshwright_service.tracking.dispatcher import Dispatcher

__all__ = ["Dispatcher"]
