"""Sources, packing and the order of rows. Only `batches` loads JAX and Grain, so it is not exported here."""

from meshwright.data.rows import Batch, Prompt
from meshwright.data.splits import Splits, fingerprint_of, open_splits

__all__ = ["Batch", "Prompt", "Splits", "fingerprint_of", "open_splits"]
