"""`project` checks its arguments here, runs the search and the fit, and reports any failure."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array, concrete, float_type, lenient, widen
from softdp._core.checks import Checks, count
from softdp._core.derivatives import spoil
from softdp._core.records import record
from softdp._core.status import ConvergenceError, Status
from softdp._projection import estimate
from softdp._projection.derivative import frozen, no_derivative
from softdp._projection.distributions import Distribution, Normals
from softdp._projection.families import Family, joined, with_cover
from softdp._projection.fit import best_fit
from softdp._projection.scan import POINTS
from softdp._projection.search import ran_away, survey
from softdp._projection.target import Bounds, Target

STANDARD_ERROR = 0.003  # of the objective, in units of α
LOG_Z_ERROR = 0.01  # a log Z with a larger standard error is not reported
MOST_BLUR = 0.3  # the rounding of an action, in standard deviations


@record
class Projection:
    """The result of `softdp.project`.

    Attributes:
        distribution: The fitted policy, with `sample(key, shape)` and `log_prob(u)`.
        objective: E[Q − α log π], which equals α (`log_z` − `kl`).
        standard_error: The standard error of `objective`, at most 0.003α if the fit converged.
        log_z: The logarithm of Z = ∫ exp(Q/α) du, over the modes that the search found. It is NaN
            if it could not be estimated to a standard error of 0.01.
        kl: KL(π ‖ exp(Q/α)/Z), which is NaN where `log_z` is.
        iterations: The number of gradients of the objective that the fit took.
        status: A `softdp.Status` code.
    """

    distribution: Distribution
    objective: Array
    standard_error: Array
    log_z: Array
    kl: Array
    iterations: Array
    status: Array

    @property
    def converged(self) -> Array:
        """Whether the fit settled."""
        return self.status == np.int32(Status.CONVERGED)

    settled = converged


@lenient
def project(
    q_fn: Callable[[Array], Array],
    alpha: ArrayLike,
    family: Family,
    *,
    key: Array,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    search: tuple[ArrayLike, ArrayLike] = (-10.0, 10.0),
    starts: int | None = None,
    scan: int | None = None,
    max_iter: int = 1000,
    strict: bool = True,
) -> Projection:
    """Fit a family of distributions to the soft policy exp(Q/α)/Z over a continuous action.

    The fit minimises KL(π ‖ exp(Q/α)/Z), which is to maximise E[Q − α log π]. It works under
    `jit` and `vmap`, and is not differentiable. As with `jit`, each new `q_fn` compiles anew, but
    new arguments of a `jax.tree_util.Partial` do not.

    Args:
        q_fn: A pure function from an action `[D]` to a scalar. It must be continuous, and
            differentiable almost everywhere.
        alpha: A scalar temperature > 0.
        family: `Gaussian(D)`, `Uniform(D)` or `GaussianMixture(D, components)`.
        key: A JAX random key for the estimates. In three or more dimensions, it also places the
            starts of the search for modes.
        bounds: A box `(low, high)` of scalars or `[D]` arrays, which holds the integral and the
            samples.
        search: The box `(low, high)` in which to look for modes if there are no bounds. A lone
            mode is found wherever it is.
        starts: The number of evenly spread points that the search climbs from. The default is
            `family.starts`.
        scan: The points per axis of the scans that pick further starts, in one or two dimensions.
            The defaults are 2,048 and 80.
        max_iter: The most gradients of the objective in the fit from one mode.
        strict: If False, return the last iterate of a fit that did not settle.

    Returns:
        A `~softdp._projection.projection.Projection`, with the fitted `distribution`, its
        `objective`, its `kl` from the soft policy, and a `status`.

    Raises:
        ValueError: If the input is bad, or Q gives NaN. Under `jit`, the status is `INVALID` and
            the numbers are NaN instead.
        ConvergenceError: If the fit runs away or does not settle. Under `jit`, read `status`.

    Example:
        >>> import jax, softdp
        >>> q_fn, key = lambda u: -((u[0] - 3) ** 2), jax.random.key(0)
        >>> policy = softdp.project(q_fn, 0.5, softdp.Gaussian(1), key=key).distribution
        >>> print(policy.mean.round(2), policy.covariance.round(2), policy.sample(key, 5).shape)
        [3.] [[0.25]] (5, 1)
    """
    if not isinstance(family, Family):
        raise TypeError(
            f"family must be a Gaussian, Uniform or GaussianMixture instance, got {family!r}"
        )
    if not isinstance(q_fn, Partial):
        q_fn = Partial(q_fn if isinstance(q_fn, Hashable) else functools.partial(q_fn))
    dtype, checks = float_type(), Checks()
    alpha = positive_alpha(checks, alpha, dtype)
    if alpha.ndim:
        raise ValueError(f"alpha must be a scalar, got shape {alpha.shape}; use jax.vmap for many")
    box = None if bounds is None else _box(checks, "bounds", bounds, family.dim, dtype)
    region = _box(checks, "search", search, family.dim, dtype)
    starts = family.starts if starts is None else count("starts", starts, 2)
    if scan is not None and family.dim not in POINTS:
        raise ValueError(
            f"scan needs one or two dimensions, got {family.dim}; raise starts instead"
        )
    scan = POINTS.get(family.dim, 0) if scan is None else count("scan", scan)
    target = Target(q_fn, alpha, box, np.zeros((), dtype))
    sizes = starts, scan, count("max_iter", max_iter)
    result = _project(*frozen((target, region)), key, checks.valid, family, *sizes)

    status = concrete(result.status)
    if status is None:
        return no_derivative(_masked(result, bool(strict)), target, _NO_DERIVATIVE)
    if status == Status.INVALID:
        raise ValueError(
            "q_fn or its gradient gives NaN, or q_fn is -inf where the policy has mass. "
            "If Q is defined only on a box, pass it as bounds."
        )
    if status and strict:
        raise ConvergenceError(_CAUSES[Status(int(status))], result)
    return no_derivative(result, target, _NO_DERIVATIVE)


_NO_DERIVATIVE = (
    "project is not differentiable, in alpha, in bounds or in anything that q_fn depends on. "
    "Apply jax.lax.stop_gradient to its result to treat that as a constant"
)
_CAUSES = {
    Status.DIVERGED: "the fit diverges: exp(Q/alpha) has no finite integral. Q must fall away in "
    "every direction, or the actions need bounds",
    Status.MAX_ITER: "the fit did not settle, or its objective is too noisy. Check that "
    "Q is continuous; raise max_iter, or pass strict=False to get the last iterate",
    Status.PRECISION_LIMIT: "the policy is narrower than this precision resolves at its position. "
    "Centre the actions, raise alpha, or use float64",
}


def positive_alpha(checks: Checks, alpha: ArrayLike, dtype: np.dtype) -> AnyArray:
    """Temperatures at which a policy has a density."""
    info = np.finfo(dtype)
    alpha = widen(as_array("alpha", alpha), dtype)
    return checks.within(
        "alpha", alpha, float(info.tiny), float(info.max), "finite and > 0", 0
    ).astype(dtype)


def _box(
    checks: Checks, name: str, box: tuple[ArrayLike, ArrayLike], dim: int, dtype: np.dtype
) -> Bounds:
    sides = [as_array(name, side) for side in box] if np.iterable(box) else []
    if len(sides) != 2 or any(side.shape not in ((), (1,), (dim,)) for side in sides):
        raise ValueError(f"{name} must be (low, high), each a scalar or of shape [{dim}]")
    low, high = (
        checks.finite(name, side + np.zeros(dim, dtype), dtype, 1).astype(dtype) for side in sides
    )
    checks.refuse(name, ~(low < high), high - low, "is empty: high - low is {}", 1)
    return Bounds(low, high)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _project(
    target: Target,
    region: Bounds,
    key: Array,
    valid: Array,
    family: Family,
    starts: int,
    scan: int,
    max_iter: int,
) -> Projection:
    out = jax.eval_shape(target.q_fn, region.low)
    if getattr(out, "size", None) != 1:
        raise ValueError(f"q_fn must map an action of shape [{family.dim}] to a scalar, got {out}")
    keys = jax.random.split(key, 3)
    centre, radius = (region.low + region.high) / 2, (region.high - region.low) / 2
    if target.bounds is not None:
        centre, radius = jnp.zeros_like(centre), jnp.ones_like(radius)
    modes, target, undefined, unbounded, complete = survey(
        target, keys[0], centre, radius, starts, scan, family.room
    )
    valid &= ~undefined
    policy, steps, settled, *_ = best_fit(
        *family.options(modes, target), target, valid & ~unbounded, max_iter
    )

    position, shape = policy.blur()
    unbounded |= (shape > MOST_BLUR) | ran_away(jnp.sqrt(jnp.diagonal(policy.covariance)))
    objective, error = estimate.objective(policy, target, keys[1], valid & ~unbounded)
    guide = with_cover(modes)
    if isinstance(policy, Normals):
        guide = joined(guide, policy, 0.5)
    log_z, z_error = estimate.log_integral(
        guide, target, objective, keys[2], complete & jnp.isfinite(objective)
    )
    kl = jnp.where(z_error <= LOG_Z_ERROR, jnp.maximum(log_z - objective, 0), jnp.nan)

    verdicts = {
        Status.INVALID: ~valid | ~unbounded & ~jnp.isfinite(objective),
        Status.DIVERGED: unbounded,
        Status.PRECISION_LIMIT: position > MOST_BLUR,
        Status.MAX_ITER: ~settled | ~(error <= STANDARD_ERROR + target.noise()),
    }
    status = jnp.select(list(verdicts.values()), list(map(np.int32, verdicts)), np.int32(0))
    value = objective * target.alpha + target.level
    return Projection(
        policy, value, error * target.alpha, value / target.alpha + kl, kl, steps, status
    )


@functools.partial(jax.jit, static_argnums=1)
def _masked(result: Projection, strict: bool) -> Projection:
    failed = result.status == np.int32(Status.INVALID)
    if strict:
        failed = ~result.converged & (result.status != np.int32(Status.PRECISION_LIMIT))
    return jax.tree.map(
        lambda x: spoil(x, failed) if jnp.issubdtype(x.dtype, jnp.floating) else x, result
    )
