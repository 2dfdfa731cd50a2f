"""`environment.pip` as a Ray `runtime_env`. An agent starts in it, and its worker uses the agent's Python."""

import hashlib
import importlib.metadata
import os
import re
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from meshwright.events import Failed
from meshwright.spec import JobSpec
from meshwright_client.wheels import wheels_of
from meshwright_service.cluster.archive import read_file
from meshwright_service.cluster.environment import USER_HOME
from meshwright_service.cluster.scratch import node_folder

ENVIRONMENT_ERROR = "environment_error"
_HELD = ("jax", "jaxlib", "ray")
_INSTALL_SECONDS = 1800


def runtime_env(document: dict[str, Any], code: bytes, gang_name: str) -> dict[str, Any] | Failed:
    """Runs on a rank's node, since the wheels' paths and the versions to hold are that node's."""
    spec = JobSpec.model_validate(document)
    try:
        staged = {path: _stage(Path(path), name, code) for path, name in wheels_of(spec).items()}
    except OSError as error:
        remedy = "Put the wheel in the code folder, or where the workers can see it."
        return Failed(ENVIRONMENT_ERROR, f"environment.pip: {error.filename}: {error.strerror}. {remedy}")
    settings = {name: value for name, value in spec.environment.variables.items() if name.startswith("PIP_")}
    packages = [
        *(staged.get(requirement, requirement) for requirement in spec.environment.pip),
        *(f"{name}=={importlib.metadata.version(name)}" for name in _HELD),
        # Ray reuses an environment whose list is the same, whichever index it came from.
        f"# {hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()}",
    ]
    # Ray remembers a failure for ten minutes, unless something differs.
    variables = {**settings, "MESHWRIGHT_GANG": gang_name}
    # Nobody is there to type a password, and pip or Git would wait for one until the install timed out.
    variables |= {"PIP_NO_INPUT": "1", "GIT_TERMINAL_PROMPT": "0"}
    if home := os.environ.get(USER_HOME):
        variables["HOME"] = home  # For pip's own settings.
    return {"pip": packages, "env_vars": variables, "config": {"setup_timeout_seconds": _INSTALL_SECONDS}}


def install_failure(report: str) -> Failed:
    """Extracts pip's error from Ray's report, which wraps pip's last lines in a traceback."""
    errors = re.findall(r"^\s*(?:ERROR|error): (?!Ignored )(.+)", report, re.MULTILINE)
    if "within the timeout" in report:
        errors = [f"it took over {_INSTALL_SECONDS // 60} minutes"]
    why = (errors or report.strip().splitlines()[-1:])[0].strip().rstrip(".")[:300]
    if "conflicting dependencies" in why:
        why += ". JAX and Ray stay at the cluster's versions"
    message = f"environment.pip: the install failed: {why}. The job's logs have more."
    output = re.split(r"Last \d+ lines of stdout:\n", report)[-1]
    return Failed(ENVIRONMENT_ERROR, message, textwrap.dedent(output).strip())


def _stage(path: Path, name_in_code: str | None, code: bytes) -> str:
    """Copies a wheel to a folder named by its hash, so that a rebuilt wheel gets a new environment."""
    content = path.read_bytes() if name_in_code is None else read_file(code, name_in_code)
    target = node_folder() / "wheels" / hashlib.sha256(content).hexdigest() / path.name
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, target)
    return target.as_uri()
