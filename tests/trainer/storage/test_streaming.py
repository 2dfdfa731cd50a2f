"""Shards on their way to and from a real S3 server."""

import shutil
import tempfile
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.checkpoint import Saver, chunks, restore_arrays, streaming
from meshwright.events import Saved
from meshwright.inference.load import with_model
from meshwright.sharding import make_mesh
from meshwright.sharding.mesh import as_auto
from meshwright.storage import BucketPath, Checkpoint, CheckpointDirectory, DamageError, LocalPath, locate
from tests.seaweedfs import BUCKET
from tests.trainer.checkpoint.test_stored_formats import STORED
from tests.trainer.jobs import attempt, tiny_job

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("s3"), pytest.mark.usefixtures("server")]

draw = np.random.default_rng(0)
VALUES = {
    "stack": draw.normal(size=(6, 24, 20)).astype(np.float32),
    "copied": draw.normal(size=(12, 53)).astype(jnp.bfloat16),
    "prime": draw.integers(0, 255, (53, 12)).astype(np.uint8),
    "mask": draw.random((8, 4)) < 0.5,
    "waves": (draw.normal(size=12) + 1j).astype(np.complex64),
    "quantized": draw.integers(-8, 8, (12, 5)).astype(jnp.int4),
    "zeros": np.zeros((4, 100), np.float32),
    "step": np.int32(7),
}
SAVED_AS = {"stack": P(None, "fsdp"), "prime": P(None, "fsdp"), "zeros": P("data"), "mask": P("fsdp")}
RESTORED_AS = {"stack": P("fsdp", None, "tensor"), "copied": P("fsdp"), "waves": P(("fsdp", "tensor"))}


def mesh_of(data, fsdp, tensor):
    return as_auto(make_mesh(data, fsdp, tensor, devices=jax.devices()[: data * fsdp * tensor]))


def like(values, mesh, specs):
    return {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(name, P())))
        for name, x in values.items()
    }


def save(name, values=VALUES, specs=SAVED_AS):
    """The arrays are overwritten while they are still on their way."""
    mesh, events = mesh_of(2, 4, 1), []
    arrays = {key: jax.device_put(values[key], x.sharding) for key, x in like(values, mesh, specs).items()}
    saver = Saver(claim := CheckpointDirectory(f"{BUCKET}/{name}").claim(), tiny_job(), "", events.append)
    saver.save(1, 0, arrays)
    jax.jit(lambda tree: jax.tree.map(jnp.ones_like, tree), donate_argnums=0, keep_unused=True)(arrays)
    saver.wait()
    assert [type(event) for event in events] == [Saved], events
    return claim.checkpoint(1)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_plain_orbax_and_another_mesh_read_what_was_streamed(small_chunks, tmp_path, monkeypatch, backend):
    with monkeypatch.context() as patch:  # On a GPU the shards go by way of pinned memory.
        patch.setattr(jax, "default_backend", lambda: backend)
        checkpoint = save(f"streamed-{backend}")
    for name in checkpoint.path.files():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((checkpoint.path / name).read_bytes())
    wanted = like(VALUES, mesh_of(1, 3, 2), RESTORED_AS)

    restored = restore_arrays(checkpoint, wanted)
    from_copy = restore_arrays(Checkpoint(1, LocalPath(tmp_path)), wanted)
    as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in VALUES}
    by_orbax = ocp.PyTreeCheckpointer().restore(tmp_path / "arrays", restore_args=as_numpy)

    assert len(list(tmp_path.glob("arrays/stack/[0-9]*"))) == 6 * 24
    assert {name: x.sharding for name, x in restored.items()} == {n: x.sharding for n, x in wanted.items()}
    for arrays in (restored, from_copy, by_orbax):
        assert {name: (x.dtype, np.asarray(x).tobytes()) for name, x in arrays.items()} == {
            name: (x.dtype, x.tobytes()) for name, x in VALUES.items()
        }


def test_no_values_touch_the_disk_and_few_are_in_memory_at_once(tmp_path, monkeypatch):
    values = {f"w{i}": draw.normal(size=(8, 2**15)).astype(np.float32) for i in range(24)}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**17)
    monkeypatch.setattr(streaming, "_MOVING_BYTES", 2**19)
    on_disk, take = [], BucketPath.take

    def measuring(path, source, names):
        on_disk.append(sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()))
        take(path, source, names)

    monkeypatch.setattr(BucketPath, "take", measuring)
    checkpoint = save("bounded", values, dict.fromkeys(values, P("fsdp")))
    wanted = like(values, mesh_of(1, 1, 2), dict.fromkeys(values, P(None, "tensor")))
    restore_arrays(checkpoint, wanted)  # It compiles the checksums.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    tracemalloc.start()
    try:
        restored = restore_arrays(checkpoint, wanted)
        kept, peak = tracemalloc.get_traced_memory()  # A CPU device adopts the buffers that are aligned.
    finally:
        tracemalloc.stop()

    np.testing.assert_equal(jax.device_get(restored), values)
    assert checkpoint.manifest().bytes > 20 * 2**20
    assert max(on_disk) < 2**16
    assert 0 < peak - kept < 8 * 2**20


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda content: content[:-1], "has .* bytes, and should have"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "does not match its checksum"),
    ],
)
@pytest.mark.parametrize("file", ["arrays/stack/0.2.0", "arrays/stack/.zarray", "arrays/_METADATA"])
def test_a_damaged_object_is_named(harm, message, file):
    checkpoint = save("damaged")
    (checkpoint.path / file).write_bytes(harm((checkpoint.path / file).read_bytes()))

    with pytest.raises(DamageError, match=f"{file} {message}"):
        restore_arrays(checkpoint, like(VALUES, mesh_of(1, 1, 1), {}))


def test_a_released_checkpoint_is_read_from_a_bucket_as_from_a_folder(tmp_path):
    folder = LocalPath(shutil.copytree(STORED / "format-1", tmp_path / "run"))
    locate(f"{BUCKET}/released").take(folder, folder.files())
    there, here = (CheckpointDirectory(x).starting_point() for x in (f"{BUCKET}/released", folder))
    records = here.manifest().arrays
    wanted = like({n: np.empty(r.shape, r.dtype) for n, r in records.items()}, mesh_of(1, 2, 1), {})

    np.testing.assert_equal(*(jax.device_get(restore_arrays(each, wanted)) for each in (there, here)))


def test_a_model_is_read_layer_by_layer_from_small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    runs = (f"{BUCKET}/layers", str(tmp_path))
    for run in runs:
        attempt(tiny_job({"checkpoint.directory": run, "training.steps": 1}, fsdp=2))

    def layers(model):
        return [x for name in ("layers.mlp.up", "embedding") for x in model.weights.each_layer(name)]

    streamed, whole = (with_model(run, layers, pytest.fail) for run in runs)
    assert [x.shape for x in streamed[:2]] == [(32, 48)] * 2
    np.testing.assert_equal(streamed, whole)
