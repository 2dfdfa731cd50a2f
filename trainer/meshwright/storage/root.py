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
        if spec.data and not spec.data.cache:
            spec = spec.replace("data", cache=str(self.path / "cache" / "data"))
        if not spec.script and not spec.checkpoint.directory:
            spec = spec.replace("checkpoint", directory=str(self.path / "checkpoints" / job_id))
        return spec
