"""Reading a FlatBuffer that may be damaged, and writing new tables in front of it.

The flatbuffers package reads without checking bounds, so only its builder is used.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import flatbuffers

from ..._errors import LoadError
from ..._tensors.memory import ALIGNMENT


def damaged(detail: str) -> LoadError:
    return LoadError(f"the .tflite file is truncated or damaged: {detail}")


class Reader:
    def __init__(self, content: bytes) -> None:
        self.content = content
        # Tables may share data, so a small file could otherwise take for ever to read.
        self._budget = 4 * len(content) + 4096

    def unpack(self, code: str, position: int, count: int = 1) -> tuple[Any, ...]:
        self._budget -= count
        if self._budget < 0:
            raise damaged("its tables refer to each other without end")
        self.require(position, count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.content, position)

    def require(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.content):
            raise damaged(f"it has {len(self.content)} bytes but refers to byte {position + size}")

    def follow(self, position: int) -> int:
        return position + int(self.unpack("I", position)[0])

    def root(self) -> "Table":
        return Table(self, self.follow(0))


class Table:
    """Fields are addressed by their number in the schema."""

    def __init__(self, reader: Reader, position: int) -> None:
        self._reader = reader
        self.position = position
        vtable = position - reader.unpack("i", position)[0]
        (size,) = reader.unpack("H", vtable)
        self._offsets: tuple[int, ...] = reader.unpack("H", vtable + 4, max(size - 4, 0) // 2)

    def fields(self) -> list[int]:
        return [field for field, offset in enumerate(self._offsets) if offset]

    def locate(self, field: int) -> int | None:
        if field < len(self._offsets) and self._offsets[field]:
            return self.position + self._offsets[field]
        return None

    def scalar(self, field: int, code: str) -> int:
        position = self.locate(field)
        return 0 if position is None else int(self._reader.unpack(code, position)[0])

    def reference(self, field: int) -> "Existing | None":
        position = self.locate(field)
        if position is None:
            return None
        target = self._reader.follow(position)
        self._reader.require(target, 4)
        return Existing(target)

    def table(self, field: int) -> "Table | None":
        target = self.reference(field)
        return Table(self._reader, target.position) if target else None

    def span(self, field: int, item_size: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        target = self.reference(field)
        if target is None:
            return 0, 0
        (count,) = self._reader.unpack("I", target.position)
        self._reader.require(target.position + 4, count * item_size)
        return target.position + 4, count

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        return self._reader.unpack(code, *self.span(field))

    def text(self, field: int) -> str:
        return bytes(self.numbers(field, "s")[0]).decode(errors="replace")

    def tables(self, field: int) -> list["Table"]:
        start, count = self.span(field, 4)
        slots = range(start, start + 4 * count, 4)
        return [Table(self._reader, self._reader.follow(slot)) for slot in slots]


@attrs.frozen
class Existing:
    """Something in the original file, by its position."""

    position: int


@attrs.frozen
class Scalar:
    value: float
    type: str = "Int32"


@attrs.frozen
class Numbers:
    values: Sequence[float]
    type: str = "Int32"


# A table is a mapping from field numbers, and a vector of tables is a list.
Node = Existing | Table | Numbers | str | bytes | Mapping[int, "Node | Scalar | None"] | list[Any]


def build_prefix(root: Node, identifier: bytes) -> bytes:
    """Bytes that make a FlatBuffer with a new `root` when put in front of the original.

    Offsets only point forward, so new tables can refer to the original's, weights and all.
    """
    builder = flatbuffers.Builder()
    builder.Prep(ALIGNMENT, 0)  # The original keeps its alignment.
    builder.Finish(_write(builder, root), identifier)
    return bytes(builder.Output())


def _write(builder: Any, node: Node) -> Any:
    """Return the node's offset, which the builder counts back from the prefix's end."""
    if isinstance(node, Existing | Table):
        return -node.position
    if isinstance(node, str):
        return builder.CreateString(node)
    if isinstance(node, bytes):
        builder.Prep(16, len(node))
        return builder.CreateByteVector(node)
    if isinstance(node, Numbers):
        size = getattr(flatbuffers.number_types, f"{node.type}Flags").bytewidth
        return _write_vector(builder, node.values, size, f"Prepend{node.type}")
    if isinstance(node, list):
        offsets = [_write(builder, item) for item in node]
        return _write_vector(builder, offsets, 4, "PrependUOffsetTRelative")
    fields = {
        field: value if isinstance(value, Scalar) else _write(builder, value)
        for field, value in node.items()
        if value is not None
    }
    builder.StartObject(max(fields, default=-1) + 1)
    for field, value in fields.items():
        if isinstance(value, Scalar):
            getattr(builder, f"Prepend{value.type}")(value.value)
        else:
            builder.PrependUOffsetTRelative(value)
        builder.Slot(field)
    return builder.EndObject()


def _write_vector(builder: Any, items: Sequence[Any], size: int, method: str) -> Any:
    builder.StartVector(size, len(items), size)
    for item in reversed(items):
        getattr(builder, method)(item)
    return builder.EndVector()
