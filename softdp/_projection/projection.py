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
    """The result of `project`.

    Attributes:
        distribution: the policy, with `sample(key, shape)` and `log_prob(u)`.
        objective: E[Q − α log π], which is α (`log_z` − `kl`).
        standard_error: of `objective`; at most 0.003 α in a fit that settled.
        log_z: log ∫ exp(Q/α) du, over the modes that the search found. NaN where it could not
            be estimated to a standard error of 0.01.
        kl: KL(π ‖ exp(Q/α)/Z); NaN where `log_z` is.
        iterations: the gradients of the objective that the fit took.
        status: a `Status`.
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
    """The member of a family nearest to exp(Q/α)/Z in KL(π ‖ ·): argmax E[Q − α log π].

    Works under `jit` and `vmap`. It is not differentiable, and a derivative raises a `TypeError`.
    As with `jit`, `q_fn` must be pure, and a new function compiles anew. The arguments of a
    `jax.tree_util.Partial` do not.

    Args:
        q_fn: from an action `[D]` to a scalar; continuous, and differentiable almost everywhere.
        alpha: a scalar temperature > 0.
        family: `Gaussian(D)`, `Uniform(D)` or `GaussianMixture(D, components)`.
        key: for the estimates. In three or more dimensions, it also places the starts.
        bounds: `(low, high)`, scalars or `[D]`. The integral and the samples stay in this box.
        search: `(low, high)`, where to look for modes if there are no bounds. A lone mode is
            found wherever it is.
        starts: how many evenly spread points the search climbs from.
        scan: in one or two dimensions, the points per axis of the scans that pick further starts.
            By default 2,048 and 80. A mode that no point hits may be missed.
        max_iter: the most gradients of the objective in the fit from one mode.
        strict: if False, return the last iterate of a fit that did not settle.

    Raises:
        ValueError: for bad input, or a Q that gives NaN. If that is traced, the status is
            `INVALID` and the numbers are NaN instead.
        ConvergenceError: if the fit runs away or does not settle. If that is traced, see `status`.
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
