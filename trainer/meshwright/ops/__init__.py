"""The operations that models are written on. They know the mesh and the chip, so that models need not.

Activations are `[batch, sequence, ...]`, in the type that is computed in. A job's weights are f32.
"""

from meshwright.ops.activation import activate
from meshwright.ops.attention import attend
from meshwright.ops.dropout_masks import dropout
from meshwright.ops.linear import contract, contract_and_split, embed, gather_for_activations
from meshwright.ops.loss import cross_entropy
from meshwright.ops.norm import normalize, rms_norm
from meshwright.ops.rotary import Rotation, rotate, rotation
from meshwright.ops.sequence import join_sequence, split_sequence
from meshwright.ops.stack import apply_stacks
from meshwright.ops.target import Target

__all__ = [
    "Rotation",
    "Target",
    "activate",
    "apply_stacks",
    "attend",
    "contract",
    "contract_and_split",
    "cross_entropy",
    "dropout",
    "embed",
    "gather_for_activations",
    "join_sequence",
    "normalize",
    "rms_norm",
    "rotate",
    "rotation",
    "split_sequence",
]
