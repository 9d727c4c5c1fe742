"""Inputs from .npy, .npz and image files, and outputs to an .npz file."""

import argparse
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from asyncedge import InputError, Signature, TensorSpec

Array = NDArray[Any]
PixelRange = Sequence[float] | None

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def add_input_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "inputs",
        nargs="+" if required else "*",
        metavar="INPUT",
        help="a .npy, .npz or image file, in the order of the model's inputs or as NAME=FILE",
    )
    parser.add_argument("--signature", help="its key or index, if the model has several")
    parser.add_argument("--float-io", action="store_true", help="floats for quantized tensors")
    parser.add_argument(
        "--pixel-range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="what an image's pixels become for a float input (default: 0 1)",
    )


def read_inputs(
    given: Sequence[str], signature: Signature, pixel_range: PixelRange
) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    named = [_split_name(argument) for argument in given]
    for name, path in sorted(named, key=lambda pair: pair[0] is None):
        if name is None:
            name = next((name for name in signature.inputs if name not in arrays), None)
        if name is None or name not in signature.inputs:
            fault = f"no input for {path}" if name is None else f"no input or file {name}={path}"
            raise InputError(f"{fault}; the inputs are {list(signature.inputs)}")
        content = _read(path, signature.inputs[name], pixel_range)
        if (
            isinstance(content, dict)
            and len(content) == 1
            and not content.keys() & signature.inputs
        ):
            (content,) = content.values()
        found = content if isinstance(content, dict) else {name: content}
        if repeated := sorted(found.keys() & arrays.keys()):
            raise InputError(f"{path} gives {repeated}, which another file has given")
        arrays |= found
    return arrays


def _split_name(argument: str) -> tuple[str | None, str]:
    name, equals, path = argument.partition("=")
    return (name, path) if equals and not os.path.exists(argument) else (None, argument)


def _read(path: str, spec: TensorSpec, pixel_range: PixelRange) -> Array | dict[str, Array]:
    with open(path, "rb") as file:
        is_numpy = file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK"))
        file.seek(0)
        try:
            if not is_numpy:
                return _pixels(Image.open(file), spec, pixel_range)
            loaded = np.load(file)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
            if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError("it is a ZIP archive of other things than arrays; unpack it")
            return arrays
        except UnidentifiedImageError:
            raise InputError(f"{path} is not a .npy, .npz or image file") from None
        except (
            EOFError,
            OSError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
            Image.DecompressionBombError,
        ) as error:
            raise InputError(f"cannot use {path}: {error}") from None


def _layout(spec: TensorSpec) -> str:
    for layout in ("NHWC", "NCHW", "HWC", "NHW", "CHW", "HW"):
        sizes = dict(zip(layout, spec.shape or (), strict=False))
        fits = sizes.get("N") in (1, None) and sizes.get("C", 1) in _MODES
        if fits and len(layout) == len(spec.shape or ()) and sizes["H"] != 1:
            return layout
    raise InputError(f"input {spec.name!r} has shape {spec.shape}, which is not an image's")


def _upright(image: Image.Image, mode: str) -> Image.Image:
    """Pillow's own conversion would clip deep pixels to 8 bits, and show what is transparent."""
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels have no fixed range; scale them, and save them as .npy")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Other formats' are of 16 bits.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA")
    if mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(mode)


def _pixels(image: Image.Image, spec: TensorSpec, pixel_range: PixelRange) -> Array:
    layout = _layout(spec)
    sizes = dict(zip(layout, spec.shape or (), strict=True))
    image = _upright(image, _MODES[sizes.get("C") or 1])
    size = (sizes["W"] or image.width, sizes["H"] or image.height)
    pixels: Array = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))[None]
    order = [axis for axis in "NHWC" if axis not in layout] + list(layout)
    pixels = pixels.transpose(["NHWC".index(axis) for axis in order])[(0,) * (4 - len(layout))]
    if spec.dtype.kind in "iu" and pixel_range is None:
        return np.asarray(pixels.astype(np.int16) - (128 if spec.dtype == np.int8 else 0))
    black, white = pixel_range or (0, 1)
    return np.asarray(pixels / 255 * (white - black) + black)


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    # Not np.savez, whose own keywords could clash with the outputs' names.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = np.array(array.tolist()) if array.dtype.hasobject else array
                np.lib.format.write_array(member, plain)
