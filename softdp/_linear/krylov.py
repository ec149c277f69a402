"""These iterative solvers work lane by lane, and stop at a budget.

Both rest on the preconditioner, which gives a few sweeps z = v + Gv + G²v + … and (I − G)z. Their
steps are counted in calls of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, max_norm
from softdp._core.loops import loop
from softdp._linear.system import System
from softdp._transitions.base import Linear

type Preconditioner = Callable[[Array], tuple[Array, Array]]

# Past a peak of ε to minus this power, BiCGSTAB's running residual has lost the true one.
PEAK_EXPONENT = 0.75
HASH_FACTORS = np.uint32(2654435761), np.uint32(2246822519)  # large primes that mix all the bits


class Progress(NamedTuple):
    """How far each lane has come."""

    x: Array  # [S, L]
    size: Array  # [L]: max|b − (I − G)x|
    steps: Array  # [L]


def preconditioner(system: System, sweeps: Array | int, damping: float) -> Preconditioner:
    """That many sweeps. Damped ones leave no periodic mode, which BiCGSTAB could not remove."""

    @jax.jit
    def precondition(v: Array) -> tuple[Array, Array]:
        def run(apply: Linear) -> tuple[Array, Array]:
            def sweep(_: Array | int, z: Array) -> Array:
                new = v + apply(z)
                return new if damping == 1 else z + damping * (new - z)

            if isinstance(sweeps, int):
                z = lax.fori_loop(0, sweeps - 1, sweep, damping * v)
                return z, sweep(sweeps, z)

            # The last sweep is in the same loop as the others, so that it compiles once.
            def repeat(last: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                count = jnp.where(last, 1, sweeps - 1).astype(np.int32)
                return state[1], lax.fori_loop(np.int32(0), count, sweep, state[1])

            return lax.fori_loop(0, 2, repeat, (v, damping * v))

        z, following = system.chain.using(run)
        return z, v - system.project(following - z) / damping

    return precondition


def scrambled(states: int, dtype: np.dtype) -> Array:
    """Fixed `[S, 1]` numbers in [−½, ½) that follow no pattern of any model."""
    index = jnp.arange(1, states + 1, dtype=np.uint32) * HASH_FACTORS[0]
    hashed = (index ^ (index >> 15)) * HASH_FACTORS[1]
    return (hashed.astype(dtype) / 2.0**32 - 0.5)[:, None]


def richardson(
    precondition: Preconditioner,
    b: Array,
    goal: Array,
    wanted: Array,
    patience: Array,
    fast: Array | float,
    stride: int = 1,
) -> tuple[Progress, Array]:
    """Plain sweeps, from max|b| = 1. This also gives the residual.

    They go on past `patience` steps only while each step shrinks the residual by `fast`.
    """

    def body(state: tuple) -> tuple:
        (x, size, steps), residual, active = state
        change, image = precondition(jnp.where(active, residual, 0))
        residual = residual - image
        new, steps = max_norm(residual), steps + active
        active &= (new > goal) & ((steps < patience) | (new < fast * size))
        return Progress(x + change, new, steps), residual, active

    start = Progress(jnp.zeros_like(b), jnp.ones_like(b[0]), jnp.zeros_like(goal))
    return loop(lambda state: state[2], body, (start, b, wanted), stride)[:2]


def bicgstab(
    precondition: Preconditioner,
    start: Progress,
    residual: Array,
    goal: Array,
    wanted: Array,
    limit: Array,
    stride: int = 1,
) -> Progress:
    """Continue with BiCGSTAB until `limit` steps. Its path is erratic, so keep the best point."""
    # The usual shadow vector, the first residual, breaks down on a cycle.
    shadow = scrambled(len(residual), residual.dtype)

    def dot(a: Array, b: Array) -> Array:
        return materialised(a * b).sum(0)

    def ratio(a: Array, b: Array) -> Array:
        return jnp.where(b == 0, 0, a / b)

    def body(state: tuple) -> tuple:
        best, x, r, memory, pivot, active = state
        rho = dot(shadow, r)
        direction = r + ratio(rho, pivot) * memory
        z, v = precondition(direction)
        pivot = dot(shadow, v)
        length = ratio(rho, pivot)
        x, r = x + length * z, r - length * v
        z, t = precondition(r)
        omega = ratio(dot(t, r), dot(t, t))
        x, r = x + omega * z, r - omega * t

        size, steps = max_norm(r), best.steps + 2 * active
        better = active & (size < best.size)
        best = Progress(jnp.where(better, x, best.x), jnp.where(better, size, best.size), steps)
        sane = size * jnp.finfo(r.dtype).eps ** PEAK_EXPONENT < start.size
        active &= (size > goal) & sane & (steps < limit)
        return best, x, r, direction - omega * v, pivot * omega, active

    state = (start, start.x, residual, jnp.zeros_like(residual), jnp.zeros_like(start.size), wanted)
    return loop(lambda state: state[-1], body, state, stride)[0]
