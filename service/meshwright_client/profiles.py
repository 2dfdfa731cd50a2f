"""Laying a profile's files out as XProf and Perfetto want them."""

import gzip
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

import orjson

PERFETTO_FILE = "perfetto.json.gz"


def save_profile(archive_pieces: Iterable[bytes], logs: Path, rank: int) -> Path:
    is_new = not logs.exists()
    logs.mkdir(parents=True, exist_ok=True)  # First, so that a folder that cannot be used costs no wait.
    try:
        with tempfile.TemporaryFile(dir=logs) as file:
            file.writelines(archive_pieces)
            folder = logs / "plugins" / "profile" / f"{time.strftime('%Y_%m_%d_%H_%M_%S')}_rank_{rank}"
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)
    except BaseException:
        if is_new:
            shutil.rmtree(logs, ignore_errors=True)
        raise
    for trace in folder.glob("*.trace.json.gz"):
        events = orjson.loads(gzip.decompress(trace.read_bytes()))
        events.pop("metadata", None)  # Perfetto refuses a trace that has it.
        (folder / PERFETTO_FILE).write_bytes(gzip.compress(orjson.dumps(events), compresslevel=1))
    return folder
