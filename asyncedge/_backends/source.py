"""Reading a model file, and telling its format from its content."""

import hashlib
import inspect
import io
import os
from pathlib import Path
from typing import BinaryIO, Literal

import attrs

from .._errors import LoadError

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
Format = Literal["tflite", "onnx"]

_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; fetch the real file with `git annex get`",
    b"PK\x03\x04": "a ZIP archive (such as .task, .keras or .pt); unpack or export the model",
    b"\x1f\x8b": "a gzip archive; unpack it",
    b"\x89hdf": "an HDF5 (Keras) file; convert it to .tflite or .onnx",
    b"gguf": "a GGUF file; export the model to .tflite or .onnx",
    b"<!doctype html": "a web page; download the raw file",
    b"<html": "a web page; download the raw file",
}


@attrs.frozen(eq=False)
class Source:
    """A model's bytes, read once, so that what happens to its file later does not matter."""

    content: bytes = attrs.field(repr=False)
    path: Path | None

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def side_file(self, name: str) -> Path:
        if self.path is None:
            raise LoadError(f"it keeps weights in the side file {name!r}, so load it by its path")
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(f"its side file {name!r} lies outside the model's folder")
        path = self.path.parent / name
        if not os.path.isfile(path):
            raise LoadError(f"its side file of weights {str(path)!r} is missing")
        if not os.access(path, os.R_OK):
            raise LoadError(f"its side file of weights {str(path)!r} cannot be read")
        return path

    @property
    def format(self) -> Format:
        if not self.content:
            raise LoadError("the file is empty")
        if self.content[4:8] == b"TFL3":
            return "tflite"
        if self.content[4:8] == b"ORTM":
            raise LoadError("it is in the .ort format; load the .onnx file that it was made from")
        # An ONNX file has no magic number, but opens with field 1, its IR version.
        if self.content[0] == 0x08:
            return "onnx"
        start = self.content[:64].lstrip().lower()
        for magic, description in _FOREIGN.items():
            if start.startswith(magic.lower()):
                raise LoadError(f"it is not a model but {description}")
        raise LoadError(f"it is not a .tflite or .onnx model: it starts with {self.content[:12]!r}")


def file_digest(path: Path) -> str:
    """Empty for one that has gone."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def path_of(source: ModelSource) -> Path | None:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return Path(name).expanduser().absolute() if isinstance(name, str | os.PathLike) else None


def read(source: ModelSource, path: Path | None) -> Source:
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(bytes(source), None)
    if isinstance(source, io.TextIOBase):
        raise LoadError('the file is open as text; open it with mode "rb"')
    try:
        if path and isinstance(source, str | os.PathLike):
            content = path.read_bytes()
        elif inspect.iscoroutinefunction(getattr(source, "read", None)):
            raise LoadError("the file is an async one; pass its path, or `await file.read()`")
        elif hasattr(source, "read"):
            if not (content := source.read()):
                raise LoadError("the file is empty, or is at its end and needs a `seek(0)`")
        else:
            raise LoadError(f"a model is a path, bytes or a file, not {type(source).__name__}")
    except FileNotFoundError:
        raise LoadError("no such file") from None
    except IsADirectoryError:
        raise LoadError("it is a directory; name the .tflite or .onnx file") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"it cannot be read: {error}") from error
    return Source(content, path)
