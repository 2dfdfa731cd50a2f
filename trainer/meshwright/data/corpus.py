"""Tokenized documents, kept on disk under the hash of their content and read by memory mapping."""

import hashlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshwright.data.text import read_text
from meshwright.spec import InputError
from meshwright.spec.job import PYTHON_DOCS
from meshwright.storage import find_files
from meshwright.storage.files import flush

_CACHE_FORMAT = 1

Document = Path | str
"""A file, or the text itself."""


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    """Every document, end to end."""
    starts: np.ndarray
    """Where each document begins in `tokens`."""
    fingerprint: str
    """A hash of the two, which does not depend on where the files are or how they were saved."""


def open_corpus(key: str, sources: Sequence[str], cache: Path) -> Corpus:
    """Each file is one document. `key` names the sources in errors."""
    documents = [document for source in sources for document in _documents(key, source)]
    try:
        entry = cache / f"bytes-{_CACHE_FORMAT}-{_content_hash(documents)}"
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    try:
        if not entry.exists():
            _build(key, documents, entry)
        tokens = np.memmap(entry / "tokens", np.uint8, mode="r")
        return Corpus(np.asarray(tokens), np.load(entry / "starts.npy"), (entry / "fingerprint").read_text())
    except OSError as error:
        raise InputError(f"data.cache: cannot use {error.filename or entry}: {error.strerror}.") from None


def _documents(key: str, source: str) -> Iterable[Document]:
    if source != PYTHON_DOCS:
        return find_files(key, source)
    from pydoc_data.topics import topics

    return dict.fromkeys(text for _, text in sorted(topics.items()))


def _content_hash(documents: list[Document]) -> str:
    whole = hashlib.sha256()
    for document in documents:
        if isinstance(document, str):
            whole.update(hashlib.sha256(document.encode()).digest())
        else:
            with document.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]


def _pieces(key: str, document: Document) -> Iterator[bytes]:
    return iter([document.encode()]) if isinstance(document, str) else read_text(key, document)


def _build(key: str, documents: list[Document], entry: Path) -> None:
    draft = entry.with_name(f".{entry.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        digest, starts, has_text = hashlib.sha256(), [], False
        with (draft / "tokens").open("wb") as tokens:
            for document in documents:
                start = tokens.tell()
                for piece in _pieces(key, document):
                    tokens.write(piece)
                    digest.update(piece)
                    has_text = has_text or not piece.isspace()
                if tokens.tell() > start:
                    starts.append(start)
        if not has_text:
            raise InputError(
                f"{key}: {documents[0]} is empty but for white space. Use a file with text in it."
            )
        offsets = np.array(starts, "<i8")
        digest.update(offsets.tobytes())
        np.save(draft / "starts.npy", offsets)
        (draft / "fingerprint").write_text(digest.hexdigest())
        for file in draft.iterdir():
            flush(file)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.exists():  # Otherwise another process made the same entry first.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
