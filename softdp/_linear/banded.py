"""A chain whose moves are short, apart from jumps to a few hubs, is solved in log S steps.

Queues, ageing machines and rings are like that. The band is block tridiagonal, and parallel cyclic
reduction doubles the distance between coupled blocks until none are. The columns of the hubs are
added by Woodbury's formula. The hubs are found on the device, so no pattern has to be known.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import in_full_precision, scatter_add, take
from softdp._backend.profile import profile
from softdp._linear.system import raised_diagonal
from softdp._transitions.base import Kernel

BAND = 8  # the side of a block; a move this long always stays in the band
HUBS = 8  # states that longer moves may lead to
COPIES = 4  # of the band and its right-hand sides, during a step


def price(states: int) -> float:
    """The cost of `solve`, in the units of `Kernel.cost`."""
    return profile().costs.banded_launch + profile().costs.banded_state * states


def entries(states: int) -> int:
    """The numbers that `solve` holds at once."""
    return COPIES * states * (3 * BAND + HUBS + 1)


def solve(kernel: Kernel, transposed: bool, weights: Array, rhs: Array, deflated: Array) -> Array:
    """The `[S]` solution for one lane's `[S, A]` weights, or NaN for a chain of another kind."""
    assert kernel.entries is not None
    (states, actions), dtype = weights.shape, rhs.dtype
    blocks = -(-states // BAND)
    pairs, columns, probs = map(jnp.asarray, kernel.entries())
    rows, amounts = pairs // actions, take(weights.ravel(), pairs) * probs
    near = jnp.abs(columns // BAND - rows // BAND) <= 1
    far = jnp.where(near, 0, amounts)
    inflow, hubs = lax.top_k(scatter_add(jnp.zeros(states, dtype), columns, far), HUBS + 1)
    jumps = scatter_add(
        jnp.zeros((blocks * BAND, HUBS), dtype),
        rows,
        far[:, None] * (columns[:, None] == hubs[:-1]),
    )
    units = (jnp.arange(blocks * BAND)[:, None] == hubs[:-1]).astype(dtype)
    # The matrix is the band less jumps · unitsᵀ.
    left, right = (units, jumps) if transposed else (jumps, units)
    rows, columns = (columns, rows) if transposed else (rows, columns)

    places = rows * 3 * BAND + jnp.where(near, columns - (rows // BAND - 1) * BAND, 0)
    band = scatter_add(jnp.zeros(blocks * BAND * 3 * BAND, dtype), places, far - amounts)
    below, diagonal, above = jnp.split(band.reshape(blocks, BAND, 3 * BAND), 3, 2)
    diagonal += raised_diagonal(deflated, dtype) * jnp.eye(BAND, dtype=dtype)
    sides = jnp.column_stack([jnp.pad(rhs, (0, blocks * BAND - states)), left])

    def finish() -> Array:
        solved = _reduced(below, diagonal, above, sides.reshape(blocks, BAND, -1))
        plain, through = jnp.split(solved.reshape(sides.shape), [1], 1)
        capacitance = jnp.eye(HUBS, dtype=dtype) - right.T @ through
        return (plain + through @ jnp.linalg.solve(capacitance, right.T @ plain))[:states, 0]

    x = in_full_precision(finish)
    return jnp.where(inflow[-1] > 0, jnp.nan, x - deflated * x.mean())


def _reduced(below: Array, diagonal: Array, above: Array, sides: Array) -> Array:
    """Solve a block tridiagonal system of `[N, BAND, BAND]` blocks for `[N, BAND, R]` sides."""

    def normalised(diagonal: Array, *others: Array) -> tuple[Array, ...]:
        solved = jnp.linalg.solve(diagonal, jnp.concatenate(others, 2))
        return tuple(jnp.split(solved, [BAND, 2 * BAND], 2))

    def double(row: tuple[Array, ...], distance: Array) -> tuple[tuple[Array, ...], None]:
        # A neighbour that wraps around the ends meets a coupling of exactly 0.
        before, after = ([jnp.roll(x, shift, 0) for x in row] for shift in (distance, -distance))
        below, above, sides = row
        diagonal = jnp.eye(BAND, dtype=sides.dtype) - below @ before[1] - above @ after[0]
        sides -= below @ before[2] + above @ after[2]
        return normalised(diagonal, -below @ before[0], -above @ after[1], sides), None

    distances = jnp.asarray(2 ** np.arange((len(sides) - 1).bit_length(), dtype=np.int32))
    return lax.scan(double, normalised(diagonal, below, above, sides), distances)[0][2]
