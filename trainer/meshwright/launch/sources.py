"""Whether the code that a waiting process has imported is still the code that is installed."""

import contextlib
import os
import sys
import time


class Sources:
    """The files of all modules that are loaded now, and the list of installed packages."""

    def __init__(self, loading_since: float) -> None:
        """A file written after `loading_since` may have been read before that, so it counts as changed."""
        # `sys.modules` may hold anything, and a lazy module loads if inspected, so take only plain ones.
        modules = (module for module in list(sys.modules.values()) if type(module) is type(sys))
        files = (vars(module).get("__file__") for module in modules)
        self._files = [sys.executable, *(file for file in files if isinstance(file, str))]
        self._folders = list(sys.path)
        self._known = self._look()
        now = time.time()
        self._is_mixed = any(loading_since < written <= now for _, written in self._known[0].values())

    def have_changed(self) -> bool:
        return self._is_mixed or self._look() != self._known

    def _look(self) -> tuple[dict[str, tuple[int, float]], set[str]]:
        files, packages = {}, set[str]()
        for file in self._files:
            with contextlib.suppress(OSError):
                status = os.stat(file)
                files[file] = status.st_ino, status.st_mtime
        for folder in self._folders:
            with contextlib.suppress(OSError):
                packages.update(name for name in os.listdir(folder) if name.endswith((".dist-info", ".pth")))
        return files, packages
