"""`training.ema_decay`: an exponential moving average of the trained weights, kept in the state.

After `n` updates it is the mean of the weights that those gave, where the weights of `k` steps ago count
`decay**k` times. The weights that it began with count for nothing, as in `optax.ema` with `debias`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from meshwright.checkpoint.names import AVERAGE_MASS, average_name

State = dict[str, Any]


class MovingAverage:
    def __init__(self, decay: float, trained: State, whole: NamedSharding) -> None:
        """`trained` has the abstract weights. Each average is sharded as its weight is."""
        self._decay = decay
        self._names = list(trained)
        # In 16 bits, a step's small share would be rounded away.
        self.abstract: State = {
            average_name(name): jax.ShapeDtypeStruct(
                x.shape, jnp.promote_types(x.dtype, jnp.float32), sharding=x.sharding
            )
            for name, x in trained.items()
        }
        self.abstract[AVERAGE_MASS] = jax.ShapeDtypeStruct((), jnp.float32, sharding=whole)

    def init(self, state: State) -> State:
        """A copy of the weights, which is evaluated until the first update replaces it."""

        def copy(weights: State) -> State:
            copies = {name: jnp.array(x, self.abstract[name].dtype, copy=True) for name, x in weights.items()}
            return copies | {AVERAGE_MASS: jnp.float32(0)}

        shardings = {name: x.sharding for name, x in self.abstract.items()}
        return jax.jit(copy, out_shardings=shardings)({average_name(x): state[x] for x in self._names})

    def update(self, state: State) -> State:
        """The average's arrays, with the weights of `state` taken in."""
        mass = state[AVERAGE_MASS] + (1 - self._decay) * (1 - state[AVERAGE_MASS])
        share, updated = (1 - self._decay) / mass, {AVERAGE_MASS: mass}
        for name in self._names:
            average = state[average_name(name)]
            updated[average_name(name)] = average + share * (state[name].astype(average.dtype) - average)
        return updated


def evaluated_state(state: State) -> State:
    """The state with the weights that are evaluated, sampled and exported: their averages, if it has any.

    It shares its arrays with `state`, and fits the same programs, but must not be given to the step.
    """
    averages = {name: state.get(average_name(name)) for name in state if name.startswith("parameters")}
    return state | {
        name: x if x.dtype == state[name].dtype else x.astype(state[name].dtype)
        for name, x in averages.items()
        if x is not None
    }
