"""What a task declares about itself, so that training can skip a precaution or a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.data import Batch
from meshwright.families.config import ExpertsSpec
from meshwright.ops.kernel import Kernel
from meshwright.spec import JobSpec
from meshwright.storage import Checkpoint


@dataclass(frozen=True)
class Answering:
    """The prompts that a task answers before each step."""

    prompts: int
    at_once: int | None
    """How many a device answers at once, if the job says."""
    bytes_for: Callable[[Any, dict[str, int], int], int]
    """From the model, a mesh's sizes and a count of prompts to what a device needs to answer them."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults assume nothing, and every user's task has them. An objective's task declares more."""

    has_plain_init: bool = False
    """Init makes the same finite weights on every host, and nothing else, such as a random key or a mask."""
    places_arrays: bool = False
    """The loss shards its own arrays in every mode, so it needs no guards and no manual-mode checks."""
    has_independent_rows: bool = False
    """No row's loss depends on another row, so microbatches do not change the result."""
    casts_activations: bool = False
    """The loss computes in `Target.dtype`. Otherwise, `precision: bf16` rounds only products' operands."""
    remat_policies: tuple[str, ...] = ()
    """The policies that the loss applies to its own blocks. With none, the step applies `full` for it."""
    adapters: tuple[str, ...] = ()
    """The suffixes of LoRA's arrays, which the weights of `checkpoint.start_from` may lack."""
    padding_row: Callable[[int], Any] = Batch.padding
    """From a sequence length to an empty row of the job's `data`. It gives a batch's shapes and types."""
    has_uneven_rows: bool = False
    """Rows often end in much padding, so the step cuts a microbatch to its tokens, or skips an empty one."""
    annotator: Callable[[Any], Any] | None = None
    """From an `Attempt` to the `Annotator` that makes each step's batch from the data's."""
    measure: Callable[[Any, Batch], Any] | None = None
    """From the model and a batch to an array for each row. The annotator calls it between steps."""
    sampling: Answering | None = None
    plan_notes: tuple[str, ...] = ()
    row_flops: Callable[[Any], Any] | None = None
    """From a batch, or None for one document a row, to a row's mean FLOPs. Default: the planner's count."""
    kernels: Callable[[str], list[Kernel]] | None = None
    """From the compute type's name to each kernel that the loss calls. Default: found by tracing."""
    pretrained: Callable[[JobSpec, Any], dict[str, Callable[[], Any]]] | None = None
    """From the job that all hosts agreed on and the abstract state to a loader for each pretrained array."""
    converted: Callable[[Checkpoint, Any], tuple[dict[str, Callable[[], Any]], set[str]]] | None = None
    """Loaders for the weights that `checkpoint.start_from` holds in another form, and their names there."""
    has_frozen_base: bool = False
    """The arrays of the model that are not trained never change, so a job saves them once."""
    frozen_models: Callable[[JobSpec, Any, dict[str, Any]], dict[str, Any]] | None = None
    """From the job, the abstract state and the arrays so far to those that are missing under `frozen`."""
    eval_metrics: Callable[[float, float | None], dict[str, float]] | None = None
    """From the evaluation loss and the data's bytes per token to further metrics."""
    eval_basis: str = "loss"
    """The metric that `eval_metrics` takes as that loss."""
    mlp_width: int = 0
    """The inner size of the widest MLP that takes a long row in pieces."""
    experts: ExpertsSpec | None = None
    """The mixture that the loss runs, by whose sizes the planner counts a kernel's padding."""
    needs_tallies_first: bool = False
    """With microbatches, a forward pass over all of them counts the tallies for the loss."""
    after_step: Callable[[dict[str, Any], Any], dict[str, Any]] | None = None
    """From the state and the batch's tallies to new values for arrays that the optimizer leaves alone."""
    expert_loads: Callable[[Any], Any] | None = None
    """From the batch's tallies to `[layers, experts]`: the tokens that each expert got."""
    expert_layers: tuple[int, ...] = ()
    """The numbers of those layers."""
