"""The same Llama as a JAX user would write it for speed: fused projections, and one donated `jit`."""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.contestants.protocol import serve


def init(model: dict[str, Any]) -> dict[str, Any]:
    random = np.random.default_rng(0)
    layers, width, mlp, head = (model[key] for key in ("layers", "width", "mlp_width", "head_width"))

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(0, 0.02, shape), jnp.float32)

    blocks = {
        "attention_norm": jnp.ones((layers, width)),
        "qkv": normal(layers, width, (model["heads"] + 2 * model["kv_heads"]) * head),
        "output": normal(layers, model["heads"] * head, width),
        "mlp_norm": jnp.ones((layers, width)),
        "gate_up": normal(layers, width, 2 * mlp),
        "down": normal(layers, mlp, width),
    }
    tables = ["embedding"] if model["tie_embeddings"] else ["embedding", "unembedding"]
    return {
        "blocks": blocks,
        "norm": jnp.ones(width),
        **{t: normal(model["vocab_size"], width) for t in tables},
    }


def mean_loss(model: dict[str, Any], dtype: Any, unroll: bool, weights: Any, tokens: jax.Array) -> jax.Array:
    heads, kv_heads, head = model["heads"], model["kv_heads"], model["head_width"]
    weights = jax.tree.map(lambda x: x.astype(dtype), weights)
    batch, length = tokens[:, :-1].shape
    angles = np.outer(np.arange(length), model["rope_theta"] ** -(np.arange(0, head, 2) / head))[:, None]
    cos, sin = jnp.asarray(np.cos(angles), dtype), jnp.asarray(np.sin(angles), dtype)

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
        return (x * jax.lax.rsqrt(square + model["norm_epsilon"])).astype(dtype) * scale

    def rope(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        qkv = (norm(x, w["attention_norm"]) @ w["qkv"]).reshape(batch, length, -1, head)
        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], 2)
        mixed = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
        x += mixed.reshape(batch, length, -1) @ w["output"]
        gate, up = jnp.split(norm(x, w["mlp_norm"]) @ w["gate_up"], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ w["down"], None

    x, _ = jax.lax.scan(block, weights["embedding"][tokens[:, :-1]], weights["blocks"], unroll=unroll)
    logits = norm(x, weights["norm"]) @ weights.get("unembedding", weights["embedding"]).T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), tokens[:, 1:]).mean()


def main() -> None:
    job, unroll = json.loads(sys.argv[1]), sys.argv[2] == "unroll"
    model, settings = job["model"], job["optimizer"]
    dtype = jnp.bfloat16 if job["training"]["precision"] == "bf16" else jnp.float32
    optimizer = optax.chain(
        optax.clip_by_global_norm(settings["clip_norm"]),
        optax.adamw(
            settings["learning_rate"],
            settings["beta1"],
            settings["beta2"],
            weight_decay=settings["weight_decay"],
        ),
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, moments: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(functools.partial(mean_loss, model, dtype, unroll))(
            weights, tokens
        )
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    weights, random = init(model), np.random.default_rng(1)
    moments = optimizer.init(weights)
    shape = (job["training"]["batch_size"], job["data"]["sequence_length"] + 1)

    def run(steps: int) -> float:
        nonlocal weights, moments
        for _ in range(steps):
            weights, moments, loss = step(
                weights, moments, random.integers(0, model["vocab_size"], shape, "i4")
            )
        return float(loss)

    serve(f"jax {jax.__version__}", sum(x.size for x in jax.tree.leaves(weights)), run)


if __name__ == "__main__":
    main()
