"""Running the `meshwright` command."""

import contextlib
import io
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from meshwright_service.cli import main

COMMAND = [sys.executable, "-m", "meshwright_service.cli"]


def meshwright(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def in_process(*arguments, **variables):
    """As `meshwright`, without the cost of a new Python. It is for commands that start no worker or Ray."""
    command, out, errors = ["meshwright", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
        mock.patch.multiple(sys, argv=command, __stdout__=out, excepthook=sys.excepthook),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(command, ended.value.code or 0, out.getvalue(), errors.getvalue())


def objects(result):
    """The lines of a command that succeeded, as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    assert result.returncode == 0, result.stderr
    return [json.loads(line, parse_constant=refuse) for line in result.stdout.splitlines()]


def one_line(result, status):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1), result.stderr
    return result.stderr
