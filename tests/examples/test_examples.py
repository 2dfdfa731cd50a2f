import importlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import meshwright as mw
from meshwright.events import Result
from meshwright.launch.local import LocalRun
from meshwright.spec import load_job, resolve, resolve_resources
from tests.trainer.jobs import attempt
from tests.trainer.tasks.runs import rows_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    def example(name):
        monkeypatch.syspath_prepend(EXAMPLES / name)
        return importlib.import_module(name)

    return example


def train(name, directory):
    spec = load_job(
        EXAMPLES / name / "job.yaml", {"checkpoint.directory": str(directory), "resources.hosts": 1}
    )
    return rows_of(attempt(resolve(resolve_resources(spec))))[-1]


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: path.parent.name)
def test_every_job_file_is_accepted(path):
    spec = resolve_resources(load_job(path))
    assert spec.leaves_open("vocab_size") or resolve(spec).resources.devices == 4


@pytest.mark.slow
def test_the_denoiser_removes_most_noise_and_its_weights_come_back(example, tmp_path):
    denoiser = example("denoiser")

    assert train("denoiser", tmp_path).eval_loss < 0.3**2 / 5

    model = mw.restore(tmp_path, like=nnx.eval_shape(lambda: denoiser.Denoiser(16, nnx.Rngs(0))))
    clean = denoiser.waves(np.arange(9000, 9008), 16)
    noisy = clean + np.random.default_rng(0).normal(0, 0.3, clean.shape).astype("f4")
    assert np.mean((model(noisy) - clean) ** 2) < 0.3**2 / 5


@pytest.mark.slow
def test_the_classifier_tells_the_spirals_apart(example, tmp_path):
    example("classifier")
    assert train("classifier", tmp_path).metrics["eval_accuracy"] > 0.95


def assert_are_the_rates(rates, decay, count):
    np.testing.assert_allclose(rates, np.linspace(0.1, 0.8, count), atol=1e-4)
    plain = jax.jit(jax.vmap(decay.fit, in_axes=(0, None, 0)))(*decay.problems(count))
    np.testing.assert_allclose(rates, plain, rtol=1e-6)


@pytest.mark.parametrize("count", [pytest.param(8, marks=pytest.mark.exhaustive), 13])
@pytest.mark.slow
def test_the_fits_find_the_rates_and_equal_vmaps(example, count):
    decay = example("decay")

    rates = decay.main(count)["rates"]

    assert_are_the_rates(rates, decay, count)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.exhaustive
def test_the_fits_run_as_a_script_on_two_hosts(example):
    events = list(
        LocalRun(load_job(EXAMPLES / "decay/job.yaml"), os.environ["JAX_COMPILATION_CACHE_DIR"]).events()
    )

    [result] = [event.value for event in events if isinstance(event, Result)] or pytest.fail(str(events))
    assert_are_the_rates(result["rates"], example("decay"), 13)
