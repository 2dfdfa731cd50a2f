"""Compiled programs, kept between workers. `folder` has the cache itself, and loads no JAX.

`by_hlo` finds any program once it is traced. `by_job` finds a built-in model's programs with no trace.
"""
