"""The `asyncedge` command, built on the public API alone."""

import argparse
import json
import sys
from collections.abc import Sequence

import trio

import asyncedge

from . import bench, devices, inspect, profile, run
from .terminal import console, printable

_COMMANDS = {"inspect": inspect, "run": run, "devices": devices, "profile": profile, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="asyncedge", description=asyncedge.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    command = _COMMANDS[arguments.command]
    try:
        report = trio.run(command.make_report, arguments)
        if arguments.json:
            print(json.dumps(report, indent=2, allow_nan=False))
        else:
            command.show(report, console())
    except (asyncedge.AsyncEdgeError, OSError) as error:
        message = str(error).replace("load the model with float_io=True", "add --float-io")
        print(f"asyncedge: {printable(message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
