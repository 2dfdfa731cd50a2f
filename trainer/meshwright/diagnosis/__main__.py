"""`python -m meshwright.diagnosis`: `meshwright check` on a machine that has only the trainer."""

import argparse
import sys

from meshwright.diagnosis.local import check_here
from meshwright.diagnosis.report import report
from meshwright.spec import InputError, parse_override


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m meshwright.diagnosis", description="Test the kernels, chips and links."
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a key of resources or environment"
    )
    parser.add_argument("--save", metavar="NAME", help="save the figures as this chip, for the planner")
    parser.add_argument("--json", action="store_true", help="print only JSON, one object a line")
    arguments = parser.parse_args()
    try:
        outcome = check_here(dict(map(parse_override, arguments.set)), arguments.save, _tell)
        return 0 if outcome is None else report([outcome], [], arguments.save, arguments.json, print, _tell)
    except (InputError, OSError) as error:
        _tell(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
