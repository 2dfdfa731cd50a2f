"""The simulated cluster of `benchmarks.fair_share`, at a small size."""

import re
import sys

import pytest

from benchmarks.fair_share import __main__ as fair_share
from benchmarks.fair_share import month

HOUR = 3600.0


def test_the_figures_of_two_jobs_that_take_turns_are_those_worked_out_by_hand(monkeypatch):
    jobs = [(0.0, "ada", 8, 0, 0.9 * HOUR), (0.0, "ada", 8, 0, HOUR)]
    monkeypatch.setattr(month, "quotas_of", lambda *_: {"ada": 8})
    monkeypatch.setattr(month, "submissions", lambda *_: iter(jobs))
    found = month.simulate(users=1, chips=8, days=0.1, seed=0, tick=300)
    # The first starts for 5 minutes and trains for 54. The second gets its chips a minute after that.
    assert (found.held, found.training) == pytest.approx((59 / 60, 54 / 60))
    assert found.contended_days == pytest.approx(1 / 24)
    assert found.shares == [month.Share(8, pytest.approx(59 / 60), only_large=0)]


def test_it_reports_the_pass_and_the_share_of_every_user(monkeypatch, capsys):
    flags = "--users 3 --chips 48 --days 4 --tick 900 --seeds 0 --waiting 40"
    monkeypatch.setattr(sys, "argv", ["fair_share", *flags.split()])
    monkeypatch.setattr(fair_share.gc, "freeze", lambda: None)
    fair_share.main()
    said = capsys.readouterr().out
    assert "A pass with 40 jobs waiting" in said
    held, trained = map(float, re.search(r"([\d.]+)% of the chips were held and ([\d.]+)%", said).groups())
    assert 0 < trained < held <= 100
    assert sum(map(int, re.findall(r"(\d+) of them held", said))) + said.count("One held") == 3
