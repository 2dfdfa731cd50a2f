"""The measurements on virtual devices, with faults put in. Their clock is made up, or not looked at."""

import itertools
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from meshwright.diagnosis import chip_rates, measuring, nccl
from meshwright.diagnosis.collective_rates import Collectives
from meshwright.diagnosis.figures import Transfer
from meshwright.diagnosis.verdicts import judge
from meshwright.ops.verification import Verdict

MIB = 2**20


@pytest.fixture
def a_call_takes_a_second(monkeypatch):
    """The clock is read before and after 8 calls."""
    monkeypatch.setattr(chip_rates, "time", SimpleNamespace(perf_counter=itertools.count(step=8).__next__))


def two_hosts_of_four(scope):
    return Collectives(np.array(jax.devices()).reshape(2, 4), scope)


def test_rates_count_the_work_of_one_chip(a_call_takes_a_second):
    assert chip_rates.product_rate(jax.devices()[1]) == (2 * 512**3, True)
    assert chip_rates.memory_rate(jax.devices()[1]) == 64 * MIB
    assert two_hosts_of_four("network").exchange([(1, 5)]) == [
        Transfer("exchange", "network", (1, 5), 2 * MIB)
    ]
    # In a ring of n, a chip sends (n - 1) / n of the array twice.
    assert two_hosts_of_four("link").all_reduce() == [Transfer("all-reduce", "link", (0, 1, 2, 3), 3 * MIB)]
    assert two_hosts_of_four("network").all_reduce() == [
        Transfer("all-reduce", "network", (*range(8),), 2 * MIB)
    ]


def test_wrong_products_and_collectives_are_noticed(a_call_takes_a_second, monkeypatch):
    monkeypatch.setattr(chip_rates, "_multiply", lambda x, y: (x @ y).at[:, 7].set(0))
    monkeypatch.setattr(jax.lax, "ppermute", lambda x, *_: x)
    monkeypatch.setattr(jax.lax, "psum", lambda x, *_: 4 * x)
    collectives = two_hosts_of_four("link")
    assert not chip_rates.product_rate(jax.devices()[0])[1]
    assert [each.is_correct for each in (*collectives.exchange([(0, 1)]), *collectives.all_reduce())] == [
        False
    ] * 2


@pytest.mark.slow
def test_each_device_is_verified_and_those_that_fail_are_named(a_call_takes_a_second, monkeypatch):
    def verify(device):
        if device.id == 6:
            raise jax.errors.JaxRuntimeError("INTERNAL: an illegal instruction")
        return [Verdict("attention", device.id != 3, "Its error.")]

    monkeypatch.setattr(measuring, "verify_usual_kernels", verify)
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    checks = judge(measuring.measure())
    assert {check.name: check.suspects for check in checks if not check.ok} == {
        "kernel attention": ("device 3 of here",),
        "kernel launch": ("device 6 of here",),
    }
    assert [len(check.rates) for check in checks[2:]] == [8, 8, 8, 1]


def test_a_worker_reads_and_removes_its_own_log_of_nccl(tmp_path):
    (tmp_path / f"{os.getpid()}.log").write_text("Channel 00/0 : 8[0] -> 0[0] [send] via NET/Socket/0\n")
    assert nccl.take_log(f"{tmp_path}/%p.log").transports == ("NET/Socket",)
    assert list(tmp_path.iterdir()) == []
