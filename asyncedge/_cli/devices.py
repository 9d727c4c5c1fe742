"""List the devices that work here, the best first."""

import argparse
from typing import Any

import attrs
from rich.console import Console

from asyncedge import devices

from .terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


async def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"devices": [attrs.asdict(device) for device in devices()]}


def show(report: dict[str, Any], console: Console) -> None:
    rows = [
        [
            device["name"],
            device["kind"] + " (software)" * device["is_software"],
            device["provider"],
            ", ".join(device["runtimes"]),
            *(device[key] or "" for key in ("vendor", "version", "feature_level")),
        ]
        for device in report["devices"]
    ]
    headers = ["name", "kind", "provider", "runtimes", "vendor", "version", "feature level"]
    console.print(table(headers, rows))
