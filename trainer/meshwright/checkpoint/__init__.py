"""Saving and restoring a flat map of named arrays through Orbax."""

from meshwright.checkpoint.parameters import restore
from meshwright.checkpoint.restoring import restore_arrays, restore_weights
from meshwright.checkpoint.saving import Saver

__all__ = ["Saver", "restore", "restore_arrays", "restore_weights"]
