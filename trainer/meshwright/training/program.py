"""A job's three programs, placed on a mesh: init, the step and evaluation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.data import Batch
from meshwright.models import FAMILIES, Initializer
from meshwright.ops import Target
from meshwright.sharding import Layout, shardings_for
from meshwright.spec import JobSpec
from meshwright.training.optimizer import make_optimizer
from meshwright.training.requests import Requests
from meshwright.training.state import TrainState
from meshwright.training.step import Outcome, evaluation_step, train_step

_DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}


class Program:
    """Built from a resolved spec and a mesh, whose devices need not be present. It allocates nothing."""

    def __init__(self, spec: JobSpec, mesh: Mesh) -> None:
        self.spec = spec
        self.layout = layout = Layout(mesh)
        training = spec.training
        self._target = Target(
            layout, spec.resources.chip.platform, _DTYPES[training.precision], training.remat == "full"
        )

        shapes = jax.eval_shape(self._init, training.seed)
        self.state_shardings = shardings_for(shapes, layout)
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self.state_shardings,
        )
        shape = (training.batch_size, spec.data.sequence_length)
        self.batch_sharding = layout.sharding(("batch", None), shape)
        self._abstract_batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(shape, x.dtype, sharding=self.batch_sharding), Batch.padding(1)
        )
        self.requests_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def trace_init(self) -> jax.stages.Traced:
        """`seed -> state`, born sharded."""
        seed = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.layout.sharding())
        return jax.jit(self._init, out_shardings=self.state_shardings).trace(seed)

    def init(self) -> TrainState:
        # This runs once, and LLVM's full effort on the random number generators takes longer than the step's.
        options = {"xla_backend_optimization_level": 1} if self._target.platform == "cpu" else None
        return self.trace_init().lower().compile(options)(np.int32(self.spec.training.seed))

    def trace_step(self) -> jax.stages.Traced:
        """`state, batch, requests -> state, outcome`. The old state is donated."""

        def step(state: TrainState, batch: Batch, requests: jax.Array) -> tuple[TrainState, Outcome]:
            return train_step(self.spec, self.layout, state, batch, requests)

        shape = (self.layout.mesh.size, len(Requests._fields))
        requests = jax.ShapeDtypeStruct(shape, jnp.bool, sharding=self.requests_sharding)
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(self.state_shardings, self.layout.sharding()))
        with self._target.active():
            return jitted.trace(self.abstract_state, self._abstract_batch, requests)

    def trace_evaluation(self) -> jax.stages.Traced:
        """`parameters, batch -> loss sum, token count`."""

        def evaluate(parameters: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
            return evaluation_step(self.spec, self.layout, parameters, batch)

        with self._target.active():
            jitted = jax.jit(evaluate, out_shardings=self.layout.sharding())
            return jitted.trace(self.abstract_state.parameters, self._abstract_batch)

    def _init(self, seed: jax.Array) -> TrainState:
        model = FAMILIES[self.spec.model.family](self.spec.model, Initializer(seed))
        return TrainState(jnp.zeros((), jnp.int32), model, make_optimizer(self.spec).init(model))
