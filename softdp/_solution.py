"""Results, and how failure is reported."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp import _soft
from softdp._arrays import Array, concrete, lenient, record
from softdp._checks import first_index, subscript


class Status(enum.IntEnum):
    """Why a lane stopped. Results hold these as an integer array."""

    CONVERGED = 0
    MAX_ITER = 1
    DIVERGED = 2  # there is no finite solution, or it overflows
    PRECISION_LIMIT = 3  # `tol` is below what the precision can certify
    INVALID = 4  # bad input that was traced, so that no error could be raised
    MULTICHAIN = 5  # `solve_average` only: the gain differs between states


class ConvergenceError(RuntimeError):
    """Some lane failed. `solution` holds the last iterate of every lane, with status and bound."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


@record
class Certified:
    """What every solver reports about each lane."""

    error_bound: Array
    iterations: Array
    status: Array

    @property
    def converged(self) -> Array:
        return self.status == np.int32(Status.CONVERGED)


@record
class Greedy(Certified):
    """A result with a policy, which is derived from Q − V so that an offset cannot blur it."""

    _gap: Array  # [..., S, A]: Q − V, finite or −inf even in a failed lane
    _alpha: Array  # [...]; NaN in a lane whose value is NaN
    _log_weights: Array | None

    @property
    def policy(self) -> Array:
        """`[..., S, A]` probabilities. At α = 0 they are split over the actions that tie."""
        return _policy(_soft.greedy, self._gap, self._alpha, self._log_weights)

    @property
    def log_policy(self) -> Array:
        """The logarithm of `policy`; finite where a soft policy merely underflows."""
        return _policy(_soft.log_greedy, self._gap, self._alpha, self._log_weights)

    @property
    def action(self) -> Array:
        """`[..., S]`, the likeliest action. At γ = 1, ties break toward the exit."""
        return _mode(self._gap, self._alpha, self._log_weights)

    @property
    def entropy(self) -> Array:
        """`[..., S]`, −Σ π log(π/w): the plain entropy, unless the model has action weights."""
        return _policy(_soft.greedy_entropy, self._gap, self._alpha, self._log_weights)


@record
class Solution(Greedy):
    """The result of `solve`. With a horizon, a time axis precedes the state axis.

    Attributes:
        value: `[..., S]`.
        error_bound: `[...]`, a bound on max|value − V*| that includes rounding.
        iterations: `[...]`, the number of Bellman backups.
        status: `[...]`, a `Status`.
    """

    value: Array

    @property
    def q(self) -> Array:
        """`[..., S, A]` action values: −inf where forbidden, 0 in terminal states."""
        return self.value[..., None] + self._gap


def _per_entry(lanes: Array, like: Array) -> Array:
    return lanes.reshape(lanes.shape + (1,) * (like.ndim - lanes.ndim))


@functools.partial(jax.jit, static_argnums=0)
@lenient
def _policy(function: Callable, gap: Array, alpha: Array, log_weights: Array | None) -> Array:
    failed = jnp.isnan(alpha)
    alpha = _per_entry(jnp.where(failed, 1.0, alpha), gap)
    return spoil(function(gap, alpha, log_weights, gap.ndim - 1), failed)


@jax.jit
@lenient
def _mode(gap: Array, alpha: Array, log_weights: Array | None) -> Array:
    alpha = _per_entry(alpha, gap)
    if log_weights is not None:
        gap = jnp.where(alpha > 0, _soft.log_greedy(gap, alpha, log_weights, gap.ndim - 1), gap)
    return jnp.argmax(gap, -1)


@jax.custom_jvp
def spoil(x: Array, failed: Array) -> Array:
    """NaN in the failed lanes. Their derivative is NaN if the loss uses them, otherwise 0."""
    return jnp.where(_per_entry(failed, x), jnp.nan, x)


@spoil.defjvp
def _spoil_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, failed = primals

    def unless_unused(_: Callable, flow: Array) -> Array:
        return jnp.where(_per_entry(failed, x) & (flow != 0), jnp.nan, flow)

    # A linear solve is the one public way to run a test like this on tangents and cotangents.
    tangent = lax.custom_linear_solve(lambda v: v, tangents[0], unless_unused, symmetric=True)
    return spoil(x, failed), tangent


def report(result: Any, numbers: tuple[str, ...], strict: bool) -> Any:
    """Apply the failure table: raise if the verdict is known, else put NaN into `numbers`."""
    status = concrete(result.status)
    if status is None:
        return _masked(result, numbers, bool(strict))
    if not status.any():
        return result
    if (invalid := status == Status.INVALID).any():
        lane = subscript("mdp", first_index(invalid, status.shape))
        raise ValueError(f"{lane} has invalid values. Build it outside jit and vmap to see which.")
    if strict:
        raise ConvergenceError(_explanation(result, status), result)
    return result


@functools.partial(jax.jit, static_argnums=(1, 2))
def _masked(result: Any, numbers: tuple[str, ...], strict: bool) -> Any:
    failed = result.status == np.int32(Status.INVALID)
    if strict:
        failed = ~result.converged & (result.status != np.int32(Status.PRECISION_LIMIT))
    changes = {name: spoil(getattr(result, name), failed) for name in numbers}
    if isinstance(result, Greedy):
        changes["_alpha"] = jnp.where(failed, jnp.nan, result._alpha)
    changes["error_bound"] = jnp.where(failed, jnp.inf, result.error_bound)
    return type(result)(**{**vars(result), **changes})


def _explanation(result: Certified, status: np.ndarray) -> str:
    index = first_index(status != 0, status.shape)
    bounds, backups = (np.asarray(concrete(x)) for x in (result.error_bound, result.iterations))
    reachable = 2 * bounds.max(where=status == Status.PRECISION_LIMIT, initial=0)
    remedy = (
        'use float64: call jax.config.update("jax_enable_x64", True) and pass float64 arrays'
        if bounds.dtype == np.float32
        else "rescale the model; float64 is the widest type"
    )
    cause = {
        Status.MAX_ITER: f"no convergence in {backups[index]} backups; the error bound is "
        f"{bounds[index]:.3g}. Raise max_iter, or pass strict=False to get the last iterate",
        Status.DIVERGED: f"the values diverge: there is no solution that is finite in "
        f"{bounds.dtype}. At discount 1, some loop gains reward or entropy, or cannot be left",
        Status.PRECISION_LIMIT: f"tol is below what {bounds.dtype} can certify for this model. "
        f"The reachable tolerance is {reachable:.2g}; ask for that, or {remedy}",
        Status.MULTICHAIN: "the long-run reward differs between states (the model is multichain), "
        "so there is no single gain",
    }[Status(status[index])]
    if not index:
        return cause
    failures = np.count_nonzero(status)
    return f"{failures} of {status.size} lanes failed. First, {subscript('lane', index)}: {cause}"
