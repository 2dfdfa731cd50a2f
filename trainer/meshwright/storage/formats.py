"""What a data file holds, going by its name."""

import re
from collections.abc import Collection
from typing import Literal

from meshwright.spec import InputError

Format = Literal["text", "json", "csv", "parquet", "arrow", "npy", "bin"]

TEXT_EXTENSIONS = ("txt", "raw", "tokens")
"""The extensions that data sets give to their plain text."""

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "npy": "npy",
    "bin": "bin",
}
# Read as plain text, these would teach a model their syntax or be refused as bad UTF-8.
_REFUSED = {"xlsx", "xls", "ods", "zip", "tar", "tgz", "7z", "npz", "idx", "pt", "pkl", "pdf"}
_NOTES = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?|_success|_(common_)?metadata", re.I)
_SAVED = re.compile(r"dataset_info\.json|data-\d+-of-\d+\.arrow")
_STATE = re.compile(r"state\.json|cache-\w+\.arrow")
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)(?![a-z0-9])")
_SHARD_NUMBER = re.compile(r"([-._](part|shard|chunk)?[-._]?\d+(-?of-?\d+)?)+$")


def extension_of(name: str) -> str:
    """In lower case, without compression or a shard number: `a.JSONL.gz.003` has `jsonl`."""
    stem, _, extension = _SHARD_NUMBER.sub("", _COMPRESSION.sub("", name.lower())).rpartition(".")
    return extension if stem else ""


def format_of(name: str) -> Format:
    return _FORMATS.get(extension_of(name), "text")


def is_compressed(name: str) -> bool:
    return bool(_COMPRESSION.search(name.lower()))


def check_format(key: str, path: object) -> None:
    if (extension := extension_of(str(path).rpartition("/")[2])) in _REFUSED:
        raise InputError(
            f"{key}: {path} is a .{extension} file, which is not supported. Use text, JSON Lines, CSV, "
            "Parquet, Arrow, or token ids in .npy or .bin."
        )


def may_hide_records(name: str) -> bool:
    """Whether a file that would be read as text may hold records, like `part-00000` or `a.jsonl.bak`."""
    extension = extension_of(name)
    return not extension or (
        extension != "txt" and not _FORMATS.keys().isdisjoint(name.lower().split(".")[1:])
    )


def side_files(paths: Collection[str]) -> set[str]:
    """The paths that describe a data set and hold no records, such as a README or `dataset_info.json`."""
    named = [(path, *path.rpartition("/")[::2]) for path in paths]
    # The datasets library keeps its state, and what `map` returned, in the folder of the records.
    saved = {folder for _, folder, name in named if _SAVED.fullmatch(name)}
    return {
        path
        for path, folder, name in named
        if (folder in saved and _STATE.fullmatch(name))
        or (_NOTES.fullmatch(name) and format_of(name) == "text")
        or name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    }
