"""Expected rates are worked out by hand from the figures in docs/reference/hardware.md."""

import math

import pytest

from meshwright.hardware import CHIPS, Machine, chip_of_device_kind
from meshwright.hardware.custom import define_chip
from meshwright.hardware.memory import host_memory

GIB = 2**30


@pytest.mark.parametrize(
    ("platform", "kind", "name"),
    [
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100"),
        ("gpu", "NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
        ("gpu", "NVIDIA RTX A1000", "gpu"),
        ("tpu", "TPU v5 lite", "v5e"),
        ("tpu", "TPU v5", "v5p"),
        ("tpu", "TPU v6 lite", "v6e"),
    ],
)
def test_a_device_is_known_by_jaxs_name_for_it(platform, kind, name):
    assert chip_of_device_kind(platform, kind).name == name


@pytest.mark.parametrize(
    ("chip", "topology", "shape", "axis", "gigabytes"),
    [
        ("v5e", "4x4", (4, 4), 1, 45),  # A line.
        ("v5e", "4x4", (1, 16), 1, 2 * 45),  # Two lines.
        ("v5e", "16x16", (16, 16), 1, 2 * 45),  # A ring.
        ("v5p", "2x2x4", (1, 16), 1, 3 * 90),  # Less than a cube has no rings.
        ("v5p", "4x4x4", (1, 64), 1, 6 * 90),
        ("v6e", "16x16", (32, 8), 0, 2 * 90 + 2 * 90 / 8),  # Eight groups share the second ring.
    ],
)
def test_a_tpu_axis_gets_the_links_of_the_sides_that_it_runs_along(chip, topology, shape, axis, gigabytes):
    machine = Machine.of(CHIPS[chip], math.prod(shape), topology=topology)
    assert machine.link(shape, [axis]).bytes_per_second == pytest.approx(gigabytes * 1e9)


def test_only_the_first_axis_crosses_slices():
    machine = Machine.of(CHIPS["v6e"], 32, topology="4x4", slices=2)
    assert [machine.link((2, 16), [axis]).bytes_per_second for axis in (0, 1)] == [12.5e9, 180e9]


def test_gpus_use_nvlink_in_a_host_and_all_their_network_cards_between_hosts():
    machine = Machine.of(CHIPS["h100"], 128)
    inside, between, both = (machine.link((16, 8), axes).bytes_per_second for axes in ([1], [0], [0, 1]))
    assert (inside, between) == (450e9, pytest.approx(50e9))
    assert both == pytest.approx((127 / 128) / (15 / 16) * 8 * 50e9)
    assert machine.link((128, 1), [1]).latency_seconds == 0


def test_a_gpus_limit_is_its_pool():
    def limit(chip="h100", **environment):
        return Machine.of(CHIPS[chip], 1, environment=environment).memory_limit

    assert limit() == int(0.9 * 79 * GIB)
    assert limit(XLA_PYTHON_CLIENT_MEM_FRACTION=".5") == limit(XLA_CLIENT_MEM_FRACTION="0.5") == 39.5 * GIB
    assert limit("gpu") is None
    with pytest.raises(ValueError, match="XLA_CLIENT_MEM_FRACTION: '90%' is not a share"):
        limit(XLA_CLIENT_MEM_FRACTION="90%")


def test_cpu_devices_share_one_machine():
    one, four = (Machine.of(CHIPS["cpu"], devices) for devices in (1, 4))
    assert 1e8 < one.flops("f32") == 4 * four.flops("f32") < 1e15
    assert one.memory_limit // 4 == four.memory_limit


@pytest.mark.parametrize(("limit", "expected"), [("max", 8 * GIB), (str(3 * GIB), 2 * GIB)])
def test_cpu_memory_is_what_is_free_within_the_cgroup(tmp_path, limit, expected):
    files = {
        "proc/meminfo": f"MemTotal: {16 * 2**20} kB\nMemAvailable: {8 * 2**20} kB",
        "proc/self/cgroup": "0::/outer/inner",
        "sys/fs/cgroup/outer/memory.max": limit,
        "sys/fs/cgroup/outer/memory.stat": f"anon {GIB}\nfile {GIB}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path).free == expected


def test_a_tpu7x_chips_two_devices_have_a_fast_link_and_share_the_others():
    machine = Machine.of(CHIPS["tpu7x"], 128, topology="4x4x4")
    rates = [machine.link((64, 2), axes).bytes_per_second for axes in ([1], [0], [0, 1])]

    assert (machine.devices_per_host, machine.flops("bf16") * 2) == (8, 2307e12)
    # Six links' worth inside a chip. Between chips, three rings of two links each.
    assert rates == [6 * 90e9, 6 * 90e9 / 2, 6 * 90e9]
    assert Machine.of(CHIPS["tpu7x"], 1).link((1,), [0]).latency_seconds == 0


def test_nvlink_joins_the_hosts_of_one_gb200_rack_and_no_more():
    def between_hosts(chip, devices):
        return Machine.of(chip, devices).link((devices // 4, 4), [0]).bytes_per_second

    own = define_chip({"name": "nvl4", "like": "gb200", "network_bandwidth": 25e9})
    assert Machine.of(CHIPS["gb200"], 72).devices_per_host == 4
    assert between_hosts(CHIPS["gb200"], 72) == pytest.approx(900e9)
    assert between_hosts(CHIPS["gb200"], 76) == pytest.approx(50e9)
    assert between_hosts(own, 72) == pytest.approx(25e9)
