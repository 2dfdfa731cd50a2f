"""The TPU and GPU paths, compiled or lowered for chips that need not be here."""

import dataclasses
import itertools
import re
import types

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from meshwright.ops.attention import AttentionKernel, cudnn
from meshwright.ops.kernel import choose
from meshwright.ops.target import Target
from meshwright.ops.tpu import tuning_of
from meshwright.sharding import Layout, make_mesh
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright.training.compiler import compile_for
from meshwright.training.program import Program
from meshwright.worker.devices import match_devices
from meshwright.worker.failures import WorkerFailure
from tests.trainer.jobs import program_for, tiny_document, tiny_job
from tests.trainer.ops.plain_cudnn import needs_packed_offsets
from tests.trainer.training.hlo import collectives

one_libtpu_at_a_time = pytest.mark.xdist_group("libtpu")


def v6e(slices=1):
    return topologies.get_topology_desc(platform="tpu", topology_name="v6e:4x4", num_slices=slices).devices


@pytest.mark.libtpu
@one_libtpu_at_a_time
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_the_step_compiles_for_a_v6e_slice_with_splash_attention(mode):
    document = tiny_document(
        {
            "model": {
                "layers": 2,
                "width": 512,
                "heads": 4,
                "kv_heads": 2,
                "mlp_width": 1024,
                "vocab_size": 1024,
            },
            "data.sequence_length": 500,
            "training": {"steps": 1, "batch_size": 8, "remat": "full"},
            "parallelism": {"mesh": {"data": 2, "fsdp": 4, "tensor": 2}, "mode": mode},
            "resources": {"accelerator": "v6e", "topology": "4x4"},
        }
    )
    spec = resolve(resolve_resources(parse_job(document)))
    program = Program(spec, make_mesh(**spec.mesh.sizes, devices=v6e()))
    compiled = compile_for(spec.resources, program.trace_step().lower())

    text = compiled.as_text()
    assert set(re.findall(r"splash_mha_(fwd|dq|dkv)\w*[.\d]* = .* custom-call", text)) == {"fwd", "dkv"}
    assert " while(" in text
    assert (512, 512) in collectives(compiled)["all-gather"]
    assert not re.search(r"= f32\[[\d,]*512,512\]\S* all-gather", text)
    assert compiled.memory_analysis().alias_size_in_bytes > 0


@pytest.mark.libtpu
@one_libtpu_at_a_time
def test_only_data_crosses_slices_and_tensor_joins_neighbours():
    grid = make_mesh(data=2, fsdp=8, tensor=2, devices=v6e(slices=2)).devices

    assert [{device.slice_index for device in replica.flat} for replica in grid] == [{0}, {1}]
    for first, second in grid.reshape(-1, 2):
        assert np.abs(np.subtract(first.coords, second.coords)).sum() == 1


@pytest.mark.libtpu
@one_libtpu_at_a_time
def test_a_tpu_job_takes_its_open_resources_from_the_slice_and_refuses_another_chip():
    resources = match_devices(
        parse_job(tiny_document({"resources": {}, "training.batch_size": 16})), v6e()
    ).resources
    assert (resources.accelerator, resources.topology, resources.devices) == ("v6e", "4x4", 16)

    with pytest.raises(WorkerFailure, match="asks for v5e, but the chips are TPU v6 lite"):
        match_devices(parse_job(tiny_document({"resources": {"accelerator": "v5e"}})), v6e())


@pytest.mark.libtpu
@one_libtpu_at_a_time
@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(128, "bfloat16"), (256, "bfloat16"), (256, "float32")])
@pytest.mark.parametrize("name", ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"])
def test_each_generations_splash_blocks_and_options_compile(name, width, dtype, capsys):
    accelerator, topology = name.split(":")
    job = tiny_document({"resources": {"accelerator": accelerator, "topology": topology}})
    resources = resolve_resources(parse_job(job)).resources
    device = topologies.get_topology_desc(platform="tpu", topology_name=name).devices[0]
    layout, tuning = Layout.of(jax.sharding.AbstractMesh((1,), ("fsdp",))), tuning_of(resources.chip)
    kernel, _ = choose(
        Target(layout, "tpu", tuning=tuning), AttentionKernel(10_000, 2, 2, width, dtype, None)
    )
    there = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("fsdp",)), jax.P())
    heads = jax.ShapeDtypeStruct((1, 10_000, 2, width), dtype, sharding=there)
    ids = jax.ShapeDtypeStruct((1, 10_000), "int32", sharding=there)
    gradients = jax.jit(jax.grad(lambda *x: kernel.function(*x).sum(), argnums=(0, 1, 2)))

    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        compiled = compile_for(resources, gradients.lower(heads, heads, heads, ids))

    assert "splash_mha_dkv" in compiled.as_text()
    assert "has no option" not in capsys.readouterr().err


@dataclasses.dataclass(frozen=True)
class Core:
    """One of JAX's devices on a TPU with two a chip."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"

    @property
    def process_index(self):
        return self.id // 8


def cores(kind="TPU7x"):
    places = itertools.product(range(2), repeat=4)
    return [Core(n, (x, y, z), core, kind) for n, (z, y, x, core) in enumerate(places)]


def test_a_tpu7x_slice_has_two_devices_a_chip_and_tensor_joins_them():
    resources = match_devices(
        parse_job(tiny_document({"resources": {}, "training.batch_size": 16})), cores()
    ).resources
    assert (resources.accelerator, resources.topology) == ("tpu7x", "2x2x2")
    assert (resources.hosts, resources.devices_per_host) == (2, 8)
    assert resources.devices * resources.chip.peak_flops == 8 * 2307e12
    for first, second in make_mesh(fsdp=8, tensor=2, devices=cores()).devices.reshape(-1, 2):
        assert first.coords == second.coords


def test_a_worker_refuses_an_unknown_tpu_by_name_until_it_is_described():
    def job(like=None):
        chip = {"name": "mine", "like": like, "device_kind": "TPU8i"}
        resources = {"accelerator": "mine", "custom_chip": chip} if like else {}
        return parse_job(tiny_document({"resources": resources, "training.batch_size": 16}))

    with pytest.raises(WorkerFailure, match=r"not known: TPU8i\. Describe it in your chips file"):
        match_devices(job(), cores("TPU8i"))
    with pytest.raises(WorkerFailure, match="a mine chip is 1 of JAX's devices, but each of these is 2"):
        match_devices(job("v5p"), cores("TPU8i"))
    assert match_devices(job("tpu7x"), cores("TPU8i")).resources.devices == 16


def test_a_gpu_job_fails_if_the_devices_are_not_those_asked_for():
    gpus = [types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", process_index=0)] * 4

    assert (
        match_devices(parse_job(tiny_document({"resources.accelerator": "gpu"})), gpus).resources.chip.name
        == "h100"
    )
    with pytest.raises(
        WorkerFailure, match=r"resources\.devices_per_host: the job asks for 8, but there are 4"
    ):
        match_devices(parse_job(tiny_document({"resources": {"devices_per_host": 8}})), gpus)


@pytest.mark.parametrize(("accelerator", "platform"), [("h100", "cuda"), ("v6e", "tpu")])
def test_offload_keeps_the_inputs_of_the_blocks_in_the_hosts_memory(accelerator, platform):
    resources = {"accelerator": accelerator} | ({"topology": "2x2"} if platform == "tpu" else {})
    traced = program_for(tiny_job({"resources": resources, "training.remat": "offload"}, fsdp=4)).trace_step()

    assert set(re.findall(r"f32<host>\[([\d,]+)\]", str(traced.jaxpr))) == {"8,23,32", "2,8,23,32"}
    assert "pinned_host" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_policy_that_a_job_cannot_have_is_refused():
    with pytest.raises(InputError, match=r"training\.remat: offload needs a TPU or a GPU"):
        tiny_job({"training.remat": "offload"})
    with pytest.raises(InputError, match=r"training\.remat: only a built-in model has attention"):
        parse_job({"task": {"entry": "mine:task"}, "training": {"steps": 1, "remat": "attention"}})


def lowered_for_cuda(precision, mode="auto", chip="h100"):
    overrides = {"resources.accelerator": chip, "training.precision": precision, "data.sequence_length": 64}
    program = program_for(tiny_job({**overrides, "parallelism.mode": mode}, data=2, fsdp=2, tensor=2))
    with cudnn.described_gpu(program.spec.resources.chip.compute_capability):
        return program.trace_step().lower(lowering_platforms=("cuda",)).as_text()


@needs_packed_offsets
@pytest.mark.parametrize(
    ("mode", "chip", "call"),
    [
        ("auto", "h100", "fmhaSoftmax"),
        ("explicit", "b200", "fmhaSoftmax"),
        ("manual", "a100", "fmhaScaleBiasSoftmax"),
    ],
)
def test_the_bf16_step_lowers_for_cuda_with_cudnn_and_from_hopper_on_with_no_mask(mode, chip, call):
    text = lowered_for_cuda("bf16", mode, chip)

    assert set(re.findall(r'@"?__cudnn\$(\w+)', text)) == {call, f"{call}Backward"}
    assert ("64x64xi1" in text) == (chip == "a100")


def test_the_f32_step_lowers_for_cuda_without_cudnn_or_tf32():
    text = lowered_for_cuda("f32")

    assert "__cudnn" not in text
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0
    assert jax.config.jax_default_matmul_precision is None
