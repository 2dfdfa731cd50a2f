import contextlib
import inspect
import math
import os
import random
import resource
import subprocess
import sys
import time
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from meshwright.launch.child import process_state
from meshwright.rewards import RewardError, Sample, Scorer
from meshwright.rewards import scorer as scoring
from meshwright.spec import InputError
from meshwright.spec.objective import RewardSpec
from tests.trainer.jobs import RARELY
from tests.trainer.rewards import functions

pytestmark = pytest.mark.processes
TWO_CORES = pytest.mark.skipif(os.cpu_count() == 1, reason="One core gets one process.")


@pytest.fixture(autouse=True)
def in_the_code(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def scorer_of(*names, seconds=60.0):
    rewards = [x if isinstance(x, RewardSpec) else RewardSpec(entry=f"functions:{x}") for x in names]
    return contextlib.closing(Scorer(rewards, seconds))


def samples(*fields, prompt="What is 2 + 2?"):
    return [Sample(prompt, "four", x, 7 + i, f"answer {i} to row 17") for i, x in enumerate(fields)]


def wait_for_end(pids):
    deadline = time.monotonic() + 30
    while any(process_state(int(pid)) != "Z" for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_function_scores_each_answer_with_its_own_copy_of_the_fields_and_the_samples_seed():
    halved = RewardSpec(entry="functions:length", args={"per": 2}, weight=10)
    with scorer_of("length", halved, "is_right", "is_right", "noise") as scorer:
        assert scorer.names == ("length", "length_2", "is_right", "is_right_2", "noise")
        scores = scorer(samples({"solution": "four"}, {"solution": "five"}, {}))
        assert scorer([]).shape == (0, 5)
    noise = [random.Random(seed).random() + np.random.RandomState(seed).rand() for seed in (7, 8, 9)]
    expected = [[4, 2, 1, 1, noise[0]], [4, 2, 0, 0, noise[1]], [4, 2, math.nan, math.nan, noise[2]]]
    np.testing.assert_array_equal(scores, np.array(expected, np.float64), strict=True)


def test_no_name_is_that_of_another_function_or_metric():
    rewards = [RewardSpec(entry=x) for x in ("a:f", "b:Judge.f", "a:f_2", "a:std")]
    assert scoring._names(rewards) == ("f", "f_3", "f_2", "std_2")


def test_a_function_runs_on_a_main_thread_with_no_accelerator_and_may_return_any_kind_of_number(capfd):
    values = [np.float32(0.5), np.True_, np.array(3), Fraction(1, 4), Decimal("1.5"), False]
    with scorer_of("acting") as scorer:
        first, second = (scorer(samples({"act": "look around"})) for _ in range(2))
        assert first == second != os.getpid()
        assert scorer(samples(*({"value": x} for x in values)))[:, 0].tolist() == [0.5, 1, 3, 0.25, 1.5, 0]
        os.kill(int(first.item()), 9)
        wait_for_end([first.item()])
        assert scorer(samples({"value": 2})) == 2
    assert capfd.readouterr().out == "seen: cpu '' False\n" * 2


@TWO_CORES
def test_slow_calls_run_side_by_side_and_the_first_sample_that_fails_is_named(tmp_path):
    beats = []
    with scorer_of("acting") as scorer:
        met = scorer(samples(*[{"act": "meet", "folder": str(tmp_path)}] * 2), lambda: beats.append(1))
        assert met[0] != met[1]
        assert len(beats) > 2
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "word " * 99}]
        with pytest.raises(RewardError) as caught:
            scorer(samples({"value": 1}, {"act": "raise", "after": 0.5}, {"value": "x"}, prompt=chat))
    line = inspect.getsourcelines(functions._raise)[1] + 2
    assert str(caught.value) == (
        "objective.rewards: functions:acting raised an error for answer 1 to row 17. "
        f"ValueError (functions.py, line {line}): no good: None. "
        f"The prompt was '{'word ' * 32}[...]', and the answer 'four'."
    )
    assert caught.value.details.startswith(f"prompt = {chat}\nanswer = 'four'\nfields = {{'act': 'raise'")
    assert caught.value.details.endswith("A second line.\n")
    wait_for_end(met[:, 0])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"value": math.nan}, "returned nan for answer 1 .* Return a finite number"),
        ({"act": "crash"}, "ended its process for answer 1 .* killed by SIGSEGV"),
        pytest.param({"value": "1.0"}, "returned '1.0' for", marks=RARELY),
        pytest.param({"value": [1.0]}, r"returned \[1.0\] for", marks=RARELY),
        pytest.param({"value": -math.inf}, "returned -inf for", marks=RARELY),
        pytest.param({"value": 10**400}, r"returned 10+\[...\] for", marks=RARELY),
        pytest.param({"act": "exit"}, r"raised an error .* SystemExit: 3 \(functions.py", marks=RARELY),
        pytest.param({"act": "vanish"}, "ended its process .* exited with status 4", marks=RARELY),
    ],
)
def test_a_function_that_gives_no_score_is_named_with_the_sample(fields, said):
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with scorer_of("acting") as scorer, pytest.raises(RewardError, match=f"functions:acting {said}"):
        scorer(samples({"value": 1}, fields))


def test_a_function_that_hangs_is_named_and_ended_with_its_children(capfd):
    with scorer_of("acting", seconds=1) as scorer, pytest.raises(RewardError) as caught:
        scorer(samples({"act": "hang"}))
    assert "functions:acting took over 1 s for answer 0 to row 17" in str(caught.value)
    assert "objective.reward_timeout_seconds" in str(caught.value)
    printed, stack = capfd.readouterr()
    assert "in _start_a_child_and_hang" in stack
    assert len(printed.split()) == 2
    wait_for_end(printed.split())


@pytest.mark.slow
def test_the_processes_and_their_children_end_when_the_worker_is_killed():
    program = (
        "from meshwright.rewards import *; from meshwright.spec.objective import RewardSpec\n"
        "Scorer([RewardSpec(entry='functions:acting')], 600)([Sample('', '', {'act': 'hang'}, 0, '')])"
    )
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as worker:
        pids = worker.stdout.readline().split()
        worker.kill()
    assert len(pids) == 2
    wait_for_end(pids)


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        (
            {"entry": "functions:trl_style"},
            r"as in TRL. Write it as `def trl_style\(prompt, answer, fields\)`",
        ),
        pytest.param({"entry": "functions:two_arguments"}, "too many positional", marks=RARELY),
        pytest.param({"entry": "functions:length", "args": {"pre": 2}}, "argument 'pre'", marks=RARELY),
        pytest.param({"entry": "functions:lenght"}, "has no function lenght", marks=RARELY),
        pytest.param({"entry": "nowhere:length"}, "there is no module nowhere", marks=RARELY),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_any_answer(reward, said):
    with pytest.raises(InputError, match=f"^objective.rewards: .*{said}"):
        scorer_of("length", RewardSpec(**reward))


@pytest.mark.slow
def test_a_module_that_hangs_as_it_is_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scoring, "IMPORT_SECONDS", 1)
    with pytest.raises(RewardError, match="stuck:score took over 1 s as it was imported"):
        scorer_of(RewardSpec(entry="stuck:score"), seconds=1)
