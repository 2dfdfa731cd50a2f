"""Where a model runs outside the training step, and in which type."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from meshwright.checkpoint.host_agreement import on_every_host
from meshwright.families import Family
from meshwright.hardware import Platform, cpu_has_bf16
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.load import SavedModel
from meshwright.layers import Decoder
from meshwright.ops import cpu
from meshwright.ops.target import Target, active_target, compute_capability_of
from meshwright.sharding import Layout, make_mesh
from meshwright.sharding.mesh import count_slices
from meshwright.spec.mesh_axes import CROSS_SLICE_AXIS, MeshSpec, axes_splitting
from meshwright.spec.meshes import sizes_to_divide

Precision = Literal["f32", "bf16"]

Compile = Callable[[str, Callable[[], jax.stages.Lowered]], jax.stages.Compiled]
"""Takes a program's name, and the function that lowers it."""


def mesh_for(spec: Family, devices: Sequence[Any]) -> Mesh:
    """`tensor` comes first, within a host, since it moves no weights for each token.

    `expert` comes next, since it moves none of the experts'. `fsdp` then takes what divides the model.
    """
    by_heads, by_experts, by_width = (axes_splitting(axis)[0] for axis in ("heads", "experts", "embed"))
    on_a_host = len(devices) // len({device.process_index for device in devices})
    sizes = {by_heads: math.gcd(on_a_host, *sizes_to_divide(spec, by_heads).values())}
    for axis in (by_experts, by_width) if spec.sizes_of(["experts"]) else (by_width,):
        left = len(devices) // count_slices(devices) // math.prod(sizes.values())
        sizes[axis] = math.gcd(left, *sizes_to_divide(spec, axis, sizes).values())
    return make_mesh(**MeshSpec(**sizes, **{CROSS_SLICE_AXIS: -1}).sizes, devices=devices)


def target_for(mesh: Mesh, precision: Precision) -> Target:
    """One new token cannot be split, so the axes that split rows in training split the batch here."""
    layout, device = Layout.of(mesh), mesh.devices.flat[0]
    return Target(
        layout.with_axes(batch=layout.gathered_axes),
        cast(Platform, device.platform),
        jnp.float32 if precision == "f32" else jnp.bfloat16,
        exact=precision == "f32",
        compute_capability=compute_capability_of(device),
    )


def precision_of(saved: SavedModel) -> Precision:
    """A checkpoint's is that of its training. A pretrained model's is that of its files, if that is fast."""
    if saved.job:
        return "bf16" if saved.job.training.computes_in_bf16 else "f32"
    is_fast = jax.default_backend() != "cpu" or cpu_has_bf16()
    return "bf16" if is_fast and cast(PretrainedWeights, saved.weights).matrix_type == "bf16" else "f32"


def model_on(saved: SavedModel, mesh: Mesh, precision: Precision) -> Decoder:
    """With `bf16`, the f32 matrices and tables are held as their products would round them."""
    names = {
        f"parameters.{each.name}"
        for each in saved.spec.architecture().parameters()
        if (each.is_projection and each.is_adaptable) or (each.inputs and not each.layers)
    }

    def place(like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        wide = [name for name in like if name in names and like[name].dtype == jnp.float32]
        if saved.job is None:  # Files are converted as they are read.
            return saved.place(like | {name: like[name].update(dtype=jnp.bfloat16) for name in wide})
        arrays = saved.place(like)
        for name in wide:
            arrays[name] = arrays[name].astype(jnp.bfloat16).block_until_ready()
        return arrays

    return (saved if precision == "f32" else dataclasses.replace(saved, place=place)).on(mesh)


def compile_together(name: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    """Returns once every host has compiled. In a first collective, CPU hosts wait only 30 seconds."""
    return on_every_host(lambda: lower().compile())


def logits_of(model: Decoder, x: jax.Array) -> jax.Array:
    """From a few tokens' `[tokens, embed]` to their logits. They go to the table, which is never gathered."""
    target, table = active_target(), model.output_table
    (vocab, columns), layout = target.split_of(table), target.layout

    # The devices that share the table's columns exchange their tokens, and then add up their products.
    def on_device(x: jax.Array, table: jax.Array) -> jax.Array:
        x = jax.lax.all_to_all(x, columns, 1, 0, tiled=True) if columns else x
        if target.platform == "cpu":
            logits = cpu.products_with_rows(x, table)
        else:
            logits = jnp.matmul(x, table.astype(x.dtype).T, preferred_element_type=jnp.float32)
        logits = jax.lax.psum_scatter(logits, columns, tiled=True) if columns else logits
        return jax.lax.all_gather(logits, vocab, axis=1, tiled=True) if vocab else logits

    padded, rows = jnp.pad(x, ((0, -len(x) % layout.shards("batch")), (0, 0))), layout.mesh_axes("batch")
    by_rows, stored = PartitionSpec(rows or None), PartitionSpec(vocab or None, columns or None)
    return target.on_each_device(on_device, [(padded, by_rows), (table[...], stored)], by_rows)[: len(x)]


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
