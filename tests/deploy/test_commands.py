"""The commands that no test runs are given to their programs' own parsers."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
import typer.main
import yaml

from meshwright_service.cli.commands import app
from tests.deploy.guide import BLOCKS, ROOT, Block
from tests.deploy.images import instructions
from tests.deploy.programs import need

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")]

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
STEPS = sorted({step for tag in ("cpu", "cuda", "tpu") for step in instructions(tag)})
NOT_RUN = [
    *(line for text in BLOCKS if text not in [block.text for block in Block] for line in text.splitlines()),
    *yaml.safe_load((ROOT / "deploy/ray/cluster.yaml").read_text())["setup_commands"],
    *(text for keyword, text in STEPS if keyword == "RUN" and text.startswith("pip")),
]


def parse(words):
    from pip._internal.commands import create_command
    from ray.scripts.scripts import cli as ray

    match [os.path.basename(words[0]), *words[1:]]:
        case ["meshwright", name, *rest]:
            typer.main.get_command(app).commands[name].make_context(name, rest)
        case ["ray", name, *rest]:
            ray.commands[name].make_context(name, rest)
        case ["pip", "install", *rest]:
            _, (wanted,) = create_command("install").parse_args(rest)
            assert set(re.fullmatch(r"\.\[(.*)\]", wanted)[1].split(",")) <= EXTRAS.keys()
        case ["python3" | "python3.12", "-m", "venv", *rest]:
            subprocess.run([sys.executable, "-m", "venv", *rest, "--help"], check=True)
        # These two read every flag before they see that help is wanted, and then do nothing else.
        case ["kubectl", *rest]:
            subprocess.run(["kubectl", *rest, "--help"], check=True)
        case ["docker", "compose", *rest]:
            subprocess.run(["docker-compose", *rest, "--help"], check=True)
        case _:
            raise AssertionError(f"No test runs or parses {words}.")


@pytest.mark.parametrize("line", NOT_RUN)
def test_a_command_that_is_not_run_is_accepted_by_its_parser(line, monkeypatch):
    need("kubectl", "docker-compose")
    monkeypatch.chdir(ROOT)
    words = shlex.split(re.sub(r"^(sudo|IMAGE=\S+|cd \S+ &&) ", "", line))
    parse(words)
    assert all(
        os.path.exists(word) for word in words if word.startswith(("deploy/", "examples/", "constraints"))
    )


@pytest.mark.parametrize("program", ["kubectl apply", "docker compose up", "ray up", "meshwright cluster"])
def test_those_parsers_refuse_a_wrong_flag(program):
    need("kubectl", "docker-compose")
    with pytest.raises(Exception, match="--no-such-flag"):
        parse([*program.split(), "--no-such-flag"])


def test_systemd_accepts_the_units(tmp_path):
    need("systemd-analyze")
    for unit in (ROOT / "deploy/systemd").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/meshwright", sys.prefix))
    units = sorted(tmp_path.iterdir())
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), result.returncode) == (4, 0), result.stderr
    assert "meshwright" not in result.stderr  # A setting that it does not know gets only a warning.


def test_the_workers_unit_outlasts_rays_drain_and_may_lock_memory():
    lines = (ROOT / "deploy/systemd/meshwright-worker.service").read_text().splitlines()
    assert {"TimeoutStopSec=600", "Environment=RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=570"} <= set(lines)
    assert {"KillMode=mixed", "LimitMEMLOCK=infinity"} <= set(lines)


def test_the_images_install_works_on_what_dockerignore_lets_in(tmp_path):
    first, *rest = (line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#")
    context, target = tmp_path / "context", tmp_path / "installed"
    context.mkdir()
    assert first == "*"
    for name in (line[1:] for line in rest if line.startswith("!")):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    (install,) = (
        text for keyword, text in instructions("cpu") if keyword == "RUN" and text.startswith("pip")
    )
    command = [sys.executable, "-m", *shlex.split(install), "--no-deps", "--target", target]
    subprocess.run(command, cwd=context, check=True)

    program, *arguments = yaml.safe_load(dict(instructions("cpu"))["CMD"])
    variables = os.environ | {"PYTHONPATH": str(target)}
    assert b"serve" in subprocess.check_output([target / "bin" / program, *arguments], env=variables)
    assert {path.parent.name for path in target.glob("*/py.typed")} >= {
        "meshwright",
        "meshwright_client",
        "meshwright_service",
    }


def test_making_secrets_again_keeps_them_and_keeps_other_users_out(checkout):
    folder = checkout / "deploy/secrets"
    with (folder / "service.env").open("a") as file:
        file.write("HF_TOKEN=a b\nOTHER=$x\n")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    subprocess.run(["bash", "-ec", Block.SECRETS.text], cwd=checkout, check=True)

    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert len({before[name] for name in ("token", "view-token", "ray-token")}) == 3
    assert folder.stat().st_mode & 0o777 == 0o700


def test_no_machines_bundle_has_the_services_secrets_or_the_authoritys_key(checkout):
    (folder := checkout / "deploy/secrets").joinpath("10.0.0.2").mkdir()
    (folder / "10.0.0.2/service.key").touch()
    subprocess.run(["bash", "-ec", Block.BUNDLES.text], cwd=checkout, check=True)
    head, worker, service = (set(os.listdir(folder / name)) for name in ("10.0.0.2", "10.0.0.3", "service"))

    assert head == worker == {"ray-ca.pem", "ray.env", "ray.key", "ray.pem", "storage.env"}
    assert service == {"service.env", "service.key", "service.pem"}
    refused = subprocess.run(
        [checkout / "deploy/systemd/make-bundles", "head"], capture_output=True, text=True
    )
    assert (refused.returncode, refused.stderr.split(".")[0]) == (2, "head is not an IPv4 address")
