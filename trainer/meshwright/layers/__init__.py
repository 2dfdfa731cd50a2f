"""The layers that compute an architecture. They are written as if for one device, and know no family."""

from meshwright.layers.decoder import Decoder
from meshwright.layers.layer import Context, Layer

__all__ = ["Context", "Decoder", "Layer"]
