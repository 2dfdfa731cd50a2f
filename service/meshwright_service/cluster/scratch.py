"""Where a node keeps jobs' files and its standbys."""

from pathlib import Path

import psutil
import ray

from meshwright.launch.standby import Standbys


def node_folder() -> Path:
    """A folder inside Ray's session folder, which is removed with that. Only a Ray worker may call this."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "meshwright")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def node_standbys() -> Standbys:
    """This node's standbys, which end with its raylet."""
    parents = psutil.Process().parents()
    raylet = next((parent for parent in parents if parent.name() == "raylet"), parents[0])
    return Standbys(node_folder(), raylet.pid)
