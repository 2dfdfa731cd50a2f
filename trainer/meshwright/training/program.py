"""A job's programs, placed on a mesh: init, the step and evaluation."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.checkpoint.checksum import checksums
from meshwright.compile_cache.by_job import precompiled
from meshwright.data import Batch
from meshwright.data.batches import Feed
from meshwright.inference.placement import target_for
from meshwright.objectives import load_task
from meshwright.ops.target import Target, compute_capability_of
from meshwright.ops.tpu import tuning_of
from meshwright.sharding import Layout
from meshwright.sharding.guards import guarded
from meshwright.sharding.mesh import as_auto
from meshwright.spec import InputError, ResolvedJob
from meshwright.spec.mesh_axes import axes_splitting
from meshwright.spec.meshes import sequence_shards, sums_gradients_in_f32, vocabulary_shards
from meshwright.spec.validation import check_precision
from meshwright.task.definition import Task
from meshwright.training.compiler import compile_for, options_for_branches
from meshwright.training.gradients import LossAndGradients, Sums
from meshwright.training.numbers import Numbers, Packed
from meshwright.training.optimizers import logged_rate, make_optimizer, traced_optimizer
from meshwright.training.save_and_stop import Requests
from meshwright.training.state import State, StateLayout
from meshwright.training.step import Outcome, in_microbatches, row_keys, sum_over_microbatches, train_step

# Hopper's attention kernel takes the most memory, so a plan for an unknown GPU errs high.
_HOPPER = 9.0


class Program:
    """Built from a resolved spec and a mesh, whose devices need not be present. It allocates nothing.

    The mode decides only how the loss is traced. The optimizer, init and checkpoints are the same in all.
    """

    def __init__(self, spec: ResolvedJob, mesh: Mesh, task: Task | None = None) -> None:
        self.spec, self.task, self.mesh = spec, task or load_task(spec), as_auto(mesh)
        optimizer, training = make_optimizer(spec, self.task), spec.training
        self.states = StateLayout(self.task, optimizer, self.mesh, training.seed, training.ema_decay)
        self.layout = self.states.layout
        self.batch_sharding = self.rows_sharding(spec.training.batch_size)
        self.requests_sharding = NamedSharding(self.mesh, PartitionSpec(mesh.axis_names))
        self.compute_capability = (
            compute_capability_of(mesh.devices.flat[0]) or spec.resources.chip.compute_capability
        )
        """0 if neither the devices nor the job's chip give one."""
        check_precision(spec, self.compute_capability)
        self.refused_kernels: frozenset[tuple[str, int]] = frozenset()
        """The value for `Target.refused`. It must be set before anything is compiled."""
        self.options = options_for_branches(spec.resources) if self.task.traits.has_uneven_rows else {}
        """For the compiler, beside those of the chip."""
        self._step: jax.stages.Compiled | None = None

    @functools.cached_property
    def numbers(self) -> Packed:
        """The last argument of the step and of evaluation: the job's seed and its optimizer's numbers."""
        return Numbers.of(self.spec).place(self.layout.sharding())

    def init(self, given: Mapping[str, Callable[[], jax.Array]] | None = None) -> State:
        """A new state with the `given` weights, or else the pretrained ones. The task makes the rest."""
        if given is None and (pretrained := self.task.traits.pretrained):
            given = pretrained(self.spec, self.states.abstract)

        def compiled_by(names: list[str], compile: Callable[[], jax.stages.Compiled]) -> jax.stages.Compiled:
            part = "" if names == self.states.names else f"-{zlib.crc32(' '.join(names).encode()):08x}"
            return precompiled(f"init{part}", self.spec, self.mesh, compile)

        return self.states.init(given, compiled_by, self.with_frozen)

    def with_frozen(self, state: State) -> State:
        """Adds the frozen models that `state` lacks: from their sources, or as copies of its own weights."""
        make = self.task.traits.frozen_models
        return state | make(self.spec, self.states.abstract, state) if make else state

    def compile_step(self) -> jax.stages.Compiled:
        self._step = self._step or self._compile("step", self.trace_step)
        return self._step

    def compile_evaluation(self, size: int) -> jax.stages.Compiled:
        return self._compile(f"evaluate-{size}", lambda: self.trace_evaluation(size))

    def compile_measure(self) -> jax.stages.Compiled:
        return self._compile("measure", self.trace_measure)

    def checksums(self, stored: State) -> State:
        """A checksum of each stored array. Precompiling them spares a restart one trace."""
        return self._compiled_checksums(stored) if self.task.traits.has_plain_init else checksums(stored)

    @functools.cached_property
    def _compiled_checksums(self) -> jax.stages.Compiled:
        return precompiled(
            "checksums", self.spec, self.mesh, lambda: checksums.lower(self.states.abstract).compile()
        )

    def _compile(self, name: str, trace: Callable[[], jax.stages.Traced]) -> jax.stages.Compiled:
        return self.compile(name, lambda: trace().lower())

    def compile(self, name: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        """Compiles one of the job's programs, or loads it from the cache."""
        name += "".join(f"-no-{kernel}-{width}" for kernel, width in sorted(self.refused_kernels))
        return precompiled(
            name, self.spec, self.mesh, lambda: compile_for(self.spec.resources, lower(), self.options)
        )

    def model_in(self, state: State) -> Any:
        return self.states.model.fill([state[name] for name in self.states.names])

    def sampling_target(self) -> Target:
        """FP8's scales depend on the whole batch, so those jobs sample in bf16."""
        target = target_for(self.mesh, "bf16" if self.spec.training.computes_in_bf16 else "f32")
        in_step = self.target(self.layout)
        return dataclasses.replace(target, tuning=in_step.tuning, refused=in_step.refused)

    def rows_sharding(self, rows: int) -> NamedSharding:
        return self._layout_for(rows).sharding(("batch",), (rows,))

    def trace_step(self) -> jax.stages.Traced:
        """`state, batch, requests, numbers -> state, outcome`. The old state is donated."""
        loss = self._loss(self.layout, is_training=True)
        if not (loss.holds_rows or loss.remat):
            return self._trace_step(loss)
        # Both options trace the loss before its gradient is taken. If a custom derivative closes over one of
        # the loss's values, that value is then a leaked tracer.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            traced = self._trace_step(loss)
            # A leaked tracer that raises no error shows as an extra input.
            if len(traced.jaxpr.in_avals) == len(jax.tree.leaves(traced.args_info)):
                return traced
        if loss.remat:
            raise InputError(
                "training.remat: a custom derivative in the loss closes over a traced value. Pass that as an "
                "argument, or use none."
            )
        return self._trace_step(dataclasses.replace(loss, holds_rows=False))

    def _trace_step(self, loss: LossAndGradients) -> jax.stages.Traced:
        spec, size, row_flops = self.spec, self.spec.training.batch_size, self.task.traits.row_flops

        def step(state: State, batch: Any, requests: jax.Array, packed: Packed) -> tuple[State, Outcome]:
            number, numbers = state["step"] + 1, Numbers.unpack(packed)
            inputs = (batch, row_keys(numbers.seed, number, jnp.arange(size)))
            rate = logged_rate(spec, self.task, number, numbers)
            rule = traced_optimizer(spec, self.task, numbers)
            state, outcome = train_step(loss, spec.microbatches, rule, state, inputs, rate, requests)
            if row_flops and spec.resources.chip.peak_flops:
                outcome = outcome._replace(flops=size * row_flops(batch))
            return state, outcome

        shape = (self.mesh.size, len(Requests._fields))
        requests = jax.ShapeDtypeStruct(shape, jnp.bool, sharding=self.requests_sharding)
        jitted = jax.jit(
            self._guarded(step, self.layout),
            donate_argnums=0,
            out_shardings=(self.states.shardings, self.layout.sharding()),
        )
        with self.target(self.layout).active():
            batch = self._abstract_batch(self.task.batch, size)
            return jitted.trace(self.states.abstract, batch, requests, self._abstract_numbers())

    def trace_evaluation(self, size: int) -> jax.stages.Traced:
        """`state, batch, the number of its first row, numbers -> sums`, for a batch of `size` rows."""
        spec, layout = self.spec, self._layout_for(size)
        loss = self._loss(layout, is_training=False)
        microbatches = spec.microbatches_for(size // layout.shards("batch"))

        def evaluate(state: State, batch: Any, first: jax.Array, packed: Packed) -> Sums:
            inputs = (batch, row_keys(Numbers.unpack(packed).seed, 0, first + jnp.arange(size)))
            return sum_over_microbatches(loss, microbatches, state, inputs)[0]

        first = jax.ShapeDtypeStruct((), jnp.int32, sharding=layout.sharding())
        with self.target(layout).active():
            jitted = jax.jit(self._guarded(evaluate, layout), out_shardings=layout.sharding())
            batch = self._abstract_batch(self.task.eval_batch, size)
            return jitted.trace(self.states.abstract, batch, first, self._abstract_numbers())

    def trace_measure(self) -> jax.stages.Traced:
        """`the model's arrays, batch -> Traits.measure` of each row, whole on every device."""
        spec, layout, measure = self.spec, self.layout, self.task.traits.measure
        assert measure is not None
        arrays, structure = jax.tree.flatten(self.model_in(self.states.abstract))

        def by_microbatch(arrays: list[jax.Array], batch: Batch) -> jax.Array:
            model, parts = (
                jax.tree.unflatten(structure, arrays),
                in_microbatches(layout, spec.microbatches, batch),
            )
            results = jax.lax.map(functools.partial(measure, model), parts)
            return results.swapaxes(0, 1).reshape(-1, *results.shape[2:])

        with self.target(layout).active():
            rows = self._abstract_batch(None, spec.training.batch_size).rows
            return jax.jit(by_microbatch, out_shardings=layout.sharding()).trace(arrays, rows)

    def _guarded(self, function: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
        platform = self.spec.resources.chip.platform
        return function if self.task.traits.places_arrays else guarded(function, layout, platform)

    def _layout_for(self, rows: int) -> Layout:
        return dataclasses.replace(self.layout, splits_batch=rows % self.layout.shards("batch") == 0)

    def target(self, layout: Layout) -> Target:
        spec, training, chip = self.spec, self.spec.training, self.spec.resources.chip
        splits_vocabulary = layout.splits_batch and vocabulary_shards(spec, spec.mesh, spec.microbatches) > 1
        traits, is_bf16 = self.task.traits, training.computes_in_bf16
        sums_in_f32, is_auto = sums_gradients_in_f32(spec, spec.mesh), spec.parallelism.mode == "auto"
        return Target(
            layout,
            chip.platform,
            jnp.bfloat16 if is_bf16 and traits.casts_activations else jnp.float32,
            training.remat,
            rounds_operands=is_bf16 and not traits.casts_activations,
            exact=training.precision == "f32",
            uses_fp8=training.precision == "fp8",
            # Outside auto mode, a user's own code would have to be written for a part of a row.
            token_axes=layout.token_axes if traits.places_arrays or is_auto else (),
            sequence_axes=axes_splitting("heads") if sequence_shards(spec, spec.mesh) > 1 else (),
            vocabulary_axes=layout.mesh_axes("embed") if splits_vocabulary else (),
            sums_in_f32=sums_in_f32,
            stacks_in_bf16=is_bf16 and chip.platform == "gpu" and not sums_in_f32 and not traits.adapters,
            compute_capability=self.compute_capability or _HOPPER,
            tuning=tuning_of(chip),
            refused=self.refused_kernels,
        )

    def _loss(self, layout: Layout, is_training: bool) -> LossAndGradients:
        task, mode = self.task, self.spec.parallelism.mode
        holds_rows = not task.traits.places_arrays
        remat = self.spec.training.remat == "full" and not task.traits.remat_policies
        return LossAndGradients(self.states, layout, mode, is_training, holds_rows, remat)

    def _abstract_numbers(self) -> Packed:
        return Numbers.of(self.spec).abstract(self.layout.sharding())

    def _abstract_batch(self, read: Any, size: int) -> Any:
        data = self.spec.data
        row = self.task.traits.padding_row(self.spec.row_length) if data else Feed(read, None).first_row()
        sharding = self.rows_sharding(size)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype, sharding=sharding), row)
