"""One small net, with the turns that ordinary tasks take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import meshwright as mw

calls = []


def net(turn="", width=16, tokens=4, rules=None):
    def init(key):
        return list(jax.random.normal(key, (3, width, width)) / width**0.5)

    def batch(rows):
        return np.sin(
            rows[:, None, None] * 1.7 + np.arange(tokens)[:, None] + np.arange(width) * 0.37, dtype="f4"
        )

    def loss(weights, x, keys):
        if turn == "two views":
            x = jnp.concatenate([x, -x])
        elif turn == "noise":
            x = jax.vmap(lambda key: jax.random.normal(key, (tokens, width)))(keys)
        scale = 1 + x[:, :1, :1] ** 2
        for weight in weights:
            x = jnp.tanh(x @ weight)
        if turn == "closure":
            scaled = jax.custom_vjp(lambda x: x)
            scaled.defvjp(lambda x: (x, None), lambda _, slope: (slope * scale,))
            x = scaled(x)
        elif turn == "callback":
            jax.debug.callback(calls.append, x.sum())
        elif turn == "switch":
            branches = [lambda x, shift=shift: jnp.tanh(x @ weights[0] + shift) for shift in range(8)]
            x = jax.lax.switch(jnp.int32(scale.max()), branches, x)
        elif turn == "recurrent":
            x = jax.lax.scan(lambda h, x: (jnp.tanh(h @ weights[0] + x), None), x[:, 0], x.swapaxes(0, 1))[0]
        elif turn == "contrast":
            scores = x.mean(1) @ x.mean(1).T
            return (jax.nn.logsumexp(scores, 1) - jnp.diag(scores)).sum(), len(x)
        return jnp.sum(x**2), len(x)

    return mw.Task(init=init, loss=loss, batch=batch, eval_batch=batch, eval_rows=6, rules=rules)


def averaged_net(is_updated, **arguments):
    """It has an untrained average of its first weight, which the loss may leave as it is."""
    plain = net(**arguments)

    def loss(model, x, keys):
        average = 0.9 * model["average"] + 0.1 * model["net"][0] if is_updated else model["average"]
        return mw.Loss(*plain.loss(model["net"], x, keys), model=model | {"average": average})

    return dataclasses.replace(
        plain,
        init=lambda key: {"net": plain.init(key), "average": plain.init(key)[0]},
        loss=loss,
        trainable=lambda path: path != "average",
    )
