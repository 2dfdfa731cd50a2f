"""The default locations of checkpoints, caches and Meshwright's own state."""

import os
from pathlib import Path

from meshwright.spec import JobSpec
from meshwright.spec.urls import check_location
from meshwright.storage.files import write_whole
from meshwright.storage.locations import Location, locate

_ROOT_FILE = "storage-root"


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

    @property
    def data_cache(self) -> Location:
        return self.path / "cache" / "data"

    def checkpoints_of(self, job_id: str) -> str:
        """The directory of a job that names none."""
        return str(self.path / "checkpoints" / job_id)

    def remember(self) -> None:
        """Records this root in `home()`, where `meshwright cache` finds it."""
        write_whole(home() / _ROOT_FILE, f"{self.path}\n")

    def with_default_paths(self, spec: JobSpec, job_id: str) -> JobSpec:
        """Sets `checkpoint.directory` and `data.cache` where the job leaves them open."""
        if spec.data and not spec.data.cache:
            spec = spec.replace("data", cache=str(self.data_cache))
        if not spec.script and not spec.checkpoint.directory:
            spec = spec.replace("checkpoint", directory=self.checkpoints_of(job_id))
        return spec


def remembered_root() -> StorageRoot | None:
    """The storage root of the service that last started on this home."""
    try:
        return StorageRoot((home() / _ROOT_FILE).read_text(encoding="utf-8").removesuffix("\n"))
    except FileNotFoundError:
        return None
