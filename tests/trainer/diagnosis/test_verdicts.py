"""Verdicts on made-up figures."""

import dataclasses

import pytest

from meshwright.diagnosis.figures import KernelResult
from meshwright.diagnosis.nccl import parse_log
from meshwright.diagnosis.verdicts import judge
from meshwright.hardware.custom import define_chip
from tests.trainer.diagnosis.figures import changed, healthy


def faults(figures, asked=None):
    return {check.name: check.suspects for check in judge(figures, asked) if not check.ok}


def detail(figures, name):
    return next(check.detail for check in judge(figures) if check.name == name)


def exchanges(scope, *chips):
    return lambda each: (each.kind, each.scope) == ("exchange", scope) and set(chips) & set(each.chips)


def test_a_healthy_cluster_passes_and_one_chip_has_no_links_to_check():
    assert faults(healthy()) == {}
    assert [check.name for check in judge(healthy(1, 1))] == ["kernel attention", "products", "memory"]
    assert [check.name for check in judge(healthy())][3:] == [
        "links within hosts",
        "all-reduce within hosts",
        "links between hosts",
        "all-reduce between hosts",
        "transport",
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"flops": 600e12}, {}),
        ({"flops": 550e12}, {"products": ("GPU 2 of b",)}),
        ({"is_correct": False}, {"products": ("GPU 2 of b",)}),
        ({"memory_bandwidth": 2e12}, {"memory": ("GPU 2 of b",)}),
        ({"flops": 250e12, "memory_bandwidth": 1.3e12, "kind": "NVIDIA A100-SXM4-40GB"}, {}),
    ],
)
def test_a_chip_is_named_if_it_is_wrong_or_slower_than_others_of_its_kind(values, expected):
    assert faults(changed(healthy(), "chips", 6, **values)) == expected


def test_the_slower_of_only_two_chips_is_named_with_both_rates():
    figures = changed(healthy(1, 2), "chips", 0, flops=550e12)
    assert (
        detail(figures, "products") == "GPU 0 of a is slow: 550 TFLOP/s, where its peers reach 680 TFLOP/s."
    )


def test_chips_that_are_all_slow_fail_against_the_table_but_not_against_the_users_own_chip():
    figures = changed(healthy(1, 2), "chips", lambda _: True, flops=400e12)
    assert faults(figures) == {"products": ("GPU 0 of a", "GPU 1 of a")}
    assert "400 TFLOP/s, of a peak of 989 TFLOP/s" in detail(figures, "products")
    assert faults(figures, define_chip({"name": "pcie", "like": "h100", "peak_flops": 500e12})) == {}


def test_a_wrong_kernel_names_its_chips():
    results = (*healthy().kernels, KernelResult("attention", False, "The error is 0.9.", (5,)))
    figures = dataclasses.replace(healthy(), kernels=results)
    assert faults(figures) == {"kernel attention": ("GPU 1 of b",)}
    assert "The error is 0.9." in detail(figures, "kernel attention")


@pytest.mark.parametrize("hosts", [3, 4])
@pytest.mark.parametrize(
    ("which", "expected"),
    [
        (lambda each: each.chips == (4, 5), {"links within hosts": ("GPU 0 of b to GPU 1 of b",)}),
        (exchanges("link", 5), {"links within hosts": ("GPU 1 of b",)}),
        (lambda each: each.chips == (1, 5), {"links between hosts": ("GPU 1 of a to GPU 1 of b",)}),
        (exchanges("network", 5), {"links between hosts": ("GPU 1 of b",)}),
        (exchanges("network", 4, 5, 6, 7), {"links between hosts": ("b",)}),
        (lambda each: each.chips == (4, 5, 6, 7), {"all-reduce within hosts": ("b",)}),
        (lambda each: len(each.chips) > 4, {"all-reduce between hosts": ("all hosts",)}),
    ],
)
@pytest.mark.parametrize("values", [{"bandwidth": 20e9}, {"is_correct": False}])
def test_bad_transfers_point_to_the_link_chip_or_host_that_they_share(hosts, which, expected, values):
    assert faults(changed(healthy(hosts), "transfers", which, **values)) == expected


def test_a_bad_host_does_not_hide_a_bad_link_elsewhere():
    figures = changed(healthy(), "transfers", exchanges("network", 4, 5, 6, 7), bandwidth=1e9)
    figures = changed(figures, "transfers", lambda each: each.chips == (8, 12), bandwidth=1e9)
    assert faults(figures) == {"links between hosts": ("b", "GPU 0 of c to GPU 0 of d")}


def test_cpus_are_compared_only_across_machines_and_may_use_tcp():
    figures = changed(healthy(3, 1, "a CPU", "cpu"), "chips", 1, flops=1e9)
    assert faults(figures) == {"products": ("GPU 0 of b",)}
    assert faults(changed(figures, "hosts", lambda _: True, machine="one")) == {}


PREFIX = "node:919:1150 [0] NCCL INFO "
NVLINK = "Channel 01/0 : 8[0] -> 15[7] via P2P/CUMEM"
SEND = "Channel 03/0 : 15[7] -> 6[6] [send] via NET/"


def with_log(*lines):
    return changed(healthy(), "hosts", 2, nccl=parse_log("".join(f"{PREFIX}{line}\n" for line in lines)))


@pytest.mark.parametrize(
    ("lines", "ok"),
    [
        (["Using network IB", NVLINK, f"{SEND}IB/3/GDRDMA"], True),
        (["Using network Socket", NVLINK, f"{SEND}Socket/3"], False),
        (["Channel 00/1 : 0[0] -> 8[0] [receive] via NET/Socket/0/Shared"], False),
        (["Using network Socket", "Channel 00/0 : 0[0] -> 4[0] via P2P/MNNVL"], True),
        (["NET/OFI Selected Provider is efa (found 4 nics)", f"{SEND}AWS Libfabric/0/GDRDMA"], True),
        (["NET/OFI Selected provider is tcp, fabric is x", f"{SEND}Libfabric/0"], False),
        ([], False),
    ],
)
def test_a_host_is_named_if_nccl_connected_it_over_tcp_or_did_not_say(lines, ok):
    assert faults(with_log(*lines)) == ({} if ok else {"transport": ("c",)})


def test_tcp_comes_with_nccls_reason_and_a_remedy():
    said = detail(with_log("NET/IB : No device found.", f"{SEND}Socket/0"), "transport")
    assert said.startswith("Hosts talk over TCP: c. NCCL said: NET/IB : No device found. ")
    assert "/dev/infiniband" in said
