import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

import meshwright as mw
from tests.trainer.sharding.trees import assert_same_tree, batch_and_model_mesh, mixed_tree, shard_shape

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 24, 40]), max_size=4).map(tuple)


@st.composite
def meshes(draw):
    sizes = draw(st.sampled_from([(1,), (3,), (8,), (2, 3), (4, 2), (2, 2, 2), (1, 4, 2)]))
    names = draw(st.permutations(["data", "fsdp", "tensor", "x"]))[: len(sizes)]
    devices = np.array(draw(st.permutations(jax.devices())))[: np.prod(sizes)]
    types = (draw(st.sampled_from([jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])),) * len(
        sizes
    )
    return Mesh(devices.reshape(sizes), names, axis_types=types)


def counting(shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def test_a_tree_of_every_kind_keeps_its_values_through_three_meshes():
    tree = mw.shard_batch(mixed_tree(), mw.make_mesh(data=2, fsdp=2, tensor=2))

    assert_same_tree(tree, mixed_tree() | {"others": tree["others"]})
    assert [shard_shape(x) for x in tree["ranks"]] == [(2,), (2, 64), (2, 64, 3), (2, 64, 3, 16)]
    assert shard_shape(tree["keys"]) == (2,)
    assert len(tree["scalar"].sharding.device_set) == len(tree["key"].sharding.device_set) == 8
    for mesh, part in [
        (mw.make_mesh(fsdp=8, mode="explicit"), 256),
        (batch_and_model_mesh(), 512),
        (mw.make_mesh(fsdp=2, devices=jax.devices()[:2:-1]), 1024),
    ]:
        before, tree = tree, mw.reshard(tree, mesh)
        assert_same_tree(tree, before)
        assert shard_shape(tree["numpy"][0]) == (16, part)
        assert all(x.sharding.mesh == mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))


@settings(deadline=None, derandomize=True, database=None, max_examples=60)
@given(shapes, meshes(), meshes())
def test_any_array_is_unchanged_by_any_two_meshes_and_split_where_it_can_be(shape, first, second):
    moved = mw.reshard(mw.reshard(counting(shape), first), second)

    np.testing.assert_array_equal(moved, counting(shape))
    ways = second.shape.get("fsdp", second.devices.shape[-1])
    can_split = moved.nbytes >= 65536 and any(size % ways == 0 for size in shape)
    assert {shard.data.size for shard in moved.addressable_shards} == {
        moved.size // (ways if can_split else 1)
    }


@settings(deadline=None, derandomize=True, database=None, max_examples=60)
@given(shapes, st.sampled_from([(1, 1, 8), (2, 1, 1), (3, 2, 1), (2, 2, 2)]), st.booleans())
def test_a_batch_is_split_along_axis_0_or_refused_by_name(shape, sizes, per_host):
    mesh, ways = mw.make_mesh(*sizes), sizes[0] * sizes[1]
    batch = {"inputs": [counting(shape)]}

    if shape and shape[0] % ways:
        with pytest.raises(ValueError, match=f"inputs/0, of shape .* cannot be split over {ways} devices"):
            mw.shard_batch(batch, mesh, per_host)
    else:
        [array] = mw.shard_batch(batch, mesh, per_host)["inputs"]
        np.testing.assert_array_equal(array, counting(shape))
        assert shard_shape(array) == (*(size // ways for size in shape[:1]), *shape[1:])


def test_integers_are_never_cut_short_silently():
    with pytest.raises(ValueError, match="ids has integers that do not fit int32"):
        mw.shard_batch({"ids": np.full(8, 2**40)}, mw.make_mesh())


def test_models_still_run_and_tied_variables_stay_tied():
    class Tied(nnx.Module):
        def __init__(self):
            self.first = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
            self.second = self.first

    mesh, x = mw.make_mesh(), jnp.ones(128)
    tied, mlp = Tied(), eqx.nn.MLP(128, 4, 128, 1, key=jax.random.key(0))
    moved, moved_mlp = mw.reshard((tied, mlp), mesh)

    assert moved.first.kernel is moved.second.kernel
    assert shard_shape(moved.first.kernel[...]) == shard_shape(moved_mlp.layers[0].weight) == (16, 128)
    assert shard_shape(tied.first.kernel[...]) == (128, 128)
    np.testing.assert_allclose(moved.second(x), tied.second(x), atol=1e-5)
    np.testing.assert_allclose(moved_mlp(x), mlp(x), atol=1e-5)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_constrain_finds_the_mesh_in_its_argument_or_the_context(mode):
    mesh, x = mw.make_mesh(2, 2, 2, mode=mode), counting((8, 6))

    def pinned(x):
        return mw.constrain(x + 1, "batch", "mlp")

    placed = mw.shard_batch(x, mesh)
    with jax.set_mesh(mesh):
        in_context = jax.jit(pinned)(x)
    for result in (jax.jit(pinned)(placed), pinned(placed), in_context):
        assert shard_shape(result) == (2, 3)
        np.testing.assert_array_equal(result, x + 1)
    with pytest.raises(ValueError, match="the axis 'btach' is not known"):
        mw.constrain(placed, "btach", None)


def test_constrain_does_nothing_with_no_mesh():
    x = jnp.ones((3, 5))

    assert mw.constrain(x, "batch", "embed") is x
    assert not jax.make_jaxpr(lambda x: mw.constrain(x, "batch", None))(x).eqns


def test_the_table_gives_each_layout_and_keeps_names_as_text():
    tree = {
        "<b>": mw.reshard(counting((64, 512)), mw.make_mesh(data=2, fsdp=4)),
        "bias": counting((3,)),
        "f": len,
    }

    table = mw.describe(tree)

    assert [" ".join(line.split()) for line in str(table).splitlines()[1:]] == [
        "<b> 64 x 512 float32 -, fsdp 32,768",
        "bias 3 float32 on the host 12",
        "A device holds 32,780 of 131,084 bytes (25.0%).",
    ]
    assert "<td>&lt;b&gt;</td>" in table._repr_html_()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"fsdp": 16}, "set JAX_NUM_CPU_DEVICES=16"),
        ({"data": 3, "fsdp": -1}, "does not fit the 8 devices"),
        ({"data": -1, "fsdp": -1}, "Only one axis may be"),
        ({"tensor": 0}, "tensor: 0 is not a size"),
        ({"mode": "automatic"}, "Use auto, explicit or manual"),
    ],
)
def test_a_mesh_that_cannot_be_made_says_why(sizes, message):
    with pytest.raises(ValueError, match=message):
        mw.make_mesh(**sizes)
