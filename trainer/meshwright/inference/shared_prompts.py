"""Generates groups of answers from one copy of each prompt, and gives no row to an answer that has ended.

`layers/group_cache.py` says what a seat is. The host keeps the answers, and chooses which seats get a row.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.sharding import PartitionSpec

from meshwright.families import Architecture
from meshwright.inference.decoding import check_length, placed, room_after
from meshwright.inference.draws import Sampling, choose, draw_in_blocks, keys_for
from meshwright.inference.placement import Compile, logits_of, power_of_two, rounded_up
from meshwright.layers import Decoder
from meshwright.layers.cache import is_cache
from meshwright.layers.decoder import States
from meshwright.layers.group_cache import GroupCache, cache_spec
from meshwright.ops import Target

_STEPS_IN_A_CALL = 16
_EIGHTHS = (6, 4, 2, 1)
"""The shares of the rows that may get a program of their own."""
_FEWEST_ROWS = 4
LEAST_SAVED_FLOPS = 2e10
"""A program with fewer rows is compiled only if it can save this much in a wave."""


class _Rows(NamedTuple):
    """Each is `[rows]`, shard after shard."""

    seats: Any
    tokens: Any
    """What each reads next."""
    held: Any
    """The tokens in its prompt's cache."""
    limits: Any
    """The most tokens that it may draw. It is 0 once it has ended."""
    numbers: Any
    """`[rows, 2]`: the step and the answer's number, which choose its draws."""


class SharingGenerator:
    """`group_generator` says how to use it."""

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
        self._target, self._sampling, self._ends = target, sampling, np.array([*ends], np.int32)
        self._architecture, self._size, self._longest = model.architecture, group_size, longest
        self._shards = shards = target.layout.shards("batch")
        self.prompts = rounded_up(prompts, shards)
        self._chunk, self._slots = chunk_and_slots(target, longest)
        self._room = room_after(model.architecture, 1, sampling.max_tokens)
        self._seats = self.prompts // shards * group_size
        arrays, self._structure = jax.tree.flatten(model)

        # A cache goes by the job and this name, and the end tokens and the lengths may come from files.
        constants = (longest, self._ends.tolist(), dataclasses.replace(sampling, seed=0))
        name = f"{self.prompts}x{group_size}-{zlib.crc32(repr(constants).encode()):08x}"
        whole = target.layout.sharding()
        self._empty = compile(f"caches-{name}", lambda: jax.jit(self._caches, keep_unused=True).lower(arrays))
        shapes = functools.cache(
            lambda: jax.tree.map(placed, jax.eval_shape(self._caches, arrays), self._empty.output_shardings)
        )

        def program(
            kind: str, function: Callable[..., Any], written: int, *small: Any
        ) -> jax.stages.Compiled:
            """`function` takes the weights, the cache that it writes, the other cache, and `small`."""

            def lower() -> jax.stages.Lowered:
                outputs = (self._empty.output_shardings[written], whole)
                rest = jax.tree.map(lambda x: placed(x, whole), small)
                jitted = jax.jit(function, donate_argnums=1, out_shardings=outputs)
                return jitted.lower(arrays, shapes()[written], shapes()[1 - written], *rest)

            return compile(f"{kind}-{name}", lower)

        def integers(*shape: int) -> np.ndarray:
            return np.zeros(shape, np.int32)

        self._read = program("prompts", self._read_prompts, 0, integers(shards, self._slots), integers(2))
        self._programs = {}
        """By the number of rows in a shard, from the most to the fewest."""
        for count in _row_counts(model.architecture, self._seats, self._room):
            rows = _Rows._make([*integers(4, shards * count), np.zeros((shards * count, 2), np.uint32)])
            small = rows, np.uint32(0), integers(2)
            self._programs[count] = program(f"answers-{count}", self._answer, 1, *small)
        if len(self._programs) > 1:
            self._move = program("move", self._move_rows, 1, integers(shards, self._seats))

    @property
    def peak_bytes(self) -> int:
        """What a device holds beside the model, by the compiler."""
        programs = [self._read, *self._programs.values(), *([self._move] if len(self._programs) > 1 else [])]
        caches, *others = (program.memory_analysis() for program in (self._empty, *programs))
        if caches is None:
            return 0
        working = (x.temp_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes for x in others if x)
        return caches.output_size_in_bytes + max(working)

    def __call__(
        self,
        model: Decoder,
        prompts: Sequence[Sequence[int]],
        step: int,
        numbers: Sequence[int],
        note_progress: Callable[[], None] = lambda: None,
    ) -> list[list[list[int]]]:
        for prompt in prompts:
            check_length(prompt, self._longest)
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        arrays, groups = jax.tree.leaves(model), dict[int, list[list[int]]]()
        for first in range(0, len(order), self.prompts):
            wave = order[first : first + self.prompts]
            own, its_numbers = [prompts[index] for index in wave], [numbers[index] for index in wave]
            groups.update(zip(wave, self._wave(arrays, own, step, its_numbers, note_progress), strict=True))
        return [groups[index] for index in range(len(prompts))]

    def _wave(
        self,
        arrays: list[jax.Array],
        prompts: Sequence[Sequence[int]],
        step: int,
        numbers: Sequence[int],
        note_progress: Callable[[], None],
    ) -> list[list[list[int]]]:
        """The prompts are dealt to the shards in turn."""
        shards, size, seed = self._shards, self._size, np.uint32(self._sampling.seed % 2**32)
        of_prompts, of_answers = self._empty(arrays)
        for place, first in enumerate(range(0, len(prompts), shards)):
            tokens, own = np.zeros((shards, self._slots), np.int32), prompts[first : first + shards]
            for shard, prompt in enumerate(own):
                tokens[shard, : len(prompt) - 1] = prompt[:-1]
            work = np.array([place, -(-(max(map(len, own)) - 1) // self._chunk)], np.int32)
            of_prompts, _ = jax.block_until_ready(self._read(arrays, of_prompts, of_answers, tokens, work))
            note_progress()

        rows, drawn = self._first_rows(prompts, step, numbers), 0
        answers = np.full((shards, self._seats, self._room + _STEPS_IN_A_CALL), -1, np.int32)
        while most := (is_live := rows.limits.reshape(shards, -1) > 0).sum(axis=1).max():
            count = min(count for count in self._programs if count >= most)
            if count < is_live.shape[1]:
                sources = _sources(is_live, count, self._seats)
                of_answers, _ = self._move(arrays, of_answers, of_prompts, sources)
                kept = (sources[:, :count] + np.arange(shards)[:, None] * is_live.shape[1]).ravel()
                rows = _Rows(*(x[kept] for x in rows))
            work = np.array([drawn, max((x for x in self._programs if x < count), default=0)], np.int32)
            of_answers, results = self._programs[count](arrays, of_answers, of_prompts, rows, seed, work)
            rows, tokens, reached = jax.tree.map(np.asarray, results)
            answers[np.arange(shards).repeat(count), rows.seats, drawn : drawn + _STEPS_IN_A_CALL] = tokens
            drawn = int(reached)
            note_progress()
        groups = answers.reshape(shards, -1, size, answers.shape[2])
        return [[x[x >= 0].tolist() for x in groups[n % shards, n // shards]] for n in range(len(prompts))]

    def _first_rows(self, prompts: Sequence[Sequence[int]], step: int, numbers: Sequence[int]) -> _Rows:
        """A row for each seat. Those beyond the prompts have ended before they begin."""
        shards, size = self._shards, self._size
        tokens, held, limits = np.zeros((3, shards, self._seats // size, size), np.int32)
        of_rows = np.zeros((*tokens.shape, 2), np.uint32)
        for index, (prompt, number) in enumerate(zip(prompts, numbers, strict=True)):
            group = index % shards, index // shards
            tokens[group], held[group] = prompt[-1], len(prompt) - 1
            limits[group] = room_after(self._architecture, len(prompt), self._sampling.max_tokens)
            of_rows[group] = [(step, own) for own in answer_numbers(number, size)]
        seats = np.tile(np.arange(self._seats, dtype=np.int32), shards)
        return _Rows(seats, tokens.ravel(), held.ravel(), limits.ravel(), of_rows.reshape(-1, 2))

    def _caches(self, arrays: list[jax.Array]) -> tuple[States, States]:
        """The prompts' and the answers'."""
        with self._target.active():
            empty = jax.tree.unflatten(self._structure, arrays).empty_states
            return empty(self.prompts, self._slots), empty(self.prompts * self._size, self._room)

    def _read_prompts(
        self, arrays: list[jax.Array], of_prompts: States, _: States, tokens: jax.Array, work: jax.Array
    ) -> tuple[States, None]:
        """Reads `chunks` chunks of one prompt for each shard, and puts it at `place` in the shard's cache."""
        model, (place, chunks), target = jax.tree.unflatten(self._structure, arrays), work, self._target

        def read(number: jax.Array, states: States) -> States:
            own = jax.lax.dynamic_slice_in_dim(tokens, number * self._chunk, self._chunk, axis=1)
            return model.extend(own, number * self._chunk, states, jnp.zeros(len(own), int), jnp.int32(0))[1]

        def write(stack: jax.Array, new: jax.Array) -> jax.Array:
            if target.platform == "gpu":  # Otherwise XLA transposes the whole cache to suit the new part.
                new = with_layout_constraint(new, MemoryLayout(tuple(range(new.ndim))))
            return jax.lax.dynamic_update_slice_in_dim(stack, new, place, axis=1)

        def put(stack: jax.Array, new: jax.Array) -> jax.Array:
            spec = cache_spec(stack)
            return target.on_each_device(write, [(stack, spec), (new, spec)], spec)

        with target.active():
            states = jax.lax.fori_loop(0, chunks, read, model.empty_states(*tokens.shape))
            return jax.tree.map(put, of_prompts, states), None

    def _answer(
        self,
        arrays: list[jax.Array],
        of_answers: States,
        of_prompts: States,
        rows: _Rows,
        seed: jax.Array,
        work: jax.Array,
    ) -> tuple[States, tuple[_Rows, jax.Array, jax.Array]]:
        """Goes on from `first` drawn tokens, and stops early once no shard needs more than `fewer` rows.

        It also gives the new tokens, with -1 for an answer that has ended, and how many are now drawn.
        """
        model, (first, fewer), layout = jax.tree.unflatten(self._structure, arrays), work, self._target.layout

        def draw(carry: Any) -> Any:
            of_answers, (rows, tokens, drawn) = carry
            is_live = rows.limits > 0
            # The prompt counts as negative padding. A row that has ended is all padding, which experts skip.
            padding = jnp.where(is_live, -rows.held, drawn + 1)
            states = jax.tree.map(GroupCache, of_prompts, of_answers, is_leaf=is_cache)
            x, states = model.extend(rows.tokens[:, None], drawn, states, padding, jnp.int32(0), rows.seats)
            keys = keys_for(seed, rows.numbers, rows.held + drawn + 1)
            new = choose(logits_of(model, x[:, 0]), keys, self._sampling, draw_in_blocks)
            new = layout.constrain(new, (None,))
            has_ended = (new[:, None] == self._ends).any(axis=1) | (drawn + 1 >= rows.limits)
            rows = rows._replace(tokens=new, limits=jnp.where(has_ended, 0, rows.limits))
            tokens = tokens.at[:, drawn - first].set(jnp.where(is_live, new, -1))
            of_answers = jax.tree.map(lambda _, own: own.answers, of_answers, states, is_leaf=is_cache)
            return of_answers, (rows, tokens, drawn + 1)

        def goes_on(carry: Any) -> jax.Array:
            rows, _, drawn = carry[1]
            most = (rows.limits.reshape(self._shards, -1) > 0).sum(axis=1).max()
            return (drawn < first + _STEPS_IN_A_CALL) & (most > fewer)

        with self._target.active():
            tokens = jnp.full((len(rows.seats), _STEPS_IN_A_CALL), -1)
            return jax.lax.while_loop(goes_on, draw, (of_answers, (rows, tokens, first)))

    def _move_rows(
        self, _: list[jax.Array], of_answers: States, __: States, sources: jax.Array
    ) -> tuple[States, None]:
        """Each row of a shard's cache becomes a copy of its source. They move one by one, in place."""

        def on_device(stack: jax.Array, sources: jax.Array) -> jax.Array:
            moves = sources[0] != jnp.arange(self._seats)
            (rows,) = jnp.nonzero(moves, size=self._seats)

            def move(number: jax.Array, stack: jax.Array) -> jax.Array:
                row = jax.lax.dynamic_slice_in_dim(stack, sources[0, rows[number]], 1, axis=1)
                stack, row = jax.lax.optimization_barrier((stack, row))
                return jax.lax.dynamic_update_slice_in_dim(stack, row, rows[number], axis=1)

            return jax.lax.fori_loop(0, moves.sum(), move, stack)

        def moved(stack: jax.Array) -> jax.Array:
            spec = cache_spec(stack)
            return self._target.on_each_device(
                on_device, [(stack, spec), (sources, PartitionSpec(spec[1]))], spec
            )

        with self._target.active():
            return jax.tree.map(moved, of_answers), None


def answer_numbers(number: int, group_size: int) -> list[int]:
    """What chooses the draws of each answer to the prompt with this number."""
    return [(int(number) * group_size + member) % 2**32 for member in range(group_size)]


def chunk_and_slots(target: Target, longest: int) -> tuple[int, int]:
    """How many of a prompt's tokens are read at a time, and the length of its cache."""
    chunk = min(power_of_two(longest), 64 if target.platform == "cpu" else 256)
    return chunk, max(rounded_up(longest - 1, chunk), chunk)


def _row_counts(architecture: Architecture, seats: int, max_tokens: int) -> list[int]:
    of_row, counts = architecture.flops_per_token(1) / 3 * max_tokens, [seats]
    for count in (-(-seats * eighths // 8) for eighths in _EIGHTHS):
        saved = counts[-1] - count
        if min(count, saved) >= _FEWEST_ROWS and saved * of_row >= LEAST_SAVED_FLOPS:
            counts.append(count)
    return counts


def _sources(is_live: np.ndarray, count: int, seats: int) -> np.ndarray:
    """For each row of each shard, the row that it is to become. That puts the live ones before `count`."""
    sources = np.tile(np.arange(seats, dtype=np.int32), (len(is_live), 1))
    for own, live in zip(sources, is_live, strict=True):
        beyond = count + np.flatnonzero(live[count:])
        own[np.flatnonzero(~live)[: len(beyond)]] = beyond
    return sources
