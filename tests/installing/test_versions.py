"""What pyproject.toml admits, against the tested versions in constraints.txt."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = ["3.11", "3.12", "3.13"]


def applying(lines, python):
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate({"python_version": python}):
            yield canonicalize_name(requirement.name), requirement.specifier


def pins(python):
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    return {name: Version(next(iter(pin)).version) for name, pin in applying(lines, python)}


def bounds(extra, python="3.13"):
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return dict(applying(lines, python))


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("extra", ["", "dev", "gcs", "mlflow", "s3", "tpu", "wandb"])
def test_every_requirement_has_a_tested_version_that_it_admits(extra, python):
    tested = pins(python)
    for name, admitted in bounds(extra, python).items():
        assert name == "pip" or tested[name] in admitted, name


@pytest.mark.parametrize(
    ("extra", "name"),
    [("", "flax"), ("", "jax"), ("", "jaxlib"), ("", "ray"), ("cuda", "jax"), ("tpu", "jax")],
)
def test_nothing_newer_than_tested_is_admitted_where_private_parts_are_used(extra, name):
    newest, admitted = pins(PYTHONS[-1])[name], bounds(extra)[name]
    major, minor, micro = newest.release
    later = [f"{newest}.1", f"{major}.{minor}.{micro + 1}", f"{major}.{minor + 1}.0", f"{major + 1}.0.0"]

    assert newest in admitted
    assert list(admitted.filter(later)) == []


def test_the_cuda_extra_starts_at_the_first_jax_with_right_offsets_for_grouped_queries():
    assert list(bounds("cuda")["jax"].filter(["0.10.2", "0.11.1", "0.11.2"])) == ["0.11.2"]
    assert "0.11.2" in bounds("")["jax"]
    assert "0.11.2" in bounds("")["jaxlib"]


def test_a_flax_that_does_not_import_with_the_newer_jax_is_not_admitted_beside_it():
    assert list(bounds("", "3.12")["flax"].filter(["0.12.8", "0.12.9", "0.12.10"])) == ["0.12.10"]


def test_the_cuda_plugin_is_pinned_to_the_release_of_jax():
    tested = pins(PYTHONS[-1])
    assert tested["jax-cuda13-plugin"] == tested["jax-cuda13-pjrt"] == tested["jax"]


def test_python_3_12_gets_the_same_packages_as_3_13_which_ci_checks():
    assert pins("3.12") == pins("3.13")
