"""Generates for a batch of prompts on a mesh, with one compiled program for any prompts up to a length.

A batch is a grid of tokens, `[rows, slots]`, which the model reads from left to right: in chunks where every
row's tokens are known, and otherwise one slot at a time. Prompts are padded on the left to end together.
If a layer cannot take that, they all begin at slot 0, and a short one is answered while a long one is read.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.families import Architecture
from meshwright.inference.draws import Draw, Sampling, choose, keys_for
from meshwright.inference.placement import Compile, compile_together, logits_of, power_of_two, rounded_up
from meshwright.layers import Decoder
from meshwright.layers.decoder import States
from meshwright.ops import Target
from meshwright.spec import InputError

_SHORTEST_CHUNK, _LONGEST_CHUNK = 16, 256
_STEPS_IN_A_CALL = 16


class _Grid(NamedTuple):
    tokens: Any
    """`[rows, slots]`. The next three are `[rows]`, and count slots."""
    padding: Any
    filled: Any
    limits: Any
    """A row has ended once it is filled this far."""
    numbers: Any
    """`[rows, 2]`: the step and the row's number, which choose its draws."""
    read: Any
    """How many slots the mixers' states hold."""
    seed: Any


class Generator:
    """It compiles when it is made. `model` may hold only shapes with shardings, and is not kept.

    It answers `rows` prompts at a time, or as many more as the mesh needs to split them. A prompt has up to
    `longest` tokens. An answer ends with one of `ends`, at `max_tokens`, or at the last learnt position.
    Every host must make the same calls, and gets all the answers.

    >>> generator = Generator(model, target_for(mesh, "bf16"), Sampling(64), rows=8, longest=200, ends=[2])
    >>> generator(model, [[1, 5, 9], [1, 7]])
    [[44, 81, 2], [13, 2]]
    """

    def __init__(
        self,
        model: Decoder,
        target: Target,
        sampling: Sampling,
        rows: int,
        longest: int,
        ends: Collection[int] = (),
        compile: Compile = compile_together,
        draw: Draw = jax.random.categorical,
    ) -> None:
        self._draw = draw
        self._target, self._sampling, self._ends = target, sampling, np.array([*ends], np.int32)
        self._architecture = architecture = model.architecture
        self.rows, self.longest = rounded_up(rows, target.layout.shards("batch")), longest
        self._chunk, self._slots = chunk_for(longest), slots_for(architecture, longest, sampling.max_tokens)
        rotaries = (part.rotary for part in architecture.parts() if part.rotary)
        self._switches = sorted({each.long_after for each in rotaries if each.long_after is not None})
        """From each of these positions on, all of a row turns at other rates, so it is read again."""
        mixers = (mixer for stack in architecture.stacks() for mixer in model.mixers(stack).values())
        self._pads = not self._switches and all(mixer.takes_padding for mixer in mixers)

        # Programs take the bare arrays, which are quicker to pass than modules and can be cached with them.
        arrays, self._structure = jax.tree.flatten(model)
        name, whole = f"{self.rows}x{self._slots}", target.layout.sharding()
        self._empty = compile(f"states-{name}", lambda: jax.jit(self._states, keep_unused=True).lower(arrays))

        def lower() -> jax.stages.Lowered:
            shardings = self._empty.output_shardings
            states = jax.tree.map(placed, jax.eval_shape(self._states, arrays), shardings)
            rest = jax.tree.map(lambda x: placed(x, whole), (self._grid([], 0, []), np.zeros(3, np.int32)))
            jitted = jax.jit(self._advance, donate_argnums=1, out_shardings=(shardings, whole))
            return jitted.lower(arrays, states, *rest)

        # A cache goes by the job and this name, and the end tokens and the chunk come from files.
        settings = (self._chunk, self._ends.tolist(), dataclasses.replace(sampling, seed=0), draw.__name__)
        constants = zlib.crc32(repr(settings).encode())
        self._compiled = compile(f"generate-{name}-{constants:08x}", lower)

    @property
    def peak_bytes(self) -> int:
        """What a device holds beside the model, by the compiler."""
        memory = self._compiled.memory_analysis()
        return memory.output_size_in_bytes + memory.temp_size_in_bytes if memory else 0

    def __call__(
        self,
        model: Decoder,
        prompts: Sequence[Sequence[int]],
        step: int = 0,
        numbers: Sequence[int] | None = None,
        is_finished: Callable[[list[int]], bool] | None = None,
        note_progress: Callable[[], None] = lambda: None,
    ) -> list[list[int]]:
        """The answers to any number of prompts. Each includes the token that ended it.

        A row's draws depend only on the seed, `step` and its entry in `numbers`, by default its index.
        An answer also ends at the first token after which `is_finished` is true of it.
        """
        numbers = range(len(prompts)) if numbers is None else numbers
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        answers: dict[int, list[int]] = {index: [] for index in order}
        for first in range(0, len(order), self.rows):
            batch = order[first : first + self.rows]
            own, its_numbers = [prompts[index] for index in batch], [numbers[index] for index in batch]
            for so_far in self.stream(model, own, step, its_numbers, is_finished):
                answers.update(zip(batch, so_far, strict=True))
                note_progress()
        return [answers[index] for index in range(len(prompts))]

    def stream(
        self,
        model: Decoder,
        prompts: Sequence[Sequence[int]],
        step: int,
        numbers: Sequence[int],
        is_finished: Callable[[list[int]], bool] | None = None,
        steps_in_a_call: int = _STEPS_IN_A_CALL,
    ) -> Iterator[list[list[int]]]:
        """For one batch, yields the answers so far after each call to the devices."""
        arrays, grid = jax.tree.leaves(model), self._grid(prompts, step, numbers)
        answers: list[list[int]] = [[] for _ in prompts]
        states, last = None, 0
        while (is_live := grid.filled < grid.limits).any():
            before, last = last, int(grid.filled[is_live].min()) - 1
            if states is None or any(before < switch <= last for switch in self._switches):
                states = None  # The old ones are freed first.
                states, grid = self._empty(arrays), grid._replace(read=np.int32(0))
            chunks = (last - grid.read) // self._chunk
            reached = grid.read + chunks * self._chunk
            steps = min([steps_in_a_call, *(switch - reached for switch in self._switches if switch > last)])
            states, grid = self._compiled(arrays, states, grid, np.array([chunks, steps, last], np.int32))
            grid = jax.tree.map(np.array, grid)
            for row in np.flatnonzero(is_live).tolist():
                answer = answers[row]
                unseen = slice(grid.padding[row] + len(prompts[row]) + len(answer), grid.filled[row])
                for token in grid.tokens[row, unseen].tolist():
                    answer.append(token)
                    if is_finished and is_finished(answer):
                        grid.limits[row] = 0
                        break
            yield answers

    def _grid(self, prompts: Sequence[Sequence[int]], step: int, numbers: Sequence[int]) -> _Grid:
        """Rows beyond the prompts have ended before they begin."""
        tokens, of_rows = np.zeros((self.rows, self._slots), np.int32), np.zeros((self.rows, 2), np.uint32)
        padding, filled, limits = np.zeros((3, self.rows), np.int32)
        end = _end_of_prompts(max(map(len, prompts), default=1), self._chunk)
        for row, (prompt, number) in enumerate(zip(prompts, numbers, strict=True)):
            check_length(prompt, self.longest)
            filled[row] = end if self._pads else len(prompt)
            padding[row], of_rows[row] = filled[row] - len(prompt), (step, number)
            limits[row] = filled[row] + room_after(self._architecture, len(prompt), self._sampling.max_tokens)
            tokens[row, padding[row] : filled[row]] = prompt
        return _Grid(
            tokens, padding, filled, limits, of_rows, np.int32(0), np.uint32(self._sampling.seed % 2**32)
        )

    def _states(self, arrays: list[jax.Array]) -> States:
        with self._target.active():
            return jax.tree.unflatten(self._structure, arrays).empty_states(self.rows, self._slots)

    def _advance(
        self, arrays: list[jax.Array], states: States, grid: _Grid, work: jax.Array
    ) -> tuple[States, _Grid]:
        """Reads `chunks` chunks, and then up to `steps` single slots, after each of which it draws."""
        model, (chunks, steps, last) = jax.tree.unflatten(self._structure, arrays), work
        layout = self._target.layout

        def read(length: int, states: States, grid: _Grid) -> tuple[jax.Array, States, _Grid]:
            tokens = jax.lax.dynamic_slice_in_dim(grid.tokens, grid.read, length, axis=1)
            x, states = model.extend(tokens, grid.read, states, grid.padding, last)
            return x, states, grid._replace(read=grid.read + length)

        def draw(carry: tuple[States, _Grid]) -> tuple[States, _Grid]:
            x, states, grid = read(1, *carry)
            keys = keys_for(grid.seed, grid.numbers, grid.read - grid.padding)
            drawn = choose(logits_of(model, x[:, 0]), keys, self._sampling, self._draw)
            drawn = layout.constrain(drawn, (None,))
            grows = (grid.filled == grid.read) & (grid.filled < grid.limits)
            tokens = grid.tokens.at[:, grid.read].set(jnp.where(grows, drawn, grid.tokens[:, grid.read]))
            has_ended = grows & (drawn[:, None] == self._ends).any(axis=1)
            limits = jnp.where(has_ended, 0, grid.limits)
            return states, grid._replace(tokens=tokens, filled=grid.filled + grows, limits=limits)

        def goes_on(carry: tuple[States, _Grid]) -> jax.Array:
            return (carry[1].read < end) & (carry[1].filled < carry[1].limits).any()

        with self._target.active():
            states, grid = jax.lax.fori_loop(
                0, chunks, lambda _, x: read(self._chunk, *x)[1:], (states, grid)
            )
            end = grid.read + steps
            return jax.lax.while_loop(goes_on, draw, (states, grid))


def check_prompt(key: str, architecture: Architecture, prompt: Sequence[int]) -> None:
    """`key` is the flag or the job's key that the error names."""
    size, most = architecture.config.vocab_size, architecture.most_positions
    if not 0 < len(prompt) <= (most or len(prompt)):
        raise InputError(
            f"{key}: it has {len(prompt)} tokens. Use {f'1 to {most}' if most else '1 or more'}."
        )
    if max(prompt) >= size:
        raise InputError(f"{key}: it has the token id {max(prompt)}, and the model has {size}.")


def check_length(prompt: Sequence[int], longest: int) -> None:
    if not 0 < len(prompt) <= longest:
        raise ValueError(f"A prompt has {len(prompt)} tokens. This generator takes 1 to {longest}.")


def slots_for(architecture: Architecture, longest: int, max_tokens: int) -> int:
    """The length of a row, and so of its states."""
    chunk = chunk_for(longest)
    return max(_end_of_prompts(longest, chunk) + room_after(architecture, 1, max_tokens), chunk)


def bytes_of_row(model: Decoder, target: Target, slots: int) -> int:
    """The size of a row's states. No more than this is on any one device."""
    with target.active():
        states = jax.eval_shape(lambda model: model.empty_states(1, slots), model)
    return sum(math.prod(state.shape) * state.dtype.itemsize for state in jax.tree.leaves(states))


def chunk_for(longest: int) -> int:
    return min(max(power_of_two(longest) // 8, _SHORTEST_CHUNK), _LONGEST_CHUNK)


def _end_of_prompts(longest: int, chunk: int) -> int:
    """Whole chunks hold all but the last token, which is read alone since a draw follows it."""
    return rounded_up(longest - 1, chunk) + 1


def room_after(architecture: Architecture, prompt_length: int, max_tokens: int) -> int:
    """The most tokens that an answer may have."""
    most = architecture.most_positions
    return min(max_tokens, most + 1 - prompt_length) if most else max_tokens


def placed(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
