"""Tasks as users write them."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import meshwright as mw
from tests.trainer.sharding.trees import mixed_tree


def points(rows):
    x = np.sin(rows[:, None] * np.arange(1, 9))
    return {"x": x, "y": x[:, 0] * x[:, 1]}


def squared_error(predicted, batch):
    return jnp.sum((predicted - batch["y"]) ** 2), len(predicted)


class Normed(linen.Module):
    axis_name: tuple[str, ...] | None = None

    @linen.compact
    def __call__(self, x):
        init = linen.with_partitioning(linen.initializers.lecun_normal(), ("fsdp", "tensor"))
        x = linen.BatchNorm(use_running_average=False, momentum=0.5, axis_name=self.axis_name)(
            linen.Dense(16, False, kernel_init=init)(x)
        )
        return linen.Dense(1, name="head")(jnp.tanh(x))[:, 0]


def linen_task(axis_name=None):
    """With batch norm, and a head that is given and frozen."""

    def loss(variables, batch, keys):
        predicted, changed = Normed(axis_name and tuple(axis_name)).apply(
            variables, batch["x"], mutable="batch_stats"
        )
        return mw.Loss(*squared_error(predicted, batch), model=variables | changed)

    return mw.Task(
        init=lambda key: Normed().init(key, jnp.ones((1, 8))),
        loss=loss,
        batch=points,
        rows=50,
        weights=lambda: {"params.head.kernel": np.full((16, 1), 0.25)},
        trainable=lambda path: "head/kernel" not in path,
    )


def plain_task(**changes):
    """A two-layer net with noise for each row, in plain JAX."""

    def init(key):
        return {"up": jax.random.normal(key, (8, 16)) / 3, "down": jnp.linspace(-1, 1, 16), "act": jnp.tanh}

    def loss(model, batch, keys):
        hidden = model["act"](batch["x"] @ model["up"] + 0.1 * jax.vmap(jax.random.normal)(keys)[:, None])
        return mw.Loss(*squared_error((hidden * model["down"]).sum(axis=1), batch), {"y": batch["y"].sum()})

    return mw.Task(
        **{"init": init, "loss": loss, "batch": points, "eval_batch": points, "eval_rows": 19, **changes}
    )


def split_task():
    return plain_task(rules={"up": ("fsdp", "tensor"), "down": ("tensor",)})


def tensor_split_task():
    return plain_task(rules={"up": (None, "tensor"), "down": ("tensor",)})


def collective_task():
    def loss(model, batch, keys):
        assert model["up"].shape == (8, 16 // jax.lax.axis_size("tensor"))
        hidden = jnp.tanh(batch["x"] @ model["up"] + 0.1 * jax.vmap(jax.random.normal)(keys)[:, None])
        predicted = jax.lax.psum(hidden @ model["down"], "tensor")
        return mw.Loss(*squared_error(predicted, batch), {"y": batch["y"].sum()})

    return dataclasses.replace(split_task(), loss=loss, own_collectives=True)


def operations_task():
    def init(key):
        plain = plain_task().init(key)
        return mw.Weight(plain["up"], axes=("embed", "mlp")), mw.Weight(plain["down"], axes=("mlp",))

    def loss(model, batch, keys):
        hidden = jnp.tanh(
            mw.contract(batch["x"], model[0]) + 0.1 * jax.vmap(jax.random.normal)(keys)[:, None]
        )
        return mw.Loss(*squared_error(mw.contract(hidden, model[1]), batch), {"y": batch["y"].sum()})

    return plain_task(init=init, loss=loss)


def ambiguous_task():
    """Both sides of a sum are split over `tensor`, and nothing says how the result should lie."""
    return dataclasses.replace(
        tensor_split_task(),
        loss=lambda model, batch, keys: squared_error(batch["x"] @ model["up"] @ model["down"], batch),
    )


def mixed_task():
    """Only `w` is trained. All else must come out of a checkpoint as it went in."""
    return mw.Task(
        init=lambda key: {"w": jnp.ones(8), "rest": mixed_tree()},
        loss=lambda model, batch, keys: squared_error(batch["x"] @ model["w"], batch),
        batch=points,
        trainable=lambda path: path == "w",
        optimizer=optax.MultiSteps(optax.sgd(0.1, 0.9), 2),
    )


class Bigram(nnx.Module):
    def __init__(self, key):
        self.embed = nnx.Embed(256, 8, rngs=nnx.Rngs(key))
        self.unembed = self.embed
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(1))


def text_task():
    """It reads the job's `data`, and has tied weights and a random stream of its own."""

    def loss(model, batch, keys):
        logits = model.unembed.attend(model.dropout(model.embed(batch.tokens)))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.sum(losses * batch.weights), batch.weights.sum()

    return mw.Task(init=Bigram, loss=loss)


def equinox_state_task():
    def loss(pair, batch, keys):
        normed, state = jax.vmap(pair[0], (0, None), (0, None), axis_name="rows")(batch["x"] + 5, pair[1])
        return mw.Loss(*squared_error(normed[:, 0], batch), model=(pair[0], state))

    return plain_task(
        init=lambda key: eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "rows", mode="batch"), loss=loss
    )


def straying_task(how):
    def loss(model, batch, keys):
        hidden = mw.contract(batch["x"], model["w"]) if how == "loss" else batch["x"]
        return mw.Loss(
            (hidden**2).sum(),
            1,
            model=model | {"seen": model["seen"] + (batch["x"] > 0).sum() * (how == "state")},
        )

    def init(key):
        return {"w": mw.Weight(jax.random.normal(key, (8, 16)), axes=("embed", "mlp")), "seen": jnp.int32(0)}

    return mw.Task(init=init, loss=loss, batch=points)


def faulty_task(fault):
    faults = {
        "mean": {"loss": lambda model, batch, keys: jnp.mean(model["up"])},
        "unsummed": {"loss": lambda model, batch, keys: (batch["y"], 1)},
        "batch": {"batch": lambda rows: {"x": np.zeros((3, 8))}},
        "unknown weight": {"weights": lambda: {"upp": np.zeros((8, 16))}},
        "misshapen weight": {"weights": lambda: {"up": np.zeros((16, 8))}},
        "frozen": {"trainable": lambda path: False},
        "ragged": {"batch": lambda rows: points(rows) | {"ids": np.zeros((len(rows), 1 + rows.max()))}},
        "state": {"loss": lambda model, batch, keys: mw.Loss(1.0, 1, model=model | {"up": model["up"] + 1})},
        "optimizer": {"optimizer": "adam"},
        "no batch": {"batch": None, "eval_batch": None, "eval_rows": None},
    }
    return plain_task(**faults[fault])


def deep_task(width=32, layers=12, tokens=16, form="unrolled"):
    """Residual blocks with dropout, whose activations far outweigh their weights."""

    def init(key):
        up, down = jax.random.normal(key, (2, layers, width, 4 * width)) / width
        return (up, down.mT) if form == "scanned" else list(zip(up, down.mT, strict=True))

    def block(x, weights, keys):
        is_kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, x.shape[1:]))(keys)
        return x + is_kept * (jax.nn.gelu(x @ weights[0]) @ weights[1])

    def loss(model, batch, keys):
        x = batch["x"][:, :1, None] * jnp.linspace(-1, 1, tokens * width).reshape(tokens, width)
        if form == "scanned":
            x = jax.lax.scan(lambda x, weights: (block(x, weights, keys), None), x, model)[0]
        else:
            for weights in model:
                x = block(x, weights, keys)
        return squared_error(jnp.tanh(x[:, 0]).mean(axis=1) + jnp.tanh(x).mean(axis=(1, 2)), batch)

    return mw.Task(init=init, loss=jax.jit(loss) if form == "jitted" else loss, batch=points)


@jax.jit
def jitted_attention(x):
    return mw.attend(x, x, x, jnp.zeros(x.shape[:2], jnp.int32))


def attention_task():
    def loss(w, batch, keys):
        return squared_error(jitted_attention(batch["x"][:, :, None, None] * w)[:, -1].sum((1, 2)), batch)

    return mw.Task(init=lambda key: jax.random.normal(key, (2, 4)), loss=loss, batch=points)


def one_mesh_task():
    """It is written for two `tensor` shards, and fails on any other number."""

    def loss(model, batch, keys):
        return squared_error(jax.lax.psum(batch["x"] @ model["up"].reshape(8, 8), "tensor")[:, 0], batch)

    return dataclasses.replace(tensor_split_task(), loss=loss, own_collectives=True)
