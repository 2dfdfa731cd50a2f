"""The `objective` section."""

from typing import Literal

from meshwright.schema.fields import NonNegative, Section


class ObjectiveSpec(Section):
    """What a `model` is trained to do. A task has a loss of its own."""

    kind: Literal["next_token"] = "next_token"
    """`next_token` is the cross-entropy of each token, given the tokens before it."""
    z_loss: NonNegative = 0.0
    """In training, adds this times `logsumexp(logits)**2` to each token's loss. Evaluation leaves it out."""
