"""Where things go when a job does not say."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshwright.spec import JobSpec


def home() -> Path:
    """The folder for Meshwright's own state. It may not exist yet."""
    return Path(os.environ.get("MESHWRIGHT_HOME") or "~/.meshwright").expanduser().absolute()


@dataclass(frozen=True)
class StorageRoot:
    """A folder that every host sees, for checkpoints and caches."""

    path: Path

    @property
    def compile_cache(self) -> str:
        return str(self.path / "cache" / "compiled")

    def with_default_paths(self, spec: "JobSpec", job_id: str) -> "JobSpec":
        """Sets `checkpoint.directory` and `data.cache` where the job leaves them open."""
        directory = spec.checkpoint.directory or str(self.path / "checkpoints" / job_id)
        cache = spec.data.cache or str(self.path / "cache" / "data")
        return spec.replace("checkpoint", directory=directory).replace("data", cache=cache)
