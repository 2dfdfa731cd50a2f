"""The six training steps: in bf16 at sizes for eight v5e chips, or `small` and in f32 for a CPU.

FSDP splits leading dimensions where it can. The TPU compiler turns a reduce-scatter into narrow columns into
an all-reduce, which sends twice as much.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import meshwright as mw
from benchmarks.layouts.manual import Split, all_gather, manual_program, vary
from benchmarks.layouts.program import Program, Step, sgd
from meshwright.data import Batch
from meshwright.families.llama import Llama
from meshwright.hardware import Platform
from meshwright.layers import Decoder
from meshwright.ops import Target, cross_entropy
from meshwright.sharding import Layout


class Draws:
    """The same random arrays each time."""

    def __init__(self, small: bool) -> None:
        self.dtype = jnp.float32 if small else jnp.bfloat16
        self._keys = map(jax.random.key, itertools.count())

    def normal(self, *shape: int, fan_in: int = 1) -> jax.Array:
        return jax.random.normal(next(self._keys), shape, self.dtype) * fan_in**-0.5

    def integers(self, *shape: int, below: int) -> jax.Array:
        return jax.random.randint(next(self._keys), shape, 0, below)


def mlp(small: bool) -> Program:
    """Residual blocks, rematerialized. A chip cannot hold both the old and the new 8 GiB of weights."""
    blocks, rows, width, inner = (4, 1024, 256, 512) if small else (16, 65536, 8192, 16384)

    def init() -> tuple[Any, Any]:
        draw = Draws(small)
        up = draw.normal(blocks, width, inner, fan_in=width)
        down = draw.normal(blocks, inner, width, fan_in=inner * blocks)
        return (up, down), (draw.normal(rows, width), draw.normal(rows, width))

    def loss(split: Split, params: Any, batch: Any) -> jax.Array:
        def block(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
            up, down = split.gather(weights[0], 0), split.gather(weights[1], 0)
            return x + split.add_parts(jax.nn.gelu(x @ up) @ down), None

        x, _ = jax.lax.scan(jax.checkpoint(block, prevent_cse=False), batch[0], params)
        return split.mean(_squared_error(x, batch[1]))

    return manual_program(loss, init, lambda s: (P(None, s.fsdp, s.tensor), P(None, s.tensor + s.fsdp)))


def llama_short(small: bool) -> Program:
    """Four layers of the 8B model's size and few tokens, so that the weights outweigh the activations."""
    if small:
        return _llama(small, 8, 32, layers=2, width=512, heads=8, mlp_width=1792, vocab_size=2048)
    return _llama(small, 16, 256, layers=4, width=4096, heads=32, mlp_width=14336, vocab_size=32768)


def llama_long(small: bool) -> Program:
    """Four layers of the 1B model's size and long rows, so that the activations outweigh the weights."""
    if small:
        return _llama(small, 8, 512, layers=2, width=128, heads=8, mlp_width=512, vocab_size=1024)
    return _llama(small, 8, 8192, layers=4, width=2048, heads=16, mlp_width=8192, vocab_size=32768)


def _llama(small: bool, rows: int, length: int, **sizes: Any) -> Program:
    spec, dtype = Llama(kv_heads=8, **sizes), Draws(small).dtype
    platform: Platform = "cpu" if small else "tpu"

    @sgd
    def step(model: Decoder, batch: Batch) -> jax.Array:
        return cross_entropy(model(batch), model.output_table, batch.targets, batch.weights) / (rows * length)

    def init() -> tuple[Any, Any]:
        model = jax.tree.map(lambda x: x.astype(dtype), Decoder(spec.architecture(), jnp.uint32(0)))
        text = Draws(small).integers(rows, length + 1, below=spec.vocab_size)
        ones = jnp.ones((rows, length), jnp.int32)
        return model, Batch(text[:, :-1], text[:, 1:], ones, ones.cumsum(1) - 1, ones.astype(jnp.float32))

    def by_hand(mesh: Mesh) -> tuple[Step, tuple[Any, Any]]:
        layout = Layout.of(mesh)

        def placed(model: Any, batch: Any) -> tuple[Any, jax.Array]:
            with Target(layout, platform, dtype).active():
                return step(model, batch)

        return placed, (mw.shardings_for(jax.eval_shape(init)[0], mesh), layout.sharding(("batch",), (rows,)))

    return Program(step, init, by_hand)


def convnet(small: bool) -> Program:
    """A classifier of images: four pairs of 3 x 3 convolutions, of which the first is strided, and a head."""
    rows, side, base, classes = (32, 64, 16, 16) if small else (1024, 224, 128, 1000)
    channels = [3, base, 2 * base, 4 * base, 8 * base]
    last, hidden = channels[-1], 4 * channels[-1]

    def init() -> tuple[Any, Any]:
        draw = Draws(small)
        stages = [
            (
                draw.normal(3, 3, before, after, fan_in=4 * before),
                draw.normal(3, 3, after, after, fan_in=9 * after),
            )
            for before, after in itertools.pairwise(channels)
        ]
        head = draw.normal(last, hidden, fan_in=last), draw.normal(hidden, classes, fan_in=hidden)
        return (stages, head), (draw.normal(rows, side, side, 3), draw.integers(rows, below=classes))

    def specs(s: Split) -> Any:
        # The image's three channels do not divide, so FSDP splits the outputs of the first kernel.
        stem, first = P(None, None, None, s.tensor + s.fsdp), P(None, None, s.fsdp, s.tensor)
        second = P(None, None, s.tensor + s.fsdp)
        return [(stem, second), *[(first, second)] * 3], (P(s.fsdp, s.tensor), P(s.tensor + s.fsdp))

    def loss(split: Split, params: Any, batch: Any) -> jax.Array:
        (stages, (up, down)), (x, labels) = params, batch

        def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
            names = ("NHWC", "HWIO", "NHWC")
            kernel = split.gather(kernel, 3 if x.shape[3] == 3 else 2)
            return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=names)

        for first, second in stages:
            x = jax.nn.relu(split.add_parts(convolve(jax.nn.relu(convolve(x, first, 2)), second, 1)))
        logits = split.add_parts(jax.nn.relu(x.mean((1, 2)) @ split.gather(up, 0)) @ split.gather(down, 0))
        chances = jax.nn.log_softmax(logits.astype(jnp.float32))
        return split.mean(-jnp.sum(chances * jax.nn.one_hot(labels, classes), axis=1))

    return manual_program(loss, init, specs)


def embeddings(small: bool) -> Program:
    """A recommender: bags of ids are summed from a table of 2 GiB, and an MLP reads the sums."""
    rows, entries, width = (1024, 2**16, 64) if small else (32768, 2**22, 256)
    bags, bag, hidden, outputs = 2, 8, 16 * width, 4 * width

    def init() -> tuple[Any, Any]:
        draw = Draws(small)
        params = (
            draw.normal(entries, width, fan_in=bag),
            draw.normal(bags * width, hidden, fan_in=bags * width),
            draw.normal(hidden, outputs, fan_in=hidden),
        )
        return params, (draw.integers(rows, bags, bag, below=entries), draw.normal(rows, outputs))

    def loss(split: Split, params: Any, batch: Any) -> jax.Array:
        (table, up, down), (ids, wanted) = params, batch
        # The table never travels over `fsdp`. Devices sum their columns for all, and exchange the sums.
        sums = table[all_gather(ids, split.fsdp, 0)].sum(2)
        if split.fsdp:
            sums = jax.lax.all_to_all(sums, split.fsdp, 0, 2, tiled=True)
        x = all_gather(sums, split.tensor, 2).reshape(len(ids), bags * width)
        scores = split.add_parts(jax.nn.relu(x @ split.gather(up, 0)) @ split.gather(down, 0))
        return split.mean(_squared_error(scores, wanted))

    return manual_program(
        loss, init, lambda s: (P(None, s.tensor + s.fsdp), P(s.fsdp, s.tensor), P(s.tensor + s.fsdp))
    )


def rnn(small: bool) -> Program:
    """An LSTM under `scan`, whose last state is read."""
    rows, steps, features, hidden = (128, 16, 64, 256) if small else (1024, 128, 1024, 2048)

    def init() -> tuple[Any, Any]:
        draw = Draws(small)
        params = (
            draw.normal(features, 4, hidden, fan_in=features),
            draw.normal(hidden, 4, hidden, fan_in=hidden),
            draw.normal(hidden, features, fan_in=hidden),
        )
        return params, (draw.normal(rows, steps, features), draw.normal(rows, features))

    def specs(s: Split) -> Any:
        return P(s.fsdp, None, s.tensor), P(s.fsdp, None, s.tensor), P(s.tensor, s.fsdp)

    def loss(split: Split, params: Any, batch: Any) -> jax.Array:
        # Outside the loop, so that weights and their gradients travel once, and not at every step.
        read, recur, out = map(split.gather, params, (0, 0, 1))

        def cell(state: Any, x: jax.Array) -> tuple[Any, None]:
            h, memory = state
            gates = jnp.tensordot(x, read, 1) + jnp.tensordot(all_gather(h, split.tensor, 1), recur, 1)
            keep, write, show, new = jnp.unstack(gates, axis=1)
            memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(write) * jnp.tanh(new)
            return (jax.nn.sigmoid(show) * jnp.tanh(memory), memory), None

        xs, wanted = batch
        zeros = vary(jnp.zeros((len(xs), len(out)), xs.dtype), split.data + split.fsdp + split.tensor)
        (h, _), _ = jax.lax.scan(cell, (zeros, zeros), xs.swapaxes(0, 1))
        return split.mean(_squared_error(split.add_parts(h @ out), wanted))

    return manual_program(loss, init, specs)


def _squared_error(got: jax.Array, wanted: jax.Array) -> jax.Array:
    return jnp.square((got - wanted).astype(jnp.float32))


PROGRAMS: dict[str, Callable[[bool], Program]] = {
    "mlp": mlp,
    "llama-short": llama_short,
    "llama-long": llama_long,
    "convnet": convnet,
    "embeddings": embeddings,
    "rnn": rnn,
}
