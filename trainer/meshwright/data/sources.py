"""The files that an entry of `data.train` or `data.eval` names."""

import collections
import contextlib
import dataclasses
import json
from typing import Any

from meshwright.data.cache_files import FORMAT
from meshwright.data.digests import digest
from meshwright.data.files import DataFile, RecordOptions
from meshwright.data.record_kinds import FIELDS_OF, USE_DPO
from meshwright.hub.datasets import HubPath, Listing, address_of, choose_files, list_data_set
from meshwright.spec import InputError, JobSpec
from meshwright.spec.data import HUB, PYTHON_DOCS, DataSpec, SourceSpec
from meshwright.spec.objective import Records
from meshwright.storage import BucketPath, LocalPath, find_files, locate, reaching
from meshwright.storage.sources import find_objects


def files_of(
    key: str, source: SourceSpec, data: DataSpec, records: Records = "documents"
) -> tuple[list[DataFile], list[str]]:
    """The entry's files, and notes for the user on any that are left out."""
    _check_fields(source, records)
    if source.path == PYTHON_DOCS:
        from pydoc_data.topics import topics

        texts = dict.fromkeys(text for _, text in sorted(topics.items()))
        content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        return [
            DataFile(LocalPath(PYTHON_DOCS), len(content), RecordOptions(records=records), "", False, content)
        ], []
    fields = tuple(sorted((source.fields or {}).items()))
    options = RecordOptions(source.text_field, fields, data.chat_template_kwargs or {}, records)
    if source.path.startswith(HUB):
        listing, repository = _listing(key, source, data), address_of(source)[0]
        names, notes = choose_files(key, source, listing)
        chosen = {HubPath(key, repository, listing.commit, name): listing.files[name] for name in names}
        return [DataFile(path, size, options, checksum) for path, (size, checksum) in chosen.items()], notes
    if isinstance(place := locate(source.path), BucketPath):
        objects, notes = find_objects(key, place, source.split)
        return [DataFile(each.path, each.size, options, each.version) for each in objects], notes
    paths, notes = find_files(key, source.path, source.split)
    return [DataFile.local(LocalPath(path), options) for path in paths], notes


def _check_fields(source: SourceSpec, records: Records) -> None:
    if source.text_field and records != "documents":
        raise InputError(
            f"data.text_field: the objective trains on {records}, which have no text. Leave it out, and name "
            "their fields in data.fields."
        )
    for name, column in (source.fields or {}).items():
        if column is not None and name not in FIELDS_OF[records]:
            remedy = f" {USE_DPO}" if name in FIELDS_OF["pairs"] else ""
            raise InputError(f"data.fields.{name}: {records} have no such field. Leave it out.{remedy}")


def at_commits(spec: JobSpec, before: JobSpec | None) -> JobSpec:
    """Pins each Hub data set to a commit. One with no revision keeps the commit that it had in `before`."""
    if (data := spec.data) is None:
        return spec
    commits = collections.defaultdict[tuple[str | None, ...], list[str | None]](list)
    if before and before.data:
        for key, sources in before.data.sources.items():
            for source in sources:
                commits[key, source.path, source.subset, source.split].append(source.revision)

    def settled(key: str, entry: str | SourceSpec) -> str | SourceSpec:
        source = SourceSpec(path=entry) if isinstance(entry, str) else entry
        if not source.path.startswith(HUB):
            return entry
        earlier = commits[key, source.path, source.subset, source.split]
        commit = earlier.pop(0) if earlier else None
        source = source.model_copy(update={"revision": source.revision or commit})
        return source.model_copy(update={"revision": _listing(key, source, data).commit})

    lists: dict[str, Any] = {"train": data.train, "eval": data.eval}
    return spec.replace(
        "data",
        **{name: tuple(settled(f"data.{name}", x) for x in given) for name, given in lists.items() if given},
    )


def _listing(key: str, source: SourceSpec, data: DataSpec) -> Listing:
    """Lists a data set. A commit's listing is cached, so that a prepared job never needs the Hub again."""
    assert data.cache is not None
    (repository, revision, _), folder = address_of(source), locate(data.cache) / FORMAT / "hub"
    with reaching("data.cache"), contextlib.suppress(FileNotFoundError, ValueError):
        return Listing(**json.loads((folder / digest(repository, revision)).read_bytes()))
    listing = list_data_set(key, source)
    with reaching("data.cache"):
        (folder / digest(repository, listing.commit)).write_whole(
            json.dumps(dataclasses.asdict(listing), default=str)
        )
    return listing
