"""The record of a device, which every layer may mention."""

import enum
import os
from collections.abc import Mapping
from typing import Literal, Self

import attrs

DeviceKind = Literal["cpu", "gpu", "npu"]


class Preference(enum.StrEnum):
    """What to spend the hardware on."""

    FAST_SINGLE_ANSWER = "fast_single_answer"
    SUSTAINED_SPEED = "sustained_speed"
    LOW_POWER = "low_power"


@attrs.frozen(kw_only=True)
class Device:
    """Something that runs models. What its driver does not tell is `None`."""

    name: str
    kind: DeviceKind
    provider: str
    """How it is reached, as `Placement` names it: "cpu", "webgpu", "cuda" and so on."""
    runtimes: tuple[str, ...] = attrs.field(eq=False)
    vendor: str | None = attrs.field(default=None, eq=False)
    version: str | None = attrs.field(default=None, eq=False)
    feature_level: int | None = attrs.field(default=None, eq=False)
    is_software: bool = attrs.field(default=False, eq=False)
    """A GPU that is imitated on the CPU."""
    library: str | None = None
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def delegate(
        cls, library: str | os.PathLike[str], options: Mapping[str, object] | None = None
    ) -> Self:
        """An external delegate for .tflite models, such as the Edge TPU's libedgetpu.so.1."""
        pairs = tuple(sorted((key, str(value)) for key, value in (options or {}).items()))
        return cls._in(library, "delegate", "tflite", pairs)

    @classmethod
    def plugin(cls, folder: str | os.PathLike[str]) -> Self:
        """An NPU, through the LiteRT compiler plug-in and dispatch library in `folder`."""
        return cls._in(os.path.abspath(folder), "npu", "litert", ())

    @classmethod
    def _in(
        cls,
        path: str | os.PathLike[str],
        provider: str,
        runtime: str,
        options: tuple[tuple[str, str], ...],
    ) -> Self:
        return cls(
            name=os.path.basename(path),
            kind="npu",
            provider=provider,
            runtimes=(runtime,),
            library=os.fspath(path),
            options=options,
        )

    @property
    def _hardware(self) -> object:
        """Equal for devices that are the same chip, and so must take turns."""
        return self if self.library else self.kind


CPU = Device(name="cpu", kind="cpu", provider="cpu", runtimes=("litert", "tflite", "onnxruntime"))
