"""Writes one host's share of a checkpoint or a base, and gathers what all hosts wrote."""

import contextlib
import dataclasses
import functools
import os
import re
import socket
from collections.abc import Callable, Sequence

import jax

from meshwright.checkpoint import shards, streaming
from meshwright.storage import Checkpoint, Claim, LocalPath, Manifest
from meshwright.storage.checkpoint import ARRAYS, CHUNK, Files

Written = Files | str
"""A host's files, or the reason that it could not write them."""


def begin_writing(
    claim: Claim, checkpoint: Checkpoint, arrays: dict[str, jax.Array], attachments: dict[str, bytes]
) -> Callable[[], Written]:
    """Copies this host's shards. Returns a function that writes them and gives the files or an error."""
    host, cleanup = jax.process_index(), contextlib.ExitStack()
    try:
        # Where a mount has gone, the folder beneath it would take the files without complaint.
        if isinstance(checkpoint.path, LocalPath) and not claim.exists():
            raise OSError(f"{claim.path} is no longer there")
        draft = cleanup.enter_context(checkpoint.drafting(host))
        if isinstance(checkpoint.path, LocalPath):
            finish_draft, upload = shards.begin_writing(draft / ARRAYS, arrays), None
        else:
            finish_draft = shards.begin_describing(draft / ARRAYS, arrays)
            upload = streaming.begin_upload(checkpoint, arrays)
    except (OSError, ValueError) as error:
        cleanup.close()
        return functools.partial(reason_of, error)

    def write() -> Written:
        try:
            with cleanup:
                finish_draft()
                uploaded = upload() if upload else {}
                for name, content in attachments.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
                # Every host has written the same metadata, and the lead's is kept.
                return uploaded | checkpoint.publish(
                    draft, [n for n in draft.files() if not host or CHUNK.fullmatch(n)]
                )
        except Exception as error:  # TensorStore reports a full disk as a ValueError, and Orbax wraps it.
            return reason_of(error)

    return write


def with_files(manifest: Manifest, results: Sequence[Written]) -> Manifest:
    """The manifest with all hosts' files. Raises `OSError` if a host could not write its own."""
    files: list[tuple[str, tuple[int, int]]] = []
    for result in results:
        if isinstance(result, str):
            raise HostError(result)
        files += result.items()
    files.sort()
    sizes, crcs = {name: size for name, (size, _) in files}, {name: crc for name, (_, crc) in files}
    return dataclasses.replace(manifest, files=sizes, crc32=crcs)


class HostError(OSError):
    """A reason that a host gave, which names that host already."""


def reason_of(error: BaseException) -> str:
    if isinstance(error, HostError):
        return str(error)
    # TensorStore's message is mostly paths, with the system's error at its end.
    code = re.search(r"os_error_code='(\d+)'", str(error))
    text = (
        os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or str(error) or repr(error)
    )
    where = f" (on host {jax.process_index()}, {socket.gethostname()})" if jax.process_count() > 1 else ""
    return text.strip().replace("\n", " ").removesuffix(".") + where
