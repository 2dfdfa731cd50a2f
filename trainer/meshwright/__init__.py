"""Meshwright's trainer: all that runs inside a worker.

Importing this package loads no JAX, because the service and the client import its `spec`, `events`,
`hardware`, `storage` and `launch` parts.
"""
