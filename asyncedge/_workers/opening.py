"""All that it takes to open a model's program, here or wherever it is sent."""

import contextlib
from collections.abc import Callable, Iterator

import attrs

from .._backends.protocol import Instance, Program, Settings
from .._backends.source import Source
from .._device import Device
from .._devices.choice import DeviceChoice, open_on_device


class Interrupter:
    """Lets whoever gives up on a load kill the worker that is doing it."""

    def __init__(self) -> None:
        self.is_set = False
        self._kills: list[Callable[[], None]] = []

    def set(self) -> None:
        self.is_set = True
        for kill in list(self._kills):
            kill()

    @contextlib.contextmanager
    def killing_with(self, kill: Callable[[], None]) -> Iterator[None]:
        self._kills.append(kill)
        try:
            if self.is_set:
                kill()
            yield
        finally:
            self._kills.remove(kill)


@attrs.frozen
class Opening:
    source: Source
    device: DeviceChoice
    runtime: str | None
    settings: Settings

    def here(self) -> tuple[Program, Instance, Device]:
        return open_on_device(self.source, self.device, self.runtime, self.settings)
