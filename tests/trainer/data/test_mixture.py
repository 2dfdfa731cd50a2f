import collections
import shutil

import numpy as np
import pytest

from meshwright.data.batches import mixed
from meshwright.data.mixture import Mixture
from meshwright.data.stages import continued_mixture
from meshwright.events import Step
from tests.trainer.hub.folders import write_lines
from tests.trainer.jobs import attempt, losses_of, tiny_job


def test_any_stretch_has_each_source_in_its_share_and_each_sources_rows_in_turn():
    mixture = Mixture.of([5, 7, 9, 3], [0.7, 0, 0.2, 0.1])
    for start in (0, 10**12 + 3):
        drawn = [mixture.at(position) for position in range(start, start + 100)]
        assert collections.Counter(source for source, _ in drawn) == {0: 70, 2: 20, 3: 10}
        for source in (0, 2, 3):
            assert set(np.diff([count for each, count in drawn if each == source])) == {1}


def test_new_weights_repeat_no_row_and_pass_over_none():
    sizes, rows, earlier = [40, 40], [], None
    for weights, start, end in (([3, 1], 0, 21), ([6, 2], 21, 30), ([1, 3], 30, 70)):
        mixture = Mixture.of(sizes, weights)
        if earlier:
            mixture = continued_mixture(
                Mixture.decode(earlier.encode()), mixture, start, [0, 1], restart=False
            )
        rows += map(mixed(earlier := mixture, seed=0), range(start, end))

    for source, count in ((0, 32), (1, 38)):
        alone = mixed(Mixture.of(sizes, [1 - source, source]), seed=0)
        assert [row for row in rows if row // 40 == source] == [*map(alone, range(count))]


def sources(folder, *weights):
    return [{"path": str(folder / f"{i}.jsonl"), "weight": weight} for i, weight in enumerate(weights)]


@pytest.fixture
def folder(tmp_path):
    for number, word in enumerate(("alpha ", "beta beta ")):
        write_lines(
            tmp_path / "data" / f"{number}.jsonl", [{"text": f"{i} {word * (i % 5)}"} for i in range(40)]
        )
    return tmp_path / "data"


@pytest.mark.slow
def test_a_mixture_goes_on_with_the_same_batches_on_other_meshes_after_its_files_have_moved(folder, tmp_path):
    def job(name, files, steps, **mesh):
        settings = {"data.train": sources(files, 2, 1), "checkpoint.directory": str(tmp_path / name)}
        return tiny_job(
            settings | {"training.steps": steps, "data.cache": str(tmp_path / f"cache-{steps}")}, **mesh
        )

    expected = losses_of(attempt(job("whole", folder, 20)))

    events = attempt(job("run", folder, 5, fsdp=4))
    events += attempt(job("run", moved := shutil.move(folder, tmp_path / "moved"), 11, data=2))
    events += attempt(job("run", moved, 20))

    assert losses_of(events) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_weighted_evaluation_is_the_weighted_mean_of_each_sources_loss(folder, tmp_path):
    def evaluated(name, data):
        settings = {"data.eval": data, "checkpoint.directory": str(tmp_path / name), "training.steps": 2}
        return next(x for x in attempt(tiny_job(settings)) if isinstance(x, Step) and x.eval_loss)

    alone = [evaluated(str(i), source["path"]) for i, source in enumerate(sources(folder, 1, 1))]
    both = evaluated("both", sources(folder, 3, 1))

    assert both.eval_loss == pytest.approx(0.75 * alone[0].eval_loss + 0.25 * alone[1].eval_loss, abs=1e-5)
    assert both.metrics == pytest.approx(
        {"eval_perplexity": np.exp(both.eval_loss), "eval_bits_per_byte": both.eval_loss / np.log(2)}
        | {f"eval_loss.{name}": row.eval_loss for name, row in zip("01", alone, strict=True)}
    )
