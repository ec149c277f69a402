"""This module climbs from many points at once, by Newton's method in a trust region."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import total
from softdp._core.loops import loop, select
from softdp._projection.points import log_det
from softdp._projection.scan import Starts
from softdp._projection.target import Target

LEAST_GAIN = 1e-4  # nats; a step that gains less is within a hundredth of a width of the peak
MOST_STEPS = 60  # enough to halve or double a length across the range of a float's digits


class Peaks(NamedTuple):
    """Points on their way uphill, one per entry of the last axis."""

    z: Array  # [D, N]
    height: Array  # −inf where it is not a number
    factor: Array  # [D, D, N]: the lower Cholesky factor of the inverse curvature

    def log_mass(self) -> Array:
        mass = self.height + log_det(jnp.moveaxis(self.factor, -1, 0))
        return jnp.where(jnp.isnan(mass), -jnp.inf, mass)


def climb_wanted(target: Target, starts: Starts, batch: int) -> Peaks:
    """Climb from the starts that are wanted, `batch` at a time, so that the others cost nothing."""
    size = -(-len(starts.wanted) // batch) * batch
    rank = jnp.cumsum(starts.wanted, dtype=np.int32)

    def body(state: tuple[jax.Array, Peaks]) -> tuple[jax.Array, Peaks]:
        done, found = state
        turns = done + np.arange(batch, dtype=np.int32)
        index = jnp.minimum((rank <= turns[:, None]).sum(1), len(rank) - 1)
        peaks = _climb(target, Starts(starts.z[:, index], starts.reach[:, index], turns < rank[-1]))
        return done + batch, jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, done, -1), found, peaks
        )

    dim, dtype = len(starts.z), starts.z.dtype
    nothing = Peaks(
        jnp.zeros((dim, size), dtype),
        jnp.full(size, -jnp.inf, dtype),
        jnp.zeros((dim, dim, size), dtype),
    )
    return loop(lambda state: state[0] < rank[-1], body, (jnp.int32(0), nothing))[1]


def _newton(slope: Array, curvature: Array, reach: Array) -> tuple[Array, Array, Array]:
    """A step of at most `reach` along each conjugate direction, for `[D]` and `[D, D]` input.

    Also gives the factor of the inverse curvature, and whether this is the plain Newton step.
    """
    dim, info = len(slope), jnp.finfo(slope.dtype)
    axes = jnp.eye(dim, dtype=slope.dtype)  # rows, made conjugate from last to first
    bent, step, plain, columns = curvature, jnp.zeros_like(slope), jnp.asarray(True), []
    for j in reversed(range(dim)):
        axis, pivot = axes[j], bent[j, j]
        rise = total(axis * slope, 0)
        size = jnp.maximum(jnp.abs(pivot), info.eps * jnp.abs(curvature[j, j]))
        damped = jnp.maximum(jnp.maximum(size, jnp.abs(rise) / reach[j]), info.tiny**0.5)
        step, plain = step + axis * (rise / damped), plain & (damped == pivot)
        columns.append(axis * lax.rsqrt(damped))
        share = jnp.where((np.arange(dim) < j) & (pivot > 0), bent[j] / damped, 0)
        axes, bent = axes - share[:, None] * axis, bent - share[:, None] * bent[j]
    return step, jnp.stack(columns[::-1], 1), plain


def _climb(target: Target, starts: Starts) -> Peaks:
    """The peak above each start; its height is −inf where the start is not wanted."""
    z, radius, wanted = starts

    def probe(z: Array) -> tuple[Array, Array, Array]:
        def slope(z: Array) -> tuple[Array, tuple[Array, Array]]:
            height, gradient = jax.value_and_grad(target.at)(z)
            return gradient, (height, gradient)

        hessian, (height, gradient) = jax.jacfwd(slope, has_aux=True)(z)
        gradient, hessian = (jnp.where(jnp.isfinite(x), x, 0) for x in (gradient, hessian))
        return height, gradient, -hessian

    def body(state: tuple) -> tuple:
        count, active, peaks, local, step, reach = state
        trial = peaks.z + step
        height, *derivatives = jax.vmap(probe, -1, -1)(trial)
        noise = target.noise(height)
        better = active & ((height >= peaks.height - noise) | (count == 0)) & (height > -jnp.inf)
        z, level, local = select(
            better, (trial, height, derivatives), (peaks.z, peaks.height, local)
        )
        length = (jnp.abs(step) / radius).max(0)
        reach = jnp.where(better, jnp.maximum(reach, 4 * length), jnp.minimum(reach, length) / 4)
        step, factor, plain = jax.vmap(_newton, -1, -1)(local[0], local[1], reach * radius)
        gain = total(step * local[0], 0)
        arrived = (gain < LEAST_GAIN) & (plain | ~better) | (gain == 0) | (z + step == z).all(0)
        peaks = select(active, Peaks(z, level, factor), peaks)
        active &= ~arrived & jnp.isfinite(level) & (count < MOST_STEPS)
        return count + 1, active, peaks, local, step, reach

    ones, square = jnp.ones_like(z[0]), jnp.zeros((len(z), *z.shape), z.dtype)
    peaks = Peaks(z, -jnp.inf * ones, square)
    state = (0, wanted, peaks, [0 * z, square], 0 * z, ones)
    return loop(lambda state: state[1], body, state)[2]
