"""A job's optimizer: clipping, one of the update rules, weight decay and the learning rate."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.sharding import Weight
from meshwright.spec import InputError, JobSpec
from meshwright.spec.optimizer import RULE_KEYS, SCHEDULE_KEYS, OptimizerSpec
from meshwright.spec.unused_keys import refuse_written, unused_by_optimizer, unused_in
from meshwright.task.definition import Task
from meshwright.training.numbers import Numbers
from meshwright.training.schedule import learning_rate

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def each_weight(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Maps `function(path, leaf, *leaves of others)` over `tree`, where a `Weight` counts as one leaf."""

    def is_weight(x: Any) -> bool:
        return isinstance(x, Weight) and x.get_raw_value() is not None

    def visit(path: Any, *leaves: Any) -> Any:
        return function(jax.tree_util.keystr(path, simple=True, separator="/"), *leaves)

    return jax.tree.map_with_path(visit, tree, *others, is_leaf=is_weight)


def _inputs(path: str, x: Any) -> int:
    """How many of an array's own dimensions are inputs, and so 0 for a vector. A family declares it."""
    if not isinstance(x, Weight):
        return max(x.ndim - 1, 0)
    # A weight goes by its axes, because stacking gives the norms' scales two dimensions too.
    if len(x.axes) < 2 or path.endswith("_bias"):
        return 0
    own = x.axes[_stacks(x) :]
    return x.get_metadata().get("inputs", 1 if own[0] in ("embed", "rank") else len(own) - 1)


def _stacks(x: Any) -> int:
    """How many of a weight's first axes hold separate matrices, as `experts` does."""
    return x.get_metadata().get("stacks", 0) if isinstance(x, Weight) else 0


def is_matrix(path: str, x: Any) -> bool:
    return _inputs(path, x) > 0


def _as_matrices(path: str, x: Any) -> jax.Array:
    """Reshapes to `[*layers, *experts, inputs, outputs]`, which are the matrices of a PyTorch model."""
    rank = len(x.axes) - _stacks(x) if isinstance(x, Weight) else x.ndim
    stack, own = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    return x[...].reshape(*stack, math.prod(own[: _inputs(path, x)]), -1)


def _shaped_as(x: Any, matrices: jax.Array) -> Any:
    return jax.tree.map(lambda array: matrices.reshape(array.shape), x)


def _adafactor() -> optax.GradientTransformation:
    factored = optax.scale_by_factored_rms()

    def for_each_expert(function: Callable[..., Any], x: Any) -> Callable[..., Any]:
        """Optax averages over an array's two largest dimensions, of which the experts could be one."""
        for _ in range(x.ndim - len(x.axes) + _stacks(x) if _stacks(x) else 0):
            function = jax.vmap(function)
        return function

    def state_of(tree: Any, count: Any, moments: Any) -> optax.FactoredState:
        """`moments` has, for each weight, its rows', its columns' and its unfactored moment."""
        fields = (each_weight(lambda _, x, own, n=n: own[n], tree, moments) for n in range(3))
        return optax.FactoredState(count, *fields)

    def init(tree: Any) -> optax.FactoredState:
        def moments(path: str, x: Any) -> Any:
            return for_each_expert(lambda matrices: factored.init(matrices)[1:], x)(_as_matrices(path, x))

        return state_of(tree, jnp.zeros((), jnp.int32), each_weight(moments, tree))

    def update(gradients: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
        def of_matrices(matrices: jax.Array, *moments: jax.Array) -> Any:
            update, after = factored.update(matrices, optax.FactoredState(state.count, *moments), matrices)
            size = jnp.sqrt(jnp.mean(update**2, (-2, -1), keepdims=True))
            return *after[1:], update / jnp.maximum(1, size)

        def of_weight(path: str, x: Any, *moments: jax.Array) -> Any:
            return for_each_expert(of_matrices, x)(_as_matrices(path, x), *moments)

        results = each_weight(of_weight, gradients, *state[1:])
        updates = each_weight(lambda _, x, own: _shaped_as(x, own[3]), gradients, results)
        return updates, state_of(gradients, state.count + 1, results)

    return optax.GradientTransformation(init, update)


def _muon(numbers: Numbers) -> optax.GradientTransformation:
    """Optax's Muon is not used, since its state has constants that would enter the checkpoint format."""

    def label(path: str, x: Any) -> str:
        names = x.axes if isinstance(x, Weight) else ()
        is_table = bool({"vocab", "sequence"} & set(names)) or "embed" in path.lower()
        declared = x.get_metadata() if isinstance(x, Weight) else {}
        return "muon" if declared.get("is_projection", is_matrix(path, x) and not is_table) else "adam"

    def orthogonal(path: str, weight: Any) -> Any:
        matrices = _as_matrices(path, weight)
        is_tall, (a, b, c) = matrices.shape[-2] > matrices.shape[-1], _NEWTON_SCHULZ
        x = matrices.mT if is_tall else matrices
        x /= jnp.maximum(jnp.sqrt(jnp.sum(x * x, (-2, -1), keepdims=True)), 1e-7)
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        # This gives it the size of AdamW's update, so that one rate serves both.
        return _shaped_as(weight, (x.mT if is_tall else x) * (0.2 * math.sqrt(x.shape[-1])))

    muon = optax.chain(
        optax.trace(_MUON_MOMENTUM, nesterov=True),
        optax.stateless(lambda tree, _: each_weight(orthogonal, tree)),
    )
    rules = {"muon": muon, "adam": optax.scale_by_adam(numbers.beta1, numbers.beta2)}
    return optax.partition(rules, lambda tree: each_weight(label, tree))


RULES: dict[str, Callable[[OptimizerSpec, Numbers], optax.GradientTransformation]] = {
    "adamw": lambda _, numbers: optax.scale_by_adam(numbers.beta1, numbers.beta2),
    "adafactor": lambda *_: _adafactor(),
    "lion": lambda _, numbers: optax.scale_by_lion(numbers.beta1, numbers.beta2),
    "muon": lambda _, numbers: _muon(numbers),
    "sgd": lambda spec, numbers: optax.identity() if spec.is_stateless else optax.trace(numbers.beta1),
}
"""A rule must not read `NUMBER_KEYS` from the spec, since its program serves jobs with other values."""

STATE_NAMES = {
    "mu": "first_moment",
    "nu": "second_moment",
    "v": "second_moment",
    "v_row": "row_moment",
    "v_col": "column_moment",
    "trace": "momentum",
}
"""The name that a checkpoint gives to each field of Optax's states."""


def logged_rate(spec: JobSpec, task: Task, step: jax.Array, numbers: Numbers) -> jax.Array:
    """NaN if the task brings a ready-made optimizer, since its rate cannot be read."""
    is_ready_made = _is_optimizer(task.optimizer)
    return jnp.float32(jnp.nan) if is_ready_made else learning_rate(spec, step, numbers)


def settle_optimizer(spec: JobSpec, task: Task, previous: JobSpec | None = None) -> JobSpec:
    """Refuses the keys that a task's own optimizer ignores, and fills in those that have an effect.

    `previous` is the job of the checkpoint that this one goes on from, whose values it may keep.
    """
    settings, unused = spec.optimizer, dict[str, str]()
    if task.optimizer is not None:
        unused = dict.fromkeys(RULE_KEYS, "the task has its own optimizer, which is where to set it")
    elif previous and previous.optimizer.name != settings.name:
        name = previous.optimizer.name
        raise InputError(f"optimizer.name: the job was trained with {name}, not {settings.name}. Use {name}.")
    if _is_optimizer(task.optimizer):
        reason = "Task.optimizer is ready-made, and only a function such as optax.adam gets the job's rate"
        unused |= dict.fromkeys(SCHEDULE_KEYS, reason)
    accepted = unused_in("optimizer", previous.optimizer, unused) if previous else ()
    refuse_written(unused_in("optimizer", settings, unused), accepted)
    unused |= unused_by_optimizer(settings)
    return spec.replace("optimizer", **{key: value for key, value in settings if key not in unused})


def make_optimizer(spec: JobSpec, task: Task, numbers: Numbers | None = None) -> optax.GradientTransformation:
    """Without `numbers`, the job's are constants."""
    settings, own, numbers = spec.optimizer, task.optimizer, numbers or Numbers.of(spec)

    def schedule(done: jax.Array) -> jax.Array:
        return learning_rate(spec, done + 1, numbers)

    if own is None:
        rule = optax.chain(
            RULES[settings.name](settings, numbers),
            optax.add_decayed_weights(numbers.weight_decay, lambda tree: each_weight(is_matrix, tree)),
            optax.scale_by_learning_rate(schedule),
        )
    elif not _is_optimizer(rule := own(schedule) if callable(own) else own):
        raise InputError(f"Task.optimizer: expected an Optax optimizer, got a {type(rule).__name__}.")
    return optax.chain(optax.clip_by_global_norm(numbers.clip_norm), rule)


def traced_optimizer(spec: JobSpec, task: Task, numbers: Numbers) -> optax.GradientTransformation | None:
    """The optimizer for the step's own inputs.

    None if the task's function needs the schedule's values, as for `float(schedule(0))`. Such a step has its
    numbers as constants, and is compiled for each job.
    """
    # Arrays that the task's function makes for itself, such as a mask, stay concrete.
    with contextlib.suppress(jax.errors.JAXTypeError), jax.ensure_compile_time_eval():
        return make_optimizer(spec, task, numbers)
    return None


def _is_optimizer(value: Any) -> bool:
    """`optax.MultiSteps` has the two methods, and is no `GradientTransformation`."""
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)
