"""The model that an architecture describes: blocks between an embedding and the output table."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import families, ops
from meshwright.data import Batch
from meshwright.families import MLP, Architecture, InputError
from meshwright.families.architecture import Stack
from meshwright.layers.cache import of_layer, with_layer
from meshwright.layers.initializers import initial_weights
from meshwright.layers.layer import Context, Layer, Weights, within
from meshwright.layers.rotary import rotation_of
from meshwright.ops.target import active_target
from meshwright.sharding import Weight
from meshwright.spec.code import import_named

States = dict[str, Any]
"""What the mixers keep between tokens in sampling, by stack and then by sublayer."""

Sums = dict[str, dict[str, jax.Array]]
"""What the layers left in `Context.sums`, by their sublayer's name and then by the sum's."""

_Dropout = Callable[[jax.Array, int], jax.Array]
"""Dropout at one of a block's numbered places."""


def _no_dropout(x: jax.Array, place: int) -> jax.Array:
    return x


class Block(Weights):
    def __init__(self, sublayers: families.Block, weights: Mapping[str, Weight], lora_scale: float) -> None:
        super().__init__(weights)
        self.sublayers = sublayers
        for each in sublayers:
            layer = each.part.layer and import_named(f"model.family: {each.name}", each.part.layer)
            if not (isinstance(layer, type) and issubclass(layer, Layer)):
                raise InputError(
                    f"model.family: {type(each.part).__name__}.layer must name a Layer subclass."
                )
            setattr(self, each.name, layer(each.part, within(weights, each.name), lora_scale))

    def __call__(
        self, x: jax.Array, context: Context, dropout: _Dropout, states: States
    ) -> tuple[jax.Array, Sums]:
        """`x` is split along the sequence. `states` is changed in place, and is empty in training."""
        sums = {}
        for place, each in enumerate(self.sublayers):
            own = dataclasses.replace(context, state=states.get(each.name), sums={})
            run = functools.partial(self._sublayer, each, own)
            x += dropout(ops.in_pieces(run, x, each.part.width) if type(each.part) is MLP else run(x), place)
            sums[each.name] = own.sums
            if each.name in states:
                states[each.name] = own.state
        return x, sums

    def _sublayer(self, sublayer: families.Sublayer, context: Context, x: jax.Array) -> jax.Array:
        y = ops.join_sequence(self.normalize(f"{sublayer.name}_norm", sublayer.before, x))
        layer, branches = getattr(self, sublayer.name), context.branches
        splits = any(parameter.is_output for parameter in sublayer.part.parameters(x.shape[-1]))
        if branches is not None and sublayer.part.is_mixer and not vars(type(layer)).get("shares_prompts"):
            assert context.spread is not None
            y = layer(ops.spread(y, branches), dataclasses.replace(context.spread, sums={}))
            y = ops.split_sequence(ops.collect(ops.join_sequence(y) if splits else y, branches))
        else:
            y = layer(y, context) if splits else ops.split_sequence(layer(y, context))
        return self.normalize(f"{sublayer.name}_output_norm", sublayer.after, y)


class Decoder(Weights):
    """It has a `Block` with stacked weights for each of the architecture's stacks."""

    embedding: Weight
    positions: Weight
    unembedding: Weight

    def __init__(self, architecture: Architecture, start: jax.Array | Mapping[str, Weight]) -> None:
        """`start` is a seed for new weights, or the weights by their names."""
        super().__init__(
            weights := start if isinstance(start, Mapping) else initial_weights(architecture, start)
        )
        self.architecture, lora = architecture, architecture.config.lora
        for name, block, _ in architecture.stacks():
            setattr(self, name, Block(block, within(weights, name), lora.alpha / lora.rank if lora else 0))

    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """The last hidden states, `[batch, sequence, embed]`. With a key for each row, dropout is on."""
        return self.with_sums(batch, keys)[0]

    def with_sums(
        self, batch: Batch, keys: jax.Array | None = None, branches: ops.Branches | None = None
    ) -> tuple[jax.Array, Sums]:
        """Also returns the layers' sums, each `[layers, batch, ...]`, under names like `layers.experts`."""
        config, places = self.architecture.config, max(map(len, self.architecture.pattern))

        def dropout_in(layer: Any) -> _Dropout:
            if keys is None or not config.dropout:
                return _no_dropout
            return lambda x, place: ops.dropout(x, config.dropout, keys, places * layer + place)

        def apply(layer: tuple[Block, Any], x: jax.Array) -> tuple[jax.Array, Sums]:
            return layer[0](x, context, dropout_in(layer[1]), {})

        def is_trained(loop: list[Stack], place: int, path: Any) -> bool:
            """A stack is a pair of a block and its layers' numbers. A weight's path ends in `value`."""
            return (
                f"{loop[place].name}.{jax.tree_util.keystr(path[1:-1], simple=True, separator='.')}"
                in trained
            )

        trained, sums = self.architecture.trained_names(), Sums()
        last = None if branches is None else branches.last
        x, context = self._embed(
            batch.tokens, batch.positions, batch.segment_ids, dropout_in(config.layers), last
        )
        if branches is not None:
            context.branches, context.spread = (
                branches,
                self._context(branches.positions, branches.segment_ids),
            )
        for loop in self.architecture.loops():
            numbers = (jnp.array(stack.layers) if config.dropout else None for stack in loop)
            blocks = (getattr(self, stack.name) for stack in loop)
            stacks = list(zip(blocks, numbers, strict=True))
            x, found = ops.apply_stacks(apply, stacks, x, functools.partial(is_trained, loop))
            for stack, of_block in zip(loop, found, strict=True):
                sums |= {f"{stack.name}.{name}": own for name, own in of_block.items() if own}
        return ops.join_sequence(self.normalize("final_norm", self.architecture.final_norm, x)), sums

    @property
    def output_table(self) -> Weight:
        return self.embedding if self.architecture.config.tie_embeddings else self.unembedding

    def logits(self, x: jax.Array) -> jax.Array:
        """The logits of hidden states, in f32."""
        table = self.output_table[...].astype(x.dtype)
        return jnp.einsum("...e,ve->...v", x, table, preferred_element_type=jnp.float32)

    def mixers(self, stack: Stack) -> dict[str, Layer]:
        return {x.name: getattr(getattr(self, stack.name), x.name) for x in stack.block if x.part.is_mixer}

    def empty_states(self, rows: int, length: int) -> States:
        states = {}
        for stack in self.architecture.stacks():
            name, _, layers = stack
            empty = {key: mixer.empty_state(rows, length) for key, mixer in self.mixers(stack).items()}
            states[name] = jax.tree.map(functools.partial(jax.lax.broadcast, sizes=[len(layers)]), empty)
        return states

    def extend(
        self,
        tokens: jax.Array,
        start: jax.Array,
        states: States,
        padding: jax.Array,
        last: jax.Array,
        seats: jax.Array | None = None,
    ) -> tuple[jax.Array, States]:
        """The hidden states of `tokens`, which follow `start` earlier ones, and the states with them in.

        `padding` has the number of tokens before each row's text. `last` is the last position that is known
        so far, by which some rotations go. With `seats`, each mixer's state is a `GroupCache`.
        """
        positions = start + jnp.arange(tokens.shape[1]) - padding[:, None]
        segment_ids = (positions >= 0).astype(jnp.int32)
        x, context = self._embed(tokens, jnp.maximum(positions, 0), segment_ids, _no_dropout, last)
        context.start, context.seats = start, seats

        def trip(names: list[str], carry: tuple[jax.Array, States], layers: Any) -> tuple[Any, None]:
            # The states are carried, and not scanned over, so that they are updated in place.
            (x, states), (blocks, number) = carry, layers
            for name, block in zip(names, blocks, strict=True):
                own = of_layer(states[name], number)
                x = block(x, context, _no_dropout, own)[0].astype(x.dtype)  # A mixer's state may be wider.
                states[name] = with_layer(states[name], number, own)
            return (x, states), None

        for loop in self.architecture.loops():
            names = [stack.name for stack in loop]
            layers = ([getattr(self, name) for name in names], jnp.arange(len(loop[0].layers)))
            (x, states), _ = jax.lax.scan(functools.partial(trip, names), (x, states), layers)
        return self.normalize("final_norm", self.architecture.final_norm, x), states

    def _context(
        self, positions: jax.Array, segment_ids: jax.Array, last: jax.Array | None = None
    ) -> Context:
        rotaries = dict.fromkeys(part.rotary for part in self.architecture.parts() if part.rotary)
        rotations = {x: rotation_of(x, positions, segment_ids, last) for x in rotaries}
        return Context(ops.own_tokens(positions), ops.own_tokens(segment_ids), rotations)

    def _embed(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        dropout: _Dropout,
        last: jax.Array | None = None,
    ) -> tuple[jax.Array, Context]:
        architecture, context = self.architecture, self._context(positions, segment_ids, last)
        tokens, positions = ops.own_tokens(tokens), context.positions
        # Outside a job no type is given, and the weights may have several. The stream then has the widest.
        x = ops.embed(tokens, self.embedding).astype(active_target().dtype or jnp.float32)
        if architecture.embedding_scale != 1:
            x *= architecture.embedding_scale
        if not architecture.learns_positions:
            return ops.split_sequence(x), context
        return dropout(ops.split_sequence(x + ops.embed(positions, self.positions)), 0), context
