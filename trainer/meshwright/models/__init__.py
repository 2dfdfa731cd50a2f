"""Architectures. Each is written once, as if for one device."""

from meshwright.models.initializers import Initializer
from meshwright.models.llama import Llama

FAMILIES = {"llama": Llama}

__all__ = ["FAMILIES", "Initializer", "Llama"]
