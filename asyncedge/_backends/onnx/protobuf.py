"""As much of the protobuf encoding as an .onnx file needs.

Parsing it with protobuf proper would need the onnx package, and a second copy of the weights.
"""

from collections.abc import Callable, Iterator

from ..._errors import LoadError

_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def damaged(detail: str) -> LoadError:
    return LoadError(f"the .onnx file is truncated or damaged: {detail}")


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * length)
        if byte < 0x80:
            return value, position + length + 1
    raise damaged("a number has no end")


def _records(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number and wire type, and where its value starts and ends."""
    end = 0
    while end < len(message):
        tag, start = _varint(message, end)
        kind = tag & 7
        if kind == _NUMBER:
            _, end = _varint(message, start)
        elif kind == _BYTES:
            size, start = _varint(message, start)
            end = start + size
            if end > len(message):
                raise damaged(f"a field of {size} bytes has only {len(message) - start}")
        elif kind in _FIXED_SIZES:
            end = start + _FIXED_SIZES[kind]
        else:
            raise damaged("it is not a protobuf message")
        yield tag >> 3, kind, start, end


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The strings and nested messages in a message, with their field numbers."""
    for number, kind, start, end in _records(message):
        if kind == _BYTES:
            yield number, message[start:end]


def find(message: memoryview, *path: int) -> list[memoryview]:
    found = [message]
    for wanted in path:
        found = [value for item in found for number, value in fields(item) if number == wanted]
    return found


def texts(message: memoryview, *path: int) -> list[str]:
    return [str(value, "utf-8", "replace") for value in find(message, *path)]


def numbers(message: memoryview, wanted: int) -> list[int]:
    """Whether or not they are packed."""
    found = []
    for number, _, position, end in _records(message):
        while number == wanted and position < end:
            value, position = _varint(message, position)
            found.append(value)
    return found


def field(number: int, value: int | bytes | memoryview) -> bytes:
    if isinstance(value, int):
        return _encoded(number << 3 | _NUMBER) + _encoded(value)
    return b"".join([_encoded(number << 3 | _BYTES), _encoded(len(value)), value])


def _encoded(value: int) -> bytes:
    last = max(value.bit_length() - 1, 0) // 7
    return bytes(value >> 7 * i & 0x7F | 0x80 * (i < last) for i in range(last + 1))


def edited(
    message: memoryview, wanted: int, edit: Callable[[memoryview], bytes | memoryview]
) -> bytes:
    """The message, with `edit` applied to each nested message of one field number."""
    parts: list[bytes | memoryview] = []
    previous_end = 0
    for number, kind, start, end in _records(message):
        is_wanted = (number, kind) == (wanted, _BYTES)
        parts.append(
            field(number, edit(message[start:end])) if is_wanted else message[previous_end:end]
        )
        previous_end = end
    return b"".join(parts)
