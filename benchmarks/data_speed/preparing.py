"""A job's data, prepared in a new process that is timed."""

import contextlib
import json
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import psutil

from meshwright.hub.pretrained import settle_model
from meshwright.spec import JobSpec, parse_job, resolve, resolve_resources

_PREPARE = (
    "import json, sys; from meshwright.data import open_splits; from meshwright.spec import parse_job; "
    "open_splits(parse_job(json.loads(sys.argv[1])))"
)


def read_corpus(path: Path | None) -> str:
    """The text that records are cut from. Default: Python's own source."""
    sources = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(source.read_text(errors="replace") for source in sources)


def job_for(path: Path, tokenizer: str, cache: Path, **data: Any) -> JobSpec:
    data = {"train": str(path), "tokenizer": tokenizer, "cache": str(cache), "sequence_length": 256, **data}
    document = {"model": {"layers": 1, "width": 16}, "data": data, "training": {"steps": 1}}
    return resolve(settle_model(resolve_resources(parse_job(document)))[0])


def prepare(spec: JobSpec, python: str = sys.executable) -> tuple[float, int]:
    """The seconds of a new process, and the peak of its and its children's resident memory together."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([python, "-c", _PREPARE, json.dumps(spec.document())])
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.2)
    assert process.returncode == 0
    return time.perf_counter() - start, peak
