"""The ZIP archive of a job's `code`. Any gRPC client may have made it, so nothing in it is trusted."""

import io
import os
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from meshwright.spec import InputError
from meshwright_protos.v1.limits import MOST_CODE_BYTES, MOST_CODE_DEPTH, MOST_CODE_FILES

# These are the methods for which zipfile never inflates more than an entry declares.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
_ENTRY_SIGNATURE = b"PK\x01\x02"
# Archives inside the archive, such as wheels, show their own entries too.
_MOST_SIGNATURES = 10 * MOST_CODE_FILES
_TOO_LARGE = (
    f"code: it may have at most {MOST_CODE_FILES:,} files and {MOST_CODE_BYTES // 2**20} MiB, unpacked."
)


def check_archive(code: bytes) -> set[str]:
    """Refuses an archive that cannot be unpacked safely, and returns the names of its files."""
    try:
        _check_index(code)
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            files = _files(archive)
            for file in files:
                archive.read(file)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"code: this is not a sound ZIP archive: {str(error)[:200]}.") from None
    return {file.filename for file in files}


def unpack(code: bytes, folder: Path) -> None:
    """Writes only ordinary files, so no link can lead a later entry out of `folder`."""
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        for file in _files(archive):
            path = folder / file.filename
            path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(file) as source, path.open("xb") as target:
                shutil.copyfileobj(source, target)
            if file.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def read_file(code: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        return archive.read(name)


def _check_index(code: bytes) -> None:
    """Limits the archive's index, which takes far more memory to parse than it has bytes."""
    if code.count(_ENTRY_SIGNATURE) > _MOST_SIGNATURES:
        raise InputError(_TOO_LARGE)
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        names = archive.namelist()
    folders: set[str] = set()
    for name in names:
        if name.count("/") > MOST_CODE_DEPTH:
            raise InputError(f"code: {name[:200]!r} is over {MOST_CODE_DEPTH} folders deep.")
        folder = name[:1024]  # A longer name is refused later.
        while (folder := folder.rpartition("/")[0]) and folder not in folders:
            folders.add(folder)
        if len(folders) > MOST_CODE_FILES:
            raise InputError(f"code: it may have at most {MOST_CODE_FILES:,} folders.")


def _files(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
    if len(files) > MOST_CODE_FILES or sum(file.file_size for file in files) > MOST_CODE_BYTES:
        raise InputError(_TOO_LARGE)
    names: set[str] = set()
    for file in files:
        if len(file.filename) > 1024 or {"", ".", ".."} & set(file.filename.split("/")):
            raise InputError(f"code: {file.filename[:200]!r} is not a plain path inside the folder.")
        if file.compress_type not in _METHODS:
            raise InputError(f"code: {file.filename[:200]!r} must be stored or deflated.")
    folders = {str(parent) for file in files for parent in PurePosixPath(file.filename).parents}
    for file in files:
        if file.filename in names or file.filename in folders:
            raise InputError(f"code: the archive has {file.filename[:200]!r} twice.")
        names.add(file.filename)
    return files
