"""`parallelize` through loops, branches and calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import meshwright as mw
from meshwright.planner.compiled.work import count_work
from tests.trainer.planner.programs import (
    abstract,
    assert_close,
    assert_split_and_equal,
    gradient,
    layer,
    normal,
    on_slow_chips,
)

X, W = normal(32, 16), normal(16, 16, seed=1)
LARGE = abstract(8192, 8192)


def power(x, w, trips=5):
    return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1]


@pytest.mark.parametrize("closed_over", [False, True])
def test_five_products_in_a_while_loop_are_split_with_no_collective(closed_over):
    x, w = normal(1024, 1024), normal(1024, 1024, seed=1)
    arguments = () if closed_over else (x, w)
    fast = mw.parallelize((lambda: power(x, w)) if closed_over else power, hardware="v5e")

    result, plan = fast(*arguments), fast.plan(*arguments)

    assert_close(result, x @ w @ w @ w @ w @ w)
    assert [(loop.kind, loop.trips, loop.is_guessed) for loop in plan.loops] == [("while", 5, False)]
    assert [shard.data.shape for shard in result.addressable_shards] == [(128, 1024)] * 8
    work = count_work(fast.lower(*arguments).compile())
    assert work.flops == 5 * 2 * 1024**3 / 8
    assert work.collective_bytes == 0
    assert plan.collectives == ()


def test_a_thousand_trips_pay_for_a_move_that_one_trip_does_not():
    def smooth(x, trips):
        # Sorting needs whole rows, and the loop's running sum needs whole columns.
        x = jnp.sort(x, axis=1)
        x = lax.fori_loop(0, trips, lambda _, x: x - x.mean(axis=0), x)
        return jnp.sort(x, axis=1)

    once, often = (
        mw.parallelize(functools.partial(smooth, trips=trips), hardware="v5e") for trips in (1, 1000)
    )
    x = abstract(2048, 2048)

    # One trip keeps the rows split and sums over them. A thousand turn the array before and after.
    assert [(c.kind, c.count) for c in once.plan(x).collectives] == [("all-reduce", 1)]
    assert [(c.kind, c.count) for c in often.plan(x).collectives] == [("all-to-all", 1)] * 2
    assert set(count_work(once.lower(x).compile()).by_kind) == {"all-reduce"}
    assert set(count_work(often.lower(x).compile()).by_kind) == {"all-to-all"}


def counting(start, goes_on, step):
    return lambda x, w: lax.while_loop(
        lambda s: goes_on(s[0]), lambda s: (step(s[0]), layer(s[1], w)), (start, x)
    )


@pytest.mark.parametrize(
    ("function", "trips"),
    [
        (counting(3, lambda i: i <= 20, lambda i: i + 4), 5),
        (counting(100, lambda i: i > 0, lambda i: i // 2), 7),
        (counting(1.0, lambda t: t < 1000, lambda t: t * 3), 7),
        (counting(0, lambda i: i < 0, lambda i: i + 1), 0),
        (lambda x, w: jax.jit(power)(x, w, 9), 9),
        (lambda x, w: power(x, w, jnp.arange(4).sum()), 6),
    ],
)
def test_a_trip_count_is_read_from_the_code(function, trips):
    (loop,) = on_slow_chips(function).plan(X, W).loops
    assert (loop.trips, loop.is_guessed) == (trips, False)


def test_a_loop_that_depends_on_an_argument_costs_the_default_trips():
    usual, longer = (mw.parallelize(power, hardware="v5e", **x) for x in ({}, {"default_trips": 50}))

    plans = usual.plan(LARGE, LARGE, 2), longer.plan(LARGE, LARGE, 2)

    assert [(plan.loops[0].trips, plan.loops[0].is_guessed) for plan in plans] == [(5, True), (50, True)]
    assert plans[1].seconds == pytest.approx(10 * plans[0].seconds, rel=0.02)
    assert_close(longer(X, W, 2), X @ W @ W)
    assert_close(longer(X, W, 3), X @ W @ W @ W)


def test_a_loop_that_never_ends_is_planned_with_the_default_trips():
    (loop,) = on_slow_chips(counting(0, lambda i: i >= 0, lambda i: i)).plan(X, W).loops
    assert (loop.trips, loop.is_guessed) == (5, True)


def test_nested_loops_multiply():
    def seconds(function):
        return mw.parallelize(function, hardware="v5e").plan(LARGE, LARGE).seconds

    nested = seconds(lambda x, w: lax.fori_loop(0, 3, lambda _, x: power(x, w, 4), x))
    assert nested == pytest.approx(12 * seconds(jnp.matmul), rel=0.02)


def test_a_switch_costs_as_much_as_its_dearest_branch():
    branches = [functools.partial(power, trips=trips) for trips in (2, 30, 10)]
    plan = on_slow_chips(lambda i, x, w: lax.switch(i, branches, x, w)).plan(0, X, W)
    assert plan.seconds == pytest.approx(on_slow_chips(branches[1]).plan(X, W).seconds, rel=0.01)


def scanned(f):
    return lambda x, w: lax.scan(lambda x, scale: (f(x, w * scale), None), x, jnp.array([1.0, 0.5]))[0]


def repeated(f):
    return lambda x, w: lax.fori_loop(0, 2, lambda _, x: f(x, w), x)


def branched(f):
    return lambda x, w: lax.cond(x.sum() < 1e3, f, lambda x, _: x.T.reshape(x.shape), x, w)


def switched(f):
    return lambda x, w: lax.switch((w[0, 0] < 9).astype(int), [layer, f, lambda x, _: x], x, w)


def with_jvp(f):
    """The rules here are not the true derivatives, so a plan that lost one would be caught."""
    custom = jax.custom_jvp(f)
    custom.defjvp(lambda primals, tangents: (f(*primals), 3 * jax.jvp(f, primals, tangents)[1]))
    return custom


def with_vjp(f):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda *x: (f(*x), x), lambda x, slope: jax.vjp(f, *x)[1](-2 * slope))
    return custom


@pytest.mark.parametrize(
    "wrappers",
    [
        (scanned, jax.checkpoint, branched),
        (with_vjp, repeated, jax.jit, with_jvp),
        pytest.param((switched, with_jvp, scanned), marks=pytest.mark.slow),
        pytest.param((jax.jit, jax.checkpoint, repeated, with_vjp, switched), marks=pytest.mark.slow),
        pytest.param((branched, scanned, scanned, with_jvp, jax.checkpoint), marks=pytest.mark.slow),
    ],
    ids=lambda wrappers: "-".join(wrapper.__name__ for wrapper in wrappers),
)
def test_nested_control_flow_gives_jits_gradients_from_inside_and_outside(wrappers):
    function = functools.reduce(lambda f, wrapper: wrapper(f), reversed(wrappers), layer)
    expected, fast = jax.jit(gradient(function))(X, W), on_slow_chips(function)

    assert_close(on_slow_chips(gradient(function))(X, W), expected)
    assert_close(jax.jit(gradient(fast))(X, W), expected)
    plan = fast.plan(X, W)
    assert plan.replicated == ()
    assert plan.seconds < plan.unsplit_seconds / 2


def recurrent(cell):
    return lambda xs, w: lax.scan(lambda h, x: (cell(h + x, w), None), xs[0], xs)[0]


@pytest.mark.parametrize(
    "cell",
    [
        layer,
        jax.checkpoint(layer),
        pytest.param(lambda h, w: layer(layer(h, w), w.T) + w[0], marks=pytest.mark.slow),
        pytest.param(lambda h, w: layer(h, w) * jnp.cos(w).mean(), marks=pytest.mark.slow),
    ],
    ids=["plain", "remat", "several terms", "a term that is not partial"],
)
def test_a_gradient_that_a_loop_adds_up_travels_once(cell):
    function, xs, w = gradient(recurrent(cell)), normal(20, 256, 16), W
    fast = on_slow_chips(function)

    assert_close(fast(xs, w), jax.jit(function)(xs, w))
    # An all-reduce sends 2 x 7/8 of an array. On every trip, the weights alone would be 20 times that.
    once = 2 * 7 / 8 * w.nbytes
    assert once <= count_work(fast.lower(xs, w).compile()).collective_bytes < 5 * once
    assert {c.count for c in fast.plan(xs, w).collectives if c.array == "float32[16, 16]"} == {1}


@pytest.mark.parametrize(("shape", "trips"), [((8,), 0), ((2, 4), 3)])
def test_a_sum_in_a_while_loop_keeps_its_start(shape, trips):
    def total(x, start, trips):
        def step(state):
            i, x, total = state
            return i + 1, jnp.sin(x), total + x.T @ x + 1

        return lax.while_loop(lambda state: state[0] < trips, step, (0, x, start))[2]

    mesh = Mesh(np.array(jax.devices()).reshape(shape), ("a", "b")[: len(shape)])
    plan = assert_split_and_equal(total, normal(512, 16), W, trips, mesh=mesh, default_trips=100)
    assert [(c.kind, c.count) for c in plan.collectives] == [("all-reduce", 1)]


def test_a_sum_that_its_loop_reads_is_whole_on_every_trip():
    def total(x, start):
        return lax.scan(lambda total, x: (total + x.T @ x, total[0]), start, x)

    plan = assert_split_and_equal(total, normal(4, 512, 16), W)
    assert max(c.count for c in plan.collectives) == 4


def test_a_deferred_sum_can_be_differentiated_and_mapped():
    def total(xs, w):
        return lax.scan(lambda total, x: (total + x.T @ layer(x, w), None), w, xs)[0]

    xs, fast = normal(20, 256, 16), on_slow_chips(total)

    assert [(c.kind, c.count) for c in fast.plan(xs, W).collectives] == [("all-reduce", 1)]
    assert_close(jax.jit(gradient(fast))(xs / 4, W), jax.jit(gradient(total))(xs / 4, W))
    both = np.stack([W, -2 * W])
    assert_close(jax.vmap(fast, (None, 0))(xs, both), jax.jit(jax.vmap(total, (None, 0)))(xs, both))
