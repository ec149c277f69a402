"""A large system is factorised by the solver that suits its format and the device.

A dense one gets an LU. A sparse one goes to SciPy on a CPU, and on an accelerator to a cyclic
reduction if it is banded.
"""

__lazy_modules__ = ["softdp._linear"]

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import nbytes
from softdp._backend.profile import profile
from softdp._core.loops import select, when
from softdp._core.memory import can_spare, free_memory
from softdp._linear import banded, sparse_lu
from softdp._linear.system import Request, Solvers, System, system_matrix
from softdp._transitions.base import Kernel

type Direct = Callable[[Request], tuple[Array, Array]]  # gives x, NaN if declined, and the price


def dense_price(kernel: Kernel, states: int) -> float:
    """The cost of a dense factorisation, in the units of `Kernel.cost`."""
    costs = profile().costs
    per_row = costs.lu_row + states * (costs.lu_entry + costs.lu_operation * states)
    return states * per_row + kernel.matrix_cost(states)


def is_sparse(kernel: Kernel, states: int) -> bool:
    """Whether a sparse direct solver may be quicker than a dense one."""
    return states >= profile().sparse_from and kernel.listed_bytes() < math.inf


def is_on_host(kernel: Kernel, states: int, solvers: Solvers) -> bool:
    """Whether a program may ask the host about this kernel's graph."""
    return is_sparse(kernel, states) and solvers.callbacks and profile().host is not None


def first_price(kernel: Kernel, states: int, sharing: int) -> Array | float:
    """A guess at the cost of a factorisation, in the units of `Kernel.cost`.

    It is never above that of a planar graph. If it is too low, the first request will show it.
    On the host, `sharing` lanes that have the same policy split the price.
    """
    if not is_sparse(kernel, states):
        return dense_price(kernel, states)
    if (host := profile().host) is None:
        narrow = kernel.bandwidth() <= banded.BAND
        return jnp.where(narrow, banded.price(states), dense_price(kernel, states))
    band = jnp.minimum(2 * kernel.bandwidth(), math.sqrt(states))
    fixed = host.guessed_call + host.guessed_passes * kernel.cost(1)
    return (fixed + states * host.guessed_band * band) / sharing + states * host.guessed_state


def direct_solver(system: System, states: int) -> Direct | None:
    """The direct solver that suits this format and size, if any."""
    price = dense_price(system.kernel, states)
    dense = functools.partial(_dense, system, price) if price < math.inf else None
    if not is_sparse(system.kernel, states):
        return dense
    if profile().host is None:
        return functools.partial(_banded, system, dense or _decline)
    if not system.solvers.callbacks:
        return dense
    # A program that is traced on a CPU may still be exported for another device.
    sparse = functools.partial(on_host, system.kernel, system.transposed)
    return lambda request: lax.platform_dependent(request, cpu=sparse, default=dense or _decline)


def _decline(request: Request) -> tuple[Array, Array]:
    return jnp.full_like(request.rhs, jnp.nan), jnp.full_like(request.allowance, jnp.inf)


def _banded(system: System, otherwise: Direct, request: Request) -> tuple[Array, Array]:
    """Try a cyclic reduction, and pass on the lanes whose matrices do not suit it."""
    states, lanes = request.rhs.shape
    band_fits = banded.entries(states) * lanes <= profile().block_memory * free_memory()
    if not (band_fits and can_spare(system.kernel.listed_bytes() * lanes, nbytes(system.kernel))):
        return otherwise(request)
    solve = functools.partial(banded.solve, system.kernel, system.transposed)
    x = jax.vmap(solve, -1, -1)(request.weights, request.rhs, request.deflated)
    left = request.wanted & ~jnp.isfinite(x).all(0)
    done = x, jnp.full_like(request.allowance, banded.price(states))
    return when(left, lambda _: select(left, otherwise(request._replace(wanted=left)), done), done)


def _dense(system: System, price: float, request: Request) -> tuple[Array, Array]:
    states, lanes = request.rhs.shape

    def one(lane: Request) -> Array:
        def solve(_: Array) -> Array:
            # LAPACK stores columns, so it is the transpose that it can factorise without a copy.
            matrix = system_matrix(system.kernel, lane.weights, lane.deflated)
            factors = jax.scipy.linalg.lu_factor(matrix.T)
            return jax.scipy.linalg.lu_solve(factors, lane.rhs, trans=int(not system.transposed))

        declined = jnp.full(states, jnp.nan, lane.rhs.dtype)
        return when(lane.wanted & (price <= lane.allowance), solve, declined)

    together = min(lanes, profile().scratch_entries // states**2)
    by_lane = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), request)
    while lanes % max(together, 1):  # a remainder would compile the factorisation twice
        together -= 1
    x = lax.map(one, by_lane, batch_size=together if together > 1 else None)
    return x.T, jnp.full_like(request.allowance, price)


def on_host(kernel: Kernel, transposed: bool, request: Request) -> tuple[Array, Array]:
    """Ask the host for a sparse factorisation.

    `jax.enable_x64` holds for one thread only, and on the callback's JAX would round floats to
    float32. So they travel as their bits, which takes a copy. A large table is spared that copy if
    every thread would keep it as it is.
    """
    dtype = request.rhs.dtype
    with ThreadPoolExecutor(1) as other_thread:
        safe = other_thread.submit(jax.dtypes.canonicalize_dtype, dtype).result() == dtype
    spared = safe and nbytes(kernel) > profile().block_bytes

    def as_bits(x: Array) -> Array:
        return lax.bitcast_convert_type(x, np.uint32) if x.dtype == np.float64 and not spared else x

    def from_bits(x: Array) -> np.ndarray:
        return np.asarray(x).view(np.float64)[..., 0] if x.dtype == np.uint32 else np.asarray(x)

    def call(*arguments: object) -> list[np.ndarray]:
        kernel, request = jax.tree.map(from_bits, arguments)
        answers = sparse_lu.solve(kernel, request, transposed)
        return [x[..., None].view(np.uint32) if in_bits else x for x in answers]

    kernel, sent = jax.tree.map(as_bits, (kernel, request))
    in_bits, shapes = sent.rhs.dtype != dtype, [sent.rhs, sent.allowance]
    answers = jax.pure_callback(call, shapes, kernel, sent, vmap_method="sequential")
    x, price = (lax.bitcast_convert_type(x, dtype) for x in answers)
    return x, price
