"""Direct solvers for (I − G)x = b: dense LU on the device, sparse LU on a CPU's host."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array
from softdp._batch import on_cpu
from softdp._formats.base import Kernel
from softdp._loops import when

SPARSE_FROM = 257  # states; a smaller model never holds a host callback


class Request(NamedTuple):
    weights: Array  # [S, A, L]
    rhs: Array  # [S, L]
    even: Array  # [L]: solve up to a constant
    wanted: Array  # [L]
    allowance: Array  # [L]: decline if the price is higher


Direct = Callable[[Request], tuple[Array, Array]]  # gives x, NaN if declined, and the price


def _dense_price(kernel: Kernel, states: int) -> float:
    if states > kernel.matrix_limit():
        return np.inf
    tabulated = kernel.entries is not None or kernel.matrix_limit() == np.inf
    build = kernel.cost(1) * (4 if tabulated else states)
    return states**2 * (3 + 0.012 * states) * (1 if on_cpu() else 0.1) + build


def _is_sparse(kernel: Kernel, states: int) -> bool:
    return kernel.entries is not None and states >= SPARSE_FROM


def first_price(kernel: Kernel, states: int) -> Array:
    """A guess at the cost of a factorisation, in the units of `Kernel.cost`.

    It is never above that of a planar graph. If it is too low, the host will say so.
    """
    if not (_is_sparse(kernel, states) and on_cpu()):
        return _dense_price(kernel, states)
    width = jnp.minimum(2 * kernel.bandwidth(), states**0.5)
    return 2e5 + 20 * kernel.cost(1) + states * (100 + 25 * width)


def direct_solver(kernel: Kernel, states: int, transposed: bool, callbacks: bool) -> Direct | None:
    """The direct solver that suits this format and size, if any."""
    price = _dense_price(kernel, states)
    dense = functools.partial(_dense, kernel, transposed, price) if price < np.inf else None
    if not (_is_sparse(kernel, states) and callbacks):
        return dense

    def decline(request: Request) -> tuple[Array, Array]:
        return jnp.full_like(request.rhs, jnp.nan), jnp.full_like(request.allowance, jnp.inf)

    sparse = functools.partial(_sparse, kernel, transposed)
    return lambda request: lax.platform_dependent(request, cpu=sparse, default=dense or decline)


def _dense(kernel: Kernel, transposed: bool, price: float, request: Request) -> tuple[Array, Array]:
    states, lanes = request.rhs.shape

    def one(lane: Request) -> Array:
        def solve(_: Array) -> Array:
            return dense_solve(kernel, lane.weights, lane.rhs, lane.even, transposed)

        declined = jnp.full(states, jnp.nan, lane.rhs.dtype)
        return when(lane.wanted & (price <= lane.allowance), solve, declined)

    together = min(lanes, (2**15 if on_cpu() else 2**25) // states**2)
    by_lane = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), request)
    x = lax.map(one, by_lane, batch_size=together if together > 1 else None)
    return x.T, jnp.full_like(request.allowance, price)


def dense_solve(kernel: Kernel, weights: Array, rhs: Array, even: Array, transposed: bool) -> Array:
    """Solve one lane. The diagonal is raised by a rounding, so that no matrix is singular."""
    states = len(rhs)
    diagonal = (1 + 2 * jnp.finfo(rhs.dtype).eps) * jnp.eye(states, dtype=rhs.dtype)
    matrix = diagonal - kernel.matrix(weights) + even.astype(rhs.dtype) / states
    # LAPACK stores columns, so it is the transpose that it can factorise without a copy.
    factors = jax.scipy.linalg.lu_factor(matrix.T)
    return jax.scipy.linalg.lu_solve(factors, rhs, trans=0 if transposed else 1)


def _sparse(kernel: Kernel, transposed: bool, request: Request) -> tuple[Array, Array]:
    from softdp._solvers import sparse_lu  # SciPy's sparse solvers take long to import

    def on_host(*arguments: object) -> tuple[np.ndarray, np.ndarray]:
        kernel, request = jax.tree.map(np.asarray, arguments)
        return sparse_lu.solve(kernel, request, transposed)

    shapes = (request.rhs, request.allowance)
    return jax.pure_callback(on_host, shapes, kernel, request, vmap_method="sequential")
