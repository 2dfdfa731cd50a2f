"""In manual mode, state and random draws are those of one device, or the job fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import meshwright as mw
from meshwright.spec import InputError
from tests.trainer.tasks.stepping import one_step, program_of

MANUAL, ROWS = {"parallelism.mode": "manual"}, ("data", "fsdp")


def counting(rows):
    return rows.astype("f4")[:, None] + np.zeros(4, "f4")


def stateful(start, update):
    def loss(model, x, keys):
        return mw.Loss((x @ model["w"]).sum(), len(x), model=model | {"state": update(model["state"], x)})

    return mw.Task(
        init=lambda key: {"w": jnp.ones(4), "state": start()},
        loss=loss,
        batch=counting,
        trainable=lambda path: path == "w",
    )


def carried(state, x):
    """The rows reach the state only on a later trip."""
    return jax.lax.scan(lambda pair, row: ((pair[1], row.sum()), None), (state, 0.0), x)[0][0]


KINDS = {
    "float": (lambda: jnp.float32(0), lambda state, x: state + x.sum()),
    "complex": (lambda: jnp.complex64(0), lambda state, x: state + 1j * x.sum()),
    "integer": (lambda: jnp.int32(0), lambda state, x: state + x.sum().astype("i4")),
    "bool": (lambda: jnp.bool(False), lambda state, x: state | (x.sum() > 0)),
    "key": (lambda: jax.random.key(0), lambda state, x: jax.random.fold_in(state, x.sum().astype("i4"))),
}
OWN_ROWS = KINDS | {
    "same on every device": (lambda: jnp.int32(0), lambda state, x: state + (x >= 0).sum()),
    "one axis of two": (lambda: jnp.float32(0), lambda state, x: state + jax.lax.psum(x.sum(), "data")),
    "scan": (lambda: jnp.float32(0), carried),
    "branch": (lambda: jnp.float32(0), lambda s, x: jax.lax.cond(x.sum() > 9, lambda: s + 1, lambda: s)),
    "loop": (
        lambda: jnp.float32(0),
        lambda s, x: jax.lax.while_loop(lambda s: s < x.sum(), lambda s: s + 1, s),
    ),
}


@pytest.mark.parametrize("kind", OWN_ROWS)
def test_state_from_a_devices_own_rows_is_refused_before_any_step(kind):
    with pytest.raises(InputError, match=r"each would make parameters\.state from its own rows"):
        program_of(stateful(*OWN_ROWS[kind]), MANUAL, data=2, fsdp=2).trace_step()


@pytest.mark.parametrize("kind", KINDS)
def test_state_of_any_type_is_one_devices_after_a_psum_and_is_caught_where_it_differs(kind):
    start, update = KINDS[kind]

    def summed(state, x):
        return update(state, jax.lax.psum(x.sum(), ROWS))

    agreeing = one_step(stateful(start, summed), MANUAL, fsdp=2, tensor=2)
    straying = one_step(
        stateful(start, lambda s, x: update(s, jax.lax.axis_index("tensor"))), MANUAL, tensor=2
    )

    assert agreeing.state["parameters.state"] == update(start(), counting(np.arange(8)))
    assert not agreeing.outcome.disagreements
    assert straying.outcome.disagreements


def drawing(noisy, **changes):
    def loss(model, x, keys):
        return jnp.sum((noisy(model, x) @ model["w"][...]) ** 2), len(x)

    def init(key):
        return {"w": nnx.Param(jnp.ones(4)), "drop": nnx.Dropout(0.5, rngs=nnx.Rngs(1))}

    return mw.Task(init=init, loss=loss, batch=counting, **changes)


def by_row(model, x):
    return x + jax.vmap(jax.random.normal)(jax.random.split(model["drop"].rngs(), len(x)))[:, None]


def in_turn(model, x):
    def add(key, row):
        return jax.random.fold_in(key, 1), row + jax.random.normal(key)

    return jax.lax.scan(add, model["drop"].rngs(), x)[1]


@pytest.mark.parametrize("noisy", [lambda model, x: model["drop"](x), by_row, in_turn])
@pytest.mark.parametrize("devices", [2, 8])
def test_a_models_own_stream_may_not_draw_for_each_row(noisy, devices):
    with pytest.raises(InputError, match="a random stream of the model's own"):
        program_of(drawing(noisy), MANUAL, fsdp=devices).trace_step()


def test_a_models_own_stream_may_draw_for_all_rows_alike():
    task = drawing(lambda model, x: x + jax.random.normal(model["drop"].rngs(), (4,)))

    split, whole = one_step(task, MANUAL, repeats=2, fsdp=2).outcome, one_step(task, repeats=2).outcome

    assert not split.disagreements
    np.testing.assert_allclose(
        [split.loss, split.gradient_norm], [whole.loss, whole.gradient_norm], rtol=1e-5
    )


def test_an_evaluation_loss_that_differs_along_tensor_fails_the_job():
    def eval_loss(model, x, keys):
        return x.sum() * jax.lax.axis_index("tensor"), len(x)

    with pytest.raises(InputError, match="devices that should agree do not"):
        one_step(
            drawing(lambda _, x: x, eval_loss=eval_loss, eval_batch=counting, eval_rows=3), MANUAL, tensor=2
        )


@pytest.mark.parametrize("kind", ["plain", "ours"])
def test_collectives_count_each_row_once_in_an_evaluation_batch_that_the_mesh_does_not_divide(kind):
    random = np.random.default_rng(0)
    rows, matrix = (random.normal(size=shape).astype("f4") / 2 for shape in [(8, 4), (4, 4)])

    def init(key):
        return {"w": mw.Weight(jnp.asarray(matrix), axes=("embed", "head")) if kind == "ours" else matrix * 1}

    def loss(model, x, keys):
        hidden = mw.contract(x, model["w"]) if kind == "ours" else x @ model["w"]
        scores = hidden @ jax.lax.all_gather(hidden, ROWS, tiled=True).T
        return jax.nn.logsumexp(scores, 1).sum() + jax.lax.psum(x.sum(), ROWS) * len(x), len(x)

    def expected(x):
        return np.log(np.exp(x @ matrix @ (x @ matrix).T).sum(1)).mean() + x.sum()

    task = mw.Task(init=init, loss=loss, batch=rows.__getitem__, eval_batch=rows.__getitem__, eval_rows=3)
    result = one_step(task, MANUAL, data=2, fsdp=2, tensor=2)

    np.testing.assert_allclose(
        [result.outcome.loss, result.evaluation["eval_loss"]], [expected(rows), expected(rows[:3])], rtol=1e-5
    )


@pytest.mark.parametrize("rows", [len, lambda x: jnp.ones(len(x)).sum()], ids=["number", "array"])
def test_state_that_counts_a_devices_rows_is_refused(rows):
    task = stateful(lambda: jnp.float32(0), lambda state, x: state + rows(x))

    with pytest.raises(InputError, match=r"parameters\.state .* number of rows"):
        program_of(task, MANUAL, data=2, fsdp=2).trace_step()


@pytest.mark.parametrize(
    "rows",
    [lambda x: jax.lax.psum(len(x), ROWS), lambda x: jax.lax.psum(jnp.ones(len(x)).sum(), ROWS), lambda x: 8],
    ids=["number", "array", "constant"],
)
def test_state_that_counts_all_rows_is_that_of_one_device(rows):
    task = stateful(lambda: jnp.float32(0), lambda state, x: state + rows(x))

    assert one_step(task, MANUAL, data=2, fsdp=2).state["parameters.state"] == 8


def calling_back(total):
    def loss(w, x, keys):
        return total(jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ w), len(x)

    return mw.Task(init=lambda key: jnp.ones(4), loss=loss, batch=counting, eval_batch=counting, eval_rows=3)


def test_a_loss_may_call_back_in_an_evaluation_batch_that_the_mesh_does_not_divide():
    result = one_step(calling_back(jnp.sum), MANUAL, fsdp=2)

    assert result.evaluation["eval_loss"] == pytest.approx(4 * (0 + 1 + 4) / 3)


def test_a_callback_beside_a_collective_over_such_a_batch_is_refused_with_advice():
    program = program_of(calling_back(lambda y: jax.lax.psum(y.sum(), ROWS)), MANUAL, fsdp=2)

    with pytest.raises(InputError, match=r"Task\.eval_rows: .* multiple of 2"):
        program.trace_evaluation(3)


def with_our_operations(total):
    def init(key):
        axes = {"up": ("embed", "mlp"), "down": ("mlp", "embed")}
        return {name: mw.Weight(jnp.eye(4), axes=its) for name, its in axes.items()}

    def loss(model, x, keys):
        return total(mw.contract(mw.contract(x, model["up"]), model["down"]).sum(), x), len(x)

    return mw.Task(init=init, loss=loss, batch=counting, eval_batch=counting, eval_rows=3)


def test_a_psum_of_the_number_of_rows_counts_each_row_of_such_a_batch_once():
    task = with_our_operations(lambda total, x: total / jax.lax.psum(len(x), ROWS))

    assert one_step(task, MANUAL, fsdp=2).evaluation["eval_loss"] == pytest.approx(4 * (0 + 1 + 2) / 3 / 3)


def test_our_operations_alone_keep_the_weights_split_in_such_a_batch():
    program = program_of(with_our_operations(lambda total, x: total), MANUAL, fsdp=2, tensor=2)

    assert "copies" not in str(program.trace_evaluation(3).jaxpr)
