"""The job file's `recovery` section."""

from meshwright.schema.fields import Natural, Positive, Section


class RecoverySpec(Section):
    """When a service gives up on an attempt, and how often it tries again. See [recovery](recovery.md)."""

    max_retries: Natural = 5
    """Restarts after faults with no new checkpoint between them."""
    start_timeout_seconds: Positive = 1800.0
    """For each stage but a step: starting, joining, restoring, compiling, an evaluation batch, saving."""
    step_timeout_seconds: Positive = 300.0
    """For a step."""
