"""From the paths, folders and globs in a job to files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from meshwright.spec import InputError, JobSpec

_OTHER_FORMATS = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".bin", ".npy"}


def find_files(key: str, source: str) -> list[Path]:
    """The files that one source names, in the order of their paths. `key` names the source in errors."""
    try:
        matches = [source] if os.path.exists(source) else sorted(glob.glob(source, recursive=True))
        files = list(dict.fromkeys(file for match in matches for file in _files_under(Path(match))))
        if not matches:
            problem = "does not exist" if glob.escape(source) == source else "matches no file"
            raise InputError(
                f"{key}: {source} {problem}. Data is not uploaded, so use a path that the workers can see."
            )
        for file in files:
            if not file.is_file():
                raise InputError(f"{key}: {file} is not an ordinary file. Use a text file.")
            if file.suffix.lower() in _OTHER_FORMATS:
                raise InputError(f"{key}: {file} is not plain text, which is the only supported format.")
        if not any(file.stat().st_size for file in files):
            raise InputError(f"{key}: {source} is empty. Use a file with some text in it.")
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    return files


def check_sources(spec: JobSpec) -> None:
    """A quick look at a job's data files, for a caller that sees the same files as the workers."""
    if spec.data is None:
        return
    for key, sources in (("data.train", spec.data.train), ("data.eval", spec.data.eval or ())):
        for source in sources:
            if not source.startswith("builtin:"):
                find_files(key, source)


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _files_under(child)
