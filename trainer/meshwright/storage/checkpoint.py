"""One checkpoint's files: putting them in place, checking them, and removing them."""

import contextlib
import functools
import re
import shutil
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from meshwright.storage.errors import CheckpointError, DamageError
from meshwright.storage.folders import LocalPath
from meshwright.storage.locations import Location, staging_folder
from meshwright.storage.manifest import MANIFEST, Manifest
from meshwright.storage.threads import in_parallel

Files = dict[str, tuple[int, int]]
"""The size and CRC-32 of each file, by its name."""

ARRAYS = "arrays"
CHUNK = re.compile(rf"{ARRAYS}/[^/]+/[0-9][0-9.]*")
"""A file with a block of one array's values. All other files there are Orbax's metadata."""
STEPS = "steps.jsonl"
MIXTURE = "mixture.json"
ANNOTATIONS = "annotations.bin"
"""What an objective has computed ahead: the reference's log-probabilities, or the next steps' samples."""
MODEL_FILES = "model"
"""The folder for the tokenizer and a pretrained model's settings."""
BASE = "base.json"
"""In that folder, if LoRA's frozen weights are a pretrained model's: its name and revision."""

_BASE_PATH = re.compile(r"attempt-[0-9]+/(base-[0-9a-f]+)")
# The files that a save writes. A checkpoint with no manifest is deleted by these names.
_OURS = re.compile(
    rf"{CHUNK.pattern}|{ARRAYS}/([^/]+/\.zarray|_METADATA|_sharding|commit_success\.txt)"
    rf"|host-[0-9]+-[0-9a-f]+/.*|\.{MANIFEST}\.[0-9a-f]+|{STEPS}|{MIXTURE}|{ANNOTATIONS}"
    rf"|{MODEL_FILES}/\w+\.(json|jinja)"
)


@dataclass(frozen=True)
class Checkpoint:
    """A step's folder. The base that it may name is a folder of the same form."""

    step: int
    path: Location

    @property
    def name(self) -> str:
        """Its path from the job's directory."""
        return f"{self.path.parent.name}/{self.path.name}"

    def is_committed(self) -> bool:
        return MANIFEST in self.path.names()

    def manifest(self) -> Manifest:
        """It is read once, since it never changes after the commit."""
        return self._manifest

    @functools.cached_property
    def _manifest(self) -> Manifest:
        return Manifest.read(self.path)

    def base(self) -> "Checkpoint | None":
        """The folder with its frozen arrays, if it has one. Raises `DamageError` if that is not at hand."""
        return self._base

    @functools.cached_property
    def _base(self) -> "Checkpoint | None":
        if (record := (manifest := self.manifest()).base) is None:
            return None
        if not (match := _BASE_PATH.fullmatch(record.path)):
            raise self.damage(f"{MANIFEST} names no base that Meshwright writes")
        candidates = (Checkpoint(0, place) for place in _places(self.path, record.path))
        if (base := next(filter(Checkpoint.is_committed, candidates), None)) is None:
            raise DamageError(
                f"{self.path} lacks its base, which holds the frozen weights and the tokenizer. Copy "
                f"{record.path} from the job's directory to {self.path.parent / match[1]}, or copy the "
                "job's whole directory."
            )
        found, wanted = base.manifest(), {name: manifest.arrays.get(name) for name in record.arrays}
        if found.arrays != wanted or not record.crc32.items() <= found.crc32.items():
            raise DamageError(
                f"{base.path} is not the base that {self.path} was saved with. Copy {record.path} from the "
                "directory of the job that saved it."
            )
        return base

    def holder(self, array: str) -> "Checkpoint":
        """The folder that has an array's files: this one, or its base."""
        record = self.manifest().base
        return (self.base() or self) if record and array in record.arrays else self

    def damage(self, how: str) -> DamageError:
        return DamageError(f"{self.path} is damaged: {how}.")

    @contextlib.contextmanager
    def drafting(self, host: int) -> Iterator[LocalPath]:
        """An empty folder in which one host writes its files before it publishes them.

        For a bucket, it is a temporary local folder. The arrays' values bypass it, and are streamed.
        """
        if not isinstance(self.path, LocalPath):
            with staging_folder() as folder:
                yield folder
            return
        folder = self.path / f"host-{host}-{uuid.uuid4().hex[:8]}"  # Writes of a try that failed may linger.
        try:
            folder.mkdir(parents=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: LocalPath, names: Collection[str]) -> Files:
        """Moves the named files from the draft into the checkpoint, and returns their sizes and CRCs."""
        measures = in_parallel(lambda name: _measure((draft / name).blocks()), names)
        self.path.take(draft, names)
        return dict(zip(names, measures, strict=True))

    def read(self, name: str) -> bytes:
        """Reads and checks a file, here or in the base. An `OSError` does not mean that it is damaged."""
        return b"".join(self._checked_blocks(name))

    def check(self, names: Iterable[str]) -> None:
        """Checks many files as `read` does, without keeping their content."""
        in_parallel(lambda name: sum(map(len, self._checked_blocks(name))), names)

    def attachment(self, name: str) -> bytes | None:
        """A file that was saved beside the arrays, checked. None if there was none of that name."""
        return self.read(name) if name in self._attachable() else None

    def model_files(self) -> dict[str, bytes]:
        """The tokenizer and a pretrained model's settings, by their names in the folder `MODEL_FILES`."""
        folder = f"{MODEL_FILES}/"
        return {x.removeprefix(folder): self.read(x) for x in self._attachable() if x.startswith(folder)}

    def verify(self, with_base: bool = True) -> None:
        """Reads every file. Raises `DamageError` for the first that is not as it was written."""
        self.check(Manifest.read(self.path).files)
        if with_base and (base := self.base()):
            base.verify()

    def delete(self) -> None:
        """Removes what a save wrote, whole or not. A file that someone else put here stays."""
        listed: Collection[str] = ()
        with contextlib.suppress(CheckpointError):
            listed = self.manifest().files
        self.path.remove([MANIFEST])
        # The names come from a listing, so a path in a crafted manifest cannot lead out of the folder.
        self.path.remove([name for name in self.path.files() if name in listed or _OURS.fullmatch(name)])
        self.path.remove_empty_folders()

    def _attachable(self) -> list[str]:
        manifest = self.manifest()
        return [*manifest.files, *(manifest.base.crc32 if manifest.base else ())]

    def _checked_blocks(self, name: str) -> Iterator[bytes]:
        manifest = self.manifest()
        if name not in manifest.files and (base := self.base()):
            yield from base._checked_blocks(name)
            return
        if name not in manifest.files or name.startswith("/") or ".." in name.split("/"):
            raise self.damage(f"{name} was never written")
        size = crc = 0
        try:
            for block in (self.path / name).blocks():
                size, crc = size + len(block), zlib.crc32(block, crc)
                yield block
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise self.damage(f"{name} is missing") from None
        if size != manifest.files[name]:
            raise self.damage(f"{name} has {size} bytes, and should have {manifest.files[name]}")
        if crc != manifest.crc32.get(name):
            raise self.damage(f"{name} does not match its checksum")


def _places(step: Location, base: str) -> Iterator[Location]:
    """Where to look for a base: beside the step's folder, and then where the job's directory has it."""
    for folder in (step, step.resolve()) if isinstance(step, LocalPath) else (step,):
        yield folder.parent / base.rpartition("/")[2]
        if folder.parent.name.startswith("attempt-"):
            yield folder.parent.parent / base


def _measure(blocks: Iterable[bytes]) -> tuple[int, int]:
    size = crc = 0
    for block in blocks:
        size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc
