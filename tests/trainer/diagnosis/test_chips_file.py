"""Measured figures in the user's chips file."""

import dataclasses
import json

import pytest

from meshwright.diagnosis.chips_file import check_can_save, measured_chip, save_chip
from meshwright.diagnosis.job import Outcome
from meshwright.diagnosis.report import report
from meshwright.hardware import CHIPS, Machine, find_chip
from meshwright.planner.cost.estimate import EFFICIENCY
from meshwright.spec import InputError
from tests.trainer.diagnosis.figures import changed, healthy

OTHERS = """\
# Bought in May.
old:
  like: a100
  network_bandwidth: 12.5e9  # Ethernet.
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CHIPS", str(tmp_path / "chips.yaml"))
    return tmp_path / "chips.yaml"


def test_the_planner_counts_on_the_rates_that_were_measured(file):
    figures = changed(healthy(), "chips", 3, flops=1e12)
    save_chip("Ours", measured_chip(dataclasses.replace(figures, efficiency=EFFICIENCY)))
    machine = Machine.of(find_chip("ours"), 16, 4)
    within, between = (machine.link((4, 4), [axis]).bytes_per_second for axis in (1, 0))
    counted = [
        rate * EFFICIENCY for rate in (machine.flops("bf16"), machine.memory_bandwidth, within, between)
    ]
    assert counted == pytest.approx([680e12, 2.55e12, 340e9, 34e9], rel=1e-3)
    assert (machine.chip.offered_as, machine.chip.memory_bytes) == ("h100", CHIPS["h100"].memory_bytes)


def test_a_gpu_that_the_table_lacks_gets_its_kind_and_memory(file):
    figures = healthy(1, 1, "NVIDIA L40")
    chips = tuple(dataclasses.replace(chip, compute_capability=8.9) for chip in figures.chips)
    save_chip("l40", measured_chip(dataclasses.replace(figures, chips=chips)))
    chip = find_chip("l40")
    assert chip.compute_capability == 8.9
    assert (chip.describes("NVIDIA L40"), chip.describes("NVIDIA L4"), chip.memory_bytes) == (
        True,
        False,
        48e9,
    )


def test_a_tpu_that_the_table_lacks_is_saved_as_a_tpu(file):
    file.write_text("mine: {like: tpu7x, device_kind: TPU8t, memory_bytes: 100e9}")
    outcome = Outcome(healthy(2, 8, "TPU8t", "tpu"), chip=find_chip("mine"))
    report([outcome], [], "measured", False, print, print)
    chip = find_chip("measured")
    assert (chip.platform, chip.devices_per_chip, chip.memory_bytes) == ("tpu", 2, 100e9)
    assert chip.describes("TPU8t")


@pytest.mark.parametrize("text", [OTHERS, "# Nothing yet."])
def test_other_chips_comments_links_and_permissions_stay(file, text):
    (shared := file.with_name("shared.yaml")).write_text(text)
    shared.chmod(0o640)
    file.symlink_to(shared)
    save_chip("ours", measured_chip(healthy()))
    assert shared.read_text().startswith(text)
    assert (find_chip("ours").peak_flops, shared.stat().st_mode & 0o777) == (800e12, 0o640)
    assert sorted(file.parent.iterdir()) == [file, shared]


def test_saving_again_keeps_the_keys_that_were_not_measured_and_json_stays_json(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CHIPS", str(path := tmp_path / "chips.json"))
    path.write_text(json.dumps({"Ours": {"like": "h100", "peak_flops": 1e12, "network_bandwidth": 5e9}}))
    save_chip("ours", measured_chip(healthy(1, 1)))
    expected = {"like": "h100", "peak_flops": 800e12, "network_bandwidth": 5e9, "memory_bandwidth": 3e12}
    assert json.loads(path.read_text()) == {"Ours": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OTHERS, "has old as another kind of chip"),
        ("old: &base {like: h100}\nother: *base\n", "other chips in .* take their figures from old"),
        ("old: [", "not valid YAML"),
    ],
)
def test_a_file_that_would_lose_something_is_left_as_it_is(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=f"--save: .*{message}"):
        save_chip("old", measured_chip(healthy()))
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("name", "chip", "message"),
    [
        ("h200", "h200", "h200 is built in. Use another name.$"),
        ("a b", "v4", "up to 40"),
        ("a", "cpu", "only GPUs"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_measuring(file, name, chip, message):
    with pytest.raises(InputError, match=f"--save: .*{message}"):
        check_can_save(name, CHIPS[chip])
