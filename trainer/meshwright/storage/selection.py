"""Which of the files in a folder or a glob are the data: not its notes, and not its other splits."""

import re
from collections.abc import Callable, Sequence

from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.storage.formats import check_format, extension_of, format_of, side_files
from meshwright.storage.split_names import default_split, splits_of, usual_split


def select(
    key: str, root: str, paths: Sequence[str], split: str | None, target: Callable[[str], str] = str
) -> tuple[list[str], list[str]]:
    """Selects the data among `paths`, which are relative to `root`. Also returns notes on the splits.

    `target` resolves a link, so that a link and its file are put in the same split.
    """
    sides = side_files(paths)
    data = [path for path in paths if path not in sides]
    everything = _checked(key, root, paths, data)
    if not split and len(everything) == 1:
        return everything, []
    found = splits_of(data + [path for path in sides if path.endswith("dataset_dict.json")])
    splits = {path: found[path] for path in data}
    if of_targets := {target(path): name for path, name in splits.items() if name}:
        splits = {path: name or of_targets.get(target(path)) for path, name in splits.items()}
    present = sorted(set(filter(None, splits.values())))
    if split:
        if chosen := [path for path in data if _is_in(split, path, splits[path])]:
            return chosen, []
        if not present and root.rpartition("/")[2] == split:
            return everything, []
        advice = f"Use {one_of(present)}." if present else "Leave the key out."
        raise InputError(f"{key}.split: {root} has no split {split}. {advice}")
    if "train" not in present or len(present) == 1:
        held_out = [path for path in data if splits[path] in ("validation", "test")]
        is_mixed = key == "data.train" and 0 < len(held_out) < len(data)
        note = f"{key}: {root} has no train split, so all its files are trained on, even {_listed(held_out)}."
        return everything, [note] if is_mixed else []
    wanted = default_split(key, present)
    chosen = [path for path in data if (splits[path] or "train") == wanted]
    others = [path for path in data if (splits[path] or "train") != wanted]
    if not chosen:
        raise InputError(f"{key}.split: {root} has no validation or test split. Use {one_of(present)}.")
    return chosen, [
        f"{key}: {root}: The {wanted} split is used. Other splits are left out: {_listed(others)}."
    ]


def _is_in(split: str, path: str, own: str | None) -> bool:
    if usual := usual_split(split):
        return own == usual
    return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", path, re.I))


def _checked(key: str, root: str, paths: Sequence[str], data: list[str]) -> list[str]:
    """The files to read if there are no splits. If all data is plain text, a README is read too."""
    names = {path: path.rpartition("/")[2] for path in data}
    for path in data:
        check_format(key, f"{root}/{path}")
    if all(format_of(name) == "text" for name in names.values()):
        return list(paths)
    for path, name in names.items():
        if format_of(name) == "text" and extension_of(name) not in ("txt", "md"):
            raise InputError(
                f"{key}: {root}/{path} lies among records, and would be trained on as text. Use a glob that "
                "leaves it out, or list it by itself."
            )
    return data


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
