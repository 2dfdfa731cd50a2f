"""Which entries of `environment.pip` are files, and which of those travel with the code."""

from pathlib import PurePath

from meshwright.spec import JobSpec


def wheels_of(spec: JobSpec) -> dict[str, str | None]:
    """Each wheel's path, with its name inside `code`, or None for one that the workers must see."""
    paths = [entry for entry in spec.environment.pip if entry.endswith(".whl") and "://" not in entry]
    return {path: _name_inside(PurePath(path), spec.code) for path in paths}


def _name_inside(path: PurePath, folder: str | None) -> str | None:
    if folder is None or not path.is_relative_to(folder):
        return None
    name = path.relative_to(folder)
    return None if ".." in name.parts else name.as_posix()
