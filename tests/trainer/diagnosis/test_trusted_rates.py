"""Which of a check's rates are sound enough to plan with."""

import dataclasses

import pytest

from meshwright.diagnosis.figures import NcclLog
from meshwright.diagnosis.trusted_rates import links_to_keep
from tests.trainer.diagnosis.figures import changed, healthy, over_tcp


def kept(figures):
    links, notes = links_to_keep(figures, "j1", "2026-03-01T09:30:00Z", {})
    return {link.scope: (link.bytes_per_second, link.over_tcp) for link in links}, " ".join(notes)


def with_pair(figures, pair, **values):
    return changed(figures, "transfers", lambda each: (each.kind, each.chips) == ("exchange", pair), **values)


WITHIN, BETWEEN = {"link": (340e9, False)}, {"network": (34e9, False)}


@pytest.mark.parametrize(
    ("hosts", "chips", "expected"), [(4, 4, WITHIN | BETWEEN), (1, 4, WITHIN), (4, 1, BETWEEN), (1, 1, {})]
)
def test_a_check_gives_a_rate_only_for_links_that_it_used(hosts, chips, expected):
    assert kept(healthy(hosts, chips)) == (expected, "")


def test_tcp_between_all_hosts_is_kept_even_if_pairs_differ():
    figures = with_pair(over_tcp(healthy(), 1e9), (0, 4), bandwidth=0.5e9)
    assert kept(figures) == (WITHIN | {"network": (1e9, True)}, "")


@pytest.mark.parametrize(
    ("figures", "why"),
    [
        (with_pair(healthy(), (0, 4), bandwidth=20e9), "slower than their peers"),
        (with_pair(over_tcp(healthy(), 1e9), (0, 4), bandwidth=0.1e9), "slower than their peers"),
        (with_pair(healthy(), (0, 4), is_correct=False), "wrong values"),
        (changed(healthy(), "hosts", 2, nccl=NcclLog(("NET/Socket",))), "only some hosts"),
    ],
)
def test_a_fault_between_hosts_leaves_only_the_rate_within_them(figures, why):
    rates, notes = kept(figures)
    assert rates == WITHIN
    assert notes.startswith("The rate between hosts is not kept")
    assert why in notes


def test_a_host_with_a_fault_does_not_count_toward_the_rate_within_hosts():
    def slow_sum(figures):
        return changed(figures, "transfers", lambda each: each.chips == (0, 1, 2, 3), bandwidth=20e9)

    assert kept(slow_sum(healthy(2))) == (WITHIN | BETWEEN, "")
    assert kept(slow_sum(with_pair(healthy(1), (0, 1), bandwidth=20e9)))[0] == {}


def test_a_tpus_rate_within_a_slice_is_that_of_one_link():
    assert kept(healthy(1, kind="TPU v6 lite", platform="tpu")) == ({"link": (300e9, False)}, "")


def test_chips_of_several_kinds_give_no_rate():
    rates, notes = kept(changed(healthy(), "chips", 0, kind="NVIDIA L4"))
    assert (rates, "the chips differ" in notes) == ({}, True)


def test_a_log_that_could_not_be_read_does_not_lose_the_rate():
    figures = healthy()
    silent = tuple(dataclasses.replace(host, nccl=NcclLog()) for host in figures.hosts)
    assert kept(dataclasses.replace(figures, hosts=silent)) == (WITHIN | BETWEEN, "")
