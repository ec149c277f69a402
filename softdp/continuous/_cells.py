"""This module resolves a policy that is narrower than the spacing of the action grid.

At one state, Q is known at every action, so the integral is not tied to the grid. Each axis of
the box is cut into equal cells. While half of an axis's cells hold next to nothing, they are
dropped and the others are split in two. The cells that remain need not be neighbours, so several
narrow modes are resolved together.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp.continuous._grid import Grid

NEGLIGIBLE = 1e-4  # the share of the policy that one halving may drop
MOST_HALVINGS = 40  # by then a cell is narrower than Q can resolve, even in float64
# An axis has at least the grid's number of cells. With 64, each of four modes still gets a cell
# for each standard deviation. In several dimensions, the total is held near the second figure.
CELLS_PER_AXIS, CELLS_IN_ALL = 64, 1024

type QFunction = Callable[[Array], Array]


class Cells(NamedTuple):
    """Equal boxes of actions, one for each combination of a centre from every axis."""

    axes: tuple[Array, ...]  # the centres along each axis
    width: Array  # [D]

    @property
    def centres(self) -> Array:
        """`[N, D]`, in C order."""
        return jnp.stack(jnp.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))


def resolved(q_fn: QFunction, alpha: Array, grid: Grid, wanted: Array) -> Cells:
    """Cells that hold nearly all of exp(Q/α), as narrow as possible if they are `wanted`."""
    least = min(CELLS_PER_AXIS, round(CELLS_IN_ALL ** (1 / grid.dim)))
    shape = [2 * -(-max(size, least) // 2) for size in grid.shape]
    width = np.subtract(grid.high, grid.low) / shape
    axes = [grid.low[i] + width[i] * (np.arange(size) + 0.5) for i, size in enumerate(shape)]
    whole = Cells(tuple(jnp.asarray(x, alpha.dtype) for x in axes), jnp.asarray(width, alpha.dtype))

    def halve(state: tuple[Cells, Array, Array]) -> tuple[Cells, Array, Array]:
        cells, _, count = state
        q = jax.vmap(q_fn)(cells.centres).reshape(shape)
        mass = lax.stop_gradient(jnp.exp((q - q.max()) / alpha))
        shares = [jnp.moveaxis(mass, i, 0).reshape(size, -1).sum(1) for i, size in enumerate(shape)]
        axes, split = zip(*map(_split, cells.axes, cells.width, shares), strict=True)
        halved = jnp.stack(split)
        going = halved.any() & (count < MOST_HALVINGS)
        return Cells(axes, jnp.where(halved, cells.width / 2, cells.width)), going, count + 1

    return lax.while_loop(lambda state: state[1], halve, (whole, wanted, jnp.int32(1)))[0]


def _split(centres: Array, width: Array, mass: Array) -> tuple[Array, Array]:
    """Split the heavier half of one axis's cells if the rest is negligible; say whether it was."""
    heavy, index = lax.top_k(mass, len(mass) // 2)
    narrow = heavy.sum() >= (1 - NEGLIGIBLE) * mass.sum()
    halves = jnp.concatenate([centres[index] - width / 4, centres[index] + width / 4])
    return jnp.where(narrow, halves, centres), narrow
