"""This module estimates a fit's objective, and log Z, on fresh points."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import materialised, total
from softdp._core.loops import loop, select
from softdp._projection import points
from softdp._projection.distributions import Distribution, Normals
from softdp._projection.points import inverse, log_det, times
from softdp._projection.target import Target

AIM = 0.0015  # half the promised standard error, since this one is itself an estimate
FEWEST = 12  # batches
# The most batches. A noisy objective fails the fit, while a noisy log Z is only left out.
MOST_FOR_OBJECTIVE, MOST_FOR_INTEGRAL = 8192, 256


def _average(
    batch: Callable[[Array], Array], key: Array, wanted: Array, most: int, relative: bool
) -> tuple[Array, Array]:
    """The mean of independent batches, drawn until it is accurate, and its standard error."""

    def error(state: tuple) -> Array:
        _, _, size, mean, squares = state
        return jnp.sqrt(squares / (size * (size - 1))) / (mean if relative else 1)

    def body(old: tuple) -> tuple:
        index, active, size, mean, squares = old
        change = batch(jax.random.fold_in(key, index)) - mean
        new = size + 1, mean + change / (size + 1), squares + change**2 * size / (size + 1)
        state = index + 1, active, *select(active, new, old[2:])
        active &= ((index + 1 < FEWEST) | (error(state) > AIM)) & (index + 1 < most)
        return index + 1, active, *state[2:]

    zero = jnp.zeros((), jax.eval_shape(batch, key).dtype)
    state = loop(lambda state: state[1], body, (0, wanted, zero, zero, zero))
    return jnp.where(wanted, state[3], jnp.nan), error(state)


def objective(fit: Distribution, target: Target, key: Array, wanted: Array) -> tuple[Array, Array]:
    """E[log target − log π], and its standard error."""
    dim, size = fit.standard().shape

    def batch(key: Array) -> Array:
        unit = points.shifted(key, dim, 2 * size, target.alpha.dtype)
        return fit.objective(target, fit.standard(unit))

    return _average(batch, key, wanted, MOST_FOR_OBJECTIVE, relative=False)


def log_integral(
    guide: Normals, target: Target, guess: Array, key: Array, wanted: Array
) -> tuple[Array, Array]:
    """log ∫ target by importance sampling, and its standard error.

    The proposal is `guide` with Student's t₂ on each axis, whose tails keep the weights bounded.
    """
    dim = guide.means.shape[1]
    white, edges = inverse(guide.factors), jnp.cumsum(guide.weights)[:-1, None]
    peaks = jnp.exp(guide.log_weights - log_det(guide.factors) + log_det(guide.factors[0]))

    def batch(key: Array) -> Array:
        unit = points.shifted(key, dim + 1, 2 * points.rule_size(dim), guess.dtype)
        chosen, p = total((unit[0] > edges).astype(jnp.int32), 0), unit[1:]
        t = (2 * p - 1) * jax.lax.rsqrt(2 * p * (1 - p))
        z = materialised(
            guide.means[chosen] + times(guide.factors[chosen], t.T[..., None])[..., 0]
        ).T
        each = times(white, z - guide.means[..., None])
        roots = jax.lax.rsqrt(2 + each * each)
        density = total(peaks[:, None] * (roots * roots * roots).prod(1), 0)
        ratio = jnp.exp(target.over(z) - guess + log_det(guide.factors[0])) / density
        return jnp.where(jnp.isnan(ratio), 0, ratio).mean()  # far out, Q itself may overflow

    mean, error = _average(batch, key, wanted, MOST_FOR_INTEGRAL, relative=True)
    return guess + jnp.log(mean), error
