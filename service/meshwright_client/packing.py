"""Packs a job's `code` folder into the archive that is sent with it."""

import collections
import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from meshwright.spec import InputError, JobSpec
from meshwright.storage import home
from meshwright_client.wheels import wheels_of
from meshwright_protos.v1.limits import MOST_CODE_BYTES, MOST_CODE_FILES

_SKIPPED = {
    *(".git", ".hg", ".svn", ".jj", ".DS_Store", "node_modules", "__pycache__"),
    *(".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox"),
}
_SECRETS = re.compile(
    r"\.env([._-].*|rc|~)?|.*\.env|\.(netrc|pypirc|npmrc|git-credentials|ssh|aws)", re.IGNORECASE | re.DOTALL
)
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")

_Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


def pack_code(spec: JobSpec) -> bytes:
    """The same files always give the same bytes, so that a repeated request is known as one."""
    if spec.code is None:
        return b""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in choose_files(spec):
            path, entry = Path(spec.code, name), zipfile.ZipInfo(name)
            try:
                entry.external_attr = (0o100755 if path.stat().st_mode & 0o100 else 0o100644) << 16
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
            except OSError as error:
                raise InputError(f"code: cannot read {path}: {error.strerror}.") from None
    return buffer.getvalue()


def choose_files(spec: JobSpec) -> list[str]:
    """The names of the files to send. It reads none of them, so too large a folder is refused quickly."""
    if spec.code is None:
        return []
    if not (folder := Path(spec.code)).is_dir():
        problem = "is not a folder" if os.path.lexists(folder) else "does not exist"
        raise InputError(f"code: {folder} {problem}. Use the folder that holds your modules.")
    # What Meshwright itself writes, which for the home folder includes the token.
    written = (home(), spec.checkpoint.directory, spec.data.cache if spec.data else None)
    sizes: dict[str, int] = {}
    try:
        for path in _walk(folder, (), {os.path.realpath(path) for path in written if path}):
            sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
            if len(sizes) > MOST_CODE_FILES:
                break
    except OSError as error:
        raise InputError(f"code: cannot read {error.filename}: {error.strerror}.") from None
    for wheel, name in wheels_of(spec).items():
        if name is not None:  # Even if it is ignored, as dist/ mostly is.
            if not os.path.isfile(wheel):
                raise InputError(f"environment.pip: {wheel} does not exist.")
            sizes[name] = os.path.getsize(wheel)
    _check(folder, sizes)
    return sorted(sizes)


def _walk(folder: Path, ignores: _Ignores, shunned: set[str]) -> Iterator[Path]:
    """Follows links, but never into a `shunned` folder. Each parent is shunned, so that cycles end."""
    if (rules := folder / ".gitignore").is_file():
        ignores = ((folder, _read_rules(rules)), *ignores)
    shunned = shunned | {os.path.realpath(folder)}
    for path in folder.iterdir():
        if path.name in _SKIPPED or _SECRETS.fullmatch(path.name) or _is_ignored(path, ignores):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and os.path.realpath(path) not in shunned and not _is_an_environment(path):
            yield from _walk(path, ignores, shunned)


def _read_rules(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(path.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    except ValueError as error:
        raise InputError(f"code: {path}: {error}.") from None


def _is_ignored(path: Path, ignores: _Ignores) -> bool:
    """The nearest .gitignore that has a say decides."""
    ending = "/" if ignores and path.is_dir() else ""
    verdicts = (rules.check_file(f"{path.relative_to(base)}{ending}").include for base, rules in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_an_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MARKS_OF_AN_ENVIRONMENT)


def _check(folder: Path, sizes: dict[str, int]) -> None:
    remedy = (
        "Name what the job does not need in a .gitignore there, and keep data where the workers can see it."
    )
    if len(sizes) > MOST_CODE_FILES:
        most = ", ".join(f"{name} ({count:,})" for name, count in _largest(dict.fromkeys(sizes, 1)))
        raise InputError(f"code: {folder} has over {MOST_CODE_FILES:,} files. Most are in {most}. {remedy}")
    if (total := sum(sizes.values())) > MOST_CODE_BYTES:
        most = ", ".join(f"{name} ({size / 2**20:,.1f} MiB)" for name, size in _largest(sizes))
        raise InputError(
            f"code: {folder} has {total / 2**20:,.1f} MiB, and the limit is {MOST_CODE_BYTES // 2**20} MiB. "
            f"The largest entries are {most}. {remedy}"
        )
    for name in sizes:
        if name != name.encode(errors="replace").decode():
            raise InputError(f"code: the name {name!a} is not UTF-8. Rename the file.")


def _largest(amounts: dict[str, int]) -> list[tuple[str, int]]:
    """The three top-level files or folders with the largest totals."""
    totals = collections.Counter[str]()
    for name, amount in amounts.items():
        totals["".join(name.partition("/")[:2])] += amount
    return totals.most_common(3)
