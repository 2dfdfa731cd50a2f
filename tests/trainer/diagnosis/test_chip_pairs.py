"""Pairs of chips on hardware that is not here."""

import itertools
from types import SimpleNamespace

import pytest

from meshwright.diagnosis.chip_pairs import label_of, make_grid, pairs_of, rounds
from meshwright.spec import InputError


def gpus(processes, each):
    places = itertools.product(range(processes), range(each))
    return [SimpleNamespace(platform="gpu", process_index=p, local_hardware_id=i) for p, i in places]


@pytest.mark.parametrize(("hosts", "most_rounds"), [(3, 24), (4, 16), (33, 24)])
def test_every_gpu_meets_two_other_hosts_in_few_rounds_and_a_host_times_one_pair_at_once(hosts, most_rounds):
    pairs = pairs_of(make_grid(gpus(hosts, 8), range(hosts)), "network")
    planned = rounds(pairs, [chip // 8 for chip in range(hosts * 8)])
    assert sorted(itertools.chain(*pairs)) == sorted([*range(hosts * 8)] * 2)
    assert all(first % 8 == second % 8 for first, second in pairs)
    assert sorted(itertools.chain(*planned)) == sorted(pairs)
    assert len(planned) <= most_rounds
    assert all(len({chip // 8 for pair in each for chip in pair}) == 2 * len(each) for each in planned)


def test_processes_that_share_a_machine_are_one_host():
    grid = make_grid(gpus(4, 1), [0, 1, 0, 1])
    assert [[device.process_index for device in row] for row in grid] == [[0, 2], [1, 3]]
    assert (pairs_of(grid, "link"), pairs_of(grid, "network")) == ([(0, 1), (2, 3)], [(0, 2), (1, 3)])
    with pytest.raises(InputError, match="Some machines have 1 chips, and some 3"):
        make_grid(gpus(4, 1), [0, 0, 0, 1])


def test_tpus_are_paired_with_their_neighbours_in_a_slice():
    places = itertools.product(range(2), range(2), range(2))
    tpus = [SimpleNamespace(platform="tpu", slice_index=s, coords=[x, y, 0]) for s, x, y in places]
    square = [(0, 1), (0, 2), (1, 3), (2, 3)]
    assert sorted(pairs_of(make_grid(tpus, []), "link")) == square + [(a + 4, b + 4) for a, b in square]


def test_a_gpu_keeps_its_number_when_only_some_are_visible():
    second = gpus(1, 2)[1]
    assert (label_of(second, "4, 6"), label_of(second, None)) == ("GPU 6", "GPU 1")


def test_the_two_devices_of_a_tpu_chip_have_names_of_their_own():
    devices = [SimpleNamespace(platform="tpu", coords=[1, 0, 0], core_on_chip=core) for core in (0, 1)]
    assert [label_of(device, None) for device in devices] == ["TPU (1, 0, 0)", "TPU (1, 0, 0) core 1"]
