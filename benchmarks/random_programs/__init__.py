"""Seeded random programs, which `parallelize` and a job must run as `jit` does."""

from benchmarks.random_programs.checking import Outcome, check
from benchmarks.random_programs.tasks import check_task

__all__ = ["Outcome", "check", "check_task"]
