"""The feed-forward layer, with or without a gate."""

import jax

from meshwright import ops
from meshwright.families import MLP, InputError
from meshwright.layers.layer import Context, Layer


class MLPLayer(Layer):
    part: MLP

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        given = self.part.activation
        if (activation := given if callable(given) else getattr(jax.nn, given, None)) is None:
            raise InputError(f"model.family: jax.nn has no activation {given}. Use one like silu or gelu.")
        if not self.part.gated:
            return self.project("down", ops.activate(activation, self.project("up", x)))
        gate, up = self.project("gate", x), self.project("up", x)
        return self.project("down", ops.activate(lambda gate, up: activation(gate) * up, gate, up))
