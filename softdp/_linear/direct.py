"""A large system is factorised on the device if it is dense, or on a CPU's host if it is sparse."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.profile import profile
from softdp._core.loops import when
from softdp._linear.system import Request, System
from softdp._transitions.base import Kernel

Direct = Callable[[Request], tuple[Array, Array]]  # gives x, NaN if declined, and the price


def _dense_price(kernel: Kernel, states: int) -> float:
    costs = profile().costs
    return states**2 * (costs.lu_entry + costs.lu_operation * states) + kernel.matrix_cost(states)


def _suits_the_host(kernel: Kernel, states: int) -> bool:
    return kernel.entries is not None and states >= profile().host_from


def first_price(kernel: Kernel, states: int) -> Array | float:
    """A guess at the cost of a factorisation, in the units of `Kernel.cost`.

    It is never above that of a planar graph. If it is too low, the host will say so.
    """
    if (host := profile().host) is None or not _suits_the_host(kernel, states):
        return _dense_price(kernel, states)
    band = jnp.minimum(2 * kernel.bandwidth(), math.sqrt(states))
    fixed = host.guessed_call + host.guessed_passes * kernel.cost(1)
    return fixed + states * (host.guessed_state + host.guessed_band * band)


def direct_solver(system: System, states: int) -> Direct | None:
    """The direct solver that suits this format and size, if any."""
    price = _dense_price(system.kernel, states)
    dense = functools.partial(_dense, system, price) if price < math.inf else None
    if not (profile().host and system.solvers.callbacks and _suits_the_host(system.kernel, states)):
        return dense

    def decline(request: Request) -> tuple[Array, Array]:
        return jnp.full_like(request.rhs, jnp.nan), jnp.full_like(request.allowance, jnp.inf)

    # A program that is traced on a CPU may still be exported for another device.
    sparse = functools.partial(_sparse, system)
    return lambda request: lax.platform_dependent(request, cpu=sparse, default=dense or decline)


def _dense(system: System, price: float, request: Request) -> tuple[Array, Array]:
    states, lanes = request.rhs.shape

    def one(lane: Request) -> Array:
        def solve(_: Array) -> Array:
            # LAPACK stores columns, so it is the transpose that it can factorise without a copy.
            factors = jax.scipy.linalg.lu_factor(system.matrix(lane.weights, lane.deflated).T)
            return jax.scipy.linalg.lu_solve(factors, lane.rhs, trans=int(not system.transposed))

        declined = jnp.full(states, jnp.nan, lane.rhs.dtype)
        return when(lane.wanted & (price <= lane.allowance), solve, declined)

    together = min(lanes, profile().scratch_entries // states**2)
    by_lane = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), request)
    while lanes % max(together, 1):  # a remainder would compile the factorisation twice
        together -= 1
    x = lax.map(one, by_lane, batch_size=together if together > 1 else None)
    return x.T, jnp.full_like(request.allowance, price)


def _sparse(system: System, request: Request) -> tuple[Array, Array]:
    """Ask the host. Floats travel as their bits.

    `jax.enable_x64` holds for one thread only, and on another, JAX would round them to float32.
    """
    from softdp._linear import sparse_lu  # SciPy's sparse solvers take long to import

    dtype, transposed = request.rhs.dtype, system.transposed

    def as_bits(x: Array) -> Array:
        return lax.bitcast_convert_type(x, np.uint16) if x.dtype == dtype else x

    def on_host(*arguments: object) -> list[np.ndarray]:
        kernel, request = jax.tree.map(
            lambda x: np.asarray(x).view(dtype)[..., 0] if x.dtype == np.uint16 else np.asarray(x),
            arguments,
        )
        return [x[..., None].view(np.uint16) for x in sparse_lu.solve(kernel, request, transposed)]

    kernel, bits = jax.tree.map(as_bits, (system.kernel, request))
    shapes = [bits.rhs, bits.allowance]
    x, price = jax.pure_callback(on_host, shapes, kernel, bits, vmap_method="sequential")
    return lax.bitcast_convert_type(x, dtype), lax.bitcast_convert_type(price, dtype)
