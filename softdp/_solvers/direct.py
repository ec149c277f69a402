"""Direct solvers for (I − G)x = b: dense LU on the device, sparse LU on a CPU's host."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, when
from softdp._batch import on_cpu
from softdp._formats.base import Kernel

SPARSE_FROM = 257  # states; a smaller model never holds a host callback


class Request(NamedTuple):
    weights: Array  # [S, A, L]
    rhs: Array  # [S, L]
    even: Array  # [L]: solve up to a constant
    wanted: Array  # [L]
    allowance: Array  # [L]: decline if the price is higher


class Direct(NamedTuple):
    solve: Callable[[Request], tuple[Array, Array]]  # gives x, NaN if declined, and the price
    price: float  # a first guess, in the units of `Kernel.cost`


def direct_solver(kernel: Kernel, states: int, transposed: bool, callbacks: bool) -> Direct | None:
    """The direct solver that suits this format and size, if any."""
    dense = None
    if states <= kernel.matrix_limit():
        build = kernel.cost(1) * (states if kernel.matrix_limit() < np.inf and not kernel.entries else 4)
        price = states**2 * (3 + 0.012 * states) * (1 if on_cpu() else 0.1) + build
        dense = Direct(functools.partial(_dense, kernel, transposed, price), price)
    if kernel.entries is None or states < SPARSE_FROM or not callbacks:
        return dense

    def decline(request: Request) -> tuple[Array, Array]:
        return jnp.full_like(request.rhs, jnp.nan), jnp.full_like(request.allowance, jnp.inf)

    def solve(request: Request) -> tuple[Array, Array]:
        return lax.platform_dependent(
            request,
            cpu=functools.partial(_sparse, kernel, transposed),
            default=dense.solve if dense else decline,
        )

    return Direct(solve, dense.price if dense and not on_cpu() else 1.5e5 + 100.0 * states)


def _dense(kernel: Kernel, transposed: bool, price: float, request: Request) -> tuple[Array, Array]:
    states, lanes = request.rhs.shape

    def one(lane: Request) -> Array:
        def solve(_: Array) -> Array:
            return dense_solve(kernel, lane.weights, lane.rhs, lane.even, transposed)

        return when(lane.wanted & (price <= lane.allowance), solve, jnp.full_like(lane.rhs, jnp.nan))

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

    # The callback's thread may not share the caller's `jax.enable_x64`, and would then cast
    # float64 down. Passing raw words keeps every bit.
    leaves, tree = jax.tree.flatten((kernel, request))
    types = [x.dtype for x in leaves]
    out = (request.rhs, request.allowance)
    dtype = request.rhs.dtype

    def words(x: Array) -> Array:
        return lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x

    def on_host(*arrays: Array) -> list[np.ndarray]:
        restored = [
            np.asarray(x).view(t)[..., 0] if t.itemsize == 8 else np.asarray(x)
            for x, t in zip(arrays, types, strict=True)
        ]
        results = sparse_lu.solve(*jax.tree.unflatten(tree, restored), transposed)
        return [x.astype(dtype)[..., None].view(np.uint32) for x in results]

    shapes = [jax.ShapeDtypeStruct((*x.shape, dtype.itemsize // 4), np.uint32) for x in out]
    raw = jax.pure_callback(on_host, shapes, *map(words, leaves), vmap_method="sequential")
    x, price = (
        lax.bitcast_convert_type(r, dtype).reshape(like.shape)
        for r, like in zip(raw, out, strict=True)
    )
    return x, price
