"""Opening a model's program in its kind of worker, and again after a crash or an eviction."""

import tempfile
import weakref
from pathlib import Path
from typing import IO, Literal

import attrs

from .._backends.protocol import Instance, Program
from .._backends.source import Source, file_digest
from .._device import Device
from .._errors import LoadError
from .._tensors import memory
from .opening import Interrupter, Opening

Worker = Literal["thread", "process", "ray"]


class Opener:
    def __init__(self, opening: Opening, worker: Worker, replicas: int | None) -> None:
        self._opening = opening
        self._worker = worker
        self._replicas = replicas
        self._kept: IO[bytes] | None = None
        self._side_files: dict[Path, str] = {}
        self.arena = None
        self.empty = memory.empty
        if worker == "process":
            from .remote.arena import Arena

            self.arena = Arena()
            self.empty = self.arena.empty

    def open(self, interrupter: Interrupter) -> tuple[Program, Instance, Device]:
        opening = self._opening
        if self._kept:
            if changed := [str(p) for p, was in self._side_files.items() if file_digest(p) != was]:
                raise LoadError(f"{changed[0]} has changed since it was loaded; use model.reload")
            self._kept.seek(0)
            opening = attrs.evolve(opening, source=Source(self._kept.read(), opening.source.path))
        if self._worker == "thread":
            return opening.here()
        from .remote.cluster import RayProgram
        from .remote.process import ProcessProgram

        program = (
            ProcessProgram(opening, self.arena, interrupter)
            if self.arena
            else RayProgram(opening, self._replicas, interrupter)
        )
        try:
            return program, program.instantiate(1), program.device
        except BaseException:
            program.close()
            raise

    def settle(self, program: Program, device: Device, will_reopen: bool) -> None:
        """After the first opening: let go of the model's bytes, but for a copy on disk if needed.

        Its own file may have been overwritten by the time that it is opened again.
        """
        source, cache = self._opening.source, self._opening.settings.cache
        if will_reopen:
            self._kept = tempfile.TemporaryFile(dir=cache.writable_folder())  # noqa: SIM115
            weakref.finalize(self, self._kept.close)
            self._kept.write(source.content)
            self._kept.flush()
            self._side_files = {path: file_digest(path) for path in program.side_files}
        self._opening = Opening(
            Source(b"", source.path), device, program.runtime, self._opening.settings
        )

    def close(self) -> None:
        del self._opening
        if self._kept:
            self._kept.close()
        if self.arena:
            self.arena.close()
