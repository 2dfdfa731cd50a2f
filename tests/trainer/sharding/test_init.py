import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax._src import compiler

import meshwright as mw
from meshwright.sharding.init import ShardedInit
from tests.trainer.sharding.trees import assert_same_tree, batch_and_model_mesh, shard_shape

RULES = {"^square$": ("tensor", "fsdp"), "^scanned$": (None, "fsdp", "tensor"), "^bias$": ("tensor",)}
PARTS = {(128, 128): (64, 32), (3, 256, 128): (3, 64, 64), (128,): (64,)}


def host_weights():
    return {
        name: np.ones(shape, "f4") for name, shape in zip(["square", "scanned", "bias"], PARTS, strict=True)
    }


def nnx_model():
    model = nnx.Linear(64, 32, kernel_metadata={"out_sharding": ("embed", "mlp")}, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def linen_model():
    init = linen.with_logical_partitioning(linen.initializers.lecun_normal(), ("embed", "mlp"))
    variables = linen.Dense(32, kernel_init=init).init(jax.random.key(0), jnp.ones(64))
    return variables, optax.adam(1e-3).init(variables["params"])


def equinox_model():
    model = eqx.nn.MLP(512, 2, 32, 1, key=jax.random.key(0))
    return model, optax.adam(1e-3).init(eqx.filter(model, eqx.is_array))


@pytest.fixture
def optimized(monkeypatch):
    """Compiles as a job does. The tests' unoptimized code fuses a product and a sum in only some programs."""
    usual = compiler.get_compile_options

    def options(*arguments, **keywords):
        found = usual(*arguments, **keywords)
        found.env_option_overrides = [*found.env_option_overrides, ("xla_backend_optimization_level", 3)]
        return found

    monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("init", "part"), [(nnx_model, (16, 16)), (linen_model, (16, 16)), (equinox_model, (32, 128))]
)
def test_a_model_and_its_moments_are_born_sharded_with_the_unsharded_values(init, part, mode):
    mesh = mw.make_mesh(fsdp=4, tensor=2, mode=mode)

    born = jax.tree.leaves(mw.init_sharded(init, mesh=mesh))

    with nnx.use_eager_sharding(False):
        assert_same_tree(born, jax.tree.leaves(eqx.filter_jit(init)()))
    arrays = [leaf for leaf in born if isinstance(leaf, jax.Array)]
    assert [shard_shape(array) for array in arrays if array.size > 1000] == [part] * 3
    assert all(array.sharding.mesh == mesh for array in arrays)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (optax.adam(1e-3), 2),
        (optax.MultiSteps(optax.chain(optax.clip(1), optax.adamw(1e-3), optax.ema(0.9)), 4), 4),
        (optax.masked(optax.lion(1e-3), {"square": True, "scanned": False, "bias": False}), 1),
        (optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.9), 1),
        (optax.contrib.muon(1e-3), 1),
    ],
    ids=["adam", "multisteps-chain", "masked", "injected", "muon"],
)
def test_the_state_of_any_optimizer_follows_its_parameters(optimizer, copies):
    mesh = mw.make_mesh(fsdp=4, tensor=2)

    from_the_host = mw.init_sharded(optimizer.init, host_weights(), mesh=mesh, rules=RULES)
    from_the_mesh = mw.init_sharded(optimizer.init, mw.reshard(host_weights(), mesh, RULES), mesh=mesh)

    for state in (from_the_host, from_the_mesh):
        mirrors = [array for array in jax.tree.leaves(state) if array.shape in PARTS]
        assert [array.shape for array in mirrors].count((128, 128)) == copies
        assert [shard_shape(array) for array in mirrors] == [PARTS[array.shape] for array in mirrors]


def test_adafactors_moments_keep_the_axis_that_they_do_not_average_over():
    mesh, optimizer = mw.make_mesh(fsdp=4, tensor=2), optax.adafactor(1e-3)
    weights = mw.reshard(host_weights(), mesh, RULES)

    state = mw.init_sharded(optimizer.init, weights, mesh=mesh)[0]

    # Which axis each keeps is read from what Optax does with a gradient that varies along one only.
    by_row = {**host_weights(), "square": np.ones((128, 128), "f4") * np.arange(1, 129, dtype="f4")[:, None]}
    probe = optimizer.update(by_row, optimizer.init(by_row), by_row)[1][0]
    for field in ("v_row", "v_col"):
        keeps_rows = np.ptp(getattr(probe, field)["square"]) > 1
        assert shard_shape(getattr(state, field)["square"]) == ((64,) if keeps_rows else (32,))
    assert {shard_shape(moment["scanned"]) for moment in (state.v_row, state.v_col)} == {(3, 64)}
    assert shard_shape(state.v["bias"]) == (64,)


@pytest.mark.parametrize("shapes", [[(16384, 16384)], [(4096, 4096)] * 15], ids=["one", "many"])
def test_the_compiled_init_of_3_gb_needs_little_more_than_a_devices_share(shapes):
    def init(key):
        weights = list(map(jax.random.normal, jax.random.split(key, len(shapes)), shapes))
        return weights, optax.adam(1e-3).init(weights)

    memory = ShardedInit(init, (jax.random.key(0),), mw.make_mesh(), None).compile().memory_analysis()

    share = 3 * 4 * sum(rows * columns for rows, columns in shapes) / 8
    assert share <= memory.output_size_in_bytes + memory.temp_size_in_bytes <= 1.3 * share


def test_each_of_two_like_train_states_keeps_its_own_layout_through_a_step():
    mesh, rules = mw.make_mesh(fsdp=4, tensor=2), {"d/params": ("fsdp",), "g/params": ("tensor",)}

    def init():
        return {name: TrainState.create(apply_fn=len, params={"w": jnp.ones(8)}, tx=adam) for name in "dg"}

    def step(states):
        return {name: state.apply_gradients(grads=state.params) for name, state in states.items()}

    adam = optax.adam(1e-3)
    states = mw.init_sharded(init, mesh=mesh, rules=rules)
    states = jax.jit(step, out_shardings=mw.shardings_for(states, mesh, rules))(states)

    assert [shard_shape(states[name].opt_state[0].mu["w"]) for name in "dg"] == [(2,), (4,)]


def test_weights_that_pass_through_take_the_rules_of_the_result():
    def init(weights, learning_rate):
        return {"weights": weights, "state": optax.sgd(learning_rate, 0.9).init(weights), "name": "run"}

    mesh = batch_and_model_mesh()
    result = mw.init_sharded(init, host_weights(), 0.1, mesh=mesh, rules={"^weights/bias": ("batch",)})

    assert result["name"] == "run"
    assert shard_shape(result["weights"]["bias"]) == shard_shape(result["state"][0].trace["bias"]) == (64,)
    assert shard_shape(result["state"][0].trace["scanned"]) == (3, 64, 128)
