"""Every command in the docs is loaded by the program that it is for. The tutorials' are also run."""

import importlib.util
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
from tensorboard import program

from meshwright.spec import load_job, parse_override
from meshwright_service.cli.commands import app
from meshwright_service.server import Tls
from tests.examples.test_docs import PAGES, ROOT, blocks

# tests/deploy runs what these two pages give to other programs.
DEPLOYING = ("deployment.md", "operations.md")


def commands(page):
    """Each as its words, and whether it is whole. One in a sentence may leave its arguments out."""
    lines = "".join(blocks("sh", page)).replace("\\\n", " ").splitlines()
    named = re.findall(r"`((?:meshwright|make|python|pip) [^`]+)`", page.read_text())
    for text in [*lines, *named]:
        simple = re.sub(r"^\w+=\$\((.*)\)$", r"\1", text).partition(" > ")[0]
        words = (
            shlex.split(simple, comments=True) if page.name not in DEPLOYING or "meshwright " in text else []
        )
        while words and re.match(r"\w+=", words[0]):
            del words[0]
        if words and (page.name not in DEPLOYING or words[0] == "meshwright"):
            yield words, text in lines


def load_meshwright(words, is_whole, folder):
    group = typer.main.get_command(app)
    if words[0].startswith("-"):
        assert any(words[0] in each.opts for each in group.params)
        return
    command = group.commands[words[0]]
    if hasattr(command, "commands") and words[1:]:
        command, words = command.commands[words[1]], words[1:]
    flags = {flag for each in command.params for flag in each.opts}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags
    if is_whole and (overrides := command.make_context(words[0], words[1:]).params.get("overrides")):
        (folder / "job.yaml").write_text(
            "model: {preset: llama3.2-1b}\ndata: {train: x}\ntraining: {steps: 9000}"
        )
        load_job(folder / "job.yaml", dict(map(parse_override, overrides)))


def load_make(words, is_whole, folder):
    subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)


def load_python(words, is_whole, folder):
    path = ROOT / words[0]
    if words[0] == "-m":
        module = importlib.util.find_spec(words[1])
        path = (
            Path(module.origin).with_name("__main__.py")
            if module.submodule_search_locations
            else Path(module.origin)
        )
    source = path.read_text()
    assert "__main__" in source or path.name == "__main__.py"
    assert all(f'"{word}"' in source for word in words if word.startswith("--"))
    assert all((ROOT / word).exists() for word in words if "/" in word)


def load_pip(words, is_whole, folder):
    from pip._internal.commands import create_command

    options, requirements = create_command(words[0]).parse_args(words[1:])
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all((ROOT / path).exists() for path in options.constraints)
    assert set(re.findall(r"\w+", " ".join(each for each in requirements if each.startswith(".")))) <= set(
        extras
    )


def load_openssl(words, is_whole, folder):
    subprocess.run(["openssl", *words], cwd=folder, check=True, capture_output=True)
    assert Tls(folder / "service.pem", folder / "service.key").names == ["train.example.com"]


def load_tensorboard(words, is_whole, folder):
    program.TensorBoard().configure(["tensorboard", *words])


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_each_command_loads(page, tmp_path, monkeypatch):
    for chips in blocks("yml", ROOT / "docs" / "guides" / "adding-a-chip.md"):
        (tmp_path / "chips.yaml").write_text(chips)
        monkeypatch.setenv("MESHWRIGHT_CHIPS", str(tmp_path / "chips.yaml"))
    for (name, *words), is_whole in commands(page):
        globals()[f"load_{name}"](words, is_whole, tmp_path)
