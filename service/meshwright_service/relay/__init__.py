"""Keeps the service out of Ray, and so out of the reach of jobs' code.

Jobs can start tasks on any node of Ray, and a driver unpickles what actors return. So the driver is a process
of its own, the relay, which runs as Ray's user and holds nothing that jobs may not have. It also opens jobs'
checkpoint directories. The service sends it orders, and takes only JSON from it.
"""

from meshwright_service.relay.listener import Listener
from meshwright_service.relay.relayed_cluster import connect_to_relay
from meshwright_service.relay.wire import ray_token

__all__ = ["Listener", "connect_to_relay", "ray_token"]
