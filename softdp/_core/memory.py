"""Work that cannot fit in the device's memory is refused before anything is allocated."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import jax

ALWAYS_FITS = 2**28  # bytes; smaller jobs skip the look-up of the limit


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


def memory_limit() -> float:
    """The bytes that the default device can hold."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    if not hasattr(os, "sysconf"):
        return math.inf
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # a container may grant less than the machine
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def free_memory() -> float:
    """The bytes of that which no array holds yet, as far as the device tells."""
    return memory_limit() - (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def require_memory(
    needed: float, what: str, advice: str, room: Callable[[], float] | None = None
) -> None:
    """Refuse a job that needs more bytes than the device has, or than `room()` gives."""
    if needed > ALWAYS_FITS and needed > (limit := (room or memory_limit)()):
        raise TooLargeError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and this device has "
            f"{limit / 2**30:,.1f} GiB. {advice}"
        )
