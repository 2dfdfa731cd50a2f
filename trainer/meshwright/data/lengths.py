"""The default length of a row."""

from meshwright.spec import JobSpec
from meshwright.spec.model import load_family

_MULTIPLE = 128
"""Attention's kernels work in blocks of this many tokens."""
_MULTIPLE_FOR_PROMPTS = 32


def length_to_hold(longest: int, usual: int, limit: int | None) -> int:
    """`longest` is the longest chat or pair in tokens, or 0 if there is none. `limit` is the model's."""
    length = max(usual, -(-(longest - 1) // _MULTIPLE) * _MULTIPLE)
    return min(length, limit or length) if longest else length


def length_for_prompts(longest: int) -> int:
    return -(-longest // _MULTIPLE_FOR_PROMPTS) * _MULTIPLE_FOR_PROMPTS


def usual_length(spec: JobSpec) -> int:
    """The default length for plain text. It is capped only for a model with learnt position embeddings."""
    assert spec.data is not None
    length = spec.data.sequence_length
    return min(length, (spec.model and load_family(spec.model).architecture().most_positions) or length)
