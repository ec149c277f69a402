"""One process writes a store at a time, also on a file system that has no locks.

There the writer holds a lease instead: a file that it keeps touching. Another process takes over a
lease that has stood still, so a writer checks that it still has its own before each write.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

# These lie in an array's folder, because Zarr warns of any file in a group that it does not know.
LOCK = Path("status", "softdp.lock")
LEASE = Path("status", "softdp.lease")
# What `flock` gives where it is not supported. Python has no name for the last, ENOTSUPP.
NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
LEASE_SECONDS = 15.0  # enough for three renewals; releases that share a store must agree on it


class Lock:
    """The right to write the store at a path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lease = SoftFileLease(path / LEASE, lease_duration=LEASE_SECONDS)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Wait for as long as another writer is alive, and then keep the others waiting."""
        (self._path / LOCK).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._path / LOCK, fallback_to_soft=False))
                leased = (self._path / LEASE).exists()  # by a host that mounts it without locks
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise OSError(
                        error.errno, f"cannot lock {self._path / LOCK}: {error}"
                    ) from None
                leased = True
            if leased:
                self._take_lease()
                stack.callback(self._lease.release)
            yield

    def require(self) -> None:
        """Raise if another process has taken over, as it may while this one is suspended."""
        if self._lease.is_locked and not self._lease.is_lock_held_by_us:
            raise OSError(
                f"this process has lost the lock {self._path / LEASE}, so another may be writing "
                "the store. The same call waits for it, and then resumes."
            )

    def _take_lease(self) -> None:
        while not self._lease.is_locked:
            before = self._last_renewal()
            try:
                self._lease.acquire(timeout=LEASE_SECONDS)
            except Timeout:
                # filelock takes over only by exchanging two files, which NFS and Lustre cannot do.
                if before is not None and before == self._last_renewal():
                    (self._path / LEASE).unlink(missing_ok=True)

    def _last_renewal(self) -> int | None:
        """The file is opened, because a network file system may cache the time of a closed one."""
        try:
            with (self._path / LEASE).open("rb") as file:
                return os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None
