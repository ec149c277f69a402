"""A `Grid` interpolates and integrates on a box, and `Normal` integrates over noise."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._backend.kernels import take
from softdp._core.arrays import as_array, lenient
from softdp._core.checks import Checks, count

ROUNDING = 16  # dynamics that stop at the edge may overshoot it by this many units of rounding


@dataclasses.dataclass(frozen=True, init=False)
class Grid:
    """Evenly spaced points on a box, numbered in C order.

    Each argument is a scalar, or has one entry for each axis. A grid cannot be traced.

    Args:
        low: The lower corner, which is a grid point.
        high: The upper corner. It is a grid point too, except on a periodic axis.
        shape: The number of points on each axis, at least 2.
        periodic: Whether the axis wraps around, as an angle does.

    Raises:
        ValueError: If the box is empty, or the arguments differ in length.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid([0, -1], [360, 1], [4, 3], periodic=[True, False])
        >>> print(grid.size, *grid.axes)
        12 [  0.  90. 180. 270.] [-1.  0.  1.]
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    periodic: tuple[bool, ...]

    def __init__(
        self, low: ArrayLike, high: ArrayLike, shape: ArrayLike, periodic: ArrayLike = False
    ) -> None:
        given = {"low": low, "high": high, "shape": shape, "periodic": periodic}
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given)):
            raise TypeError("a Grid is static: it cannot be traced, and is not differentiable")
        arrays = [np.atleast_1d(as_array(name, x)) for name, x in given.items()]
        dim = max(map(len, arrays))
        if dim == 0 or any(x.shape not in ((1,), (dim,)) for x in arrays):
            raise ValueError(
                "low, high, shape and periodic must be scalars or have one entry per axis, got "
                f"shapes {[x.shape for x in arrays]}"
            )
        low, high, shape, periodic = np.broadcast_arrays(*arrays)
        checks, wide = Checks(), np.dtype(float)
        low, high = checks.finite("low", low, wide, 1), checks.finite("high", high, wide, 1)
        checks.refuse("high", high <= low, high, "is {}, not above low: the box is empty")
        vars(self).update(
            low=tuple(low.tolist()),
            high=tuple(high.tolist()),
            shape=tuple(count("shape", n, 2) for n in shape.tolist()),
            periodic=tuple(checks.flags("periodic", periodic, 1).tolist()),
        )

    @property
    def dim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    @property
    def spacing(self) -> np.ndarray:
        """The `[dim]` distances between neighbouring points."""
        return np.subtract(self.high, self.low) / (np.add(self.shape, self.periodic) - 1)

    @property
    def axes(self) -> list[np.ndarray]:
        """The coordinates along each axis, as a list of `dim` arrays."""
        sides = zip(self.low, self.high, self.shape, self.periodic, strict=True)
        return [np.linspace(low, high, n, endpoint=not wraps) for low, high, n, wraps in sides]

    @property
    def points(self) -> np.ndarray:
        """The `[size, dim]` coordinates of all points."""
        return _product(self.axes)

    @property
    def weights(self) -> np.ndarray:
        """The `[size]` weights of the trapezoid rule, which sum to the volume of the box."""
        rules = [
            np.ones(n) if wraps else np.r_[0.5, np.ones(n - 2), 0.5]
            for n, wraps in zip(self.shape, self.periodic, strict=True)
        ]
        return _product(rules).prod(1) * self.spacing.prod()

    def refined(self) -> "Grid":
        """Return the grid on the same box with half the spacing."""
        shape = 2 * np.array(self.shape) - 1 + self.periodic
        return Grid(self.low, self.high, shape, self.periodic)

    @lenient
    def outside(self, x: jax.Array) -> jax.Array:
        """Tell on which axes a point lies outside the box by more than rounding.

        Args:
            x: An array of points, `[..., dim]`.

        Returns:
            Flags of shape `[..., dim]`, which are False on a periodic axis.
        """
        low, high = np.array(self.low), np.array(self.high)
        slack = ROUNDING * np.finfo(x.dtype).eps * np.maximum(abs(low), abs(high))
        beyond = (x < (low - slack).astype(x.dtype)) | (x > (high + slack).astype(x.dtype))
        return beyond & ~np.array(self.periodic)

    @lenient
    def corners(self, x: Array) -> tuple[Array, Array]:
        """Find the grid points around a point, and their multilinear weights.

        Args:
            x: One point, `[dim]`. Outside the box, it counts as the nearest point inside.

        Returns:
            The numbers of the grid points and their weights, both of shape `[2**dim]`.
        """
        sides = []
        for axis, (n, step) in enumerate(zip(self.shape, self.spacing.tolist(), strict=True)):
            place, cells = (x[axis] - self.low[axis]) / step, n - 1 + self.periodic[axis]
            place = place % n if self.periodic[axis] else place
            place = jnp.where(place < 0, 0, jnp.where(place > cells, cells, place))
            below = jnp.clip(place.astype(np.int32), 0, cells - 1)
            share, stride = place - below, math.prod(self.shape[axis + 1 :])
            sides.append([(below * stride, 1 - share), ((below + 1) % n * stride, share)])
        corners = [tuple(zip(*corner, strict=True)) for corner in itertools.product(*sides)]
        return (
            jnp.stack([sum(offsets) for offsets, _ in corners]),
            jnp.stack([functools.reduce(jnp.multiply, shares) for _, shares in corners]),
        )

    @lenient
    def interpolate(self, values: Array, x: Array) -> Array:
        """Interpolate multilinearly between the grid points.

        Args:
            values: The `[size]` values at the grid points.
            x: One point, `[dim]`.

        Returns:
            The scalar value at `x`.
        """
        index, weights = self.corners(x)
        return (weights * take(values, index)).sum()


@dataclasses.dataclass(frozen=True)
class Normal:
    """Standard normal noise, which `discretise` integrates by Gauss-Hermite quadrature.

    Args:
        dim: The number of independent entries of the noise.
        size: The number of nodes for each entry, which makes `size**dim` nodes in all.

    Example:
        >>> from softdp import continuous
        >>> nodes, probabilities = continuous.Normal(1, size=3).rule()
        >>> print(nodes[:, 0].round(2), probabilities.round(2))
        [-1.73  0.    1.73] [0.17 0.67 0.17]
    """

    dim: int = 1
    size: int = 7

    def __post_init__(self) -> None:
        count("dim", self.dim)
        count("size", self.size)

    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[N, dim]` nodes and their `[N]` probabilities."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(self.size)
        return _product([nodes] * self.dim), _product([weights / weights.sum()] * self.dim).prod(1)

    def refined(self) -> "Normal":
        """Return the same noise with twice the nodes for each entry."""
        return Normal(self.dim, 2 * self.size)


def _product(axes: list[np.ndarray]) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
