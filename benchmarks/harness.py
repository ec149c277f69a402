"""Timing and reporting. A suite is a function `(scale) -> Iterator[Row]`.

`scale` is "tiny" (seconds, to check that everything runs), "cpu" (the published sizes) or "gpu".
The suites that carry speed targets also take a `Setting`, and are run for several.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Setting:
    """The sizes and the random models of one run."""

    size: float  # times the usual number of states
    seed: int

    @staticmethod
    def parse(text: str) -> "Setting":
        size, seed = text.split(":")
        return Setting(float(size), int(seed))

    def sized(self, usual: int, dimensions: int = 1) -> int:
        """The side of a model whose states number this power of it."""
        return round(usual * self.size ** (1 / dimensions))


@dataclasses.dataclass(frozen=True)
class Timing:
    first: float  # seconds, with compilation
    best: float  # seconds, warm
    result: Any


@dataclasses.dataclass(frozen=True)
class Row:
    """One comparison. Building it checks the answer."""

    work: str
    seconds: float
    error: float  # against an independent answer
    tolerance: float
    peer: str | None = None
    peer_seconds: float | None = None
    target: float | None = None  # for peer_seconds / seconds
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.error <= self.tolerance:
            raise AssertionError(f"{self.work}: error {self.error:.3g} > {self.tolerance:.3g}")

    @property
    def speedup(self) -> float | None:
        return None if self.peer_seconds is None else self.peer_seconds / self.seconds

    def __str__(self) -> str:
        line = f"{self.work}: {self.seconds * 1e3:,.2f} ms, error {self.error:.1e}"
        if self.peer_seconds is not None and self.speedup is not None:
            line += f"; {self.peer} {self.peer_seconds * 1e3:,.2f} ms, {self.speedup:,.2f}x"
            if self.target is not None:
                verdict = "met" if self.speedup >= self.target else "MISSED"
                line += f" (target {self.target:.3g}x: {verdict})"
        notes = (
            f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in self.notes.items()
        )
        return "\n    ".join([line, ", ".join(notes)] if self.notes else [line])


def summary(rows: tuple[Row, ...]) -> str:
    """The median and the range of one comparison over several settings."""
    line = f"{rows[0].work}: median {statistics.median(row.seconds for row in rows) * 1e3:,.2f} ms"
    if ratios := [row.speedup for row in rows if row.speedup is not None]:
        line += f", {statistics.median(ratios):,.2f}x ({min(ratios):,.2f} to {max(ratios):,.2f})"
    return line if rows[0].target is None else f"{line}, target {rows[0].target:.3g}x"


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # where getrusage starts from the parent's size
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def once(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def measure(function: Callable[[], Any], repeats: int = 7, patience: float = 4.0) -> Timing:
    """The first call, then the best of up to `repeats` more, for about `patience` seconds."""
    first, result = once(function)
    times = [once(function)[0]]
    while len(times) < repeats and sum(times) < patience:
        times.append(once(function)[0])
    return Timing(first, min(times), result)
