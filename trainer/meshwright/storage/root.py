"""Where things go when a job does not say."""

import os
from pathlib import Path

from meshwright.spec import JobSpec
from meshwright.spec.urls import check_location
from meshwright.storage.locations import locate


def home() -> Path:
    """The folder for Meshwright's own state. It may not exist yet."""
    return Path(os.environ.get("MESHWRIGHT_HOME") or "~/.meshwright").expanduser().absolute()


class StorageRoot:
    """A folder that every host sees, or a `gs://` or `s3://` URL, for checkpoints and caches."""

    def __init__(self, path: str | Path) -> None:
        check_location("--storage", str(path))
        self.path = locate(path)

    @property
    def compile_cache(self) -> str:
        """Always a folder. With a bucket it is relative, since each host has a `home()` of its own."""
        return str((self.path if isinstance(self.path, Path) else Path()) / "cache" / "compiled")

    def with_default_paths(self, spec: JobSpec, job_id: str) -> JobSpec:
        """Sets `checkpoint.directory` and `data.cache` where the job leaves them open."""
        if spec.data and not spec.data.cache:
            spec = spec.replace("data", cache=str(self.path / "cache" / "data"))
        if not spec.script and not spec.checkpoint.directory:
            spec = spec.replace("checkpoint", directory=str(self.path / "checkpoints" / job_id))
        return spec
