"""Which of the files in a folder or a glob are the data: not its notes, and not its other splits."""

import re
from collections.abc import Sequence

from meshwright.spec import InputError
from meshwright.spec.errors import one_of
from meshwright.storage.formats import check_format, extension_of, format_of, is_side_file

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_TEXT_ENDINGS = ("of", "txt", "raw", "tokens", "gz", "zst", "bz2", "xz")


def select(key: str, root: str, paths: Sequence[str], split: str | None) -> tuple[list[str], list[str]]:
    """The chosen of `paths`, which start from `root`, and a note on the splits that are left out."""
    paths = _without_notes(key, root, paths)
    if not split and len(paths) == 1:
        return paths, []
    splits = {path: split_of(path) for path in paths}
    present = sorted(set(filter(None, splits.values())))
    if split:
        chosen = [path for path in paths if _is_in(split, path)]
        if not chosen:
            advice = f"Use {one_of(present)}." if present else "Leave the key out."
            raise InputError(f"{key}.split: {root} has no split {split}. {advice}")
        return chosen, []
    if "train" not in present or len(present) == 1:
        return paths, []
    wanted = default_split(key, present)
    chosen = [path for path in paths if splits[path] == wanted or (wanted == "train" and not splits[path])]
    others = [path for path in paths if splits[path] not in (None, wanted)]
    listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
    return chosen, [f"{key}: {root}: The {wanted} split is used. Other splits are left out: {listed}."]


def default_split(key: str, present: Sequence[str]) -> str:
    """The one that `key` takes of a data set's splits. It may not be there."""
    if key == "data.train":
        return "train"
    return next((name for name in present if _SPLIT_WORDS.get(name) == "validation"), "test")


def split_of(path: str) -> str | None:
    """`train`, `validation` or `test`, where the file's name or a folder's says so. The innermost counts."""
    parts = [re.findall(r"[a-z]+", part) for part in path.lower().split("/")]
    if format_of(path.rpartition("/")[2]) == "text":
        # A document may be about test cricket, and a folder of source code has its tests.
        *folders, name = parts
        last = [word for word in name if word not in _TEXT_ENDINGS][-1:]
        parts = [*(words for words in folders if len(words) == 1), last]
        parts = parts if extension_of(path.rpartition("/")[2]) in ("", *_TEXT_ENDINGS) else []
    found = (
        _SPLIT_WORDS[word] for words in reversed(parts) for word in reversed(words) if word in _SPLIT_WORDS
    )
    return next(found, None)


def _is_in(split: str, path: str) -> bool:
    if usual := _SPLIT_WORDS.get(split.lower()):
        return split_of(path) == usual
    return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", path, re.I))


def _without_notes(key: str, root: str, paths: Sequence[str]) -> list[str]:
    everything = set(paths)
    others = {path: path.rpartition("/")[2] for path in paths if not is_side_file(path, everything)}
    for path in others:
        check_format(key, f"{root}/{path}")
    if all(format_of(name) == "text" for name in others.values()):
        return list(paths)
    for path, name in others.items():
        if format_of(name) == "text" and extension_of(name) not in ("txt", "md"):
            raise InputError(
                f"{key}: {root}/{path} lies among records, and would be trained on as text. Use a glob that "
                "leaves it out, or list it by itself."
            )
    return list(others)
