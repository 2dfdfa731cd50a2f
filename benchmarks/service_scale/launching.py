"""Serves a copy of a filled store."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def serving(store: Path, token: str, rows: int) -> Iterator[tuple[str, str]]:
    """The address of the API, and that of the dashboard."""
    with tempfile.TemporaryDirectory(dir=store.parent) as home:
        Path(home, "store.sqlite").write_bytes(store.read_bytes())
        os.sync()  # Or the service's first commits would wait for the copy to reach the disk.
        command = [sys.executable, "-m", f"{__package__}.service", "serve", "--port=0", "--dashboard-port=0"]
        variables = {
            **os.environ,
            "MESHWRIGHT_HOME": home,
            "MESHWRIGHT_TOKEN": token,
            "FIRST_STEP": str(rows),
        }
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = (
                    line for line in process.stdout or () if line.startswith(("Dashboard", "Serving on"))
                )
                dashboard, api = (next(lines).split()[-1] for _ in range(2))
                yield api, dashboard
            finally:
                process.kill()
