"""Each command's arguments and flags, from its parser."""

from collections.abc import Iterator
from typing import Any

import typer

from meshwright_service.cli.commands import app


def parts() -> Iterator[str]:
    for name, command in _commands(typer.main.get_command(app)):
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        yield f"\n### `{' '.join([name, *arguments])}`\n\n{command.help}\n"
        if flags := [each for each in command.params if each.param_type_name == "option"]:
            yield "\n| flag | default | meaning |\n|---|---|---|\n"
            yield from map(_row, flags)


def _commands(group: Any) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner}", each) for inner, each in _commands(command))
        else:
            yield name, command


def _row(flag: Any) -> str:
    value = "" if flag.is_flag else f" {flag.metavar or flag.name.rpartition('_')[2].upper()}"
    names = ", ".join(f"`{name}{value}`" for name in flag.opts).replace("|", "\\|")
    default = (
        "required" if flag.required else "" if flag.is_flag or flag.default is None else f"`{flag.default}`"
    )
    return f"| {names} | {default} | {flag.help} |\n"
