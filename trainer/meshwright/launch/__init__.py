"""Starting workers as child processes. The service's agents and `meshwright train` both use this."""

from meshwright.launch.assignment import Assignment, Group
from meshwright.launch.process import WorkerProcess, describe_exit, free_port

__all__ = ["Assignment", "Group", "WorkerProcess", "describe_exit", "free_port"]
