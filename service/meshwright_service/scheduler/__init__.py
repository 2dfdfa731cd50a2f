"""Compares what the store wants with what runs, and takes the next step. All but `reconciler` is pure."""

from meshwright_service.scheduler.life_cycle import request_stop
from meshwright_service.scheduler.placement import Demand, free_nodes, shortage
from meshwright_service.scheduler.reconciler import Scheduler

__all__ = ["Demand", "Scheduler", "free_nodes", "request_stop", "shortage"]
