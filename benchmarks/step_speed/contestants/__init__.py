"""The programs that `step_speed` times. The peers import nothing of Meshwright."""
