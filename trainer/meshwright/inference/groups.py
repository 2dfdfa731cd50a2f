"""Generates a group of answers to each prompt, as GRPO needs."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from meshwright.inference.decoding import Generator, Sampling
from meshwright.inference.draws import draw_in_blocks
from meshwright.inference.generation_memory import repeating_bytes, sharing_bytes
from meshwright.inference.placement import Compile, compile_together
from meshwright.inference.shared_prompts import SharingGenerator, answer_numbers
from meshwright.layers import Decoder
from meshwright.layers.cache import is_cache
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
        self._generator = Generator(
            model, target, sampling, prompts * group_size, longest, ends, compile, draw_in_blocks
        )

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
        of_rows = [own for number in numbers for own in answer_numbers(number, size)]
        answers = self._generator(model, rows, step, of_rows, note_progress=note_progress)
        return [answers[first : first + size] for first in range(0, len(rows), size)]


GroupGenerator = SharingGenerator | RepeatingGenerator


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
    """Compiles for `prompts` prompts at a time, or as many more as the mesh needs to split them.

    `model` may hold only shapes with shardings, and is not kept. A prompt has up to `longest` tokens. An
    answer includes the token of `ends` that ended it. Its draws depend only on the seed, the step, its
    prompt's number, and its place in a group of that size. Every host must make the same calls, and gets all
    the answers.

    >>> generator = group_generator(model, target, Sampling(64, 1.0), 8, group_size=2, longest=200, ends=[2])
    >>> generator(model, [[1, 5, 9], [1, 7]], step=3, numbers=[0, 1])
    [[[44, 81, 2], [44, 2]], [[13, 2], [6, 6, 2]]]
    """
    shares = _can_share(model, target, longest + sampling.max_tokens)
    kind = SharingGenerator if shares else RepeatingGenerator
    return kind(model, target, sampling, prompts, group_size, longest, ends, compile)


def _can_share(model: Decoder, target: Target, length: int) -> bool:
    """Each mixer must keep a plain `Cache`, and no rotation may change its rates within `length` tokens."""
    architecture = model.architecture
    switches = (part.rotary.long_after for part in architecture.parts() if part.rotary)
    if any(switch is not None and switch < length - 1 for switch in switches):
        return False
    mixers = [mixer for stack in architecture.stacks() for mixer in model.mixers(stack).values()]
    if not all(vars(type(mixer)).get("shares_prompts") for mixer in mixers):
        return False
    with target.active():
        states = jax.eval_shape(lambda model: model.empty_states(1, 1), model)
    return all(is_cache(state) for of_stack in states.values() for state in of_stack.values())


def generation_bytes(
    model: Decoder,
    target: Target | Mapping[str, int],
    prompts: int,
    group_size: int,
    longest: int,
    max_tokens: int,
    dtype: DTypeLike = jnp.bfloat16,
) -> int:
    """An estimate of `group_generator`'s `peak_bytes`, for which nothing is compiled.

    In place of a target it takes the sizes of a mesh, which stand for GPUs that compute in `dtype`.
    """
    if not isinstance(target, Target):
        layout = Layout.of(AbstractMesh(tuple(target.values()), tuple(target)))
        target = Target(layout.with_axes(batch=layout.gathered_axes), "gpu", dtype)
    shards = target.layout.shards("batch")
    if _can_share(model, target, longest + max_tokens):
        return sharing_bytes(model, target, -(-prompts // shards), group_size, longest, max_tokens)
    return repeating_bytes(model, target, -(-prompts * group_size // shards), longest, max_tokens)
