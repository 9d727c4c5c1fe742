"""Showing text that came from a model file, which must not steer the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, ConsoleRenderable, RenderableType
from rich.table import Column, Table
from rich.text import Text


def console() -> Console:
    # Into a pipe, lines are not wrapped, so that names stay whole for grep.
    return Console(
        markup=False, emoji=False, highlight=False, width=None if Console().is_terminal else 240
    )


def printable(value: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    built = Table(
        *(Column(header, overflow="fold") for header in headers),
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for row in rows:
        built.add_row(*map(_cell, row))
    return built


def _cell(value: object) -> RenderableType:
    if isinstance(value, ConsoleRenderable):
        return value
    return Text(f"{value:.5g}" if isinstance(value, float) else printable(value))


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "any"
    return " x ".join("?" if size is None else str(size) for size in shape) or "scalar"


def inputs_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return printable("Inputs: " + ", ".join(f"{n} of {shape_text(s)}" for n, s in shapes.items()))
