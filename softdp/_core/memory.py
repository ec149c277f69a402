"""Work that cannot fit in the device's memory is refused before anything is allocated."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

ALWAYS_FITS = 2**28  # bytes; smaller jobs skip the look-up of the limit
SPARE_SHARE = 1 / 2  # of the room beside a model; the rest is for what a solve cannot do without
COMPILER_BYTES = 2**29  # of address space, which compiling and starting a solve takes
INDEX_LIMIT = 2**31  # states, pairs, entries and lanes are numbered in int32
PROCESS, CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
CGROUP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # of versions 2 and 1


class TooLargeError(MemoryError, ValueError):
    """A job cannot fit in memory, or is past a size limit. It is raised before the work starts.

    The message gives the size needed and what to use instead. It is both a `MemoryError` and a
    `ValueError`.

    Example:
        >>> import softdp
        >>> try:
        ...     softdp.problems.forest(10**13)
        ... except softdp.TooLargeError:
        ...     print("refused")
        refused
    """


def _device_stats() -> dict[str, int]:
    """What the default device tells of its memory. A CPU tells nothing."""
    device = jax.config.jax_default_device
    if device is None:
        device = jax.local_devices()[0]
    elif isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device.memory_stats() or {}


def _process_bytes() -> tuple[int, int, int]:
    """This process's address space, its data segment, and how much of those it has written to."""
    try:
        size, resident, files, _, _, data, _ = map(int, (PROCESS / "statm").read_text().split())
    except (OSError, ValueError):  # only Linux has this file
        return 0, 0, 0
    return size * mmap.PAGESIZE, data * mmap.PAGESIZE, (resident - files) * mmap.PAGESIZE


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = (PROCESS / "cgroup").read_text().splitlines()
    for line in lines:
        _, controller, name = line.split(":", 2)
        if controller in CGROUP_FILES:
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                file = CGROUPS / controller / level / CGROUP_FILES[controller]
                with contextlib.suppress(OSError, ValueError):  # it is absent, or says "max"
                    yield int(file.read_text())


def host_limit() -> float:
    """The bytes that this process can hold in the host's memory."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()]
    *mapped, used = _process_bytes()
    for kind, size in zip((resource.RLIMIT_AS, resource.RLIMIT_DATA), mapped, strict=True):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            # Libraries and the stacks of threads count towards these, though they hold no array.
            limits.append(max(limit - (size - used) - COMPILER_BYTES, ALWAYS_FITS))
    return min(limits)


def memory_limit() -> float:
    """The bytes that the default device can hold."""
    return _device_stats().get("bytes_limit") or host_limit()


def free_memory() -> float:
    """The bytes of that which are not in use yet."""
    stats = _device_stats()
    used = stats.get("bytes_in_use", 0) if stats else _process_bytes()[-1]
    return max(memory_limit() - used, 0)


def room_beside(model: float) -> float:
    """The free bytes once a model of this size is there. Under `jit`, it may not be there yet."""
    return max(min(free_memory(), memory_limit() - model), 0)


def can_spare(wanted: float, model: float) -> bool:
    """Whether a shortcut may take these bytes. XLA reserves them even if it never runs."""
    return wanted <= ALWAYS_FITS or wanted <= SPARE_SHARE * room_beside(model)


def require_memory(
    needed: float, what: str, advice: str, room: Callable[[], float] | None = None
) -> None:
    """Refuse a job that needs more bytes than the device has, or than `room()` gives."""
    if needed > ALWAYS_FITS and needed > (limit := (room or memory_limit)()):
        raise TooLargeError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and there is room for "
            f"{limit / 2**30:,.1f} GiB. {advice}"
        )


def require_indices(count: int, what: str) -> None:
    """Refuse more things than an index can number."""
    if count >= INDEX_LIMIT:
        raise TooLargeError(f"there are {count:,} {what}, and the most is {INDEX_LIMIT - 1:,}")
