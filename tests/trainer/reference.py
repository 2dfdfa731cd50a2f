"""Llama as the papers give it, one document at a time, sharing no code with the product."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np


def attention(query, key, value):
    """Causal, for one document. Arrays are [tokens, heads, width]."""
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = jnp.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1])
    weights = jax.nn.softmax(jnp.where(np.tri(len(query), dtype=bool), scores, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, value)


def spans(segment_ids):
    edges = [0, *(np.flatnonzero(np.diff(segment_ids)) + 1), len(segment_ids)]
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


def mean_loss(model, parameters, batch, z_loss=0.0):
    """Each document is moved to the start of a row of its own, so plain causal attention keeps them apart."""
    length = batch.tokens.shape[1]
    pieces = [(row, span) for row in range(len(batch.tokens)) for span in spans(batch.segment_ids[row])]
    tokens, targets, weights = (
        np.stack([np.pad(field[row, span], (0, length - (span.stop - span.start))) for row, span in pieces])
        for field in (batch.tokens, batch.targets, batch.weights)
    )
    logits = jax.vmap(lambda row: _logits(model, parameters, row))(tokens)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
    return jnp.sum((losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2) * weights) / weights.sum()


def _logits(model, parameters, tokens):
    def norm(x, scale):
        return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + model.norm_epsilon) * scale

    half = model.head_width // 2
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), model.rope_theta ** (-np.arange(half) / half)))

    def rope(x):
        turned = (x[..., :half] + 1j * x[..., half:]) * turn[:, None].astype(np.complex64)
        return jnp.concatenate([turned.real, turned.imag], -1)

    x = parameters["embedding"][tokens]
    for layer in range(model.layers):
        w = {name[len("layers.") :]: array[layer] for name, array in parameters.items() if "layers." in name}
        h = norm(x, w["attention_norm"])
        q, k, v = (jnp.einsum("te,ehd->thd", h, w[f"attention.{name}"]) for name in ("query", "key", "value"))
        x = x + jnp.einsum("thd,hde->te", attention(rope(q), rope(k), v), w["attention.output"])
        h = norm(x, w["mlp_norm"])
        x = x + (jax.nn.silu(h @ w["mlp.gate"]) * (h @ w["mlp.up"])) @ w["mlp.down"]
    return norm(x, parameters["final_norm"]) @ parameters.get("unembedding", parameters["embedding"]).T
