"""Iterative solvers for (I − G)x = b, lane by lane, that stop at a budget.

Both rest on `precondition(v)`, which gives a few sweeps z = v + Gv + G²v + … and (I − G)z.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, reducible
from softdp._loops import loop

Preconditioner = Callable[[Array], tuple[Array, Array]]


class Progress(NamedTuple):
    x: Array  # [S, L]
    size: Array  # [L]: max|b − (I − G)x|
    rounds: Array  # [L]: calls of the preconditioner


def norm(v: Array) -> Array:
    return reducible(jnp.abs(v)).max(0)


def sweep(
    precondition: Preconditioner, b: Array, goal: Array, wanted: Array, patience: Array, fast: Array
) -> tuple[Progress, Array]:
    """Plain sweeps, from max|b| = 1. Also gives the residual.

    They go on past `patience` rounds only while each round shrinks the residual by `fast`.
    """

    def body(state: tuple) -> tuple:
        (x, size, rounds), residual, active = state
        step, image = precondition(jnp.where(active, residual, 0))
        residual = residual - image
        new, rounds = norm(residual), rounds + active
        active &= (new > goal) & ((rounds < patience) | (new < fast * size))
        return Progress(x + step, new, rounds), residual, active

    start = Progress(jnp.zeros_like(b), jnp.ones_like(b[0]), jnp.zeros_like(goal))
    return loop(lambda state: state[2], body, (start, b, wanted))[:2]


def bicgstab(
    precondition: Preconditioner,
    start: Progress,
    residual: Array,
    goal: Array,
    wanted: Array,
    limit: Array,
) -> Progress:
    """Continue with BiCGSTAB until `limit` rounds. Its path is erratic, so keep the best point."""
    # The usual shadow vector, the first residual, breaks down on a cycle. Use a hash instead.
    index = jnp.arange(1, len(residual) + 1, dtype=np.uint32) * np.uint32(2654435761)
    hashed = (index ^ (index >> 15)) * np.uint32(2246822519)
    shadow = (hashed.astype(residual.dtype) / 2.0**32 - 0.5)[:, None]

    def dot(a: Array, b: Array) -> Array:
        return reducible(a * b).sum(0)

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

        size, rounds = norm(r), best.rounds + 2 * active
        better = active & (size < best.size)
        best = Progress(jnp.where(better, x, best.x), jnp.where(better, size, best.size), rounds)
        # Past a peak this high, the updated residual no longer says anything about the true one.
        sane = size * jnp.finfo(r.dtype).eps ** 0.75 < start.size
        active &= (size > goal) & sane & (rounds < limit)
        return best, x, r, direction - omega * v, pivot * omega, active

    state = (start, start.x, residual, jnp.zeros_like(residual), jnp.zeros_like(start.size), wanted)
    return loop(lambda state: state[-1], body, state)[0]
