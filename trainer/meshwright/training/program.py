"""A job's three programs, placed on a mesh: init, the step and evaluation."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.checkpoint.checksum import checksums
from meshwright.data import Batch
from meshwright.data.batches import Feed
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.pretrained import pretrained_arrays
from meshwright.ops.target import Target, compute_capability_of
from meshwright.ops.tpu import tuning_of
from meshwright.sharding import Layout
from meshwright.sharding.guards import guarded
from meshwright.sharding.mesh import as_auto
from meshwright.spec import InputError, JobSpec
from meshwright.spec.mesh_axes import axes_splitting
from meshwright.spec.meshes import sequence_shards, sums_gradients_in_f32, vocabulary_shards
from meshwright.task.definition import Task
from meshwright.training.compiler import compile_for
from meshwright.training.gradients import Objective, Sums
from meshwright.training.loading import load_task
from meshwright.training.precompiled import precompiled
from meshwright.training.requests import Requests
from meshwright.training.schedule import logged_rate, make_optimizer
from meshwright.training.state import State, StateLayout
from meshwright.training.step import Outcome, row_keys, sum_over_microbatches, train_step

# Its attention takes the most memory, so a plan for an unknown GPU errs high.
_HOPPER = 9.0


class Program:
    """Built from a resolved spec and a mesh, whose devices need not be present. It allocates nothing.

    The mode decides only how the loss is traced. The optimizer, init and checkpoints are the same in all.
    """

    def __init__(self, spec: JobSpec, mesh: Mesh, task: Task | None = None) -> None:
        self.spec, self.task, self.mesh = spec, task or load_task(spec), as_auto(mesh)
        self.states = StateLayout(self.task, make_optimizer(spec, self.task), self.mesh, spec.training.seed)
        self.layout = self.states.layout
        self.batch_sharding = self.rows_sharding(spec.training.batch_size)
        self.requests_sharding = NamedSharding(self.mesh, PartitionSpec(mesh.axis_names))
        self.compute_capability = (
            compute_capability_of(mesh.devices.flat[0]) or spec.resources.chip.compute_capability
        )
        """0 where neither the devices nor the job's chip say."""
        self.refused_kernels: frozenset[tuple[str, int]] = frozenset()
        """As `Target.refused`. It must be set before anything is compiled."""
        self._step: jax.stages.Compiled | None = None
        self._rounds_operands = bool(spec.task) and spec.training.precision == "bf16"

    def init(self, given: State | None = None) -> State:
        """Weights that are not `given` are the pretrained model's, or else new."""
        model_init = self.states.model_init
        model_init.compiled_by = functools.partial(precompiled, "init", self.spec, self.mesh)
        if given is not None:
            return self.states.init({name: functools.partial(given.pop, name) for name in given})
        if self.spec.model and self.spec.model.pretrained:
            return self.states.init(
                pretrained_arrays(PretrainedWeights(self.spec.model), self.states.abstract)
            )
        return self.states.init()

    def compile_step(self) -> jax.stages.Compiled:
        self._step = self._step or self._compile("step", self.trace_step)
        return self._step

    def compile_evaluation(self, size: int) -> jax.stages.Compiled:
        return self._compile(f"evaluate-{size}", lambda: self.trace_evaluation(size))

    def checksums(self, stored: State) -> State:
        """Of the whole state, as it is stored. A built-in model's restart does not trace them again."""
        return self._compiled_checksums(stored) if self.spec.model else checksums(stored)

    @functools.cached_property
    def _compiled_checksums(self) -> jax.stages.Compiled:
        return precompiled(
            "checksums", self.spec, self.mesh, lambda: checksums.lower(self.states.abstract).compile()
        )

    def _compile(self, name: str, trace: Callable[[], jax.stages.Traced]) -> jax.stages.Compiled:
        name += "".join(f"-no-{kernel}-{width}" for kernel, width in sorted(self.refused_kernels))
        return precompiled(
            name, self.spec, self.mesh, lambda: compile_for(self.spec.resources, trace().lower())
        )

    def rows_sharding(self, rows: int) -> NamedSharding:
        return self._layout_for(rows).sharding(("batch",), (rows,))

    def trace_step(self) -> jax.stages.Traced:
        """`state, batch, requests -> state, outcome`. The old state is donated."""
        objective = self._objective(self.layout, is_training=True)
        if not (objective.holds_rows or objective.remat):
            return self._trace_step(objective)
        # Both trace the loss apart from its gradient. A custom derivative that closes over one of the
        # loss's values then holds a value of a trace that has ended.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            traced = self._trace_step(objective)
            # JAX makes an input of such a value.
            if len(traced.jaxpr.in_avals) == len(jax.tree.leaves(traced.args_info)):
                return traced
        if objective.remat:
            raise InputError(
                "training.remat: a custom derivative in the loss closes over a traced value. Pass that as an "
                "argument, or use none."
            )
        return self._trace_step(dataclasses.replace(objective, holds_rows=False))

    def _trace_step(self, objective: Objective) -> jax.stages.Traced:
        spec, size = self.spec, self.spec.training.batch_size

        def step(state: State, batch: Any, requests: jax.Array) -> tuple[State, Outcome]:
            number = state["step"] + 1
            inputs = (batch, row_keys(spec.training.seed, number, jnp.arange(size)))
            rate = logged_rate(spec, self.task, number)
            state, outcome = train_step(objective, spec.microbatches, state, inputs, rate, requests)
            if spec.model and spec.resources.chip.peak_flops:
                seen = jnp.minimum(batch.positions + 1, spec.model.sliding_window or batch.positions.shape[1])
                outcome = outcome._replace(
                    attended=jnp.where(batch.segment_ids > 0, seen, 0).mean(dtype=jnp.float32)
                )
            return state, outcome

        shape = (self.mesh.size, len(Requests._fields))
        requests = jax.ShapeDtypeStruct(shape, jnp.bool, sharding=self.requests_sharding)
        jitted = jax.jit(
            self._guarded(step, self.layout),
            donate_argnums=0,
            out_shardings=(self.states.shardings, self.layout.sharding()),
        )
        with self.target(self.layout).active():
            return jitted.trace(self.states.abstract, self._abstract_batch(self.task.batch, size), requests)

    def trace_evaluation(self, size: int) -> jax.stages.Traced:
        """`state, batch, the number of its first row -> sums`, for a batch of `size` rows."""
        spec, layout = self.spec, self._layout_for(size)
        objective = self._objective(layout, is_training=False)
        microbatches = spec.microbatches_for(size // layout.shards("batch"))

        def evaluate(state: State, batch: Any, first: jax.Array) -> Sums:
            inputs = (batch, row_keys(spec.training.seed, 0, first + jnp.arange(size)))
            return sum_over_microbatches(objective, microbatches, state, inputs)[0]

        first = jax.ShapeDtypeStruct((), jnp.int32, sharding=layout.sharding())
        with self.target(layout).active():
            jitted = jax.jit(self._guarded(evaluate, layout), out_shardings=layout.sharding())
            return jitted.trace(self.states.abstract, self._abstract_batch(self.task.eval_batch, size), first)

    def _guarded(self, function: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
        """A built-in model needs no guards: it pins its own layouts, and tests hold those to one device."""
        return guarded(function, layout, self.spec.resources.chip.platform) if self.spec.task else function

    def _layout_for(self, rows: int) -> Layout:
        return dataclasses.replace(self.layout, splits_batch=rows % self.layout.shards("batch") == 0)

    def target(self, layout: Layout) -> Target:
        spec, training, chip = self.spec, self.spec.training, self.spec.resources.chip
        splits_vocabulary = layout.splits_batch and vocabulary_shards(spec, spec.mesh, spec.microbatches) > 1
        is_bf16_gpu = chip.platform == "gpu" and training.precision == "bf16"
        sums_in_f32 = sums_gradients_in_f32(spec, spec.mesh)
        return Target(
            layout,
            chip.platform,
            jnp.bfloat16 if spec.model and training.precision == "bf16" else jnp.float32,
            training.remat,
            rounds_operands=self._rounds_operands,
            exact=training.precision == "f32",
            sequence_axes=axes_splitting("heads") if sequence_shards(spec, spec.mesh) > 1 else (),
            vocabulary_axes=axes_splitting("embed") if splits_vocabulary else (),
            sums_in_f32=sums_in_f32,
            stacks_in_bf16=is_bf16_gpu and not sums_in_f32 and not (spec.model and spec.model.lora),
            compute_capability=self.compute_capability or _HOPPER,
            tuning=tuning_of(chip),
            refused=self.refused_kernels,
        )

    def _objective(self, layout: Layout, is_training: bool) -> Objective:
        task = self.task
        loss = task.loss if is_training else task.eval_loss or task.loss
        mode, is_task, remat = self.spec.parallelism.mode, bool(self.spec.task), self.spec.training.remat
        return Objective(
            loss,
            self.states,
            layout,
            mode,
            is_training,
            self._rounds_operands,
            task.own_collectives,
            is_task,
            is_task and remat == "full",
            is_task,
        )

    def _abstract_batch(self, read: Any, size: int) -> Any:
        row = (
            Batch.padding(self.spec.data.sequence_length) if self.spec.data else Feed(read, None).first_row()
        )
        sharding = self.rows_sharding(size)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype, sharding=sharding), row)
