"""Makes a task of a job's model and its objective."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.families import MLP, Attention
from meshwright.families.architecture import LORA
from meshwright.hub.adapter import Adapter
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.conversion import from_checkpoint
from meshwright.inference.pretrained import adapter_arrays, pretrained_arrays
from meshwright.objectives import balance
from meshwright.objectives.frozen import frozen_arrays, model_with_frozen, with_frozen_settled
from meshwright.objectives.objective import AnnotatedBatch, Objective
from meshwright.ops.attention import AttentionKernel
from meshwright.ops.kernel import Kernel
from meshwright.ops.loss import LossKernel
from meshwright.spec import JobSpec
from meshwright.spec.model import load_family
from meshwright.spec.objective import NextTokenSpec
from meshwright.task.definition import Task
from meshwright.task.traits import Traits


@dataclass(frozen=True, kw_only=True)
class _TaskWithTraits(Task):
    traits: Traits


def model_task(spec: JobSpec, objective: Objective) -> Task:
    spec = with_frozen_settled(spec)
    assert spec.model is not None
    assert spec.data is not None
    config, length = load_family(spec.model), spec.row_length
    architecture = config.architecture()

    def row_flops(batch: Any) -> Any:
        if batch is None:
            return length * architecture.flops_per_token(length) + objective.frozen_flops(spec, None)
        batch = batch.rows if isinstance(batch, AnnotatedBatch) else batch
        seen, scored = functools.partial(mean_keys_seen, batch), jnp.mean(batch.weights != 0)
        return length * architecture.flops_per_token(length, seen, scored) + objective.frozen_flops(
            spec, batch
        )

    def kernels(dtype: str) -> list[Kernel]:
        assert isinstance(objective, NextTokenSpec)
        attentions = (
            AttentionKernel(length, x.heads, x.kv_heads, x.head_width, dtype, x.window)
            for x in architecture.parts()
            if isinstance(x, Attention)
        )
        return [*dict.fromkeys(attentions), LossKernel(config.width, dtype, objective.z_loss)]

    # Other kernels have sizes that depend on the mesh, and are found by tracing.
    is_plain = all(type(part) in (Attention, MLP) for part in architecture.parts())
    is_plain = is_plain and isinstance(objective, NextTokenSpec)
    has_known_kernels = is_plain and not spec.runs_user_code and spec.training.precision != "fp8"
    trained, has_experts = architecture.trained_names(), bool(architecture.routers())
    branching, is_annotated = objective.branching(spec), isinstance(objective.padding_row(1), AnnotatedBatch)
    loss = functools.partial(objective.batch_loss, branching=branching)
    return _TaskWithTraits(
        init=lambda key: model_with_frozen(spec, architecture, jax.random.key_data(key)[-1]),
        loss=loss,
        eval_loss=lambda model, batch, _: loss(model, batch, None),
        trainable=lambda path: path.replace("/", ".") in trained,
        traits=Traits(
            has_plain_init=True,
            places_arrays=True,
            has_independent_rows=True,
            casts_activations=True,
            remat_policies=("projections", "attention", "attended", "full", "offload"),
            adapters=LORA if config.lora else (),
            padding_row=objective.padding_row,
            has_uneven_rows=objective.has_uneven_rows,
            annotator=objective.annotator if is_annotated else None,
            measure=functools.partial(objective.measure, branching=branching) if objective.measures else None,
            sampling=objective.sampling(spec),
            plan_notes=tuple(objective.plan_notes()),
            row_flops=row_flops,
            kernels=kernels if has_known_kernels else None,
            mlp_width=max((x.width for x in architecture.parts() if type(x) is MLP), default=0),
            experts=config.experts,
            needs_tallies_first=balance.needs_loads_first(architecture),
            after_step=functools.partial(balance.moved_biases, architecture) if has_experts else None,
            expert_loads=functools.partial(balance.loads_by_layer, architecture) if has_experts else None,
            expert_layers=tuple(layer for layer, _ in architecture.routers()),
            pretrained=_pretrained if config.pretrained else None,
            converted=functools.partial(from_checkpoint, architecture),
            has_frozen_base=bool(config.lora),
            frozen_models=frozen_arrays if spec.objective.frozen_models else None,
            eval_metrics=objective.eval_metrics,
            eval_basis=objective.eval_basis,
        ),
    )


def _pretrained(spec: JobSpec, state: Any) -> dict[str, Callable[[], Any]]:
    assert spec.model is not None
    model = load_family(spec.model)
    loaders = pretrained_arrays(PretrainedWeights(model), state)
    return loaders | adapter_arrays(Adapter(model), state) if model.lora and model.lora.adapter else loaders


def mean_keys_seen(batch: Any, window: int | None) -> Any:
    """A token attends within its document and the window. Padding attends to nothing."""
    seen = jnp.minimum(batch.positions + 1, window or batch.positions.shape[1])
    return jnp.where(batch.segment_ids > 0, seen, 0).mean(dtype=jnp.float32)
