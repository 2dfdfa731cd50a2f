"""Trains and evaluates one random program as a task, and holds it to one device. It needs 8 devices."""

import math
import random
import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshwright as mw
from benchmarks.random_programs.checking import TOLERANCE
from benchmarks.random_programs.program import Program as RandomProgram
from benchmarks.random_programs.program import generate
from meshwright.data.batches import Feed
from meshwright.sharding.choose_layout import MIN_BYTES
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright.training.evaluation import Evaluator
from meshwright.training.loop import run_steps
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests

LAYOUTS = ("default", "rules")

_ROWS = 8
_EVALUATION_ROWS = (1, 3, 5, 7, 11)
"""No mesh divides the last batch, so the compiler has only the weights' layouts to go by."""
_MESHES = {
    "default": ({"fsdp": 4}, {"fsdp": 2}, {"fsdp": 8}, {"data": 2, "fsdp": 2}),
    "rules": ({"tensor": 4}, {"fsdp": 2, "tensor": 2}, {"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 4}),
}


@dataclass(frozen=True)
class TaskOutcome:
    split_layouts: tuple[str, ...]
    """Those in which some weight was split."""
    error: float
    constructs: frozenset[str]


def check_task(seed: int, layouts: tuple[str, ...] = LAYOUTS) -> TaskOutcome:
    """Raises AssertionError if the loss, the gradient's norm or the evaluation loss differs."""
    model = _Model(generate(seed, may_be_forward=False), seed)
    held_out = random.Random(seed).choice(_EVALUATION_ROWS)
    expected, errors, split = _on_one_device(model, held_out), [], []
    for layout in layouts:
        choices = random.Random(f"{seed} {layout}")
        mesh = choices.choice(_MESHES[layout])
        rules = _rules(model.weights, mesh, choices) if layout == "rules" else None
        program = _program(model.task(held_out, rules), mesh)
        for name, got in _on_mesh(program).items():
            errors.append(abs(got - expected[name]) / max(expected[name], 1e-6))
            if not errors[-1] <= TOLERANCE:
                raise AssertionError(
                    f"Seed {seed}: the {name} is {got}, and {expected[name]} on one device. "
                    f"The mesh is {mesh}, and the rules are {rules}."
                )
        if not all(sharding.is_fully_replicated for sharding in program.states.shardings.values()):
            split.append(layout)
    return TaskOutcome(tuple(split), max(errors), model.program.constructs)


class _Model:
    """The program's arguments are the weights. Each row is added to its input. A head reads its result."""

    def __init__(self, program: RandomProgram, seed: int) -> None:
        self.program, self._seed = program, seed
        floats, self._integers = program.arguments
        self._input = next(iter(floats))
        shape = jax.eval_shape(program.function, *program.arguments).shape
        # The default layout splits only a large array, along its longest dimension. With these short ones
        # added, that is one of the result's, and the split spreads from there into the program.
        short = (2,) * max(1, math.ceil(math.log2(MIN_BYTES / 4 / math.prod(shape))))
        head = np.random.default_rng(seed).standard_normal(shape + short, np.float32)
        self.weights = floats | {"head": head / np.float32(math.prod(shape) ** 0.5)}

    def batch(self, rows: np.ndarray) -> np.ndarray:
        shape = self.weights[self._input].shape
        return np.stack(
            [np.random.default_rng([self._seed, row]).standard_normal(shape, "f4") for row in rows]
        )

    def row_loss(self, weights: Any, row: jax.Array) -> jax.Array:
        floats = weights | {self._input: (weights[self._input] + row) * 0.7}
        y = self.program.function(floats, jax.tree.map(jnp.asarray, self._integers))
        return jnp.mean((jnp.tensordot(y, weights["head"], y.ndim) - 0.3) ** 2)

    def task(self, held_out: int, rules: Any) -> mw.Task:
        return mw.Task(
            init=lambda key: jax.tree.map(jnp.zeros_like, self.weights),
            weights=lambda: self.weights,
            loss=lambda weights, rows, keys: (
                jax.vmap(self.row_loss, (None, 0))(weights, rows).sum(),
                len(rows),
            ),
            batch=self.batch,
            eval_batch=self.batch,
            eval_rows=held_out,
            optimizer=optax.identity(),
            rules=rules,
        )


def _on_one_device(model: _Model, held_out: int) -> dict[str, float]:
    """Plain JAX takes one row at a time, and NumPy adds them up."""
    run = jax.jit(jax.value_and_grad(model.row_loss))
    rows = model.batch(np.arange(max(_ROWS, held_out)))
    losses, gradients = zip(*(jax.device_get(run(model.weights, row)) for row in rows), strict=True)
    means = (np.mean([row[name] for row in gradients[:_ROWS]], 0, np.float64) for name in model.weights)
    return {
        "loss": float(np.mean(losses[:_ROWS])),
        "gradient norm": math.sqrt(sum(np.sum(mean**2) for mean in means)),
        "evaluation loss": float(np.mean(losses[:held_out])),
    }


def _rules(weights: dict[str, np.ndarray], mesh: dict[str, int], choices: random.Random) -> dict[str, Any]:
    """Each axis but `data` splits most of the weights, along any dimension that it divides."""
    rules = {}
    for name, weight in weights.items():
        parts: list[str | None] = [None] * weight.ndim
        for axis, ways in mesh.items():
            free = [i for i, size in enumerate(weight.shape) if size % ways == 0 and parts[i] is None]
            if axis != "data" and free and choices.random() < 0.8:
                parts[choices.choice(free)] = axis
        rules[f"^{re.escape(name)}$"] = tuple(parts)
    return rules


def _program(task: mw.Task, mesh: dict[str, int]) -> Program:
    document = {
        "task": {"entry": "random_programs:given"},
        "training": {"steps": 1, "batch_size": _ROWS},
        "parallelism": {"mesh": mesh},
        "resources": {"accelerator": "cpu"},
    }
    spec = resolve(resolve_resources(parse_job(document)))
    devices = jax.devices()[: math.prod(mesh.values())]
    return Program(
        spec, mw.make_mesh(spec.mesh.data, spec.mesh.fsdp, spec.mesh.tensor, devices=devices), task
    )


def _on_mesh(program: Program) -> dict[str, float]:
    task, state = program.task, program.init()
    assert task.batch is not None
    evaluation = Evaluator(program, Feed(task.batch, task.eval_rows))(state)
    batch = jax.device_put(task.batch(np.arange(_ROWS)), program.batch_sharding)
    (done,) = run_steps(program, state, [batch], lambda step: True, Requests)
    return {
        "loss": float(done.outcome.loss),
        "gradient norm": float(done.outcome.gradient_norm),
        "evaluation loss": evaluation["eval_loss"],
    }
