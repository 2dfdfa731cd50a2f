"""The grouped product, compiled through Mosaic for H100s that are not here."""

import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.ops.experts.declaration import grouped_product
from meshwright.ops.kernel import EVEN_FLOPS
from meshwright.ops.target import Target
from meshwright.sharding import Layout, make_mesh
from meshwright.worker.compiling import compile_step, open_compiler
from tests.trainer.jobs import tiny_job

pytestmark = [pytest.mark.cuda_compiler, pytest.mark.processes]


def compiled_text():
    """A whole model takes half a minute to compile, so the step is one product, in a loop and under remat."""
    spec = tiny_job({"resources.accelerator": "h100", "model.experts": {"count": 8}}, expert=2)
    mesh, split = make_mesh(**spec.mesh.all_sizes, devices=open_compiler(spec)), PartitionSpec("expert")

    def on_device(x, weights, sizes):
        layer = jax.checkpoint(lambda x, _: (jnp.tanh(grouped_product(x, weights, sizes, 1024)), None))
        return jax.lax.scan(layer, x, length=2)[0]

    def loss(*arrays):
        return jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)(
            *arrays
        ).sum()

    shapes = ((2 * 1536, 128), jnp.bfloat16), ((8, 128, 128), jnp.bfloat16), ((8,), jnp.int32)
    arrays = [jax.ShapeDtypeStruct(*each, sharding=NamedSharding(mesh, split)) for each in shapes]

    def trace_step():
        with Target(Layout.of(mesh), "gpu", compute_capability=9.0).active():
            return jax.jit(jax.grad(loss, (0, 1))).trace(*arrays)

    return compile_step(
        types.SimpleNamespace(spec=spec, mesh=mesh, trace_step=trace_step, options={})
    ).as_text()


def test_the_product_and_its_gradients_are_mosaic_calls_that_state_their_flops():
    command = [sys.executable, "-m", "tests.trainer.ops.test_grouped_kernel_on_gpus"]
    text = subprocess.check_output(
        command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, text=True
    )

    flops = re.findall(rf'custom_call_target="mosaic_gpu.*?op_name="[^"]*{EVEN_FLOPS}(\d+)', text)
    # A device's four experts have three edges between them, and each edge costs a tile of 64 rows.
    whole_buffer, usual_rows = (2 * (rows + 3 * 64) * 128 * 128 for rows in (1536, 1024))
    assert set(map(int, flops)) == {whole_buffer, usual_rows}
    assert len(flops) == text.count('custom_call_target="mosaic_gpu') >= 4


if __name__ == "__main__":
    print(compiled_text())
