"""An Equinox model with dropout and an optimizer of its own, which learns which spiral a point lies on."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshwright as mw

ARMS = 3


class Classifier(eqx.Module):
    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, width: int, key: jax.Array) -> None:
        body, head = jax.random.split(key)
        self.body = eqx.nn.MLP(2, width, width, 1, jax.nn.gelu, jax.nn.gelu, key=body)
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(width, ARMS, key=head)

    def __call__(self, point: jax.Array, key: jax.Array) -> jax.Array:
        return self.head(self.dropout(self.body(point), key=key))


def spirals(rows: np.ndarray) -> dict[str, np.ndarray]:
    arm, radius = rows % ARMS, 0.5 + 3 * (rows * 0.6180339887 % 1)
    angle = radius + 2 * np.pi * arm / ARMS
    return {"point": np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), "arm": arm}


def loss(model: Classifier, batch: dict[str, jax.Array], keys: jax.Array) -> mw.Loss:
    logits = jax.vmap(model)(batch["point"], keys)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["arm"])
    return mw.Loss(losses.sum(), len(losses), {"accuracy": jnp.sum(logits.argmax(axis=1) == batch["arm"])})


def build(width: int = 128) -> mw.Task:
    return mw.Task(
        init=lambda key: Classifier(width, key),
        loss=loss,
        batch=spirals,
        rows=3000,
        eval_loss=lambda model, batch, keys: loss(eqx.nn.inference_mode(model), batch, keys),
        eval_batch=lambda rows: spirals(3000 + rows),
        eval_rows=250,
        optimizer=optax.adafactor,
    )
