"""Small systems are solved by Gauss-Jordan elimination, with all lanes of a block in step.

I − G is diagonally dominant, and deflation keeps its leading minors positive, so no pivot needs to
be searched for. That leaves one short loop, where LAPACK would need an import and a dozen kernels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import max_norm
from softdp._linear.system import System, system_matrix
from softdp._transitions.base import Kernel


def _pivoted(rows: Array, normalised: Callable[[Array, Array], Array]) -> Array:
    """Clear each of the first S columns of `rows[S, N, L]`, with `normalised(row, k)`."""

    def clear_column(k: Array, rows: Array) -> Array:
        row, column = _line(rows, k, 0), _line(rows, k, 1)
        row, own = normalised(row, k), lax.broadcasted_iota(np.int32, rows.shape, 0) == k
        return jnp.where(own, row, rows - column * row)

    return lax.fori_loop(np.int32(0), np.int32(len(rows)), clear_column, rows)


def _line(x: Array, k: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, k, 1, axis, allow_negative_indices=False)


def eliminate(system: System, rhs: Array) -> tuple[Array, Array]:
    """The `[S, L]` solutions, and which lanes have one. The others get `rhs`, which is one sweep.

    In a deflated lane, x solves (I − G)x + mean(x) = rhs.
    """
    matrix = jax.vmap(system_matrix, (None, -1, -1), -1)
    matrices = matrix(system.kernel, system.choice.weights(), system.deflated)
    matrices = matrices.swapaxes(0, 1) if system.transposed else matrices
    augmented = jnp.concatenate([matrices, rhs[:, None]], 1)
    x = _pivoted(augmented, lambda row, k: row / _line(row, k, 1))[:, -1]
    solved = jnp.isfinite(x).all(0)
    return jnp.where(solved, x, rhs), solved


def by_inverse(kernel: Kernel, weights: Array, leak: Array, rhs: Array, transposed: bool) -> Array:
    """The `[S, L]` solutions, each entry accurate to its own scale, or NaN where there is none.

    Each pivot is summed from the rest of its row and its `[S, L]` leak, as Grassmann, Taksar and
    Heyman proposed. Nothing then cancels, so even the tiny entries of the inverse are accurate.
    """
    states, tiny = len(rhs), jnp.finfo(rhs.dtype).tiny
    columns = np.arange(2 * states + 1)[:, None]

    def normalised(row: Array, k: Array) -> Array:
        pivot = -jnp.where((columns > k) & (columns <= states), row, 0.0).sum(1)
        # A class that is never left gets a huge lifetime, which shows in every answer it affects.
        return jnp.where(columns == k, 1.0, row / jnp.where(pivot > 0, pivot, tiny**0.5))

    chain = jax.vmap(kernel.matrix, -1, -1)(weights)
    identity = jnp.broadcast_to(jnp.eye(states, dtype=rhs.dtype)[..., None], chain.shape)
    rows = _pivoted(jnp.concatenate([-chain, -leak[:, None], identity], 1), normalised)
    inverse = rows[:, states + 1 :]
    x = (inverse * rhs[:, None]).sum(0) if transposed else (inverse * rhs).sum(1)
    return jnp.where(
        (rhs == 0).all(0), 0.0, jnp.where(max_norm(x) * tiny**0.25 <= max_norm(rhs), x, jnp.nan)
    )
