"""The operations that models are written on. They know the mesh and the chip, so that models need not.

Activations are `[batch, sequence, ...]`, in the type that is computed in. A job's weights are f32.
"""

from meshwright.ops.activation import activate
from meshwright.ops.attention import attend
from meshwright.ops.linear import add_bias, contract, contract_and_split, embed
from meshwright.ops.loss import cross_entropy
from meshwright.ops.noise import dropout
from meshwright.ops.norm import layer_norm, rms_norm
from meshwright.ops.rotary import Rotation, rotate, rotation
from meshwright.ops.sequence import join_sequence, split_sequence
from meshwright.ops.stack import apply_stack
from meshwright.ops.target import Target

__all__ = [
    "Rotation",
    "Target",
    "activate",
    "add_bias",
    "apply_stack",
    "attend",
    "contract",
    "contract_and_split",
    "cross_entropy",
    "dropout",
    "embed",
    "join_sequence",
    "layer_norm",
    "rms_norm",
    "rotate",
    "rotation",
    "split_sequence",
]
