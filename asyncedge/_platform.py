"""The one door to Linux-only calls. Elsewhere each does without, at a cost in speed or quiet."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import re
import signal
import struct
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

_LINUX = sys.platform == "linux"
_GLIBC = _LINUX and "CS_GNU_LIBC_VERSION" in os.confstr_names
_MFD_CLOEXEC = 1

IS_ANDROID = hasattr(sys, "getandroidapilevel")
CAN_LOWER_THREADS = HAS_PROCESS_WORKERS = _LINUX


@functools.cache
def libc() -> ctypes.PyDLL:
    return ctypes.PyDLL("msvcrt" if sys.platform == "win32" else None)


def process_wide_lock() -> threading.Lock:
    """One that is free in a forked child, which lacks the thread that held it."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: lock.release() if lock.locked() else None)
    return lock


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may really use, by its affinity and its cgroups' quotas."""
    if not _LINUX:
        return os.cpu_count() or 1
    quotas = (math.ceil(quota) for quota in _cpu_quotas(root))
    return min([len(os.sched_getaffinity(0)), *quotas])


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / folder for folder in (group, *group.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders("cpu", root):
        version_2 = _read(folder / "cpu.max")
        version_1 = _read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")
        match (version_2 or version_1).split():
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@functools.cache
def processor() -> str:
    """Text that differs between processors whose compiled kernels may differ."""
    first_core = _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    traits = [line for line in first_core if line.startswith(("flags", "Features", "CPU part"))]
    return " ".join([platform.machine(), *traits])


def lower_thread(native_id: int, niceness: int) -> None:
    """Make a thread give way to others. An unprivileged process cannot undo this."""
    with contextlib.suppress(OSError):  # A sandbox may forbid it; the thread then takes its share.
        os.setpriority(os.PRIO_PROCESS, native_id, max(niceness, os.nice(0)))
        _set_time_slice(native_id, 0.1)


def quicken_this_thread() -> None:
    """Have it scheduled sooner when it wakes. Its share of the processor stays the same."""
    if _LINUX:
        _set_time_slice(0, 0.0001)


def _set_time_slice(native_id: int, seconds: float) -> None:
    """Since Linux 6.12 the thread with the shorter slice goes first. Older kernels ignore this."""
    sched_setattr = {"x86_64": 314, "aarch64": 274, "riscv64": 274}.get(platform.machine())
    is_ordinary = os.sched_getscheduler(native_id) == os.SCHED_OTHER
    if sched_setattr and is_ordinary and sys.maxsize > 2**32:
        nice = os.getpriority(os.PRIO_PROCESS, native_id)
        # Its size, policy, flags, nice value, real-time priority, slice, deadline and period.
        fields = (48, os.SCHED_OTHER, 0, nice, 0, round(seconds * 1e9), 0, 0)
        libc().syscall(sched_setattr, native_id, struct.pack("IIQiIQQQ", *fields), 0)


def move_off_cores(cores: Collection[int]) -> int:
    """Move this thread to another core if it is on one of these, and return where it is."""
    if libc().sched_getcpu() in cores:
        allowed = os.sched_getaffinity(0)
        keep_off_cores(0, set(cores))
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed)
    return int(libc().sched_getcpu())


def keep_off_cores(native_id: int, cores: set[int]) -> None:
    """Let a thread use all of this thread's cores but these, unless that would leave it none."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(native_id, allowed - cores or allowed)


def thread_cpu_seconds(thread: threading.Thread) -> float:
    assert thread.ident is not None
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


@contextlib.contextmanager
def lowering_new_threads(niceness: int) -> Iterator[None]:
    """Lower the native threads that this thread starts within the block, but not this thread.

    New threads inherit their creator's name, which is how they are found.
    """
    own_id = threading.get_native_id()
    tasks = Path("/proc/self/task")
    own_name = tasks / str(own_id) / "comm"
    before = own_name.read_text().strip()
    mark = f"lowered-{uuid.uuid4().hex[:7]}"
    own_name.write_text(mark)
    try:
        yield
    finally:
        own_name.write_text(before)
    for task in tasks.iterdir():
        if _read(task / "comm").strip() == mark:
            lower_thread(int(task.name), niceness)


class _WhileAnyoneIsInside:
    """Keeps a process-wide context entered for as long as any thread is inside the block."""

    def __init__(self, context: Callable[[], Iterator[None]]) -> None:
        self._context = contextlib.contextmanager(context)
        self._lock = process_wide_lock()
        self._inside = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside and _GLIBC:
                self._stack.enter_context(self._context())
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._stack.close()


@functools.cache
def _null_stream() -> int:
    libc().fopen.restype = ctypes.c_void_p
    return int(libc().fopen(os.devnull.encode(), b"we"))


@_WhileAnyoneIsInside
def muted_c_stderr() -> Iterator[None]:
    """Discard what C code prints through `stderr`.

    Only C's stream is swapped. Descriptor 2, and so Python's and child processes' output, stays.
    """
    stream = ctypes.c_void_p.in_dll(libc(), "stderr")
    original, stream.value = stream.value, _null_stream()
    yield
    stream.value = original


_CHATTER = re.compile(
    rb"[IW]\d{4} \d\d:|WARNING: Logging before InitGoogle|Warning: |INFO: Created|    at \S+ \(|$"
    rb"|.*\[[WE]:onnxruntime:"
)


@_WhileAnyoneIsInside
def without_driver_chatter() -> Iterator[None]:
    """GPU drivers write to descriptor 2 itself. Hold that back, then pass on all but theirs."""
    with open(shared_memory(0), "rb") as held, open(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        yield
        os.dup2(original.fileno(), 2)
        held.seek(0)
        original.writelines(line for line in held if not _CHATTER.match(line))


_SignalAction = ctypes.c_void_p * 32  # More than any system's `struct sigaction`.


def save_signal_action(number: int) -> Callable[[], object]:
    """Return what puts the signal's native handler back as it is now."""
    if sys.platform == "win32":
        return lambda: None
    sigaction, action = libc().sigaction, _SignalAction()
    sigaction(number, None, action)
    return functools.partial(sigaction, number, action, None)


def return_free_memory() -> None:
    """Hand freed heap back to the system, which glibc otherwise keeps for the process."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def try_lock_file(descriptor: int, *, exclusive: bool) -> bool:
    """Take an advisory lock that lasts until the descriptor is closed or the process dies."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _kilobytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+)", _read(Path(path)), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def private_bytes() -> int:
    """This process's resident memory, without the files that it maps."""
    return _kilobytes("/proc/self/status", "RssAnon")


def reserved_bytes() -> int:
    """What this process has allocated, touched or not."""
    return _kilobytes("/proc/self/status", "VmData")


def total_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def available_memory(root: Path = Path("/")) -> float:
    """What this process can still take before it is killed, by the machine and its cgroups."""
    room: list[float] = [_kilobytes(str(root / "proc/meminfo"), "MemAvailable") or math.inf]
    for folder in _cgroup_folders("memory", root):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit() and int(limit) < total_memory():
            # Files' pages count towards the limit too, but are given up when there is need.
            used = re.findall(
                r"^(?:anon|shmem|total_rss|total_shmem) (\d+)",
                _read(folder / "memory.stat"),
                re.MULTILINE,
            )
            room.append(int(limit) - sum(map(int, used)))
    return min(room)


def shared_memory(size: int) -> int:
    """The descriptor of a sparse file in memory, which has no name."""
    # Pythons that are built for old systems, as conda's are, have no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"asyncedge", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def map_shared_memory(descriptor: int) -> mmap.mmap:
    pages = mmap.mmap(descriptor, 0)
    pages.madvise(mmap.MADV_DONTDUMP)  # A core dump would fill in every page of it.
    return pages


def discard_pages(pages: mmap.mmap, offset: int, size: int) -> None:
    pages.madvise(mmap.MADV_REMOVE, offset, size)


def die_with_pipe(descriptor: int) -> None:
    """Have the kernel kill this process when the pipe's other end closes, even if it has hung."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
