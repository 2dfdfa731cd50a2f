from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import meshwright as mw
from meshwright.data import Batch
from meshwright.spec import InputError
from tests.trainer.jobs import batches_for, program_for
from tests.trainer.objectives.post_training import dpo_job

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "own-objective"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)


def sides_of(batch):
    """Each answer after its prompt in a row of its own, with a pair's chosen one first."""
    for row in map(Batch._make, zip(*batch, strict=True)):
        for pair in range(1, row.segment_ids.max() + 1):
            (places,) = np.nonzero(row.segment_ids == pair)
            first, second = np.split(places, np.flatnonzero(np.diff(row.positions[places]) < 1) + 1)
            for own in (first, [*first[: row.positions[second[0]]], *second]):
                yield [np.pad(x[own], (0, len(x) - len(own))) for x in row]


def test_the_guides_objective_is_the_example_and_gives_simpos_loss(tmp_path):
    program = program_for(dpo_job(tmp_path, {"objective": {"kind": "simpo:SimPO", "margin": 0.25}}))
    model, batch = program.model_in(program.init()), jax.device_get(next(batches_for(program)))

    total, count = jax.jit(lambda model: (*vars(program.task.loss(model, batch, None)).values(),)[:2])(model)

    sides = Batch(*map(np.stack, zip(*sides_of(batch), strict=True)))
    logarithms = log_softmax(jax.jit(lambda model: model.logits(model(sides)))(model), axis=2)
    picked = np.take_along_axis(logarithms, sides.targets[..., None], axis=2)[..., 0]
    chosen, rejected = np.average(picked, axis=1, weights=sides.weights).reshape(-1, 2).T
    assert count == len(chosen) > len(batch.tokens)
    assert total == pytest.approx(np.logaddexp(0, 0.25 - 2 * (chosen - rejected)).sum(), rel=1e-5)
    code = (EXAMPLE / "simpo.py").read_text().split("\n", 2)[2]
    assert code in (ROOT / "docs" / "guides" / "post-training.md").read_text()


class Misspelt(mw.Objective):
    records = "pair"

    def loss(self, forward):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("section", "error"),
    [
        ({"kind": "simpo:SimPO", "margins": 1}, "objective.margins: unknown key. Did you mean margin"),
        ({"kind": "simpo:SimPO", "beta": "high"}, "objective.beta: expected a number"),
        ({"kind": "simpo:jnp"}, "objective.kind: simpo has no subclass of Objective that is called jnp"),
        ({"kind": "meshwright:Objective"}, "objective.kind: meshwright:Objective needs a loss method"),
        ({"kind": f"{__name__}:Misspelt"}, "Misspelt has records = 'pair'. Use 'documents' or 'pairs'"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, section, error):
    with pytest.raises(InputError, match=error):
        program_for(dpo_job(tmp_path, {"objective": section}))
