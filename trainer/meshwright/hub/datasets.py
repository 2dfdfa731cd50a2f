"""A data set on the Hub: its files at one commit, and which of them make up a subset's split."""

import collections
import functools
import re
import urllib.parse
from dataclasses import dataclass
from typing import Any

from meshwright.hub.fetching import asking_hub
from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.spec.data import HUB, SourceSpec
from meshwright.storage import LocalPath
from meshwright.storage.formats import TEXT_EXTENSIONS, extension_of, format_of, side_files
from meshwright.storage.selection import select
from meshwright.storage.sources import matching
from meshwright.storage.split_names import default_split, splits_of, usual_split

_CARD = "README.md"


@dataclass(frozen=True)
class HubPath:
    """A file of a data set. It is downloaded when it is first read, so a host that only trains needs none."""

    key: str
    repository: str
    commit: str
    file: str

    def __str__(self) -> str:
        return f"{HUB}{self.repository}/{self.file}"

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]

    def read_range(self, start: int, size: int) -> bytes:
        return self.downloaded.read_range(start, size)

    @functools.cached_property
    def downloaded(self) -> LocalPath:
        import huggingface_hub as hub

        with asking_hub(self.key, HUB + self.repository, self.commit):
            return LocalPath(
                hub.hf_hub_download(self.repository, self.file, repo_type="dataset", revision=self.commit)
            )


@dataclass(frozen=True)
class Listing:
    """A data set's files at one commit. It holds only JSON's types, so that it can be cached."""

    commit: str
    files: dict[str, list[Any]]
    """The size and the checksum of each file, by its path."""
    subsets: list[dict[str, Any]]
    """The `configs` of its card."""


def address_of(source: SourceSpec) -> tuple[str, str | None, str]:
    """The repository, the revision, and the glob after them in `hf://datasets/OWNER/NAME@REVISION/GLOB`."""
    owner, named, *pattern = source.path.removeprefix(HUB).split("/")
    name, _, revision = named.partition("@")
    return f"{owner}/{name}", source.revision or urllib.parse.unquote(revision) or None, "/".join(pattern)


def list_data_set(key: str, source: SourceSpec) -> Listing:
    import huggingface_hub as hub

    repository, revision, _ = address_of(source)
    with asking_hub(key, HUB + repository, revision):
        commit = hub.dataset_info(repository, revision=revision).sha or ""
        tree = hub.list_repo_tree(repository, recursive=True, revision=commit, repo_type="dataset")
        files = {each.path: [each.size, each.blob_id] for each in tree if isinstance(each, hub.RepoFile)}
    card = HubPath(key, repository, commit, _CARD).downloaded if _CARD in files else None
    try:
        subsets = ((card and hub.metadata_load(card)) or {}).get("configs") or []
    except Exception as error:  # Both YAML and huggingface_hub raise errors of their own.
        raise InputError(f"{key}: the card of {HUB}{repository} cannot be read: {error}") from None
    return Listing(commit, files, [subset for subset in subsets if isinstance(subset, dict)])


def choose_files(key: str, source: SourceSpec, listing: Listing) -> tuple[list[str], list[str]]:
    """Chooses files as the datasets library does: by the card, or else by name. Also returns notes."""
    repository, _, pattern = address_of(source)
    root, paths = HUB + repository, list(listing.files)
    if pattern:
        if source.subset:
            raise InputError(f"{key}.subset: {source.path} names its files already. Leave the key out.")
        return select(key, root, _some(key, source.path, matching(pattern, paths)), source.split)
    subset = _subset(key, root, source.subset, listing)
    folder, named = str(subset.get("data_dir") or "").strip("/"), _splits_in(subset.get("data_files"))
    splits = {name: _under(folder, patterns, paths) for name, patterns in named.items()}
    splits = splits or _splits_by_name(folder, _data_files(_under(folder, [""], paths)))
    _some(key, root, [path for files in splits.values() for path in files])
    split = source.split or default_split(key, list(splits))
    split = split if split in splits or named else usual_split(split) or split
    if split not in splits:
        if key == "data.eval" and not source.split:
            raise InputError(f"{key}.split: {root} has no validation or test split. Use data.eval_fraction.")
        if source.split and not named:
            return select(key, root, _of_the_main_format(_data_files(_under(folder, [""], paths))), split)
        advice = f"Use {one_of(splits)}." if source.split else f"Its splits are {', '.join(splits)}."
        raise InputError(f"{key}.split: {root} has no split {split}. {advice}")
    others = ", ".join(name for name in splits if name != split)
    notes = [f"{key}: {root}: The {split} split is used. Other splits are left out: {others}."]
    files = _data_files(splits[split]) if named else _of_the_main_format(splits[split])
    return _some(key, root, files), notes if others and not source.split else []


def _splits_in(listed: Any) -> dict[str, list[str]]:
    """The globs of each split in a card's `data_files`. Globs that name no split are the train split."""
    splits = collections.defaultdict[str, list[str]](list)
    if isinstance(listed, dict):
        listed = [{"split": split, "path": globs} for split, globs in listed.items()]
    elif not isinstance(listed, list):
        listed = [listed] if listed else []
    for entry in listed:
        split, globs = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        splits[str(split or "train")] += map(str, globs if isinstance(globs, list) else filter(None, [globs]))
    return splits


def _splits_by_name(folder: str, paths: list[str]) -> dict[str, list[str]]:
    """Files that name no split are the train split, unless others name that one."""
    found = splits_of([path.removeprefix(f"{folder}/") for path in paths]).values()
    splits = collections.defaultdict[str, list[str]](list)
    unnamed = None if "train" in found else "train"
    for path, split in zip(paths, found, strict=True):
        if split := split or unnamed:
            splits[split].append(path)
    return splits


def _subset(key: str, root: str, name: str | None, listing: Listing) -> dict[str, Any]:
    subsets = {str(subset.get("config_name")): subset for subset in listing.subsets}
    if not subsets:
        folders = (path.partition("/")[0] for path in listing.files if "/" in path)
        subsets = {"default": {}} | {folder: {"data_dir": folder} for folder in folders}
    defaults = [each for each, subset in subsets.items() if subset.get("default") or each == "default"]
    name = name or next(iter(defaults or (subsets if len(subsets) == 1 else ())), None)
    if name not in subsets:
        problem = f"has no subset {name}" if name else "has several subsets"
        raise InputError(f"{key}.subset: {root} {problem}. Use {one_of(list(subsets)[:20])}.")
    return subsets[str(name)]


def _under(folder: str, patterns: list[str], paths: list[str]) -> list[str]:
    deep = [re.sub(r"\*\*(?=[^/])", "**/*", pattern.removeprefix("./")) for pattern in patterns]
    return list(dict.fromkeys(path for pattern in deep for path in matching(f"{folder}/{pattern}", paths)))


def _data_files(paths: list[str]) -> list[str]:
    """The paths that hold data, without a repository's notes, scripts and pictures."""
    sides = side_files(paths)
    names = {path: path.rpartition("/")[2] for path in paths if path not in sides}
    records = [path for path, name in names.items() if format_of(name) != "text"]
    return records or [path for path, name in names.items() if extension_of(name) in TEXT_EXTENSIONS]


def _of_the_main_format(paths: list[str]) -> list[str]:
    """The paths in the commonest format, since a repository often holds the same records in two."""
    formats = {path: format_of(path.rpartition("/")[2]) for path in paths}
    counts = collections.Counter(formats.values())
    main = max(counts, key=lambda format: (counts[format], format == "parquet"), default=None)
    return [path for path, format in formats.items() if format == main]


def _some(key: str, place: str, paths: list[str]) -> list[str]:
    if not paths:
        raise InputError(f"{key}: {place} has no data files. A data set's loading script is never run.")
    return paths
