"""Writing measured figures into the user's chips file."""

import io
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from meshwright.diagnosis.figures import Figures
from meshwright.hardware import CHIPS, Chip, chip_of_device_kind
from meshwright.hardware.custom import Definition, check_definition, read_definitions, users_file
from meshwright.hardware.links import Scope
from meshwright.spec import InputError
from meshwright.storage.files import flush


def check_can_save(name: str, chip: Chip) -> None:
    """Raises now, before the minutes of measuring, if it is clear that the chip cannot be saved."""
    if chip.platform == "cpu":
        raise InputError(
            "--save: only GPUs and TPUs can be saved. The planner measures a CPU whenever it makes a plan."
        )
    try:
        check_definition({"name": name, "like": "h100"})
    except ValueError as error:
        raise InputError(
            f"--save: {str(error).removeprefix('name: ').partition(', with like')[0].rstrip('.')}."
        ) from None
    _definitions(users_file())


def measured_chip(figures: Figures, asked: Chip | None = None) -> dict[str, Any]:
    """An entry for the chips file, from the medians. What was not measured is left to `like`.

    The file holds peak rates, of which the planner assumes a share. So each rate is divided by that share.
    `asked` is the chip that the check ran as.
    """
    if len(kinds := sorted({chip.kind for chip in figures.chips})) > 1:
        raise InputError(f"--save: the chips differ ({', '.join(kinds)}). Check one kind alone.")
    like = chip_of_device_kind(figures.platform, kinds[0]) or CHIPS["gpu"]

    def bandwidths(kind: str, scope: Scope) -> list[float]:
        return [transfer.bandwidth for transfer in figures.transfers_of(kind, scope)]

    rates = {
        "peak_flops": [chip.flops for chip in figures.chips],
        "memory_bandwidth": [chip.memory_bandwidth for chip in figures.chips],
        # A TPU's figure is for one link, and a GPU's for all of its links.
        "link_bandwidth": bandwidths("exchange" if figures.platform == "tpu" else "all-reduce", "link"),
        "network_bandwidth": bandwidths("all-reduce", "network"),
    }
    entry: dict[str, Any] = {"like": like.name}
    if like.platform != figures.platform:  # A TPU that the table lacks runs only as a chips file's.
        assert asked is not None
        entry = {"like": asked.like, "device_kind": kinds[0], "memory_bytes": asked.memory_bytes}
    elif like.name == "gpu":
        entry["device_kind"] = kinds[0]
        entry["memory_bytes"] = min(chip.memory_bytes or 0 for chip in figures.chips)
        if capability := figures.chips[0].compute_capability:
            entry["compute_capability"] = capability
    for key, values in rates.items():
        if values:
            entry[key] = float(f"{statistics.median(values) / figures.efficiency:.4g}")
    return entry


def save_chip(name: str, entry: dict[str, Any]) -> Path:
    """Merges `entry` into the chip `name`. Its other keys, other chips and comments are kept."""
    path, name = users_file().resolve(), name.lower()
    before = _definitions(path)
    if name in before and before[name]["like"] != entry["like"]:
        raise InputError(f"--save: {path} has {name} as another kind of chip. Use another name.")
    text = _with_entry(path.read_text(encoding="utf-8") if path.exists() else "", name, entry, path.suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text, encoding="utf-8")
        if _definitions(draft) | {name: {}} != before | {name: {}}:
            raise InputError(
                f"--save: other chips in {path} take their figures from {name}. Use another name."
            )
        if path.exists():
            shutil.copymode(path, draft)
        flush(draft)
        draft.replace(path)
    return path


def _definitions(path: Path) -> dict[str, Definition]:
    try:
        return read_definitions(path) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"--save: {error}") from None


def _with_entry(text: str, name: str, entry: dict[str, Any], suffix: str) -> str:
    yaml = YAML(pure=True)
    yaml.preserve_quotes = True
    loaded = yaml.load(text)
    document = {} if loaded is None else loaded
    key = next((key for key in document if str(key).lower() == name), name)
    document.setdefault(key, {}).update(entry)
    if suffix == ".json":
        return json.dumps(document, indent=2) + "\n"
    written = io.StringIO()
    yaml.dump(document, written)
    # A file of comments alone loads as nothing, so its text goes first.
    comments = f"{text.rstrip()}\n" if loaded is None and text.strip() else ""
    return comments + written.getvalue()
