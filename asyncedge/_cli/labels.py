"""Naming a classifier's best scores from a file of labels."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncedge import InputError

from .files import Array

_NUMBERED = re.compile(r"(\d+)[\s:,]+(.+)")


def read_labels(path: str) -> list[str]:
    """One label on each line, with or without its index in front."""
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as that") from None
    labels = [line for line in lines if line]
    numbered = [match for match in map(_NUMBERED.fullmatch, labels) if match]
    if [int(match[1]) for match in numbered] == list(range(len(labels))):
        return [match[2] for match in numbered]
    return labels


def top_labels(scores: Mapping[str, Array], labels: list[str], count: int) -> list[dict[str, Any]]:
    for name, array in scores.items():
        if array.size == len(labels) and not array.dtype.hasobject:
            flat = array.astype(np.float64).ravel()
            return [
                {"output": name, "index": int(i), "label": labels[i], "score": number(flat[i])}
                for i in np.argsort(-flat, kind="stable")[:count]
            ]
    sizes = {name: array.size for name, array in scores.items()}
    raise InputError(f"the file has {len(labels)} labels, but the outputs have {sizes} scores")


def number(value: Any) -> float | str:
    """JSON has no NaN or infinity."""
    return float(value) if np.isfinite(value) else str(value)
