import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.checkpoint.checksum import checksums
from meshwright.sharding import make_mesh

VALUES = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)


def checksum(array):
    return int(checksums({"array": array})["array"])


def test_every_layout_gives_the_documented_sum():
    total = 0
    for index, word in enumerate(VALUES.view(np.uint32).ravel().tolist()):
        word ^= index * 0x9E3779B1 % 2**32
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            word = (word ^ word >> 16) * multiplier % 2**32
        total += word ^ word >> 16
    mesh = make_mesh(2, 2, 2)

    for spec in [(), ("data", "fsdp", "tensor"), (None, None, ("tensor", "data", "fsdp"))]:
        assert checksum(jax.device_put(VALUES, NamedSharding(mesh, PartitionSpec(*spec)))) == total % 2**32


def test_flipped_bits_swapped_rows_and_pairs_of_signs_all_show():
    changed = [VALUES[[1, 0, 2, 3]], VALUES * np.float32([-1, -1, 1, 1, 1, 1, 1, 1])]
    for bit in range(32):
        changed.append(VALUES.copy())
        changed[-1].view(np.uint32)[1, 2, 3] ^= 1 << bit

    assert len({checksum(array) for array in [VALUES, *changed]}) == 35
    assert checksum(jnp.bfloat16([1, 2])) != checksum(jnp.bfloat16([2, 1]))


def test_it_is_the_same_under_explicit_axes():
    sharding = NamedSharding(make_mesh(2, 2, 2, mode="explicit"), PartitionSpec("data", None, "tensor"))
    assert checksum(jax.device_put(VALUES, sharding)) == checksum(VALUES)


def test_it_needs_no_copy_of_an_array_or_of_its_shards():
    sharding = NamedSharding(make_mesh(fsdp=8), PartitionSpec(None, "fsdp"))
    array = jax.ShapeDtypeStruct((4, 1024, 1024), jnp.float32, sharding=sharding)
    assert checksums.lower({"array": array}).compile().memory_analysis().temp_size_in_bytes < 2**14
