"""In one or two dimensions, a dense scan of values tells the search where to climb.

A value costs far less than a Newton step, and a narrow mode has too small a basin to be hit by a
few starts. The lattice is cut into tiles. A tile asks for a climb if it is higher than the tiles
around it, or if it holds a point that stands out from the trend of its neighbours. The second test
sees a mode on the slope of another, even where the one point that hits it is no local maximum.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._backend.kernels import largest, materialised
from softdp._core.loops import anywhere
from softdp._projection.target import Target

# Points per axis, by dimension. The scan then costs about as much as the climbs that it saves.
POINTS = {1: 2048, 2: 80}
# Points along the side of a tile, by dimension. Larger tiles would merge neighbouring modes.
SIDE = {1: 16, 2: 8}
# A point stands out if it is this many nats above the trend. A mode that is narrower than the
# lattice must rise by several nats to matter.
BUMP = 0.2
RIM = 2  # the points on each side that the trend is taken from
RAYS = {1: 2, 2: 12}  # directions to look in beyond the lattice, by dimension
STRETCHES, STRIDES = (
    12,
    24,
)  # the rays are cut into stretches, each with one start and so many points


class Starts(NamedTuple):
    """Points to climb from, one per entry of the last axis."""

    z: jax.Array  # [D, N]
    reach: jax.Array  # [D, N]: the longest first step
    wanted: jax.Array  # [N]


def scan(target: Target, low: jax.Array, high: jax.Array, size: int) -> tuple[Starts, jax.Array]:
    """A start for each tile of a lattice with `size` points per axis. Also: whether Q gave NaN.

    The corners are in free coordinates. With bounds, the lattice is even in the angle whose sine
    is the action. It then crowds toward the bounds, and its rim turns back smoothly.
    """
    dim, bounds = len(low), target.bounds
    side = SIDE[dim]
    tiles = -(-size // side)
    if bounds is not None:
        low, high = bounds.angle(low), bounds.angle(high)
    spacing = (high - low) / (tiles * side)

    def position(index: jax.Array | np.ndarray) -> jax.Array:
        """From `[..., D]` places on the lattice to actions."""
        even = low + spacing * (index.astype(low.dtype) + 0.5)
        return even if bounds is None else bounds.place(jnp.sin(even))

    def free(index: jax.Array) -> jax.Array:
        return (position(index) if bounds is None else bounds.unsquash(position(index))).T

    axes = materialised(position(np.arange(-RIM, tiles * side + RIM)[:, None]).T)
    if dim == 1:
        top, bump = _tiles(
            target, _once(lambda: target.over(axes, free=False), axes, axes.shape[1:])
        )
    else:
        top, bump = _by_strips(target, axes)
    corners, summit = (
        side * np.indices(top.shape, np.int32).reshape(dim, -1).T,
        _summits(top).ravel(),
    )
    top, bump = top.ravel(), bump.ravel()
    odd = bump > BUMP
    # The highest point of all gets a start even where another in its tile stands out more.
    best = jnp.argmax(jnp.where(summit, top, -jnp.inf))
    corner = jnp.vstack([corners, jnp.asarray(corners)[best]])
    marks = jnp.append(jnp.where(odd, bump, top), top[best])
    within = lax.bitcast_convert_type(marks, _integers(top)) & (side**dim - 1)
    index = (corner + jnp.stack(jnp.unravel_index(within, (side,) * dim), -1)).astype(low.dtype)
    # A first step of more than half a cell could leave the mode that the point has hit.
    reach = jnp.abs(free(index + 0.25) - free(index - 0.25))
    reach = jnp.maximum(reach, jnp.finfo(reach.dtype).eps * jnp.abs(free(index)))
    return Starts(free(index), reach, jnp.append(odd | summit, odd[best])), jnp.isnan(top).any()


def _by_strips(target: Target, axes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`_tiles` in two dimensions, one row of tiles at a time so that the values stay in cache."""
    side = SIDE[2]

    def row(first: jax.Array) -> jax.Array:
        return jax.vmap(lambda second: target.at_action(jnp.stack([first, second])))(axes[1])

    def strip(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        firsts = lax.dynamic_slice_in_dim(axes[0], start, side + 2 * RIM)
        shape = len(firsts), axes.shape[1]
        return _tiles(target, _once(lambda: jax.vmap(row)(firsts), firsts, shape))

    top, bump = lax.map(strip, np.arange(0, axes.shape[1] - 2 * RIM, side, dtype=np.int32))
    return top[:, 0], bump[:, 0]


def _once(values: Callable[[], jax.Array], places: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`values()`, written to memory; zeros if the places are not numbers.

    On a CPU, XLA ignores a barrier here and computes Q anew for each neighbour that reads it,
    which is 20 times slower. It does not fuse across a branch.
    """
    return lax.cond(anywhere(~jnp.isnan(places)), values, lambda: jnp.zeros(shape, places.dtype))


def _tiles(target: Target, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For a lattice with a rim: each tile's highest value, and its largest rise above the trend.

    The last bits of both hold the place in the tile, which is many times faster than `argmax`.
    """
    dim, side = values.ndim, SIDE[values.ndim]

    def beside(axis: int, step: int) -> jax.Array:
        shifts = [step * (i == axis) for i in range(dim)]
        spans = zip(shifts, values.shape, strict=True)
        return values[tuple(slice(RIM + shift, n - RIM + shift) for shift, n in spans)]

    def trend(axis: int) -> jax.Array:
        """The cubic through the four neighbours along an axis, or the line through two if higher.

        The cubic alone dips two points away from a peak, where a climb would miss that peak.
        """
        near, far = (beside(axis, -step) + beside(axis, step) for step in (1, 2))
        return jnp.maximum(near * (2 / 3) - far * (1 / 6), near / 2)

    inner = beside(0, 0)
    rise = inner - functools.reduce(jnp.minimum, map(trend, range(dim))) - 4 * target.noise(inner)
    integers, most = _integers(values), jnp.finfo(values.dtype).max
    place = sum(
        (lax.broadcasted_iota(integers, inner.shape, axis) & (side - 1)) * side ** (dim - 1 - axis)
        for axis in range(dim)
    )

    def best(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(jnp.clip(x, -most, most), integers)
        x = lax.bitcast_convert_type(bits & -(side**dim) | place, values.dtype)
        for axis in range(dim):
            x = x.reshape(*x.shape[:axis], -1, side, *x.shape[axis + 1 :])
            x = materialised(largest(x, axis + 1))
        return x

    return best(inner), best(jnp.where(rise > 0, rise, 0))


def _integers(like: jax.Array) -> np.dtype:
    """The integer type of the same width."""
    return np.dtype(f"i{like.dtype.itemsize}")


def _summits(top: jax.Array) -> jax.Array:
    """Which tiles are higher than those around them. On a plateau, only the first is."""
    padded = jnp.pad(jnp.where(jnp.isnan(top), -math.inf, top), 1, constant_values=-math.inf)
    summit = ~jnp.isnan(top)
    for shift in itertools.product(range(3), repeat=top.ndim):
        other = padded[tuple(slice(i, i + n) for i, n in zip(shift, top.shape, strict=True))]
        summit &= top > other if shift < (1,) * top.ndim else top >= other
    return summit


def rays(target: Target, middle: jax.Array, near: jax.Array, far: jax.Array) -> Starts:
    """Starts beyond the lattice: wherever the density rises again along a ray from `middle`.

    On each axis, the distances grow from `near` to `far` by a constant ratio.
    """
    dim, dtype = len(middle), middle.dtype
    turns = np.linspace(0, 2 * np.pi, RAYS[dim], endpoint=False)
    directions = np.stack([np.cos(turns), np.sin(turns)])[:dim, :, None].astype(dtype)
    ladder = np.linspace(0, 1, STRETCHES * STRIDES // RAYS[dim] + 1, dtype=dtype)
    steps = directions * materialised(near[:, None] * (far / near)[:, None] ** ladder)[:, None]
    places = middle[:, None] + steps.reshape(dim, -1)
    heights = _once(lambda: target.over(places), middle, places.shape[1:]).reshape(RAYS[dim], -1)
    outer = heights[:, 1:]
    rising = outer > heights[:, :-1] + jnp.where(jnp.isfinite(outer), target.noise(outer), 0)
    outer = jnp.where(rising, outer, -jnp.inf).reshape(STRETCHES, STRIDES)
    best = outer.argmax(1) + STRIDES * np.arange(STRETCHES)
    step = steps[..., 1:].reshape(dim, -1)[:, best]
    reach = near[:, None] * (jnp.abs(step) / near[:, None]).max(0) / 8
    return Starts(middle[:, None] + step, reach, rising.ravel()[best])
