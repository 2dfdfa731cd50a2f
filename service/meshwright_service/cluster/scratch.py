"""Where a node keeps jobs' files."""

from pathlib import Path

import ray


def node_folder() -> Path:
    """It is in Ray's folder for this node, and so goes when that does. Only a Ray worker can ask."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "meshwright")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
