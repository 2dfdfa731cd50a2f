"""A data set on the Hub: its files at one commit, and which of them make up a subset's split."""

import collections
import functools
import urllib.parse
from dataclasses import dataclass
from typing import Any

from meshwright.hub.fetching import asking_hub
from meshwright.spec import InputError
from meshwright.spec.data import HUB, SourceSpec
from meshwright.spec.errors import one_of
from meshwright.storage import LocalPath
from meshwright.storage.formats import extension_of, format_of, is_side_file
from meshwright.storage.selection import default_split, select, split_of
from meshwright.storage.sources import matching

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
    """It is made of JSON's types."""

    commit: str
    files: dict[str, list[Any]]
    """The size and the checksum of each."""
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
    except Exception as error:  # YAML's own, or the library's.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{key}: the card of {HUB}{repository} cannot be read: {reason}") from None
    return Listing(commit, files, [subset for subset in subsets if isinstance(subset, dict)])


def choose_files(key: str, source: SourceSpec, listing: Listing) -> tuple[list[str], list[str]]:
    """As the datasets library does: by the card, or else by the files' names. Also returns notes."""
    repository, _, pattern = address_of(source)
    root, paths = HUB + repository, list(listing.files)
    if pattern:
        if source.subset:
            raise InputError(f"{key}.subset: {source.path} names its files already. Leave the key out.")
        return select(key, root, _some(key, source.path, matching(pattern, paths)), source.split)
    subset = _subset(key, root, source.subset, listing)
    folder, listed = subset.get("data_dir") or "", subset.get("data_files") or ""
    entries = listed if isinstance(listed, list) else [listed]
    if splits := {entry["split"]: entry["path"] for entry in entries if isinstance(entry, dict)}:
        split = source.split or default_split(key, list(splits))
        if split not in splits:
            raise InputError(f"{key}.split: {root} has no split {split}. Use {one_of(splits)}.")
        others = ", ".join(name for name in splits if name != split)
        notes = [f"{key}: {root}: The {split} split is used. Other splits are left out: {others}."]
        return _some(
            key, root, _under(folder, splits[split], paths)
        ), notes if others and not source.split else []
    paths = _some(key, root, _of_the_main_format(_under(folder, entries, paths)))
    # Files that name no split are the train split.
    if key == "data.eval" and not source.split and set(map(split_of, paths)) <= {None, "train"}:
        raise InputError(f"{key}.split: {root} has no validation or test split. Use data.eval_fraction.")
    if source.split == "train" and not any(map(split_of, paths)):
        return select(key, root, paths, None)
    if not source.split and set(map(split_of, paths)) <= {"validation", "test"}:
        return select(key, root, paths, default_split(key, [split_of(path) or "" for path in paths]))
    return select(key, root, paths, source.split)


def _subset(key: str, root: str, name: str | None, listing: Listing) -> dict[str, Any]:
    subsets = {str(subset.get("config_name")): subset for subset in listing.subsets}
    if not subsets:
        subsets = {"default": {}} | {
            path.partition("/")[0]: {"data_dir": path.partition("/")[0]}
            for path in listing.files
            if "/" in path
        }
    defaults = [each for each, subset in subsets.items() if subset.get("default") or each == "default"]
    name = name or next(iter(defaults or (subsets if len(subsets) == 1 else ())), None)
    if name not in subsets:
        problem = f"has no subset {name}" if name else "has several subsets"
        raise InputError(f"{key}.subset: {root} {problem}. Use {one_of(list(subsets)[:20])}.")
    return subsets[str(name)]


def _under(folder: str, patterns: str | list[str], paths: list[str]) -> list[str]:
    each = [patterns] if isinstance(patterns, str) else patterns
    found = (path for pattern in each for path in matching(f"{folder}/{pattern.removeprefix('./')}", paths))
    return list(dict.fromkeys(found))


def _of_the_main_format(paths: list[str]) -> list[str]:
    """A repository also holds scripts and pictures, and often the same records in two formats."""
    everything = set(paths)
    names = {path: path.rpartition("/")[2] for path in paths if not is_side_file(path, everything)}
    formats = {path: format_of(name) for path, name in names.items() if format_of(name) != "text"}
    formats = formats or {path: "text" for path, name in names.items() if extension_of(name) == "txt"}
    counts = collections.Counter(formats.values())
    main = max(counts, key=lambda format: (counts[format], format == "parquet"), default=None)
    return [path for path, format in formats.items() if format == main]


def _some(key: str, place: str, paths: list[str]) -> list[str]:
    if not paths:
        raise InputError(f"{key}: {place} has no data files. A data set's loading script is never run.")
    return paths
