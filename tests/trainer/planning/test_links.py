"""Which figures a plan takes for its links."""

import dataclasses

import pytest

from meshwright.hardware.links import MeasuredLink
from meshwright.objectives import load_task
from meshwright.spec import parse_job, resolve_resources
from meshwright.spec.default_choices import carry_over
from meshwright.training.planning.links import planned_links
from meshwright.training.planning.plan import plan_job
from meshwright.training.planning.tracing import machine_of

NETWORK = MeasuredLink("gpu", "NVIDIA H100 80GB HBM3", 8, "network", 1e9, "2026-03-01T09:30:00Z", "j1", 2)


def other(rate, **values):
    return dataclasses.replace(NETWORK, bytes_per_second=rate, **values)


def job(variables=None, mesh=None, **resources):
    document = {
        "model": {"family": "llama", "layers": 2, "width": 2048, "heads": 16, "mlp_width": 8192},
        "data": {"train": "builtin:random", "sequence_length": 128},
        "training": {"steps": 10, "batch_size": 32},
        "parallelism": {"mesh": mesh},
        "resources": {"accelerator": "h100", "hosts": 2, "devices_per_host": 8} | resources,
        "environment": {"variables": variables or {}},
    }
    return carry_over(resolve_resources(parse_job(document)))


def own(**figures):
    return {"accelerator": "ours", "custom_chip": {"name": "ours", "like": "h100", **figures}}


def gb200s(hosts):
    return job(accelerator="gb200", hosts=hosts, devices_per_host=4)


HCA = {"NCCL_IB_HCA": "mlx5"}
ONE_RACK = other(700e9, device_kind="NVIDIA GB200", devices_per_host=4, hosts=18)
TWO_RACKS = dataclasses.replace(ONE_RACK, bytes_per_second=40e9, hosts=36)


@pytest.mark.parametrize(
    ("spec", "measured", "expected"),
    [
        (job(), [], (50e9, "published")),
        (job(), [NETWORK], (1e9, "measured")),
        (job(), [other(300e9, scope="link")], (50e9, "published")),
        (job(accelerator="a100"), [NETWORK], (25e9, "published")),
        (job(accelerator="a100-80gb"), [other(2e9, device_kind="A100-SXM4-40GB")], (25e9, "published")),
        (job(accelerator="gpu"), [other(1e8, platform="tpu", device_kind="TPU v4")], (25e9, "published")),
        (job(accelerator="gpu"), [other(2e9, device_kind="NVIDIA L4"), NETWORK], (1e9, "measured")),
        (job(), [other(2e9, devices_per_host=4)], (50e9, "published")),
        (job(devices_per_host=2), [NETWORK, other(2e9, devices_per_host=4)], (2e9, "measured")),
        (job(), [NETWORK, other(40e9, variables=HCA)], (1e9, "measured")),
        (job(HCA | {"A": "b"}), [NETWORK, other(40e9, variables=HCA)], (40e9, "measured")),
        (job(HCA), [NETWORK], (1e9, "measured")),
        (job(**own(network_bandwidth=12.5e9)), [NETWORK], (12.5e9, "given")),
        (job(**own(memory_bytes=40e9)), [NETWORK], (1e9, "measured")),
        (gb200s(8), [ONE_RACK], (700e9, "measured")),
        (gb200s(32), [ONE_RACK], (50e9, "published")),
        (gb200s(8), [TWO_RACKS], (900e9, "published")),
        (gb200s(32), [TWO_RACKS], (40e9, "measured")),
    ],
)
def test_the_users_figure_comes_first_and_then_one_measured_on_such_nodes(spec, measured, expected):
    *_, between = planned_links(machine_of(spec), spec, measured)
    assert (between.where, between.bytes_per_second, between.source) == ("between hosts", *expected)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"hosts": 1}, ["within hosts"]),
        ({"devices_per_host": 1}, ["between hosts"]),
        ({"hosts": 1, "devices_per_host": 1}, []),
        ({"accelerator": "cpu"}, []),
        ({"accelerator": "v6e", "topology": "2x4", "devices_per_host": 4}, ["within slices"]),
        ({"accelerator": "v6e", "topology": "2x4", "slices": 2}, ["within slices", "between slices"]),
    ],
)
def test_a_plan_names_only_the_links_that_its_job_spans(resources, expected):
    spec = job(**resources)
    assert [link.where for link in planned_links(machine_of(spec), spec, [NETWORK])] == expected


@pytest.mark.parametrize(("resources", "rate"), [({}, 1e9), (own(network_bandwidth=2e9), 0.85 * 2e9)])
def test_gradients_cross_hosts_at_just_the_measured_rate_unless_the_user_gave_one(resources, rate):
    spec = job(mesh={"data": 2}, devices_per_host=1, **resources)
    collectives = plan_job(spec, load_task(spec), [NETWORK]).plan.collectives
    largest = max(collectives, key=lambda each: each.bytes)
    assert largest.bytes / largest.seconds == pytest.approx(rate, rel=0.01)
