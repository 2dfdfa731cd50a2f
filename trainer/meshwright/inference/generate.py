"""Generating tokens one at a time, with the keys and values of earlier ones kept."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.hardware import Platform
from meshwright.hub import fetching
from meshwright.hub.chat_format import ChatFormats
from meshwright.hub.templates import ChatError
from meshwright.inference.load import SavedModel
from meshwright.models.decoder import Decoder, keep_all
from meshwright.ops import Target
from meshwright.sharding import Layout, make_mesh
from meshwright.spec import InputError
from meshwright.spec.model import ModelSpec


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0


def prompt_tokens(saved: SavedModel, prompt: str, system: str | None, raw: bool) -> list[int]:
    tokenizer = saved.tokenizer
    if tokenizer.is_bytes and saved.job is None:
        raise InputError(f"SOURCE: it has no {fetching.TOKENIZER}.")
    if raw or "default" not in tokenizer.templates:
        if system is not None:
            raise InputError("--system: this needs a chat template. Put the text in --prompt.")
        before, after = tokenizer.around
        return [*before, *tokenizer.encode([prompt])[0].tolist()] or after
    messages = [{"role": "system", "content": system}] * (system is not None)
    variables = saved.job.data.chat_template_kwargs if saved.job and saved.job.data else None
    chat_format = ChatFormats(tokenizer, datetime.now()).choose(False, variables)
    try:
        messages, separator = chat_format.separated([*messages, {"role": "user", "content": prompt}])
        text = chat_format.render(messages, None, prompting=True)
    except ChatError as error:
        raise InputError(f"--prompt: {error}") from None
    return tokenizer.encode_pieces(text.split(separator) if separator else [text]).tolist()


def sampling_mesh(spec: ModelSpec) -> Mesh:
    """This host's accelerators. `tensor` comes first, since it moves no weights for each token."""
    devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]
    tensor = math.gcd(len(devices), spec.heads, spec.mlp_width)
    return make_mesh(fsdp=len(devices) // tensor, tensor=tensor, devices=devices)


def generate(model: Decoder, mesh: Mesh, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """In f32. It ends after `max_tokens`, or at a GPT-2's last position."""
    spec, room = model.spec, len(prompt) + sampling.max_tokens - 1
    room = min(room, spec.max_length or room) if spec.family == "gpt2" else room
    if not 0 < len(prompt) <= room:
        raise InputError(
            f"--prompt: it has {len(prompt)} tokens. Use 1 to {max(room, spec.max_length or 1)}."
        )
    if max(prompt) >= spec.vocab_size:
        raise InputError(f"--prompt: it has the token id {max(prompt)}, and the model has {spec.vocab_size}.")
    layout = dataclasses.replace(Layout.of(mesh), splits_batch=False)
    target = Target(layout, cast(Platform, mesh.devices.flat[0].platform), jnp.float32, exact=True)
    shape = (spec.layers, 2, 1, room, spec.kv_heads, spec.head_width)
    sharding = layout.sharding((None, None, None, None, "kv_heads", None), shape)

    @functools.partial(jax.jit, donate_argnums=1, out_shardings=(layout.sharding(), sharding))
    def step(
        model: Decoder, cache: jax.Array, tokens: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        with target.active():
            logits, cache = _extend(model, cache, tokens, start)
        return _choose(logits, jax.random.fold_in(jax.random.key(sampling.seed), start), sampling), cache

    cache, tokens, start = jnp.zeros(shape, jnp.float32, device=sharding), list(prompt), 0
    while start + len(tokens) <= room:
        token, cache = step(model, cache, np.array([tokens], np.int32), np.int32(start))
        start, tokens = start + len(tokens), [int(token)]
        yield tokens[0]


def _extend(
    model: Decoder, cache: jax.Array, tokens: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logits after `tokens`, which begin at `start`, and the cache with them in it."""
    spec, positions = model.spec, start + jnp.arange(tokens.shape[1])
    distance = positions[:, None] - jnp.arange(cache.shape[3])
    visible = (distance >= 0) & (distance < (spec.sliding_window or cache.shape[3]))
    x, context = model.enter(tokens, positions[None], keep_all)

    def apply(carry: tuple[jax.Array, jax.Array], layer: Any) -> tuple[tuple[jax.Array, jax.Array], None]:
        (x, cache), (block, number) = carry, layer

        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            nonlocal cache
            cache = jax.lax.dynamic_update_slice(
                cache, jnp.stack([key, value])[None], (number, 0, 0, start, 0, 0)
            )
            keys, values = cache[number]
            return jax.nn.dot_product_attention(query, keys, values, mask=visible[None, None])

        x = block(x, context, attend, keep_all)
        return (x, cache), None

    (x, cache), _ = jax.lax.scan(apply, (x, cache), (model.layers, jnp.arange(spec.layers)))
    return model.logits(model.leave(x[:, -1:]))[0, 0], cache


def _choose(logits: jax.Array, key: jax.Array, sampling: Sampling) -> jax.Array:
    if not sampling.temperature:
        return logits.argmax()
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        needed = (jnp.cumsum(jax.nn.softmax(ranked)) < sampling.top_p).sum()
        logits = jnp.where(logits >= ranked[needed], logits, -jnp.inf)
    return jax.random.categorical(key, logits)
