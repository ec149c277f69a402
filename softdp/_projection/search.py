"""Finding the modes. Reverse KL stays on the modes that it starts at, so the start decides."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, total
from softdp._loops import loop, select
from softdp._projection import points
from softdp._projection.distributions import Normals
from softdp._projection.points import inverse, log_det, times
from softdp._projection.target import Target

MOST_STEPS = 60


class Peaks(NamedTuple):
    """Points on their way uphill, one per entry of the last axis."""

    z: Array  # [D, N]
    height: Array  # −inf where it is not a number
    factor: Array  # [D, D, N]: the lower Cholesky factor of the inverse curvature

    def log_mass(self) -> Array:
        mass = self.height + log_det(jnp.moveaxis(self.factor, -1, 0))
        return jnp.where(jnp.isnan(mass), -jnp.inf, mass)


class Survey(NamedTuple):
    modes: Normals  # heaviest first; spare places repeat the first with no weight
    target: Target  # levelled at the heaviest mode
    undefined: Array  # Q is NaN in the search range, or finite nowhere
    unbounded: Array  # exp(Q/α) has no finite integral
    complete: Array  # `modes` had room for all that matter


def survey(
    target: Target, key: Array, centre: Array, radius: Array, starts: int, room: int
) -> Survey:
    """Climb from `starts` points: half around `centre`, then half around the best peak so far."""
    dim, dtype, size = len(centre), centre.dtype, -(-starts // 2)
    core = np.arange(size) < 0.75 * size  # these fill the range; the rest try other scales
    ladder = np.linspace(0, 1, size - core.sum())
    zoom = np.concatenate([np.ones(core.sum()), 10 ** (6 * ladder - 3)]).astype(dtype)
    widths = np.concatenate([np.ones(core.sum()), 10 ** (1.5 * ladder + 0.7)]).astype(dtype)

    def wave(around: tuple[Array, Array, Array], key: Array) -> tuple[tuple, tuple[Peaks, Array]]:
        middle, factor, first = around
        unit = points.shifted(key, dim, size, dtype)
        even = 2 * unit - 1
        if target.bounds is None:
            wide = middle[:, None] + radius[:, None] * even * zoom
        else:
            wide = points.normal(unit)
        z = jnp.where(first | core, wide, middle[:, None] + times(factor, even * widths))
        peaks, is_nan = _climb(target, z, radius)
        best = jnp.argmax(peaks.log_mass())
        around = peaks.z[:, best], peaks.factor[..., best], first & False
        return around, (peaks, first & (is_nan & core).any())

    around = centre, jnp.diag(radius), jnp.asarray(True)
    peaks, is_nan = lax.scan(wave, around, jax.random.split(key))[1]
    peaks = jax.tree.map(lambda x: jnp.concatenate(list(x), -1), peaks)
    modes, complete = _distinct(target, peaks, room)

    top, unbounded = modes.means[0], (peaks.height == jnp.inf).any()
    if target.bounds is None:
        unbounded |= _heavy_tailed(target, top, modes.factors[0], radius)
    level = target.alpha * target.at_action(
        top if target.bounds is None else target.bounds.squash(top)
    )
    undefined = is_nan.any() | (peaks.height == -jnp.inf).all()
    return Survey(modes, dataclasses.replace(target, level=level), undefined, unbounded, complete)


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


def _climb(target: Target, z: Array, radius: Array) -> tuple[Peaks, Array]:
    """Newton's method in a trust region, from each of `z[D, N]`. Also: where Q starts as NaN."""

    def probe(z: Array) -> tuple[Array, Array, Array]:
        def slope(z: Array) -> tuple[Array, tuple[Array, Array]]:
            height, gradient = jax.value_and_grad(target.at)(z)
            return gradient, (height, gradient)

        hessian, (height, gradient) = jax.jacfwd(slope, has_aux=True)(z)
        gradient, hessian = (jnp.where(jnp.isfinite(x), x, 0) for x in (gradient, hessian))
        return height, gradient, -hessian

    def body(state: tuple) -> tuple:
        count, active, is_nan, peaks, local, step, reach = state
        trial = peaks.z + step
        height, *derivatives = jax.vmap(probe, -1, -1)(trial)
        noise = target.noise(height)
        better = active & ((height >= peaks.height - noise) | (count == 0)) & (height > -jnp.inf)
        z, level, local = select(
            better, (trial, height, derivatives), (peaks.z, peaks.height, local)
        )
        length = (jnp.abs(step) / radius[:, None]).max(0)
        reach = jnp.where(better, jnp.maximum(reach, 4 * length), jnp.minimum(reach, length) / 4)
        step, factor, plain = jax.vmap(_newton, -1, -1)(local[0], local[1], reach * radius[:, None])
        gain = total(step * local[0], 0)
        arrived = (gain < 1e-4) & (plain | ~better) | (gain == 0) | (z + step == z).all(0)
        peaks = select(active, Peaks(z, level, factor), peaks)
        active &= ~arrived & jnp.isfinite(level) & (count < MOST_STEPS)
        return (
            count + 1,
            active,
            is_nan | (count == 0) & jnp.isnan(height),
            peaks,
            local,
            step,
            reach,
        )

    ones, square = jnp.ones_like(z[0]), jnp.zeros((len(z), *z.shape), z.dtype)
    peaks = Peaks(z, -jnp.inf * ones, square)
    state = (0, ones > 0, ones < 0, peaks, [0 * z, square], 0 * z, ones)
    _, _, is_nan, peaks, *_ = loop(lambda state: state[1], body, state)
    return peaks, is_nan


def _calibrated(target: Target, z: Array, height: Array, factor: Array) -> Array:
    """Rescale each axis to the peak's real width. At a kink or a flat top, curvature misleads."""
    reach = jnp.sqrt(jnp.maximum(1, 30 * target.noise(height)))

    def body(state: tuple) -> tuple:
        count, active, factor = state
        sides = target.over(z[:, None] + reach * jnp.concatenate([factor, -factor], 1))
        drop = (height - sides.reshape(2, -1).mean(0)) / reach**2
        change = jnp.where(jnp.abs(drop) < 0.1, 2, jnp.where(jnp.abs(drop) < 2, 1, 0.5))
        active &= (change != 1) & (count < MOST_STEPS)
        return count + 1, active, jnp.where(active, factor * change, factor)

    return loop(lambda state: state[1], body, (0, jnp.isfinite(height + z), factor))[2]


def _distinct(target: Target, peaks: Peaks, room: int) -> tuple[Normals, Array]:
    """The heaviest different peaks, as Gaussians weighted by their mass."""

    def body(state: tuple) -> tuple:
        count, active, left, found = state
        best = jnp.argmax(left)
        z, height = peaks.z[:, best], peaks.height[best]
        factor = _calibrated(target, z, jnp.where(active, height, jnp.nan), peaks.factor[..., best])
        white = times(inverse(factor), peaks.z - z[:, None])
        same = (total(white * white, 0) < 3) & (peaks.height < height + 1 + target.noise(height))
        left = jnp.where(same | (jnp.arange(len(left)) == best), -jnp.inf, left)
        new = height + log_det(factor), z, factor
        place = active & (np.arange(room) == count)
        found = select(place, tuple(x[..., None] for x in new), found)
        active &= (left.max() > found[0].max() - 12) & (count + 1 < room)
        return count + 1, active, left, found

    found = (
        jnp.full(room, -jnp.inf, peaks.z.dtype),
        *(jnp.zeros((*x.shape[:-1], room), x.dtype) for x in (peaks.z, peaks.factor)),
    )
    state = (0, jnp.asarray(True), peaks.log_mass(), found)
    _, _, left, (mass, z, factor) = loop(lambda state: state[1], body, state)
    order = jnp.argsort(-mass)
    mass = mass[order]
    order = jnp.where(mass > -jnp.inf, order, order[0])
    modes = Normals(
        jax.nn.log_softmax(mass), z.T[order], jnp.moveaxis(factor, -1, 0)[order], target.bounds
    )
    return modes, left.max() < mass[0] - 7


def _heavy_tailed(target: Target, top: Array, factor: Array, radius: Array) -> Array:
    """Whether, far out on some ray, the density falls too slowly to have an integral."""
    dim = len(top)
    extent = jnp.abs(top) + jnp.abs(factor).sum(1) + radius
    own = factor * (extent[:, None] / jnp.abs(factor)).min(0)
    oblique = extent[:, None] * points.rule(dim, 8 * dim, True).astype(top.dtype)
    rays = jnp.concatenate([jnp.diag(extent), -jnp.diag(extent), own, -own, oblique], 1)
    near, far = target.over(top[:, None] + jnp.stack([1e3 * rays, 1e5 * rays]))
    # A ridge must fall faster than 1/r, and an open cone faster than 1/r^D.
    power = np.where(np.arange(rays.shape[1]) < 4 * dim, 1, dim).astype(top.dtype)
    slow = (far - near > -1.001 * math.log(100) * power) | (far == jnp.inf)
    return slow.any() | ran_away(extent)


def ran_away(extent: Array) -> Array:
    """Whether these sizes are on their way to overflow."""
    return ~(jnp.abs(extent) < float(jnp.finfo(extent.dtype).max) ** 0.35).all()
