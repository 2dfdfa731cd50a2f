"""The train state: the flat map that a checkpoint holds. Its names do not depend on Flax or Optax."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled

from meshwright.checkpoint.names import FROZEN, array_name
from meshwright.sharding.init import ShardedInit
from meshwright.sharding.layout import names_in
from meshwright.sharding.placement import place
from meshwright.sharding.trees import Leaf, Skeleton
from meshwright.spec import InputError
from meshwright.task.definition import Task
from meshwright.training.moving_average import MovingAverage
from meshwright.training.optimizers import STATE_NAMES

State = dict[str, Any]

_LINEN_STATE = {"batch_stats", "cache", "constants", "intermediates"}


class StateLayout:
    """Which arrays a task's state has, where each lies, and how they map to its model and optimizer."""

    def __init__(
        self,
        task: Task,
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        seed: int,
        ema_decay: float | None = None,
    ) -> None:
        self.task, self._mesh, self._optimizer = task, mesh, optimizer
        # The same as `jax.random.key(seed)`, but calling that would give a restart one more program to load.
        words: Any = np.array([0, seed], np.uint32)
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        self.model_init = ShardedInit(task.init, (key,), mesh, task.rules)
        self.layout, self.model = self.model_init.layout, self.model_init.result
        self.names = [self._name(leaf) for leaf in self.model.leaves]
        self.frozen_models = [name for name in self.names if not name.startswith("parameters")]
        """The arrays of a reference and a teacher."""
        self.leaves = dict(zip(self.names, self.model.leaves, strict=True))
        parameters = itertools.compress(self.names, _parameter_flags(self.model))
        is_trained = task.trainable or (lambda path: True)
        self.trained = [name for name in parameters if is_trained(self.leaves[name].name)]
        if not self.trained:
            some = ", ".join(leaf.label for leaf in self.model.leaves[:4]) or "none"
            raise InputError(
                f"task: the model has no array to train. The paths of its arrays are like: {some}."
            )
        untrained = set(self.names) - set(self.trained)
        self.frozen = sorted(untrained if task.traits.has_frozen_base else self.frozen_models)
        """The arrays that a job saves once."""

        self.abstract: State = {"step": jax.ShapeDtypeStruct((), jnp.int32, sharding=self.layout.sharding())}
        self.abstract |= zip(self.names, self._shapes(self.model_init), strict=True)
        self.optimizer_init = self._optimizer_init(self.abstract)
        self._optimizer_names = [self._optimizer_name(leaf) for leaf in self.optimizer_init.result.leaves]
        self.abstract |= self._named_optimizer(self._shapes(self.optimizer_init))
        trained = {name: self.abstract[name] for name in self.trained}
        self.average = MovingAverage(ema_decay, trained, self.layout.sharding()) if ema_decay else None
        self.abstract |= self.average.abstract if self.average else {}
        self.shardings = {name: array.sharding for name, array in self.abstract.items()}
        self.specs = {name: self.shardings[name].spec for name in self.names}

    def init(
        self,
        given: Mapping[str, Callable[[], jax.Array]] | None = None,
        compiled_by: Callable[[list[str], Callable[[], Compiled]], Compiled] = lambda _, compile: compile(),
        with_frozen: Callable[[State], State] = dict,
    ) -> State:
        """`given` has a loader for some arrays, which run one at a time. The task's init makes the rest.

        `compiled_by` takes the names of that rest, and may return a stored program in place of compiling one.
        `with_frozen` adds the frozen models' arrays to the model's own.
        """
        if given is None:
            weights = self._starting_weights().items()
            given = {name: functools.partial(place, leaf, self.shardings[name]) for name, leaf in weights}
        made: State = {}
        left_out = {*given, *self.frozen_models}
        if rest := {number: name for number, name in enumerate(self.names) if name not in left_out}:
            compile = functools.partial(self.model_init.compile, list(rest))
            arrays = self.model_init.arrays_by(compiled_by([*rest.values()], compile))
            made = dict(zip(rest.values(), arrays, strict=True))
        made = with_frozen(made | {name: make() for name, make in given.items()})
        state = {name: made[name] for name in self.names}
        state |= {"step": place(Leaf((), jnp.int32(0)), self.shardings["step"])}
        state |= self._named_optimizer(Skeleton(self._optimizer_init(state).run()).arrays)
        return state | self.average.init(state) if self.average else state

    def split(self, name: str) -> list[tuple[str, ...]]:
        """The mesh axes that split each dimension of one of the model's arrays."""
        spec = self.specs[name]
        return [names_in(part) for part in spec] + [()] * (self.abstract[name].ndim - len(spec))

    def trained_tree(self, arrays: State) -> Any:
        """The model as Optax sees it, with None for all that is not trained."""
        trained = set(self.trained)
        return self.model.fill([arrays[name] if name in trained else None for name in self.names], only=True)

    def update(
        self, state: State, gradients: State, rule: optax.GradientTransformation | None = None
    ) -> State:
        """The state after one step of the optimizer. `rule` is the same optimizer, with other numbers."""
        before = self.optimizer_init.result.fill([state[name] for name in self._optimizer_names])
        parameters = self.trained_tree(state)
        updates, after = (rule or self._optimizer).update(self.trained_tree(gradients), before, parameters)
        trained = zip(self.trained, jax.tree.leaves(optax.apply_updates(parameters, updates)), strict=True)
        optimizer = self._named_optimizer(Skeleton(after).arrays)
        state = state | dict(trained) | optimizer | {"step": state["step"] + 1}
        return state | self.average.update(state) if self.average else state

    def _name(self, leaf: Leaf) -> str:
        is_frozen = self.task.traits.frozen_models and leaf.path[0] == FROZEN
        return array_name(*leaf.path) if is_frozen else array_name("parameters", *leaf.path)

    def _optimizer_init(self, state: State) -> ShardedInit:
        return ShardedInit(self._optimizer.init, (self.trained_tree(state),), self._mesh, None)

    def _shapes(self, init: ShardedInit) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(self._mesh, spec))
            for array, spec in zip(init.result.arrays, init.specs, strict=True)
        ]

    def _optimizer_name(self, leaf: Leaf) -> str:
        if self.task.optimizer is not None:
            return array_name("optimizer", *leaf.path)
        field, *path = leaf.path[leaf.optax_depth - 1 :]
        # Each counter in our own optimizers equals the step.
        return "step" if field == "count" else array_name("optimizer", STATE_NAMES[field], *path)

    def _named_optimizer(self, arrays: Sequence[Any]) -> State:
        return {
            name: array for name, array in zip(self._optimizer_names, arrays, strict=True) if name != "step"
        }

    def _starting_weights(self) -> dict[str, Leaf]:
        # A flat map may give a whole path as one key, with dots or slashes.
        def loosely(leaf: Leaf) -> tuple[str, ...]:
            return tuple(re.split("[./]", leaf.name))

        by_path = {loosely(leaf): name for name, leaf in self.leaves.items()}
        given = {}
        for leaf in Skeleton(self.task.weights() if self.task.weights else None).leaves:
            if (name := by_path.get(loosely(leaf))) is None:
                some = ", ".join(leaf.label for leaf in self.model.leaves[:4])
                raise InputError(
                    f"Task.weights: the model has no array {leaf.label}. Its paths are like {some}."
                )
            if leaf.value.shape != (wanted := self.abstract[name]).shape:
                raise InputError(
                    f"Task.weights: {leaf.label} is {leaf.value.shape}, and {wanted.shape} in the model."
                )
            # A step donates its state, so it must not share a buffer with the user's array.
            value = leaf.value.copy() if isinstance(leaf.value, jax.Array) else leaf.value
            given[name] = Leaf(
                leaf.path, value if value.dtype == wanted.dtype else value.astype(wanted.dtype)
            )
        return given


def _parameter_flags(model: Skeleton) -> list[bool]:
    """Which arrays are parameters: floating-point ones that NNX, Linen or Equinox do not mark as state."""

    def is_equinox_state(node: Any) -> bool:
        return type(node).__name__ == "State" and type(node).__module__.startswith("equinox")

    nodes = jax.tree.leaves(model.fill(model.arrays), is_leaf=is_equinox_state)
    in_equinox_state = set(map(id, jax.tree.leaves(list(filter(is_equinox_state, nodes)))))
    return [
        jnp.issubdtype(leaf.value.dtype, jnp.inexact)
        and (isinstance(leaf.box, nnx.Param) or not isinstance(leaf.box, nnx.Variable))
        and _LINEN_STATE.isdisjoint(leaf.path[:-1])
        and id(leaf.value) not in in_equinox_state
        for leaf in model.leaves
    ]
