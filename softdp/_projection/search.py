"""The search finds the modes, because a fit by reverse KL stays on those that it starts at."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import total
from softdp._core.loops import loop, select
from softdp._projection import points
from softdp._projection.climb import MOST_STEPS, Peaks, climb_wanted
from softdp._projection.distributions import Normals
from softdp._projection.points import inverse, log_det, times
from softdp._projection.scan import Starts, rays, scan
from softdp._projection.target import Target

SPARE = 4  # climbs that the scan may ask for in the first batch; one mode rarely needs more
SLOPE = 6  # the second scan spans this many standard deviations on each side of the best peak
FAR = 1e3  # the rays end at this multiple of the search range
# Without a scan, each further start is the best of this many candidates. Their gradients cost
# about as much as a few climbs.
CANDIDATES = 256
# Candidates spread from just outside the best peak to the search range, or this many of its widths.
NEAREST, FARTHEST = 1.5, 5
EDGE = 9.0  # a free coordinate this large is on the bound, in either precision
CORE_SHARE = 0.75  # of the starts fill the search range; the rest try other scales
CLEAR_DROP = 30  # roundings; a peak's width is measured where it has fallen by about this much
# One width out, a Gaussian has dropped by 0.5. A width is doubled or halved outside this range.
LEAST_DROP, MOST_DROP = 0.1, 2
SAME_PEAK = 3  # the squared distance, in widths, within which two climbs have met
# Curvature only estimates a mode's mass, so modes are kept down to this many nats below the
# heaviest, although one that is `NEGLIGIBLE` nats below holds under a thousandth of its mass.
LIGHTEST, NEGLIGIBLE = 12, 7
NEAR_TAIL, FAR_TAIL = 1e3, 1e5  # a tail's slope is taken between these multiples of the extent
TAIL_MARGIN = 1.001  # so that a tail exactly at the limit counts as too slow despite rounding
RUNAWAY = 0.35  # a size beyond this power of the largest float would overflow when cubed


class Survey(NamedTuple):
    modes: Normals  # heaviest first; spare places repeat the first with no weight
    target: Target  # levelled at the heaviest mode
    undefined: Array  # Q is NaN in the search range, or finite nowhere
    unbounded: Array  # exp(Q/α) has no finite integral
    complete: Array  # `modes` had room for all that matter


def survey(
    target: Target, key: Array, centre: Array, radius: Array, starts: int, lattice: int, room: int
) -> Survey:
    """Climb in two waves: one over the range around `centre`, then one around the best peak so far.

    Each has half of `starts`, spread evenly, and the starts from a scan with `lattice` points per
    axis. If that is 0, the second wave adds starts on steep slopes instead.
    """
    dim, dtype, size = len(centre), centre.dtype, -(-starts // 2)
    if lattice:
        key = jax.random.key(0)  # with a scan, nothing is left to the caller's luck
    core = np.arange(size) < CORE_SHARE * size
    ladder = np.linspace(0, 1, size - core.sum())
    # The others span 10⁻³ to 10³ ranges in the first wave, and 5 to 160 widths in the second.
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
        queue = Starts(z, jnp.broadcast_to(radius[:, None], z.shape), jnp.ones(size, bool))
        if lattice:
            whole = radius if target.bounds is None else EDGE
            half = jnp.where(first, whole, SLOPE * jnp.linalg.norm(factor, axis=1))
            scanned, is_nan = scan(target, middle - half, middle + half, lattice)
            far = FAR * jnp.maximum(half, radius) if target.bounds is None else 2 * EDGE
            beyond = rays(target, middle, half, far * jnp.ones_like(half))
            queue = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), queue, scanned, beyond)
        else:
            is_nan = (jnp.isnan(target.over(z)) & core).any()
            steep = _steep(target, jax.random.fold_in(key, 1), middle, factor, radius, size, ~first)
            queue = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), queue, steep)
        peaks = climb_wanted(target, queue, size + SPARE if lattice else size)
        best = jnp.argmax(peaks.log_mass())
        middle, factor = peaks.z[:, best], peaks.factor[..., best]
        if lattice:
            factor = _calibrated(
                target, middle, jnp.where(first, peaks.height[best], jnp.nan), factor
            )
        return (middle, factor, first & False), (peaks, first & is_nan)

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


def _steep(
    target: Target, key: Array, peak: Array, factor: Array, radius: Array, size: int, wanted: Array
) -> Starts:
    """Starts at all distances from a peak, where the slope is steep for the depth below it.

    A narrow mode has a small basin, which few starts would hit. On a Gaussian, the squared slope
    over the depth is the curvature, so that ratio shows which candidates belong to a narrower one.
    """
    top, width = target.at(peak), jnp.linalg.norm(factor, axis=1, keepdims=True)
    near, far = NEAREST * width, jnp.maximum(FARTHEST * width, radius[:, None] / 2)
    spread = near * (far / near) ** np.linspace(0, 1, size, dtype=peak.dtype)[None]

    def body(state: tuple) -> tuple:
        count, best = state
        noise = jax.random.normal(jax.random.fold_in(key, count), spread.shape, peak.dtype)
        z = peak[:, None] + spread * noise
        height, slope = jax.vmap(jax.value_and_grad(target.at), 1, -1)(z)
        sharpness = total(times(factor.T, slope) ** 2, 0) / jnp.maximum(top - height, LEAST_DROP)
        return count + 1, select(sharpness > best[0], (sharpness, z), best)

    state = 0, (jnp.full(size, -jnp.inf, peak.dtype), spread)
    sharpness, z = lax.while_loop(lambda s: wanted & (s[0] < CANDIDATES), body, state)[1]
    return Starts(z, spread, sharpness > -jnp.inf)


def _calibrated(target: Target, z: Array, height: Array, factor: Array) -> Array:
    """Rescale each axis to the peak's real width. At a kink or a flat top, curvature misleads."""
    reach = jnp.sqrt(jnp.maximum(1, CLEAR_DROP * target.noise(height)))

    def body(state: tuple) -> tuple:
        count, active, factor = state
        sides = target.over(z[:, None] + reach * jnp.concatenate([factor, -factor], 1))
        drop = (height - sides.reshape(2, -1).mean(0)) / reach**2
        change = jnp.where(
            jnp.abs(drop) < LEAST_DROP, 2, jnp.where(jnp.abs(drop) < MOST_DROP, 1, 0.5)
        )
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
        same = (total(white * white, 0) < SAME_PEAK) & (
            peaks.height < height + 1 + target.noise(height)
        )
        left = jnp.where(same | (jnp.arange(len(left)) == best), -jnp.inf, left)
        new = height + log_det(factor), z, factor
        place = active & (np.arange(room) == count)
        found = select(place, tuple(x[..., None] for x in new), found)
        active &= (left.max() > found[0].max() - LIGHTEST) & (count + 1 < room)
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
    return modes, left.max() < mass[0] - NEGLIGIBLE


def _heavy_tailed(target: Target, top: Array, factor: Array, radius: Array) -> Array:
    """Whether, far out on some ray, the density falls too slowly to have an integral."""
    dim = len(top)
    extent = jnp.abs(top) + jnp.abs(factor).sum(1) + radius
    own = factor * (extent[:, None] / jnp.abs(factor)).min(0)
    oblique = extent[:, None] * points.rule(dim, 8 * dim, True).astype(top.dtype)
    rays = jnp.concatenate([jnp.diag(extent), -jnp.diag(extent), own, -own, oblique], 1)
    near, far = target.over(top[:, None] + jnp.stack([NEAR_TAIL * rays, FAR_TAIL * rays]))
    # A ridge must fall faster than 1/r, and an open cone faster than 1/r^D.
    power = np.where(np.arange(rays.shape[1]) < 4 * dim, 1, dim).astype(top.dtype)
    slow = (far - near > -TAIL_MARGIN * math.log(FAR_TAIL / NEAR_TAIL) * power) | (far == jnp.inf)
    return slow.any() | ran_away(extent)


def ran_away(extent: Array) -> Array:
    """Whether these sizes are on their way to overflow."""
    return ~(jnp.abs(extent) < float(jnp.finfo(extent.dtype).max) ** RUNAWAY).all()
