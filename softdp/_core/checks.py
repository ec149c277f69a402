"""A check raises an error when its verdict is known, and flags the lane when it is traced."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, Shape, as_array, concrete, namespace, widen
from softdp._core.derivatives import repair


class BadValue(ValueError):
    """One entry of an argument is invalid. Converters use its place to restate the message."""

    def __init__(self, message: str, name: str = "", index: Shape = ()) -> None:
        super().__init__(message)
        self.argument, self.index = name, index


def count(name: str, value: Any, least: int = 1) -> int:
    """A Python integer that sets a size."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)


def shaped(name: str, x: ArrayLike, core: Shape) -> AnyArray:
    """An argument as an array whose last axes are `core`."""
    x = as_array(name, x)
    if x.ndim < len(core) or x.shape[x.ndim - len(core) :] != core:
        raise ValueError(
            f"{name} must have shape [..., {', '.join(map(str, core))}], got {x.shape}"
        )
    return x


def common_batch(**shapes: Shape) -> Shape:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"batch axes do not broadcast: {listed}") from None


def first_index(flags: np.ndarray | np.bool_, shape: Shape) -> Shape:
    """The first True, as an index into an array of `shape` that was broadcast to `flags`."""
    index = np.unravel_index(np.argmax(flags), flags.shape)[flags.ndim - len(shape) :]
    return tuple(min(int(i), size - 1) for i, size in zip(index, shape, strict=True))


def subscript(name: str, index: Shape) -> str:
    """`rewards[1, 0]`, or the bare name for a scalar."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


class Checks:
    """Collects verdicts on the values of arguments. `valid` has one flag per lane."""

    def __init__(self, valid: AnyArray | None = None) -> None:
        self.valid: AnyArray = np.array(True) if valid is None else valid

    def refuse(
        self, name: str, bad: AnyArray, values: AnyArray, problem: str, core: int = 0
    ) -> None:
        """Reject the entries marked `bad`, whose last `core` axes belong to one lane.

        `problem` follows the entry's name in the message, with `{}` standing for its value.
        """
        known = concrete(bad)
        if known is None:
            self.valid = self.valid & ~bad.any(tuple(range(-core, 0)))
        elif known.any():
            index, numbers = first_index(known, values.shape), concrete(values)
            shown = "?" if numbers is None else f"{float(numbers[index]):.10g}"
            raise BadValue(f"{subscript(name, index)} {problem.format(shown)}", name, index)

    def within(
        self, name: str, x: AnyArray, low: float, high: float, rule: str, core: int
    ) -> AnyArray:
        """Require `low <= x <= high`, and return `x` made safe to compute with."""
        bad = ~((x >= low) & (x <= high))
        self.refuse(name, bad, x, f"is {{}}; it must be {rule}", core)
        return repair(x, bad, min(max(0.0, low), high))

    def finite(self, name: str, x: AnyArray, dtype: np.dtype, core: int) -> AnyArray:
        """Require numbers that `dtype` can hold."""
        top = float(np.finfo(dtype).max)
        return self.within(name, widen(x, dtype), -top, top, f"finite in {dtype}", core)

    def alpha(self, alpha: ArrayLike, dtype: np.dtype, core: int = 0) -> AnyArray:
        """Temperatures."""
        alpha = widen(as_array("alpha", alpha), dtype)
        return self.within("alpha", alpha, 0, float(np.finfo(dtype).max), "finite and >= 0", core)

    def flags(self, name: str, x: AnyArray, core: int) -> AnyArray:
        """Booleans, which may be written as 0 and 1."""
        if x.dtype != bool:
            self.refuse(name, (x != 0) & (x != 1), x, "is {}; it must be True or False", core)
        return x.astype(bool)

    def distribution(self, name: str, x: AnyArray, dtype: np.dtype, core: int) -> AnyArray:
        """Require probabilities on the last axis, and return them rescaled to sum to one.

        Those in a half precision, as a network gives them, may be off by that type's rounding.
        """
        slack = row_tolerance(x.shape[-1])
        if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
            info = jnp.finfo(x.dtype)
            slack += 2 * float(info.eps) + x.shape[-1] * float(info.smallest_subnormal)
        x = self.within(name, widen(x, dtype), 0, 2, "a probability", core)
        mass = x.sum(-1)
        bad = abs(mass - 1) > slack
        self.refuse(name, bad, mass, "sums to {}, not 1", core - 1)
        return x / repair(mass, bad, 1.0)[..., None]


def row_tolerance[Terms: (float, AnyArray)](terms: Terms) -> Terms:
    """How far the sum of `terms` probabilities may be off: their rounding in float32."""
    return 2.0**-23 * (8 + 2 * terms**0.5)


def rows_with(flags: AnyArray) -> AnyArray:
    """`flags.any(-1)`, without NumPy's slow pass over short rows when no flag is set."""
    if namespace(flags) is np and not flags.any():
        return np.zeros(flags.shape[:-1], bool)
    return namespace(flags).any(flags, -1)
