"""`parallelize` as its caller meets it: arguments, meshes, limits and the report."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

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

X, W = normal(64, 16), normal(16, 16, seed=1)
Y = np.tanh(X @ W)


def test_pytrees_keywords_numbers_and_static_arguments_pass_through():
    def function(tree, *, scale, how):
        return {"y": how(tree["x"] @ tree["w"][0]) * scale, "none": None, "same": tree["x"], "one": 1.0}

    fast = on_slow_chips(function)

    for scale, how, reference in ((2.0, jnp.tanh, np.tanh), (3.0, jnp.sin, np.sin)):
        got = fast({"x": X, "w": [W]}, scale=scale, how=how)
        assert_close(got, {"y": reference(X @ W) * scale, "none": None, "same": X, "one": np.float32(1)})


def test_a_function_is_traced_once_for_each_shape():
    shapes = []
    fast = on_slow_chips(lambda x, w: shapes.append(x.shape) or layer(x, w))

    fast(fast(X, W), jnp.asarray(W))
    fast.plan(abstract(64, 16), abstract(16, 16))
    assert_close(fast(X[:8], W), Y[:8])

    assert shapes == [(64, 16), (8, 16)]


def test_random_numbers_do_not_depend_on_the_layout():
    def noisy(key, x):
        key, own = jax.random.split(key)
        return jax.random.key_data(key), x * jax.random.normal(own, x.shape)

    assert_split_and_equal(noisy, jax.random.key(3), X)


def test_a_step_returns_its_state_lying_as_it_takes_it():
    def step(w, x):
        return w - 0.1 * gradient(layer)(x, w)[1]

    plan = assert_split_and_equal(step, normal(16, 512), normal(4, 16))
    assert plan.layouts["result"] == plan.layouts["argument 0"] == P(None, "x")


def test_a_closed_over_array_is_split_and_is_no_part_of_the_program():
    w = normal(16, 512)
    fast = on_slow_chips(lambda x: x @ w)

    assert_close(fast(X[:1]), X[:1] @ w)
    assert fast.plan(X[:1]).layouts["constant 0"] == P(None, "x")
    assert len(fast.lower(X[:1]).as_text()) < w.nbytes / 4


def test_a_function_may_close_over_its_callers_tracers():
    def outer(x, w):
        return on_slow_chips(lambda x: layer(x, w))(x)

    assert_close(jax.jit(gradient(outer))(X, W), jax.jit(gradient(layer))(X, W))


def test_arrays_may_come_from_any_device():
    x, w = jax.device_put(X, jax.devices()[3]), jax.device_put(W, jax.devices()[3])
    fast = on_slow_chips(layer)

    assert_close(fast(x, w), Y)
    assert_close(gradient(fast)(x, w), gradient(layer)(X, W))


def test_it_can_be_mapped_over_any_number_of_inputs():
    assert_close(jax.vmap(on_slow_chips(layer), (0, None))(np.stack([X, -X, X]), W), np.stack([Y, -Y, Y]))


@pytest.mark.parametrize("dtype", [bool, jnp.int32, jnp.bfloat16, jnp.complex64])
def test_partial_sums_of_any_type_are_scattered(dtype):
    x = jnp.asarray(np.random.default_rng(0).random((2048, 16)) < 0.03, dtype)
    fast = on_slow_chips(lambda x: x.T @ x)

    np.testing.assert_array_equal(fast(x), x.T @ x, strict=True)
    assert [c.kind for c in fast.plan(x).collectives] == ["reduce-scatter"]


@pytest.mark.parametrize(("rows", "groups"), [(8, 2), (1, 16)], ids=["by rows", "by groups"])
def test_a_grouped_convolution_and_its_gradients_equal_jits(rows, groups):
    def convolve(x, kernel):
        names = ("NHC", "HIO", "NHC")
        y = jax.lax.conv_general_dilated(x, kernel, [1], "SAME", None, None, names, groups)
        return y.cumsum(0)  # This needs whole rows, so the result has to move.

    assert_split_and_equal(gradient(convolve), normal(rows, 1, 16), normal(1, 16 // groups, 16, seed=1))


def test_a_functions_own_constraints_and_plans_give_way():
    columns, inner = NamedSharding(mw.make_mesh(), P(None, "fsdp")), on_slow_chips(layer)

    def function(x, w):
        return inner(jax.lax.with_sharding_constraint(x, columns), w)

    assert assert_split_and_equal(function, X, W).collectives == ()


def test_an_unknown_primitive_runs_whole_and_is_reported():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    mlir.register_lowering(mystery, mlir.lower_fun(lambda x: x[::-1], multiple_results=False))

    plan = assert_split_and_equal(lambda x, w: layer(mystery.bind(layer(x, w)), w), X, W)

    assert [text.split(":")[0] for text in plan.replicated] == ["mystery at test_parallelize.py"]
    assert "Not known, so run whole on every device:\n  mystery at" in str(plan)


def test_linear_algebra_callbacks_references_and_shard_map_give_jits_results():
    mesh = mw.make_mesh()

    def function(x, w):
        y = layer(x, w)
        solved = jnp.linalg.solve(y.T @ y + jnp.eye(16), w)
        doubled = jax.pure_callback(lambda y: 2 * y, abstract(*y.shape), y)
        place = jax.new_ref(y)
        place[0] += 1
        sums = jax.shard_map(lambda y: y.cumsum(0), mesh=mesh, in_specs=P("fsdp"), out_specs=P("fsdp"))(y)
        return solved, doubled, place[...], sums, jnp.fft.fft(y).real

    assert_split_and_equal(function, X, W)


def test_where_nothing_gains_it_says_so_and_uses_one_device():
    fast = mw.parallelize(layer, hardware="v5e")

    result, plan = fast(X, W), fast.plan(X, W)

    assert_close(result, Y)
    assert len(result.devices()) == 1
    assert not plan.is_split
    assert str(plan).startswith("Time: under 1 us on v5e. Nothing gains from splitting")


@pytest.mark.parametrize("shape", [(), (0, 8), (7, 3)])
def test_arrays_that_cannot_be_split_stay_whole(shape):
    x, fast = np.ones(shape, np.float32), on_slow_chips(lambda x: x + 1)
    np.testing.assert_array_equal(fast(x), x + 1)
    assert not fast.plan(x).is_split


def test_with_no_hardware_it_plans_for_the_devices_at_hand():
    fast = mw.parallelize(layer, devices=jax.devices()[2:6])

    result = fast(X, W)

    assert_close(result, Y)
    assert result.devices() <= set(jax.devices()[2:6])
    assert fast.plan(X, W).hardware == "cpu"


def layers(x, weights):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]


def test_a_memory_limit_splits_weights_that_speed_would_leave_whole():
    arguments, limit = (normal(256, 32), normal(32, 32, 32)), 64 * 1024
    free, limited = on_slow_chips(layers), on_slow_chips(layers, memory_limit=limit)

    def held(fast):
        sizes = fast.lower(*arguments).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    assert not any(free.plan(*arguments).layouts["argument 1"])
    assert any(limited.plan(*arguments).layouts["argument 1"])
    assert limited.plan(*arguments).peak_bytes <= limit < free.plan(*arguments).peak_bytes
    assert held(limited) <= limit < held(free)
    assert_close(limited(*arguments), free(*arguments))


def test_a_limit_that_nothing_meets_is_refused_with_the_least_that_would_do():
    fast = on_slow_chips(jnp.sin, memory_limit=1000)

    # An eighth of the argument and of the result.
    message = "memory_limit: no layout fits in 1000 B a device. The smallest takes 1.00 KiB."
    with pytest.raises(ValueError, match=re.escape(message)):
        fast(X)
    assert not fast.plan(X).fits
    assert "It does not fit." in str(fast.plan(X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_given_mesh_is_used_with_its_names_and_types(kind):
    mesh = jax.make_mesh((2, 4), ("rows", "columns"), axis_types=(kind, kind))
    fast, x = on_slow_chips(layer, mesh=mesh), jax.device_put(X, NamedSharding(mesh, P(None, "columns")))

    result = fast(x, W)

    assert_close(result, Y)
    assert result.sharding.mesh == mesh
    assert result.sharding.spec[0] == ("rows", "columns")
    assert fast.plan(x, W).mesh == {"rows": 2, "columns": 4}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_given", [True, False])
def test_it_works_inside_the_callers_mesh_and_transformations(kind, is_given):
    mesh = jax.make_mesh((2, 4), ("rows", "columns"), axis_types=(kind, kind))
    fast = on_slow_chips(layer, mesh=mesh if is_given else None)
    x, expected = jax.device_put(X, NamedSharding(mesh, P("rows"))), gradient(layer)(X, W)

    with jax.set_mesh(mesh):
        assert_close(fast(x, W) + jnp.ones(16), Y + 1)
        assert_close(jax.jit(lambda x, w: fast(x, w) + jnp.ones(16))(x, W), Y + 1)
        assert_close(jax.jit(gradient(fast))(x, W), expected)
        assert_close(gradient(fast)(x, W), expected)
    assert_close(jax.jit(fast)(x, W), Y)


def test_a_print_in_a_loop_appears_once_a_trip_and_leaves_the_count_readable(capsys):
    def function(x, w):
        def step(state):
            jax.debug.print("trip {}", state[0])
            return state[0] + 1, layer(state[1], w)

        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    fast = on_slow_chips(function)
    assert_close(fast(X, W), np.tanh(Y @ W))
    jax.effects_barrier()

    assert sorted(capsys.readouterr().out.splitlines()) == ["trip 0", "trip 1"]
    assert fast.plan(X, W).is_split
    assert [(loop.trips, loop.is_guessed) for loop in fast.plan(X, W).loops] == [(2, False)]


@pytest.mark.parametrize("has_mesh", [False, True])
def test_ordered_effects_keep_a_function_on_one_device_and_the_report_says_why(has_mesh):
    seen = []

    def function(x, w):
        for index in range(3):
            io_callback(lambda index: seen.append(int(index)), None, index, ordered=True)
        return layer(x, w)

    fast = on_slow_chips(function, mesh=mw.make_mesh() if has_mesh else None)
    assert_close(fast(X, W), Y)
    jax.effects_barrier()

    assert seen == [0, 1, 2]
    assert "ordered" in str(fast.plan(X, W))


def test_the_report_gives_layouts_loops_and_each_collective_with_its_bytes_and_count():
    def function(x, w):
        x = jax.lax.fori_loop(0, 1, lambda _, x: layer(x, w), x)
        return jax.lax.fori_loop(0, 1200, lambda _, x: layer(x - x.max(axis=0), w), x)

    fast, arguments = mw.parallelize(function, hardware="v5e"), (abstract(2**22, 16), abstract(16, 16))
    plan = fast.plan(*arguments)
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]

    assert re.fullmatch(r"Time: [\d.]+ ms on v5e\. Split over x 8, against [\d.]+ m?s unsplit\.", lines[0])
    assert re.fullmatch(r"Memory: [\d.]+ MiB of 15\.75 GiB a device\.", lines[1])
    assert [line.partition(" test_parallelize.py:")[0] for line in lines[2:]] == [
        "Layouts:",
        "argument 0 x, -",
        "argument 1 whole",
        "result x, -",
        "Loops:",
        "scan 1 trip",
        "scan 1,200 trips",
        "Collectives:",
        "all-reduce x float32[16] 112 B x 1,200",  # 2 x 7/8 of 64 bytes.
    ]
    assert count_work(fast.lower(*arguments).compile()).collective_bytes == plan.collective_bytes == 134_400


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn: expected a function, got int"),
        ({"mesh": (2, 4)}, TypeError, "mesh: expected a jax.sharding.Mesh, got tuple"),
        ({"memory_limit": "16GB"}, ValueError, "memory_limit: '16GB' is not a number of bytes"),
        ({"memory_limit": 0.8}, ValueError, "memory_limit: 0.8 is not a number of bytes"),
        ({"memory_limit": float("nan")}, ValueError, "memory_limit: nan is not a number of bytes"),
        ({"hardware": "v9"}, ValueError, "hardware: 'v9' is not known. Use .*v5e"),
        ({"hardware": 5}, TypeError, "hardware: expected a chip's name or file, got int"),
        ({"default_trips": 0}, ValueError, "default_trips: 0 is not a count"),
        ({"default_trips": 2.5}, ValueError, "default_trips: 2.5 is not a count"),
        ({"devices": []}, ValueError, "devices: expected a list of different JAX devices"),
        ({"devices": 4}, ValueError, "devices: expected a list of different JAX devices"),
        ({"devices": [0, 1]}, ValueError, "devices: expected a list of different JAX devices"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        mw.parallelize(**{"fn": layer} | options)


def test_a_mesh_and_devices_are_not_both_taken():
    with pytest.raises(ValueError, match="devices: give either these or a mesh"):
        mw.parallelize(layer, mw.make_mesh(), devices=jax.devices())


def test_an_argument_that_is_neither_an_array_nor_hashable_is_refused_by_name():
    with pytest.raises(TypeError, match="argument 1/names: a set is neither an array nor hashable"):
        on_slow_chips(lambda x, _: x)(X, {"names": {"a"}})


@pytest.mark.slow
@pytest.mark.processes
def test_two_processes_agree_on_one_plan_and_get_numpys_result():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.trainer.planner.two_hosts", str(port)]
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    hosts = [
        subprocess.Popen([*command, str(rank)], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        reports = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()

    assert [host.returncode for host in hosts] == [0, 0]
    plans = [[line for line in report.splitlines() if line.startswith("plan")] for report in reports]
    assert plans[0] == plans[1]
    assert len(plans[0]) == 3


def test_a_shard_map_inside_a_linear_solve_decides_the_mesh():
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("own",)), jax.P("own")
    double = jax.shard_map(lambda x: 2 * x, mesh=mesh, in_specs=spec, out_specs=spec)
    halve = mw.parallelize(lambda b: jax.lax.custom_linear_solve(double, b, lambda _, b: b / 2))
    ones = np.ones(16, np.float32)
    assert halve.plan(ones).mesh == {"own": 8}
    np.testing.assert_array_equal(halve(ones), ones / 2)
