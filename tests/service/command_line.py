"""Running the `meshwright` command."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "meshwright_service.cli"]


def meshwright(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def objects(result):
    """The lines of a command that succeeded, as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    assert result.returncode == 0, result.stderr
    return [json.loads(line, parse_constant=refuse) for line in result.stdout.splitlines()]


def one_line(result, status):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1), result.stderr
    return result.stderr
