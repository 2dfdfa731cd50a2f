import os

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest

import meshwright as mw
from tests.trainer.training.hlo import collectives


def collatz_steps(start):
    def step(carry):
        number, steps = carry
        return jnp.where(number % 2, 3 * number + 1, number // 2), steps + 1

    return jax.lax.while_loop(lambda carry: carry[0] != 1, step, (start, 0))[1]


@pytest.mark.parametrize("size", [1, 8, 13])
def test_any_batch_size_gives_vmaps_result_and_padding_never_loops_for_ever(size):
    starts = np.arange(1, size + 1, dtype="i4")

    np.testing.assert_array_equal(mw.sharded_vmap(collatz_steps)(starts), jax.vmap(collatz_steps)(starts))


def test_each_device_runs_its_own_loop_with_no_collective():
    compiled = jax.jit(mw.sharded_vmap(collatz_steps)).lower(jnp.arange(1, 33)).compile()

    assert " while(" in compiled.as_text()
    assert not collectives(compiled)
    assert compiled.output_shardings.shard_shape((32,)) == (4,)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_axes_functions_keys_and_keywords_work_as_in_vmap(mode):
    def function(pair, settings, key, *, shift):
        value = settings["activation"](pair[0] @ pair[1]) * settings["scale"] + jax.random.normal(key) + shift
        return {"value": value, "constant": 2.0, "shared": pair[1].sum()}

    random = np.random.default_rng(0)
    pair = (random.normal(size=(3, 5, 4)).astype("f4"), random.normal(size=(4, 2)).astype("f4"))
    arguments = (pair, {"activation": jnp.tanh, "scale": 3}, jax.random.split(jax.random.key(0), 5))
    axes = {"in_axes": ((1, None), None, 0), "out_axes": {"value": -1, "constant": 0, "shared": None}}
    mesh = mw.make_mesh(2, 2, mode=mode)

    actual = mw.sharded_vmap(function, **axes, mesh=mesh)(*arguments, shift=jnp.arange(5.0))

    for name, wanted in jax.vmap(function, **axes)(*arguments, shift=jnp.arange(5.0)).items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual[name], wanted, atol=1e-5)


@pytest.mark.parametrize("mode", [None, "auto", "explicit"])
def test_it_works_under_jit_and_grad_and_in_a_mesh_context(mode):
    def total(vmap, scale, xs):
        return vmap(lambda x: jnp.sin(scale * x))(xs).sum()

    xs = np.linspace(0, 1, 11, dtype="f4")
    expected = jax.value_and_grad(total, 1)(jax.vmap, 2.0, xs)

    with jax.set_mesh(mode and mw.make_mesh(2, 4, mode=mode)):
        eager = jax.value_and_grad(total, 1)(mw.sharded_vmap, 2.0, xs)
        compiled = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)(mw.sharded_vmap, 2.0, xs)
        plain = total(mw.sharded_vmap, 2.0, xs)

    np.testing.assert_allclose([*eager, *compiled, plain], [*expected, *expected, expected[0]], rtol=1e-5)


def test_a_second_call_is_not_traced_again():
    traces = []
    mapped = mw.sharded_vmap(lambda x, f: (traces.append(1), f(x))[1], in_axes=(0, None))

    results = [
        mapped(jnp.full(8, x), f)[0] for x, f in [(1.0, jnp.negative), (2.0, jnp.negative), (2.0, jnp.square)]
    ]

    assert (results, len(traces)) == ([-1, -2, 4], 2)


def test_what_would_not_give_vmaps_result_is_refused():
    with pytest.raises(ValueError, match="a Python number has no axis"):
        mw.sharded_vmap(lambda x, k: x * k[0])(jnp.ones(3), [1.0, 2.0, 3.0])
    weights = mw.reshard(np.ones((256, 256), "f4"), mw.make_mesh(mode="explicit"))
    with pytest.raises(ValueError, match="closes over an array on an Explicit mesh"):
        mw.sharded_vmap(lambda x: x @ weights)(np.ones((5, 256), "f4"))


def test_batches_of_different_sizes_are_named():
    with pytest.raises(ValueError, match="argument 0 has 3, argument 1/y has 4"):
        mw.sharded_vmap(lambda x, rest: x)(jnp.ones(3), {"y": jnp.ones(4)})


def test_on_one_cpu_device_it_says_in_one_line_how_to_use_all_cores(monkeypatch):
    devices = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda: devices[:1])
    monkeypatch.setattr(os, "cpu_count", lambda: 12)

    with pytest.warns(UserWarning, match="^[^\n]*with JAX_NUM_CPU_DEVICES=12[^\n]*$"):
        assert mw.sharded_vmap(jnp.negative)(jnp.arange(3)).tolist() == [0, -1, -2]


def solve(k, matrix=np.eye(2, dtype="f4")):  # noqa: B008
    return lineax.linear_solve(lineax.MatrixLinearOperator(k * matrix), jnp.ones(2)).value.sum()


@pytest.mark.parametrize(("mode", "axis_name"), [(None, None), ("explicit", None), ("auto", "items")])
def test_the_gradient_passes_through_a_solver_with_a_custom_derivative(mode, axis_name):
    ks = np.arange(1, 12, dtype="f4")

    with jax.set_mesh(mode and mw.make_mesh(2, 4, mode=mode)):
        gradient = jax.grad(lambda ks: mw.sharded_vmap(solve, axis_name=axis_name)(ks).sum())(ks)

    np.testing.assert_allclose(gradient, -2 / ks**2, rtol=1e-5)


@pytest.mark.slow
def test_a_solver_has_second_derivatives_and_may_close_over_an_array_on_the_mesh():
    ks, mesh = np.arange(1, 4, dtype="f4"), mw.make_mesh(2, 4)
    matrix = mw.reshard(np.eye(2, dtype="f4"), mesh)

    def total(ks, matrix):
        return mw.sharded_vmap(lambda k: solve(k, matrix), mesh=mesh)(ks).sum()

    np.testing.assert_allclose(jax.jit(jax.hessian(total))(ks, matrix), np.diag(4 / ks**3), atol=1e-5)
    by_matrix = jax.jit(jax.grad(total, 1))(ks, matrix)
    np.testing.assert_allclose(by_matrix, np.full((2, 2), -(1 / ks).sum()), rtol=1e-5)


@pytest.mark.slow
def test_the_gradient_passes_through_an_adaptive_ode_solver():
    diffrax = pytest.importorskip("diffrax")

    def decayed(rate):
        term, control = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.PIDController(1e-6, 1e-6)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, stepsize_controller=control).ys[0]

    rates = np.linspace(0.5, 2, 5, dtype="f4")
    gradient = jax.grad(lambda rates: mw.sharded_vmap(decayed)(rates).sum())(rates)

    np.testing.assert_allclose(gradient, -np.exp(-rates), rtol=1e-3)


def test_it_can_be_mapped_again_and_differentiated_forwards():
    xs = np.arange(15, dtype="f4").reshape(3, 5)
    inner = mw.sharded_vmap(lambda x, y: (jax.lax.psum(x, "outer") * x, 2 * y))

    products, _ = jax.vmap(inner, (0, None), axis_name="outer")(xs, xs[0])
    _, doubled = jax.vmap(mw.sharded_vmap(lambda x, y: (x * y, 2 * y)), (0, None), (0, None))(xs, xs[0])

    np.testing.assert_allclose(products, xs.sum(0) * xs)
    np.testing.assert_allclose(doubled, 2 * xs[0])
    np.testing.assert_allclose(jax.jacfwd(mw.sharded_vmap(jnp.square))(xs[1]), np.diag(2 * xs[1]))


@pytest.mark.parametrize("size", [3, 13, 16])
def test_collectives_over_the_axis_name_see_the_whole_batch_and_no_padding(size):
    def function(x):
        return x / jax.lax.psum(x, "items"), jax.lax.axis_index("items"), jax.lax.axis_size("items")

    xs = np.arange(1, size + 1, dtype="f4")
    shares, places, sizes = mw.sharded_vmap(function, axis_name="items")(xs)

    np.testing.assert_allclose(shares, xs / xs.sum(), rtol=1e-6)
    assert (places.tolist(), sizes.tolist()) == (list(range(size)), [size] * size)
    assert size % 8 or shares.sharding.shard_shape((size,)) == (size // 8,)


@pytest.mark.parametrize(("kind", "size"), [("rbg", 16), ("unsafe_rbg", 13), ("threefry2x32", 13)])
def test_every_kind_of_key_gives_vmaps_draws(kind, size):
    def from_seed(seed):
        return jax.random.uniform(jax.random.fold_in(jax.random.key(seed, impl=kind), 1), (3,))

    keys = jax.random.split(jax.random.key(0, impl=kind), size)

    for function, given in ((jax.random.uniform, keys), (from_seed, jnp.arange(size))):
        np.testing.assert_array_equal(mw.sharded_vmap(function)(given), jax.vmap(function)(given))


def test_a_callback_runs_once_for_each_item():
    seen = []

    mw.sharded_vmap(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x))(jnp.arange(8))
    jax.effects_barrier()

    assert sorted(seen) == list(range(8))
