"""The kit's `__main__`. It runs the kit from a temporary folder, and installs nothing."""

import os
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

PYTHON = "3.12"


def launch(kit: Path) -> int:
    found = f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()} {sys.platform}"
    if found != (needed := f"Python {PYTHON} on x86_64 linux"):
        sys.exit(f"The kit's packages are for {needed}, and this is {found}.")
    with tempfile.TemporaryDirectory(prefix="meshwright-kit-") as folder, zipfile.ZipFile(kit) as archive:
        archive.extractall(folder)
        paths = [folder, os.path.join(folder, "trainer"), os.path.join(folder, "packages")]
        sys.path[:1] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        from benchmarks.kit.run import main

        return main()


if __name__ == "__main__":
    sys.exit(launch(Path(__file__).parent))
