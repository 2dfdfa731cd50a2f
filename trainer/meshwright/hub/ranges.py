"""Ranges of a file's bytes, from this host's disk or from the Hub."""

import contextlib
import contextvars
import logging
import mmap
import os
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any

from meshwright.hub.fetching import asking_hub
from meshwright.spec import InputError
from meshwright.storage import StorageError
from meshwright.storage.errors import reading_input

_REQUESTS_AT_ONCE = threading.BoundedSemaphore(16)
_PAUSES_SECONDS = (0, 0, 1, 8)
"""The pause before each attempt. Within one, huggingface_hub retries refusals, 5xx and rate limits."""
_SILENT_SECONDS = 60
_ADDRESSES: contextvars.ContextVar[tuple[str, str]] = contextvars.ContextVar("addresses")
"""The signed URL and the Hub's URL of the file that this thread reads."""


class LocalFile:
    def __init__(self, key: str, path: Path) -> None:
        self.label = f"{key}: {path}"
        with reading_input(key), path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        self._content = memoryview(mapped)

    def read(self, start: int, size: int) -> memoryview:
        return self._content[start : start + size]


class HubFile:
    """A file of a model at one commit. Nothing of it goes to disk.

    The Hub limits requests to its resolver, which redirects to a signed address on a CDN. So the resolver
    is asked once, and again only if that address stops working.
    """

    def __init__(self, key: str, model: str, commit: str, name: str) -> None:
        """Raises `FileNotFoundError` if the commit has no such file."""
        import huggingface_hub as hub

        self.label = f"{key}: {name} of {model}"
        self._key, self._model, self._commit, self._lock = key, model, commit, threading.Lock()
        self._url = hub.hf_hub_url(model, name, revision=commit)
        self._location, self.size = self._resolve()
        logging.getLogger(hub.utils.http_stream_backoff.__module__).addFilter(_hide_signed_address)

    def read(self, start: int, size: int) -> memoryview:
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            location = self._location
            try:
                with _REQUESTS_AT_ONCE:
                    return self._get(location, start, size)
            except InputError:
                raise
            except Exception as error:  # The errors of the library and its HTTP client share no base class.
                status = getattr(getattr(error, "response", None), "status_code", None)
                # An HTTP error's text has the signed address, which opens a gated file to whoever reads it.
                reason = f"HTTP status {status}" if status else str(error) or type(error).__name__
            if status in (401, 403, 404, 410):
                self._renew(location)
        raise StorageError(f"{self.label} cannot be fetched from Hugging Face: {reason.removesuffix('.')}.")

    def _renew(self, expired: str) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):
            if self._location == expired:
                self._location, _ = self._resolve()

    def _resolve(self) -> tuple[str, int]:
        from huggingface_hub import errors, get_hf_file_metadata

        with asking_hub(self._key, self._model, self._commit):
            try:
                # By default the library asks for a Xet file's description, which has no address on the CDN.
                found = get_hf_file_metadata(self._url, headers={"Accept": "*/*"}, retry_on_errors=True)
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404 or isinstance(error, errors.RevisionNotFoundError):
                    raise
                found = None
        if found is None:
            raise FileNotFoundError(self._url)
        if found.size is None:
            raise self._unsuitable("does not give its size")
        return found.location, found.size

    def _get(self, location: str, start: int, size: int) -> memoryview:
        from huggingface_hub import utils

        is_hub = urllib.parse.urlsplit(location)[:2] == urllib.parse.urlsplit(self._url)[:2]
        span = f"{start}-{start + size - 1}"
        headers = utils.build_hf_headers(token=None if is_hub else False)
        headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        _ADDRESSES.set((location, self._url))
        with utils.http_stream_backoff("GET", location, headers=headers, timeout=_SILENT_SECONDS) as response:
            response.raise_for_status()
            if response.status_code != 206 and size != self.size:
                raise self._unsuitable("ignores requests for a range of bytes")
            given = response.headers.get("Content-Range")
            if response.status_code == 206 and given not in (f"bytes {span}/{self.size}", f"bytes {span}/*"):
                raise OSError(f"the server sent {given} for bytes {span}/{self.size}")
            return _body(response, size)

    def _unsuitable(self, problem: str) -> InputError:
        return InputError(
            f"{self.label} is on a server that {problem}. Run `hf download {self._model} --revision "
            f"{self._commit}` with an HF_HOME that every host sees, or use another HF_ENDPOINT."
        )


def _hide_signed_address(record: logging.LogRecord) -> bool:
    """Keeps the signed URL out of the warning that huggingface_hub logs for each retry."""
    if addresses := _ADDRESSES.get(None):
        record.msg, record.args = record.getMessage().replace(*addresses), ()
    return True


def _body(response: Any, size: int) -> memoryview:
    content, received = memoryview(bytearray(size)), 0
    for block in response.iter_bytes():
        if received + len(block) > size:
            raise OSError(f"the server sent more than the {size} bytes that were asked for")
        content[received : received + len(block)] = block
        received += len(block)
    if received < size:
        raise OSError(f"the server sent {received} of {size} bytes")
    return content
