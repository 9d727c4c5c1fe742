"""Where a model's ops run."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from .._errors import EmptyProfile, MalformedProfile, UnreadableProfile


def provider_name(name: str) -> str:
    return name.removesuffix("ExecutionProvider").lower()


@attrs.frozen
class Placement:
    breakdown: list[tuple[str, int]]
    """Each provider and its number of ops, the most first."""

    @classmethod
    def _of(cls, counts: Mapping[str, int]) -> Self:
        used = [(name, count) for name, count in counts.items() if count > 0] or [("cpu", 0)]
        return cls(sorted(used, key=lambda pair: (-pair[1], pair[0])))

    @property
    def primary(self) -> str:
        return self.breakdown[0][0]

    @property
    def fully_accelerated(self) -> bool:
        """Whether no op runs on the CPU."""
        return all(provider != "cpu" for provider, _ in self.breakdown)


def read_profile(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The events in an ONNX Runtime profile. Each has `args`, if only empty ones."""
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UnreadableProfile(f"cannot read the profile: {error}") from error
    except (ValueError, RecursionError) as error:
        raise MalformedProfile(f"{os.fspath(path)} is not valid JSON: {error}") from error
    events = content.get("traceEvents") if isinstance(content, dict) else content
    return [
        event if isinstance(event.get("args"), dict) else event | {"args": {}}
        for event in (events if isinstance(events, list) else ())
        if isinstance(event, dict)
    ]


def node_provider(event: dict[str, Any]) -> str | None:
    name = event["args"].get("provider") or event["args"].get("provider_type")
    return provider_name(name) if event.get("cat") == "Node" and isinstance(name, str) else None


def placement_from_profile(path: str | os.PathLike[str]) -> Placement:
    """Count the "Node" events in an ONNX Runtime profile file by their provider."""
    events = read_profile(path)
    counts = Counter(filter(None, map(node_provider, events)))
    if not counts:
        categories = sorted({str(event["cat"]) for event in events if "cat" in event})
        keys = sorted({key for event in events for key in event["args"]})
        raise EmptyProfile(
            f"{os.fspath(path)} has no Node events with a provider; "
            f"its categories are {categories} and its argument keys are {keys}"
        )
    return Placement._of(counts)
