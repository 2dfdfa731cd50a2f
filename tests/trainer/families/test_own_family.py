"""A family in the user's code: examples/own-family, and the guide's."""

import ast
import re
import sys
from pathlib import Path

import pytest

from meshwright import families, layers
from meshwright.families.olmo2 import Olmo2
from meshwright.hub.pretrained import settle_model
from meshwright.spec import InputError, check_change, parse_job, resolve, resolve_resources
from tests.examples.test_docs import run
from tests.trainer.jobs import attempt, losses_of, tiny_document
from tests.trainer.models.test_export import opened

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "own-family"
GUIDE = (ROOT / "docs/guides/adding-a-model.md").read_text()
MODEL = {"model.family": "lfm2:Lfm2", "model.layers": 2, "model.attention_layers": [1]}


def own_job(overrides=None):
    return resolve_resources(parse_job(tiny_document(MODEL | (overrides or {}))))


def settled(overrides=None):
    return resolve(settle_model(own_job(overrides))[0])


def test_the_example_imports_only_names_that_the_guide_shows():
    imports = [x for x in ast.walk(ast.parse((EXAMPLE / "lfm2.py").read_text())) if hasattr(x, "names")]
    ours = [x for x in imports if "meshwright" in ast.unparse(x)]
    assert {x.module for x in ours} == {"meshwright.families", "meshwright.layers"}
    assert {alias.name for x in ours for alias in x.names} <= {*families.__all__, *layers.__all__}
    assert [x for x in {*families.__all__, *layers.__all__} if not re.search(rf"`{x}\b", GUIDE)] == []


def test_the_guides_family_is_the_built_in_one():
    shown = run("guides/adding-a-model.md", __name__=__name__)["Olmo2"]()
    assert shown.hugging_face == Olmo2.hugging_face
    assert shown.architecture().pattern == Olmo2().architecture().pattern


def test_checking_a_job_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "unseen.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)

    assert own_job({"model.family": "unseen:Family"}).document()["model"]["attention_layers"] == [1]
    assert "unseen" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ({"model.family": "absent:Lfm2"}, "model.family: there is no module absent. Set code to the folder"),
        ({"model.family": "lfm2:Convolution"}, "lfm2 has no subclass of Family that is called Convolution"),
        ({"model.tap": 2}, "model.tap: unknown key. Did you mean taps"),
        ({"model.attention_layers": [2]}, "model.attention_layers: there is no layer 2"),
        (
            {"model.lora": {"targets": ["kernel"]}},
            "model.lora.targets: lfm2:Lfm2 has no kernel. Use input_gate",
        ),
    ],
)
def test_its_keys_are_checked_once_it_is_imported(overrides, error):
    with pytest.raises(InputError, match=error):
        settled(overrides)


def test_a_resume_compares_its_keys_with_or_without_the_class():
    stored = parse_job(settled({"model.taps": 4}).document(), may_be_prepared=True)

    for unchanged in (own_job(), settled({"model.taps": 4})):
        assert check_change(stored, unchanged) == []
    for changed in (own_job({"model.taps": 5}), settled()):
        with pytest.raises(InputError, match=r"model\.taps: the job was trained with 4"):
            check_change(stored, changed)


@pytest.mark.slow
def test_it_resumes_on_another_mesh_with_muon_and_its_checkpoint_imports_nothing_by_itself(tmp_path):
    def job(folder, steps, **mesh):
        settings = {"optimizer": {"name": "muon", "schedule": "constant"}, "parallelism.mesh": mesh}
        return settled(settings | {"checkpoint.directory": str(tmp_path / folder), "training.steps": steps})

    pieces = losses_of(attempt(job("a", 3, fsdp=2, tensor=2))) | losses_of(attempt(job("a", 6, fsdp=1)))

    assert pieces == pytest.approx(losses_of(attempt(job("b", 6, fsdp=1))), abs=1e-4)
    with pytest.raises(InputError, match="--family: SOURCE has lfm2:Lfm2"):
        opened(tmp_path / "a")
    with pytest.raises(InputError, match=r"checkpoint\.start_from has lfm2:Lfm2"):
        settled({"model": {}, "checkpoint.start_from": {"path": str(tmp_path / "a")}})
