"""How hosts agree to save or stop with no barrier: the step combines the requests of all hosts."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding


class Requests(NamedTuple):
    save: bool = False
    stop: bool = False

    def merge(self, other: "Requests") -> "Requests":
        return Requests(*(bool(mine or theirs) for mine, theirs in zip(self, other, strict=True)))

    def place(self, sharding: NamedSharding) -> jax.Array:
        """`[devices, kinds]`, with this host's requests in the rows of its own devices."""
        row = np.array([self], dtype=bool)
        return jax.make_array_from_callback((sharding.mesh.size, len(self)), sharding, lambda _: row)
