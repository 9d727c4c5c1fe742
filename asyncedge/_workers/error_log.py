"""A model's log of runtime errors."""

from collections import deque

_CAPACITY = 100


class ErrorLog:
    """The latest hundred messages. Any thread may use it, a custom kernel's too."""

    def __init__(self) -> None:
        self._messages: deque[str] = deque(maxlen=_CAPACITY)

    def read(self) -> list[str]:
        return list(self._messages)

    def add(self, message: str) -> None:
        self._messages.append(message)

    def clear(self) -> None:
        self._messages.clear()
