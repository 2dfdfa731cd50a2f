"""Saving and restoring a flat map of named arrays through Orbax."""

from meshwright.checkpoint.restore import restore_arrays
from meshwright.checkpoint.save import Saver

__all__ = ["Saver", "restore_arrays"]
