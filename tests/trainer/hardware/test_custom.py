"""Chips files, and the page that describes them and the table."""

import re
from pathlib import Path

import pytest

from meshwright.hardware import CHIPS, find_chip
from meshwright.spec import InputError, parse_job
from tests.service.fakes import document

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "reference/hardware.md").read_text(encoding="utf-8")
(EXAMPLE,) = re.findall(r"```yml\n(.*?)```", (DOCS / "guides/adding-a-chip.md").read_text("utf-8"), re.S)


@pytest.fixture
def chips(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path))
    monkeypatch.delenv("MESHWRIGHT_CHIPS", raising=False)
    return tmp_path / "chips.yaml"


@pytest.mark.parametrize("chip", [chip for chip in CHIPS.values() if chip.peak_flops], ids=lambda c: c.name)
def test_the_docs_give_the_tables_figures(chip):
    (row,) = re.findall(rf"^\| `{chip.name}` \|([\d,.| ]+)\|$", PAGE, re.M)
    figures = [chip.peak_flops / 1e12, chip.exact_flops / 1e12, chip.memory_bytes / 2**30]
    figures += [rate / 1e9 for rate in (chip.memory_bandwidth, chip.link_bandwidth, chip.network_bandwidth)]
    assert [float(cell.replace(",", "")) for cell in row.split("|")] == pytest.approx(figures, rel=2e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chip_takes_what_it_does_not_say_from_the_one_that_it_is_like(chips, encoding):
    chips.write_text(EXAMPLE, encoding=encoding, newline="\r\n")
    slow, other = find_chip("H100-Ethernet"), find_chip("l40")
    assert (slow.network_bandwidth, slow.peak_flops, slow.offered_as) == (12.5e9, 989e12, "h100")
    assert (other.f32_flops, other.offered_as) == (90.5e12, "gpu")
    assert (other.describes("NVIDIA L40"), other.describes("NVIDIA L40S")) == (True, False)


def test_a_job_carries_its_chip_and_needs_the_file_no_more(chips):
    chips.write_text(EXAMPLE)
    spec = parse_job(document(resources={"accelerator": "l40"}))
    chips.unlink()
    assert parse_job(spec.document()).resources.chip.peak_flops == 181e12
    with pytest.raises(InputError, match=f"resources.accelerator: 'l40' is not known.*add it to {chips}"):
        parse_job(document(resources={"accelerator": "l40"}))


def test_a_chip_that_the_table_gained_later_leaves_the_users_own_entry_in_force(chips):
    chips.write_text(
        "l40s: {device_kind: L40S, peak_flops: 3e14, memory_bytes: 47e9, memory_bandwidth: 8e11}"
    )
    spec = parse_job(document(resources={"accelerator": "l40s"}))
    assert find_chip("l40s").peak_flops == spec.resources.chip.peak_flops == 3e14
    chips.unlink()
    assert parse_job(spec.document()).resources.chip.peak_flops == 3e14
    assert parse_job(document(resources={"accelerator": "l40s"})).resources.chip is CHIPS["l40s"]


def test_a_path_names_the_only_chip_in_its_file(chips):
    chips.write_text('{"mine": {"like": "v5e", "memory_bytes": 8e9}}')
    assert (find_chip(chips).platform, find_chip(str(chips)).memory_bytes) == ("tpu", 8 * 10**9)
    chips.write_text(EXAMPLE)
    with pytest.raises(ValueError, match="expected one chip, and found 2"):
        find_chip(chips)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: {like: h100, peak_flops: 989}", "x.peak_flops: expected FLOP/s, such as 989e12, got 989"),
        ("x: {like: h100, memory_bytes: 80 GB}", "x.memory_bytes: expected bytes"),
        ("x: {like: h100, memory_bytes: .nan}", "x.memory_bytes: expected bytes"),
        ("x: {like: h100, memory_byte: 8e10}", "Did you mean memory_bytes?"),
        ("x: {like: h100, memory_bytes: }", "x: 'memory_bytes' has no value"),
        ("x: {peak_flops: 1e14}", "x.memory_bytes: this key is required"),
        ("x: {like: cpu}", "x.like: expected one of gpu, a100"),
        ("h100: {like: h200}", "h100 is built in"),
        ("x: {like: h100}\nX: {like: h200}", "defined twice"),
        ("like: h100", "expected a chip's name"),
        ("- x", "expected each chip's name"),
        ("x:\n\tlike: h100", "line 2: not valid YAML"),
        ("x:\n  like:\u00a0h100\n  peak_flops: 1e14", "no-break space"),
    ],
)
def test_a_mistake_names_the_file_and_its_cause(chips, text, message):
    chips.write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"^{chips}.*{re.escape(message)}"):
        find_chip("x")
