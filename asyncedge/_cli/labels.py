"""Naming a classifier's best scores from a file of labels."""

import itertools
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
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").rstrip().split("\n")]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as that") from None
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match for match in matches if match}
    if numbered.keys() == set(indices := range(len(matches))):
        return [numbered[index][2] for index in indices]
    if numbered.keys() == set(counts := range(1, len(matches) + 1)):
        return [numbered[count][0] for count in counts]  # It may be a part of the label: "2 stars".
    return lines


def top_labels(scores: Mapping[str, Array], lines: list[str], count: int) -> list[dict[str, Any]]:
    # A blank line is nothing, or else a class with no name.
    readings = [[line for line in lines if line], lines]
    for labels, (name, array) in itertools.product(readings, scores.items()):
        if array.size == len(labels) and not array.dtype.hasobject:
            flat = array.astype(np.float64).ravel()
            return [
                {"output": name, "index": int(i), "label": labels[i], "score": number(flat[i])}
                for i in np.argsort(-flat, kind="stable")[:count]
            ]
    sizes = {name: array.size for name, array in scores.items()}
    raise InputError(f"the file has {len(readings[0])} labels, but the outputs have {sizes} scores")


def number(value: Any) -> float | str:
    """JSON has no NaN or infinity."""
    return float(value) if np.isfinite(value) else str(value)
