"""The programs that `step_speed` times. Only `ours` imports Meshwright."""
