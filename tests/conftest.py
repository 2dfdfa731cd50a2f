"""Settings that must be in place before JAX or Ray is imported. Child processes inherit them."""

import gc
import importlib.util
import os
import tempfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Otherwise libtpu asks a cloud's metadata host about this machine.
# Nor may a bucket's client ask it for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = os.devnull
# Tests spend most of their time building tiny programs: in LLVM's passes, and collecting garbage.
# These flags change only how LLVM writes machine code. XLA's own program, which some tests read, is the same.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if os.environ["JAX_PLATFORMS"] == "cpu"
    else "--xla_backend_optimization_level=1",
)
gc.set_threshold(100_000, 20, 100)

# One compile cache and one home for the whole run. Workers of pytest-xdist inherit the folder.
if "MESHWRIGHT_TEST_SCRATCH" not in os.environ:
    _scratch = tempfile.TemporaryDirectory(prefix="meshwright-tests-")
    os.environ["MESHWRIGHT_TEST_SCRATCH"] = _scratch.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(os.environ["MESHWRIGHT_TEST_SCRATCH"], "compiled")
os.environ["MESHWRIGHT_HOME"] = os.path.join(os.environ["MESHWRIGHT_TEST_SCRATCH"], "home")
os.environ.pop("MESHWRIGHT_ADDRESS", None)
os.environ.pop("MESHWRIGHT_TOKEN", None)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Sends the tests of a file to one worker, so that its fixtures and programs are made once."""
    from xdist.scheduler import LoadGroupScheduling

    class ByGroupOrFile(LoadGroupScheduling):
        def _split_scope(self, nodeid):
            return super()._split_scope(nodeid).partition("::")[0]

    return ByGroupOrFile(config, log) if config.getvalue("dist") == "loadgroup" else None


def pytest_runtest_setup(item):
    for marker, package in (("libtpu", "libtpu"), ("cuda_compiler", "jax_cuda13_plugin")):
        if item.get_closest_marker(marker) and not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report
