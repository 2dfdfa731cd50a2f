"""Pretrained weights from a stand-in for the Hub, against what the safetensors library reads of its files."""

import json
import re
import shutil
import types

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save_file

import meshwright as mw
from benchmarks.pretrained_weights.__main__ import measure
from benchmarks.pretrained_weights.hub import COMMIT, NAME, serving_model
from benchmarks.pretrained_weights.model import write_model
from meshwright.hub import ranges, safetensors_file, weight_files
from meshwright.hub.adapter import Adapter
from meshwright.hub.pretrained import open_pretrained
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference import pretrained
from meshwright.inference.export import export
from meshwright.inference.load import with_model
from meshwright.sharding import Layout
from meshwright.spec import InputError
from meshwright.storage import StorageError
from tests.trainer.hub.folders import model_with

SIZES = {"layers": 6, "width": 32, "heads": 4, "mlp_width": 44, "vocab_size": 257}
LLAMA = model_with(**SIZES, kv_heads=2, tie_embeddings=False)
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The library in this process asks it, and no other."""
    write_model(tmp_path / "model", LLAMA, 3)
    with serving_model(tmp_path / "model") as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(ranges, "_PAUSES_SECONDS", (0, 0, 0))
        monkeypatch.setenv("HF_TOKEN", "mine")
        yield hub


def settled():
    return open_pretrained(model_with(pretrained=NAME)).model


def replace_model(hub, model, files=1):
    shutil.rmtree(hub.folder)
    write_model(hub.folder, model, files)


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def header_bytes(folder):
    return sum(8 + int.from_bytes(file.read_bytes()[:8], "little") for file in folder.glob("*.safetensors"))


def cached(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("snapshots/*/*.safetensors"))


def reads_right(weights, hub):
    expected = tensors_in(hub.folder)["lm_head.weight"]
    return np.array_equal(weights.read("unembedding", (slice(None), slice(None))), expected)


def layers(tensors, pattern):
    return np.stack([tensors[pattern.format(layer)] for layer in range(SIZES["layers"])])


def test_checking_a_model_reads_its_headers_and_nothing_else(hub, tmp_path):
    PretrainedWeights(settled())

    assert hub.weight_bytes == {"mine": header_bytes(hub.folder)}
    assert cached(tmp_path) == []


@pytest.mark.parametrize("mesh", [{"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 8}, {"data": 3}, {}], ids=str)
def test_a_large_model_reaches_the_devices_with_each_byte_fetched_once(hub, tmp_path, monkeypatch, mesh):
    monkeypatch.setattr(weight_files, "LARGEST_DOWNLOAD", 1000)
    monkeypatch.setattr(safetensors_file, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(pretrained, "_ROUND_BYTES", 3000)
    mesh = mw.make_mesh(**mesh, devices=jax.devices()[: np.prod([1, *mesh.values()])])
    saved, resolved = with_model(NAME, lambda saved: saved, pytest.fail), hub.resolved.total()

    model = saved.on(mesh)

    files, block = tensors_in(hub.folder), model.layers
    matrices = {"self_attn.q_proj": block.attention.query, "self_attn.k_proj": block.attention.key}
    matrices |= {"self_attn.v_proj": block.attention.value, "self_attn.o_proj": block.attention.output}
    matrices |= {f"mlp.{name}_proj": getattr(block.mlp, name) for name in ("gate", "up", "down")}
    for name, weight in matrices.items():
        expected = layers(files, f"model.layers.{{}}.{name}.weight").transpose(0, 2, 1)
        np.testing.assert_array_equal(np.asarray(weight[...]).reshape(expected.shape), expected, name)
    np.testing.assert_array_equal(model.embedding[...], files["model.embed_tokens.weight"])
    np.testing.assert_array_equal(model.unembedding[...], files["lm_head.weight"])
    np.testing.assert_array_equal(
        block.mlp_norm[...], layers(files, "model.layers.{}.post_attention_layernorm.weight")
    )
    assert hub.weight_bytes.total() == sum(file.stat().st_size for file in hub.folder.glob("*.safetensors"))
    assert (hub.resolved.total(), hub.tokens_at_cdn, cached(tmp_path)) == (resolved, [], [])


def test_matrices_that_share_a_tensor_and_are_not_transposed_reach_the_devices_too(hub, monkeypatch):
    monkeypatch.setattr(weight_files, "LARGEST_DOWNLOAD", 1000)
    replace_model(hub, model_with(**SIZES, family="gpt2", max_length=10, tie_embeddings=True))

    model = with_model(NAME, lambda saved: saved.on(mw.make_mesh(fsdp=4, tensor=2)), pytest.fail)

    files, attention = tensors_in(hub.folder), model.layers.attention
    joined = np.stack([attention.query[...], attention.key[...], attention.value[...]], axis=2)
    np.testing.assert_array_equal(
        joined.reshape(6, 32, 96), layers(files, "transformer.h.{}.attn.c_attn.weight")
    )
    np.testing.assert_array_equal(
        np.reshape(attention.output[...], (6, 32, 32)), layers(files, "transformer.h.{}.attn.c_proj.weight")
    )


@pytest.mark.parametrize(
    ("fused", "mesh"),
    [(False, {"data": 2, "expert": 2, "tensor": 2}), (True, {"fsdp": 4, "expert": 2})],
)
def test_experts_reach_the_devices_with_each_byte_fetched_once(hub, monkeypatch, fused, mesh):
    monkeypatch.setattr(weight_files, "LARGEST_DOWNLOAD", 1000)
    monkeypatch.setattr(pretrained, "_ROUND_BYTES", 1000)
    replace_model(
        hub, model_with(**SIZES | {"layers": 2}, family="qwen3_moe", experts={"count": 6, "width": 10})
    )
    tensors, expected = tensors_in(hub.folder), {}
    for name in ("gate", "up", "down"):
        keys = [f"model.layers.{x}.mlp.experts.{y}.{name}_proj.weight" for x in range(2) for y in range(6)]
        matrices = np.stack([tensors.pop(key) if fused else tensors[key] for key in keys])
        expected[name] = matrices.reshape(2, 6, *matrices.shape[1:])
    if fused:
        joined = {"gate_up": np.concatenate([expected["gate"], expected["up"]], 2), "down": expected["down"]}
        tensors |= {f"model.layers.{x}.mlp.experts.{y}_proj": joined[y][x] for x in range(2) for y in joined}
        save_file(tensors, hub.folder / "model.safetensors")
    weights, names = PretrainedWeights(settled()), [f"layers.experts.{name}" for name in expected]
    layout, like = Layout.of(mw.make_mesh(**mesh)), {}
    for each in settled().architecture().parameters():
        axes, shape = ("layers", *each.axes), (2, *each.shape)
        like[f"parameters.{each.name}"] = jax.ShapeDtypeStruct(
            shape, "f", sharding=layout.sharding(axes, shape)
        )

    placers = pretrained.pretrained_arrays(weights, like)

    for name, stack in zip(names, expected.values(), strict=True):
        np.testing.assert_array_equal(placers[f"parameters.{name}"](), stack.swapaxes(2, 3), name)
    assert hub.weight_bytes.total() == header_bytes(hub.folder) + sum(x.nbytes for x in expected.values())


def test_a_published_deepseek_has_scaled_fp8_code_of_its_own_and_a_layer_that_is_left_out(tmp_path):
    folder, random = tmp_path / "model", np.random.default_rng(0)
    write_model(folder, model_with(**SIZES | {"layers": 3}, family="deepseek_v3", experts={"count": 2}), 1)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 12]}
    settings = {"num_hidden_layers": 2, "auto_map": {"AutoModel": "a.B"}, "quantization_config": quantization}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    stored = tensors_in(folder)
    expected = {name: x for name, x in stored.items() if not name.startswith("model.layers.2.")}
    for name in [name for name in expected if "_proj" in name]:
        rows, columns = stored[name].shape
        stored[name] = stored[name].astype(ml_dtypes.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = random.random((-(-rows // 8), -(-columns // 12)), np.float32)
        expected[name] = stored[name].astype("f") * scales.repeat(8, 0).repeat(12, 1)[:rows, :columns]
    save_file(stored, folder / "model.safetensors")

    saved = with_model(str(folder), lambda saved: saved, pytest.fail)
    export(saved, tmp_path / "out")

    np.testing.assert_equal(tensors_in(tmp_path / "out"), expected)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    cut = saved.weights.read("layers_1.experts.up", (slice(None), slice(1, 2), slice(5, 30), slice(9, 20)))
    np.testing.assert_array_equal(
        cut[0, 0], expected["model.layers.1.mlp.experts.1.up_proj.weight"].T[5:30, 9:20]
    )
    del stored["model.layers.0.mlp.up_proj.weight_scale_inv"]
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"up_proj\.weight is in FP8, and needs floats \[6, 3\] as"):
        PretrainedWeights(saved.spec)


def test_a_lone_host_keeps_a_small_model_and_its_next_job_asks_for_nothing(hub, tmp_path, monkeypatch):
    PretrainedWeights(model := settled()).download_if_small()
    hub.paths.clear()
    hub.weight_bytes.clear()

    assert reads_right(PretrainedWeights(model), hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reads_right(PretrainedWeights(settled()), hub)
    assert (len(cached(tmp_path)), hub.paths, hub.weight_bytes.total()) == (3, [], 0)


def test_a_host_with_little_room_exports_a_model_that_it_never_stores(hub, tmp_path, monkeypatch):
    size = sum(file.stat().st_size for file in hub.folder.glob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=size + 1000))

    with_model(NAME, lambda saved: export(saved, tmp_path / "out"), pytest.fail)

    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors_in(hub.folder))
    assert cached(tmp_path) == []


def test_only_the_files_that_the_cache_lacks_are_asked_for_and_offline_they_are_missed(hub, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, SHARD, revision=COMMIT)
    hub.paths.clear()
    model = settled()

    assert reads_right(PretrainedWeights(model), hub)
    assert not any(SHARD in path for path in hub.paths)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="team/model is not in the cache, and HF_HUB_OFFLINE is set"):
        PretrainedWeights(model)


def test_the_token_goes_to_a_mirror_that_has_no_cdn_and_without_one_a_gated_model_is_refused(
    hub, monkeypatch
):
    hub.has_cdn, model = False, settled()

    assert reads_right(PretrainedWeights(model), hub)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="A gated or private model needs HF_TOKEN"):
        PretrainedWeights(model)


def test_the_token_does_not_follow_a_redirect_that_only_a_read_meets(hub):
    hub.has_cdn = False
    weights = PretrainedWeights(settled())
    hub.has_cdn, before = True, hub.resolved.total()

    assert reads_right(weights, hub)
    assert (hub.resolved.total() - before, hub.tokens_at_cdn) == (1, [])


def test_an_expired_address_is_resolved_again_once_for_all_the_reads_that_meet_it(hub, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_BLOCK_BYTES", 500)
    weights, before = PretrainedWeights(settled()), hub.resolved.total()
    hub.signature += 1

    assert reads_right(weights, hub)
    assert hub.resolved.total() == before + 1


@pytest.mark.parametrize("fault", ["cut", "shifted", "busy"])
def test_a_read_that_goes_wrong_is_made_again(hub, fault):
    weights = PretrainedWeights(settled())
    hub.faults = [fault]

    assert reads_right(weights, hub)
    assert hub.faults == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("cut", "peer closed"), ("shifted", "the server sent bytes"), ("refused", "status 400")],
)
def test_a_read_that_keeps_going_wrong_is_an_outage_that_does_not_show_the_signed_address(hub, fault, reason):
    weights = PretrainedWeights(settled())
    hub.faults = [fault] * 3

    with pytest.raises(
        StorageError, match=rf"safetensors of team/model cannot be fetched.*{reason}"
    ) as error:
        reads_right(weights, hub)
    assert "signed" not in str(error.value)


def test_the_librarys_warning_of_a_busy_cdn_names_the_file_and_not_its_signed_address(hub, caplog):
    weights = PretrainedWeights(settled())
    hub.faults = ["busy"]

    assert reads_right(weights, hub)

    assert "signed" not in caplog.text
    assert re.search(f"429 .* {hub.url}/{NAME}/resolve/{COMMIT}/model-", caplog.text)


def test_a_server_that_ignores_ranges_is_refused_with_a_way_round_that_works(hub):
    hub.honours_ranges = False

    with pytest.raises(
        InputError, match=f"ignores requests for a range.*hf download {NAME} --revision {COMMIT}"
    ):
        PretrainedWeights(settled())
    huggingface_hub.snapshot_download(NAME, revision=COMMIT)
    assert reads_right(PretrainedWeights(settled()), hub)


def with_header(content, change):
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    change(header[next(name for name in header if name != "__metadata__")])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + length :]


DAMAGE = {
    "short": (lambda content: content[:-5], r"it has \d+ bytes, and its header calls for \d+"),
    "long": (lambda content: content + b"more", r"it has \d+ bytes"),
    "empty": (lambda content: b"", "it does not begin with a header"),
    "pointer": (lambda content: b"version https://git-lfs.github.com/spec/v1", "it does not begin with a"),
    "json": (lambda content: content[:8] + b"[" + content[9:], "its header is damaged"),
    "entry": (lambda content: with_header(content, lambda x: x.update(shape=[-1])), "its header is damaged"),
    "type": (
        lambda content: with_header(content, lambda x: x.update(dtype="F32")),
        "its header gives .* wrong",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_refused_by_name_on_the_hub_and_in_a_folder(hub, kind):
    damage, reason = DAMAGE[kind]
    (hub.folder / SHARD).write_bytes(damage((hub.folder / SHARD).read_bytes()))

    for source in (NAME, str(hub.folder)):
        with pytest.raises(InputError, match=rf"{SHARD}.* is not a whole safetensors file \({reason}"):
            PretrainedWeights(open_pretrained(model_with(pretrained=source)).model)


@pytest.mark.parametrize("name", ["model-9.safetensors", "../model/model-00001-of-00003.safetensors"])
def test_an_index_that_names_a_file_which_is_not_the_models_is_refused(hub, name):
    index = hub.folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SHARD, name))

    with pytest.raises(InputError, match=f"index.json names '{name}', which is not in team/model"):
        PretrainedWeights(settled())


def test_a_model_with_only_a_pickle_is_refused(hub):
    replace_model(hub, LLAMA)
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")

    with pytest.raises(InputError, match=r"team/model has no model\.safetensors\. A pickle"):
        PretrainedWeights(settled())


def test_a_tied_models_copy_of_its_embedding_is_known_by_a_few_rows(hub):
    replace_model(hub, model_with(**SIZES, tie_embeddings=True))
    tensors = load_file(file := hub.folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": (head := tensors["model.embed_tokens.weight"].copy())}, file)

    PretrainedWeights(settled())

    assert hub.weight_bytes.total() - header_bytes(hub.folder) < head.nbytes / 10
    head[-1] += 1
    save_file(tensors | {"lm_head.weight": head}, file)
    with pytest.raises(InputError, match=r"has the tensor lm_head\.weight"):
        PretrainedWeights(settled())


@pytest.mark.processes
@pytest.mark.slow
def test_preparing_fetches_the_headers_and_each_of_two_hosts_half_of_the_weights(tmp_path):
    model = model_with(**SIZES | {"width": 128, "mlp_width": 256}, kv_heads=2, tie_embeddings=False)

    size, fetched = measure(tmp_path, model, files=3)

    assert fetched["snapshot_download"].weight_bytes == size
    assert fetched["preparing"].weight_bytes == header_bytes(tmp_path / "model")
    for host in (fetched["host-0"], fetched["host-1"]):
        assert 0.49 < host.weight_bytes / size < 0.51
        assert host.disk_bytes < 0.02 * size
        assert host.resolver_requests < 10


def test_an_adapter_comes_from_the_hub_at_one_commit(hub, tmp_path):
    write_model(tmp_path / "base", LLAMA, 1)
    shapes = {"A": (2, 32), "B": (44, 2)}
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_{x}.weight": np.full(shape, layer + 1, "f")
        for layer in range(6)
        for x, shape in shapes.items()
    }
    save_file(tensors, hub.folder / "adapter_model.safetensors")
    (hub.folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    model = open_pretrained(model_with(pretrained=str(tmp_path / "base"), lora={"adapter": NAME})).model

    lora = (adapter := Adapter(model)).settings()

    assert (lora.rank, lora.alpha, lora.targets, lora.adapter_revision) == (2, 8, ("up",), COMMIT)
    values = adapter.read("layers.mlp.up_lora_b", (slice(4, 6), slice(None), slice(3)))
    np.testing.assert_array_equal(values, [np.full((2, 3), 5), np.full((2, 3), 6)])
