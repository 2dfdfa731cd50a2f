"""Paths, data files, and the folders and manifests of checkpoints."""

from meshwright.storage.directory import Checkpoint, CheckpointDirectory, Claim
from meshwright.storage.manifest import ArrayRecord, CheckpointError, Manifest
from meshwright.storage.root import StorageRoot, home
from meshwright.storage.sources import check_sources, find_files

__all__ = [
    "ArrayRecord",
    "Checkpoint",
    "CheckpointDirectory",
    "CheckpointError",
    "Claim",
    "Manifest",
    "StorageRoot",
    "check_sources",
    "find_files",
    "home",
]
