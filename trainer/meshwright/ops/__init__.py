"""The operations that models are written on. They know the mesh and the chip, so that models need not.

Activations are `[batch, sequence, ...]`, in the type that is computed in. Trained weights are f32.
"""

from meshwright.ops.activation import activate
from meshwright.ops.attention import attend
from meshwright.ops.branches import Branches, Branching, attend_in_branches, branches_of, collect, spread
from meshwright.ops.dropout_masks import dropout
from meshwright.ops.experts import Matrices, mix_experts
from meshwright.ops.linear import (
    contract,
    contract_exactly,
    embed,
    gather_for_activations,
    project,
    project_with_update,
)
from meshwright.ops.loss import cross_entropy, distillation_loss, log_probabilities
from meshwright.ops.norm import normalize, rms_norm
from meshwright.ops.pieces import in_pieces
from meshwright.ops.rotary import Rotation, rotate, rotation
from meshwright.ops.sequence import (
    join_sequence,
    own_tokens,
    split_sequence,
    sum_over_rows,
    sum_over_tokens,
    whole_rows,
)
from meshwright.ops.stack import apply_stacks
from meshwright.ops.target import Target

__all__ = [
    "Branches",
    "Branching",
    "Matrices",
    "Rotation",
    "Target",
    "activate",
    "apply_stacks",
    "attend",
    "attend_in_branches",
    "branches_of",
    "collect",
    "contract",
    "contract_exactly",
    "cross_entropy",
    "distillation_loss",
    "dropout",
    "embed",
    "gather_for_activations",
    "in_pieces",
    "join_sequence",
    "log_probabilities",
    "mix_experts",
    "normalize",
    "own_tokens",
    "project",
    "project_with_update",
    "rms_norm",
    "rotate",
    "rotation",
    "split_sequence",
    "spread",
    "sum_over_rows",
    "sum_over_tokens",
    "whole_rows",
]
