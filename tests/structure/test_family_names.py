"""Outside its own file and the table, no code knows a family's name."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from meshwright.families.table import FAMILIES

ROOT = Path(__file__).parents[2]
OWN_FILES = {name: Path(inspect.getfile(family)).name for name, family in FAMILIES.items()}
FOLDER = ROOT / "trainer/meshwright/families"

DEFAULT_FAMILY = ("trainer/meshwright/families/config.py", "llama")


def names_of(name):
    family = FAMILIES[name]
    return {name, family.__name__, family.hugging_face.model_type, family.hugging_face.class_name}


def families_in(source):
    """Those whose name is a whole string, an identifier, or a module that is imported."""
    words = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(value=str(word)) | ast.Name(id=word) | ast.Attribute(attr=word):
                words.add(word)
            case ast.ImportFrom(module=str(word)) | ast.alias(name=word):
                words.update(word.split("."))
    # `qwen` stands for qwen2 and qwen3, as in a test of how a name starts.
    return {name for name in FAMILIES if words & {*names_of(name), name.rstrip("0123456789")} - {"gpt"}}


def test_only_a_familys_own_file_and_the_table_name_it():
    found = set()
    for path in [*(ROOT / "trainer").rglob("*"), *(ROOT / "service").rglob("*")]:
        if path.suffix == ".py" and path != FOLDER / "table.py":
            names = {name for name in families_in(path.read_text()) if path != FOLDER / OWN_FILES[name]}
        elif path.suffix in (".html", ".js"):
            names = {name for name in FAMILIES if re.search(rf"""["']{name}["']""", path.read_text())}
        else:
            continue
        found |= {(path.relative_to(ROOT).as_posix(), name) for name in names}
    assert found == {DEFAULT_FAMILY}


@pytest.mark.parametrize(
    "source",
    [
        'if model.family == "gpt2": pass',
        'has_bias = model.family in ("qwen2", "other")',
        'match model.family:\n case "olmo2": pass',
        'model.family.startswith("gemma")',
        "isinstance(model, Phi3)",
        "from meshwright.families.mistral import X",
        'config["model_type"] == "gemma3_text"',
    ],
)
def test_a_branch_on_a_name_is_found(source):
    assert families_in(source)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_file_is_short(name):
    assert len((FOLDER / OWN_FILES[name]).read_text().splitlines()) <= 150
