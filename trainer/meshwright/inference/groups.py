"""Generates a group of answers to each prompt, as GRPO needs."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from meshwright.inference.decoding import Generator, Sampling, bytes_of_row, slots_for
from meshwright.inference.placement import Compile, compile_together
from meshwright.layers import Decoder
from meshwright.ops import Target
from meshwright.sharding import Layout


class RepeatingGenerator:
    """Gives each answer a row of its own, with a copy of the prompt. It works with any mixer."""

    def __init__(
        self,
        model: Decoder,
        target: Target,
        sampling: Sampling,
        prompts: int,
        group_size: int,
        longest: int,
        ends: Collection[int],
        compile: Compile,
    ) -> None:
        self._size = group_size
        self._generator = Generator(model, target, sampling, prompts * group_size, longest, ends, compile)

    @property
    def peak_bytes(self) -> int:
        """What a device holds beside the model, by the compiler."""
        return self._generator.peak_bytes

    def __call__(
        self,
        model: Decoder,
        prompts: Sequence[Sequence[int]],
        step: int,
        numbers: Sequence[int],
        note_progress: Callable[[], None] = lambda: None,
    ) -> list[list[list[int]]]:
        size = self._size
        rows = [prompt for prompt in prompts for _ in range(size)]
        of_rows = [(number * size + member) % 2**32 for number in numbers for member in range(size)]
        answers = self._generator(model, rows, step, of_rows, note_progress=note_progress)
        return [answers[first : first + size] for first in range(0, len(rows), size)]


GroupGenerator = RepeatingGenerator


def group_generator(
    model: Decoder,
    target: Target,
    sampling: Sampling,
    prompts: int,
    group_size: int,
    longest: int,
    ends: Collection[int] = (),
    compile: Compile = compile_together,
) -> GroupGenerator:
    return RepeatingGenerator(model, target, sampling, prompts, group_size, longest, ends, compile)


def generation_bytes(
    model: Decoder,
    target: Target | Mapping[str, int],
    prompts: int,
    group_size: int,
    longest: int,
    max_tokens: int,
    dtype: DTypeLike = jnp.bfloat16,
) -> int:
    """An estimate of `peak_bytes`. With a mesh's sizes for a target, it is for GPUs that compute in `dtype`."""
    if not isinstance(target, Target):
        layout = Layout.of(AbstractMesh(tuple(target.values()), tuple(target)))
        target = Target(layout.with_axes(batch=layout.gathered_axes), "gpu", dtype)
    rows = math.ceil(prompts * group_size / target.layout.shards("batch"))
    alone = dataclasses.replace(target, layout=Layout.of(AbstractMesh((1,), ("device",))))
    of_row = bytes_of_row(model, alone, slots_for(model.architecture, longest, max_tokens))
    return rows * of_row // target.layout.shards("heads")
