"""Compares what the store wants with what runs, and takes the next step.

All but `reconciler` and `planning` is pure.
"""

from meshwright_service.scheduler.avoidance import mark_avoided
from meshwright_service.scheduler.ending import nothing_to_train
from meshwright_service.scheduler.forecast import HeldBy, Wait, displaced_by, forecast
from meshwright_service.scheduler.holds import lies_in
from meshwright_service.scheduler.life_cycle import request_stop, seconds_left
from meshwright_service.scheduler.patience import out_of_patience
from meshwright_service.scheduler.placement import Demand, free_nodes, shortage
from meshwright_service.scheduler.planning import PlannerBusy, Planning, PlanTimeout
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.reconciler import Scheduler
from meshwright_service.scheduler.shares import Shares
from meshwright_service.scheduler.stored_plans import carried_over

__all__ = [
    "Demand",
    "HeldBy",
    "PlanTimeout",
    "PlannerBusy",
    "Planning",
    "Reason",
    "Scheduler",
    "Shares",
    "Wait",
    "carried_over",
    "displaced_by",
    "forecast",
    "free_nodes",
    "lies_in",
    "mark_avoided",
    "nothing_to_train",
    "out_of_patience",
    "request_stop",
    "seconds_left",
    "shortage",
]
