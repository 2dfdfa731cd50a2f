"""Paths and buckets, data files, and the folders and manifests of checkpoints."""

from meshwright.storage.buckets import BucketPath
from meshwright.storage.checkpoint import Checkpoint
from meshwright.storage.default_paths import StorageRoot, home
from meshwright.storage.directory import CheckpointDirectory, Claim
from meshwright.storage.errors import CheckpointError, DamageError, StorageError, reaching
from meshwright.storage.folders import LocalPath
from meshwright.storage.locations import Location, locate
from meshwright.storage.manifest import ArrayRecord, Manifest
from meshwright.storage.sources import check_sources, find_files
from meshwright.storage.starting_checkpoint import Start, start_at, start_in

__all__ = [
    "ArrayRecord",
    "BucketPath",
    "Checkpoint",
    "CheckpointDirectory",
    "CheckpointError",
    "Claim",
    "DamageError",
    "LocalPath",
    "Location",
    "Manifest",
    "Start",
    "StorageError",
    "StorageRoot",
    "check_sources",
    "find_files",
    "home",
    "locate",
    "reaching",
    "start_at",
    "start_in",
]
