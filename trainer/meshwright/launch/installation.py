"""Telling a broken installation from other errors, with the versions that are needed to mend it."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator

_PACKAGES = {"JAX": "jax", "jaxlib": "jaxlib", "Flax": "flax", "Optax": "optax", "Orbax": "orbax-checkpoint"}


class BrokenInstallation(Exception):
    """Meshwright's own libraries do not import. The message is one line, and the cause is their error."""


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Turns any error into `BrokenInstallation`. Wrap only imports of Meshwright's own modules in it."""
    try:
        yield
    except (Exception, SystemExit) as error:  # Libraries that do not match may raise anything.
        said = f"{type(error).__name__}: {error}".strip().replace("\n", " ").rstrip(".")
        raise BrokenInstallation(
            f"Meshwright's libraries do not import: {said}. Installed: {_installed_versions()}. "
            "Install Meshwright again, with `--constraint constraints.txt` for the versions that it was "
            "tested with. If a job sets environment.pip or environment.variables, check those first."
        ) from error


def _installed_versions() -> str:
    """Reads the versions from the packages' metadata, without importing them."""
    versions = [f"Python {platform.python_version()}"]
    for name, package in _PACKAGES.items():
        try:
            versions.append(f"{name} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"{name} missing")
    return ", ".join(versions)
