"""The program for a seed, and its derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.random_programs.control import block
from benchmarks.random_programs.draw import Draw, Inventory

Function = Callable[[Any, Any], Any]
"""Takes a dict of float arrays, and one of integer arrays."""


@dataclass(frozen=True)
class Program:
    function: Function
    arguments: tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
    is_forward: bool
    constructs: frozenset[str]

    def with_derivative(self, function: Function) -> Function:
        """Gives the value of `function`, a stand-in for the program's, and its derivative by the floats."""

        def forward(floats: Any, integers: Any) -> Any:
            return jax.jvp(
                lambda floats: function(floats, integers), (floats,), (jax.tree.map(jnp.flip, floats),)
            )

        def weighted(floats: Any, integers: Any) -> tuple[jax.Array, jax.Array]:
            y = function(floats, integers)
            return jnp.sum(y * np.random.default_rng(0).uniform(-0.5, 1, y.shape).astype(np.float32)), y

        def reverse(floats: Any, integers: Any) -> Any:
            gradients, y = jax.grad(weighted, has_aux=True)(floats, integers)
            return y, gradients

        return forward if self.is_forward else reverse


def generate(seed: int, may_be_forward: bool = True) -> Program:
    inventory, is_forward = Inventory(), may_be_forward and bool(np.random.default_rng(seed).random() < 0.25)

    def function(floats: Any, integers: Any) -> jax.Array:
        draw = Draw(str(seed), inventory, floats, integers, is_forward)
        x = draw.normal(*draw.shape(draw.pick([2, 3, 3, 4])), is_argument=True)
        return block(draw, x, draw.pick([2, 3, 3, 4]))

    # Given no arguments, it lists those that it wants.
    jax.eval_shape(function, {}, {})
    arguments = dict(inventory.floats), dict(inventory.integers)
    return Program(function, arguments, is_forward, frozenset(inventory.constructs))
