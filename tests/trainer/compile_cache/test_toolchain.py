"""The driver's file and the packages are real files. CUDA's libraries are stood in for."""

import types

import pytest
from jax._src import lib

from meshwright.compile_cache import toolchain
from meshwright.compile_cache.toolchain import describe_toolchain

DRIVER = (
    "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build  ({})\nGCC version: 12.3.0 \n"
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Describes the toolchain of a host with these changes."""
    monkeypatch.setattr(toolchain, "_DRIVER", tmp_path / "version")
    monkeypatch.syspath_prepend(tmp_path)
    packages = ("jax-cuda13-plugin", "jax_cuda13_pjrt", "nvidia-nccl-cu13", "libtpu", "pandas")

    def describe(platform, changes):
        versions = {"driver": "580.65.06", "builder": "root@a"} | changes
        (tmp_path / "version").write_text(DRIVER.format(versions["driver"], versions["builder"]))
        for name in packages:
            (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {versions.get(name, 1)}\n")
        libraries = {
            f"{name}_get_version": lambda name=name: versions.get(name, 1)
            for name in ("cuda_driver", "cuda_runtime", "cudnn", "cublas")
        }
        monkeypatch.setattr(lib, "cuda_versions", types.SimpleNamespace(**libraries))
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", versions.get("pool", "0.9"))
        return describe_toolchain(platform)

    return describe


def test_each_part_of_a_chips_toolchain_changes_its_description(host):
    parts = ["cuda_driver", "cuda_runtime", "cudnn", "cublas", "jax-cuda13-plugin", "jax_cuda13_pjrt"]
    changes = [{}, {"driver": "580.65.07"}, {"pool": "0.5"}, *({x: 2} for x in (*parts, "nvidia-nccl-cu13"))]
    assert len({host("gpu", change) for change in changes}) == len(changes)
    assert host("tpu", {}) != host("tpu", {"libtpu": 2})


def test_hosts_that_differ_in_nothing_that_compiles_share_their_programs(host):
    assert host("gpu", {}) == host("gpu", {"builder": "root@b", "pandas": 2, "libtpu": 2})


@pytest.mark.cuda_compiler
def test_the_cuda_plugin_answers_with_its_libraries_versions():
    assert all(hasattr(lib.cuda_versions, query) for query in toolchain._CUDA_QUERIES)
    assert "jax-cuda13-plugin==" in describe_toolchain("gpu").replace("_", "-")
