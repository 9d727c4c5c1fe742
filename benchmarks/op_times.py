"""How the op times that `asyncedge profile` shows add up, on real models."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from tests import stock

from . import subjects
from .harness import compare

_MODELS = [
    "face_detection_short_range.tflite",
    "face_landmark.tflite",
    "mobilenet_v1_025_224_float.tflite",
    "mobilenet_v2_224_uint8.tflite",
    "selfie_segmentation.tflite",
    "ssd_mobilenet_v1_coco_uint8.tflite",
    "yamnet.tflite",
    "yunet_n_320.onnx",
]


def _ones(path):
    """Inputs with the shapes that the command makes up."""
    if path.suffix == ".tflite":
        details = stock.interpreter(path.read_bytes()).get_input_details()
        return {detail["name"]: np.ones(detail["shape"], detail["dtype"]) for detail in details}
    return {
        value.name: np.ones(
            [n if isinstance(n, int) else 32 if axis else 1 for axis, n in enumerate(value.shape)],
            np.int64 if "int64" in value.type else np.float32,
        )
        for value in stock.session(path.read_bytes()).get_inputs()
    }


def _measure(path, _):
    command = [Path(sys.executable).with_name("asyncedge"), "profile", path, "--json"]
    report = json.loads(subprocess.check_output(command))
    raw = 1e6 * subjects.Subject(path.read_bytes(), [_ones(path)]).seconds
    return {
        "ops over raw": report["ops_us"] / raw,
        "ops, us": report["ops_us"],
        "raw, us": raw,
        "profiled run, us": report["median_run_us"],
    }


def op_times():
    folder = Path(os.environ["ASYNCEDGE_CORPUS"]) / "models"
    paths = {name: folder / name for name in _MODELS} | {"MiniLM": subjects.minilm_path()}
    contenders = {name: partial(_measure, path) for name, path in paths.items()}
    return compare("Op times beside whole runs, on one thread", contenders)
