"""Validation: an error when the verdict is known, a flag per lane when it is traced."""

import contextlib
import math
import operator
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from softdp._arrays import Array, as_array, concrete, namespace, repair, widen


class TooLargeError(MemoryError, ValueError):
    """The job cannot fit in memory. Raised before anything is allocated."""


class BadValue(ValueError):
    """One entry of an argument is invalid. Converters use its place to restate the message."""

    def __init__(self, message: str, name: str = "", index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.argument, self.index = name, index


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


def require_memory(needed: float, what: str, advice: str) -> None:
    """Refuse a job that needs more bytes than the device has."""
    if needed > 2**28 and needed > (limit := memory_limit()):
        raise TooLargeError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and this device has "
            f"{limit / 2**30:,.1f} GiB. {advice}"
        )


def count(name: str, value: Any, least: int = 1) -> int:
    """A Python integer that sets a size."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)


def shaped(name: str, x: Any, core: tuple[int, ...]) -> Array:
    """An argument as an array whose last axes are `core`."""
    x = as_array(name, x)
    if x.ndim < len(core) or x.shape[x.ndim - len(core) :] != core:
        raise ValueError(
            f"{name} must have shape [..., {', '.join(map(str, core))}], got {x.shape}"
        )
    return x


def common_batch(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"batch axes do not broadcast: {listed}") from None


def first_index(flags: np.ndarray | np.bool_, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The first True, as an index into an array of `shape` that was broadcast to `flags`."""
    index = np.unravel_index(np.argmax(flags), flags.shape)[flags.ndim - len(shape) :]
    return tuple(min(int(i), size - 1) for i, size in zip(index, shape, strict=True))


def subscript(name: str, index: tuple[int, ...]) -> str:
    """`rewards[1, 0]`, or the bare name for a scalar."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


class Checks:
    """Collects verdicts on the values of arguments. `valid` has one flag per lane."""

    def __init__(self, valid: Array = np.True_) -> None:
        self.valid = valid

    def refuse(self, name: str, bad: Array, values: Array, problem: str, core: int = 0) -> None:
        """Reject the entries marked `bad`, whose last `core` axes belong to one lane.

        `problem` follows the entry's name in the message, with `{}` standing for its value.
        """
        known = concrete(bad)
        if known is None:
            self.valid = self.valid & ~bad.any(tuple(range(-core, 0)))
        elif known.any():
            index, numbers = first_index(known, values.shape), concrete(values)
            shown = "?" if numbers is None else f"{numbers[index]:.10g}"
            raise BadValue(f"{subscript(name, index)} {problem.format(shown)}", name, index)

    def within(self, name: str, x: Array, low: float, high: float, rule: str, core: int) -> Array:
        """Require `low <= x <= high`, and return `x` made safe to compute with."""
        bad = ~((x >= low) & (x <= high))
        self.refuse(name, bad, x, f"is {{}}; it must be {rule}", core)
        return repair(x, bad, min(max(0.0, low), high))

    def finite(self, name: str, x: Array, dtype: np.dtype, core: int) -> Array:
        """Require numbers that `dtype` can hold."""
        top = float(np.finfo(dtype).max)
        return self.within(name, widen(x, dtype), -top, top, f"finite in {dtype}", core)

    def alpha(self, alpha: Any, dtype: np.dtype) -> Array:
        """Temperatures."""
        alpha = widen(as_array("alpha", alpha), dtype)
        return self.within("alpha", alpha, 0, float(np.finfo(dtype).max), "finite and >= 0", 0)

    def flags(self, name: str, x: Array, core: int) -> Array:
        """Booleans, which may be written as 0 and 1."""
        if x.dtype != bool:
            self.refuse(name, (x != 0) & (x != 1), x, "is {}; it must be True or False", core)
        return x.astype(bool)

    def distribution(self, name: str, x: Array, core: int) -> Array:
        """Require probabilities on the last axis, and return them rescaled to sum to one."""
        x = self.within(name, x, 0, 2, "a probability", core)
        mass = x.sum(-1)
        bad = abs(mass - 1) > row_tolerance(x.shape[-1])
        self.refuse(name, bad, mass, "sums to {}, not 1", core - 1)
        return x / repair(mass, bad, 1.0)[..., None]


def row_tolerance(terms: Array) -> Array:
    """How far the sum of `terms` probabilities may be off: their rounding in float32."""
    return 2.0**-23 * (8 + 2 * terms**0.5)


def rows_with(flags: Array) -> Array:
    """`flags.any(-1)`, without NumPy's slow pass over short rows when no flag is set."""
    if namespace(flags) is np and not flags.any():
        return np.zeros(flags.shape[:-1], bool)
    return flags.any(-1)
