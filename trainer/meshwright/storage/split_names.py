"""Which split of a data set each of its files is in, going by the names of files and folders."""

import re
from collections.abc import Collection, Sequence

from meshwright.storage.formats import TEXT_EXTENSIONS, extension_of, format_of

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_FILLER = {"data", "dataset", "set", "split", "corpus", "of", "part", "shard"}
_WORD_AND_FILLER = re.compile(rf"({'|'.join(_WORDS)})(?:set|data|dataset|split)")


def splits_of(paths: Sequence[str]) -> dict[str, str | None]:
    """Each path's split: `train`, `validation`, `test` or None. A saved `DatasetDict` may have others."""
    if not re.search("train|val|dev|test|h[eo]ld", "/".join(paths), re.I):
        return dict.fromkeys(paths)
    parts = {path: path.split("/") for path in paths}
    of_folders = {name: _whole(name) for name in {name for each in parts.values() for name in each[:-1]}}
    # Folders decide only where they divide the files. `training/` may hold a train file and a test file.
    has_division = len(set(of_folders.values()) - {None}) > 1
    saved = {path.rpartition("/")[0] for path, (*_, name) in parts.items() if name == "dataset_dict.json"}
    are_twins = _differ_only_by_split([name for *_, name in parts.values()])
    splits: dict[str, str | None] = {}
    for path, (*folders, name) in parts.items():
        of_folder = next(filter(None, (of_folders[folder] for folder in reversed(folders))), None)
        if folders and "/".join(folders[:-1]) in saved:
            splits[path] = _any_word(folders[-1]) or folders[-1]
        elif has_division and of_folder:
            splits[path] = (of_folder == "train" and _whole(name.partition(".")[0])) or of_folder
        elif format_of(name) != "text" or are_twins:
            splits[path] = next(filter(None, map(_any_word, [name, *reversed(folders)])), None)
        elif extension_of(name) in ("", *TEXT_EXTENSIONS):
            # A document may be about test cricket, so only the last word before a dot counts.
            last = (_WORDS.get(word) for piece in reversed(name.split(".")) for word in _words(piece)[-1:])
            splits[path] = next(filter(None, last), of_folder)
        else:
            splits[path] = None  # A folder of source code has its tests.
    return splits


def usual_split(name: str) -> str | None:
    """The standard name of a split, such as `validation` for `dev`, or None if it has none."""
    return _WORDS.get(name.lower())


def default_split(key: str, present: Collection[str]) -> str:
    """The split that `key`, such as `data.eval`, uses by default. It need not be among those `present`."""
    if key == "data.train":
        return "train"
    return next((name for kind in ("validation", "test") for name in present if _whole(name) == kind), "test")


def _differ_only_by_split(names: Sequence[str]) -> bool:
    """Whether each names a split and has a train file like it, as `test.en` has `train.en`."""
    if not all(map(_any_word, names)):
        return False
    rests = {name: tuple(word for word in _words(name) if word not in _WORDS) for name in names}
    return {*rests.values()} == {rest for name, rest in rests.items() if _any_word(name) == "train"}


def _whole(name: str) -> str | None:
    words = _words(name)
    return _WORDS.get(words[0]) if len(words) == 1 else None


def _any_word(name: str) -> str | None:
    return next((_WORDS[word] for word in reversed(_words(name)) if word in _WORDS), None)


def _words(name: str) -> list[str]:
    """The words in a name, without filler: `myTestSet-01` has `my` and `test`."""
    spaced = re.sub(
        r"\b(held|hold) out\b", r"\1out", " ".join(re.findall(r"[A-Z]*[a-z]+|[A-Z]+", name)).lower()
    )
    words = (match[1] if (match := _WORD_AND_FILLER.fullmatch(word)) else word for word in spaced.split())
    return [word for word in words if word not in _FILLER]
