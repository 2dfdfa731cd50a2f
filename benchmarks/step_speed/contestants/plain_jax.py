"""The same model as a JAX user would write it for speed: fused projections, and one donated `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.step_speed.contestants.protocol import Entry


def init(model: dict[str, Any]) -> dict[str, Any]:
    keys, is_gpt2 = iter(jax.random.split(jax.random.key(0), 8)), model["family"] == "gpt2"
    layers, width, mlp, head = (model[key] for key in ("layers", "width", "mlp_width", "head_width"))

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    blocks = {
        "attention_norm": jnp.ones((layers, width)),
        "qkv": normal(layers, width, (model["heads"] + 2 * model["kv_heads"]) * head),
        "output": normal(layers, model["heads"] * head, width),
        "mlp_norm": jnp.ones((layers, width)),
        "up": normal(layers, width, mlp if is_gpt2 else 2 * mlp),
        "down": normal(layers, mlp, width),
    }
    tables = ["embedding"] if model["tie_embeddings"] else ["embedding", "unembedding"]
    weights: dict[str, Any] = {"norm": jnp.ones(width)}
    weights |= {name: normal(model["vocab_size"], width) for name in tables}
    if is_gpt2:
        blocks |= {f"{name}_bias": jnp.zeros((layers, x.shape[-1])) for name, x in blocks.items()}
        weights |= {"norm_bias": jnp.zeros(width), "positions": normal(model["max_length"], width)}
    return weights | {"blocks": blocks}


def mean_loss(entry: Entry, weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
    model, (rows, length) = entry.job["model"], batch["tokens"].shape
    heads, kv_heads, head = model["heads"], model["kv_heads"], model["head_width"]
    is_gpt2, is_bf16 = model["family"] == "gpt2", entry.job["training"]["precision"] == "bf16"
    dtype = jnp.bfloat16 if is_bf16 else jnp.float32
    weights = jax.tree.map(lambda x: x.astype(dtype), weights)
    positions = batch["positions"] if entry.is_packed else np.arange(length)
    angles = positions[..., None, None] * model["rope_theta"] ** -(np.arange(0, head, 2) / head)
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)))
    segments = batch["segment_ids"][:, None]
    attend = functools.partial(
        jax.nn.dot_product_attention,
        mask=segments[..., None] == segments[..., None, :] if entry.is_packed else None,
        is_causal=True,
        implementation="cudnn" if entry.platform == "gpu" and is_bf16 else None,
    )

    def norm(x: jax.Array, w: Any, name: str) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x - x.mean(-1, keepdims=True) if is_gpt2 else x
        x = (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + model["norm_epsilon"])).astype(dtype)
        return x * w[name] + w[f"{name}_bias"] if is_gpt2 else x * w[name]

    def project(x: jax.Array, w: Any, name: str) -> jax.Array:
        return x @ w[name] + w[f"{name}_bias"] if is_gpt2 else x @ w[name]

    def rope(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return x if is_gpt2 else jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def activate(x: jax.Array) -> jax.Array:
        gate, up = jnp.split(x, 2, -1)
        return jax.nn.gelu(x) if is_gpt2 else jax.nn.silu(gate) * up

    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        qkv = project(norm(x, w, "attention_norm"), w, "qkv").reshape(rows, length, -1, head)
        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], 2)
        x += project(attend(rope(q), rope(k), v).reshape(rows, length, -1), w, "output")
        return x + project(activate(project(norm(x, w, "mlp_norm"), w, "up")), w, "down"), None

    x = weights["embedding"][batch["tokens"]]
    x = x + weights["positions"][positions] if is_gpt2 else x
    x, _ = jax.lax.scan(block, x, weights["blocks"], unroll=entry.setting == "unrolled")
    logits = norm(x, weights, "norm") @ weights.get("unembedding", weights["embedding"]).T
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), batch["targets"]
    ).mean()


def main(entry: Entry) -> None:
    settings = entry.job["optimizer"]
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
    def step(weights: Any, moments: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(functools.partial(mean_loss, entry))(weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    weights, batches = init(entry.job["model"]), entry.batches()
    moments = optimizer.init(weights)

    def run(steps: int) -> float:
        nonlocal weights, moments
        for _ in range(steps):
            weights, moments, loss = step(weights, moments, next(batches))
        return float(loss)

    entry.serve(f"jax {jax.__version__}", sum(x.size for x in jax.tree.leaves(weights)), run)


if __name__ == "__main__":
    main(Entry.given())
