"""The `ds-accel` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ds_accel import __version__
from ds_accel._cli.failures import end_command
from ds_accel._cli.listing import stdout_to_stderr
from ds_accel._discovery import CORE_COMMANDS, registry
from ds_accel._foreign import PLUGIN_FAULTS, describe, load
from ds_accel.errors import DsAccelError
from ds_accel.offers import Command


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    commands = {
        name: Command(name=name, help=summary, load=f"ds_accel._cli.{name}:main")
        for name, summary in CORE_COMMANDS.items()
    }
    with stdout_to_stderr():  # a chatty plugin must not spoil --json
        commands.update({c.name: c for plugin in registry().active for c in plugin.commands})

    parser = argparse.ArgumentParser(prog="ds-accel", epilog=". ".join(registry().exclusions()))
    parser.add_argument("--version", action="version", version=f"ds-accel {__version__}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for command in commands.values():
        choices.add_parser(command.name, help=command.help.replace("%", "%%"))
    # The command parses the rest itself, so that only the chosen one is imported.
    name = parser.parse_args(arguments[:1]).command
    if name is None:
        parser.print_help()
        return 2
    try:
        return _run(commands[name], arguments[1:])
    except Exception as error:
        status = end_command(name, error)
        if status is None:
            raise
        return status


def _run(command: Command, arguments: list[str]) -> int:
    try:
        function = load(command.load)
    except PLUGIN_FAULTS as error:
        raise DsAccelError(f"the command failed to load: {describe(error)}") from error
    status = int(function(arguments) or 0)
    sys.stdout.flush()  # a closed pipe must show here, not at exit
    return status
