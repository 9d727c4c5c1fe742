"""Compiled models on disk. Instances share weights by mapping the same entry.

The cache is disposable. An entry appears whole or not at all, one that has changed since is
rebuilt, and where the folder cannot be used models load without it.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import _platform

DEFAULT_MAX_BYTES = 2 * 1024**3

# Raise this when a back end changes the files that it keeps: installs share one cache folder.
_LAYOUT = 1
_MANIFEST = "manifest.json"
# Only these are ever deleted: the folder may be the user's, with other things in it.
_OURS = re.compile(r"entry-[0-9a-f]{40}|building-\w{8}")


class Entry:
    """A folder of compiled files, kept from eviction until it is closed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        if not _platform.try_lock_file(self._descriptor, exclusive=False):
            self.close()
            raise FileNotFoundError(f"{folder} is being evicted")

    def is_intact(self) -> bool:
        try:
            return bool(json.loads((self.folder / _MANIFEST).read_bytes()) == _survey(self.folder))
        except (OSError, ValueError):
            return False

    def has(self, name: str) -> bool:
        return self.is_intact() and (self.folder / name).exists()

    def close(self) -> None:
        os.close(self._descriptor)


def _survey(folder: Path) -> dict[str, list[int]]:
    files = {path.name: path.stat() for path in folder.iterdir() if path.name != _MANIFEST}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items()}


class Cache:
    def __init__(self, folder: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._is_utf_8 = not re.search(r"[\udc80-\udcff]", str(folder))
        """The runtimes take no other paths."""

    def fetch(self, key: list[str], build: Callable[[Path], None]) -> Entry | None:
        """The entry for `key` on this processor, after `build(folder)` if there is none yet."""
        if not self._is_utf_8:
            return None
        whole_key = json.dumps([_LAYOUT, *key, _platform.processor()])
        digest = hashlib.sha256(whole_key.encode()).hexdigest()
        folder = self.folder / f"entry-{digest[:40]}"
        try:
            entry = self._open(folder)
            if entry is None:
                self._build(folder, build)
                entry = self._open(folder)
                self._evict()
        except OSError:
            return None
        return entry

    def _open(self, folder: Path) -> Entry | None:
        try:
            entry = Entry(folder)
        except FileNotFoundError:
            return None
        if entry.is_intact():
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(folder)
            return entry
        entry.close()
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def writable_folder(self) -> Path | None:
        """The first choice for temporary files, as the system's folder is often in memory."""
        is_writable = os.path.isdir(self.folder) and os.access(self.folder, os.W_OK)
        return self.folder if is_writable and self._is_utf_8 else None

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return _draft(self.writable_folder())

    def _build(self, folder: Path, build: Callable[[Path], None]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _draft(self.folder) as draft:
            build(draft)
            # Edge boxes lose power, and a file of the right size may then hold zeros.
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            (draft / _MANIFEST).write_text(json.dumps(_survey(draft)))
            with contextlib.suppress(OSError):  # Someone else finished first.
                draft.rename(folder)

    def _evict(self) -> None:
        """Remove abandoned drafts, and the least recently used entries beyond the size limit."""
        found = []
        for folder in self.folder.iterdir():
            if _OURS.fullmatch(folder.name):
                with contextlib.suppress(OSError):  # Another process is evicting too.
                    size = sum(size for size, _ in _survey(folder).values())
                    found.append((folder.stat().st_mtime, size, folder))
        total = sum(size for _, size, _ in found)
        for _, size, folder in sorted(found):
            # An empty draft may be so new that its builder has not locked it yet.
            is_draft = folder.name.startswith("building-") and size > 0
            if (is_draft or total > self._max_bytes) and _remove_unless_used(folder):
                total -= size


@contextlib.contextmanager
def _draft(parent: Path | None) -> Iterator[Path]:
    draft = Path(tempfile.mkdtemp(prefix="building-", dir=parent))
    try:
        with contextlib.closing(Entry(draft)):
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_unless_used(folder: Path) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        if _platform.try_lock_file(descriptor, exclusive=True):
            shutil.rmtree(folder)
            return True
    return False
