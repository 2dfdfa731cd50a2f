"""Writes the ends of the reference pages from the code. With --check, fails if they are stale."""

import sys
from pathlib import Path

from generated import api, commands, job_keys, metrics

MARKER = "<!-- `make generate` writes all that follows. -->\n"
PAGES = {
    "reference/job-file.md": job_keys,
    "reference/commands.md": commands,
    "reference/api.md": api,
    "reference/metrics.md": metrics,
}


def main() -> None:
    for name, module in PAGES.items():
        page = Path(__file__).parent / name
        present = page.read_text(encoding="utf-8")
        wanted = present[: present.index(MARKER)] + MARKER + "".join(module.parts())
        if "--check" not in sys.argv:
            page.write_text(wanted, encoding="utf-8")
        elif present != wanted:
            sys.exit(f"{page} is stale. Run `make generate`.")


if __name__ == "__main__":
    main()
