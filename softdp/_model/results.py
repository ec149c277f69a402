"""These are the results that solvers give, and the one place that reports their failures."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._core.arrays import concrete, lenient
from softdp._core.checks import first_index, subscript
from softdp._core.derivatives import per_entry, spoil
from softdp._core.records import record
from softdp._core.status import CONVERGED, INVALID, PRECISION_LIMIT, ConvergenceError, Status
from softdp._model.arrays import ModelArrays
from softdp._regularisers.maximiser import Maximiser

NUMBERS = "value", "start_value"  # the fields of a `Solution` that are NaN in a failed lane


@record
class Certified:
    """What every solver reports about each lane."""

    error_bound: Array
    iterations: Array
    status: Array
    # At γ = 1, a state of the loop that made the lane diverge.
    _loop_state: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)

    @property
    def converged(self) -> Array:
        """`[...]`, whether the status is `CONVERGED`."""
        return self.status == CONVERGED


@record
class Greedy(Certified):
    """A result with a policy, which is derived from Q − V so that an offset cannot blur it."""

    _advantage: Array  # [..., S, A]: Q − V, finite or −inf even in a failed lane
    _alpha: Array  # [...], perhaps with axes for time and state; NaN in a lane whose value is NaN
    _log_weights: Array | None
    _regulariser: Maximiser

    @property
    def policy(self) -> Array:
        """`[..., S, A]` probabilities. At α = 0 they are split over the actions that tie."""
        return _policy(self._regulariser.policy, self._advantage, self._alpha, self._log_weights)

    @property
    def log_policy(self) -> Array:
        """The logarithm of `policy`; finite where a soft policy merely underflows."""
        return _policy(
            self._regulariser.log_policy, self._advantage, self._alpha, self._log_weights
        )

    @property
    def action(self) -> Array:
        """`[..., S]`, the likeliest action, or −1 in a lane whose values are NaN.

        At γ = 1, ties break toward the exit.
        """
        return _mode(self._regulariser, self._advantage, self._alpha, self._log_weights)

    @property
    def entropy(self) -> Array:
        """`[..., S]`, the regulariser's bonus: by default −Σ π log(π/w), with action weights w."""
        return _policy(
            self._regulariser.greedy_bonus, self._advantage, self._alpha, self._log_weights
        )


@record
class Solution(Greedy):
    """The result of `solve`. With a horizon, a time axis of length T precedes the state axis.

    Attributes:
        value: `[..., S]`, the optimal values V.
        start_value: `[...]`, the value from `mdp.initial`. A state that is never a start does not
            count, even if it is worth −inf.
        q: `[..., S, A]`, the action values. They are −inf where an action is forbidden, and equal
            the value in a terminal state.
        policy: `[..., S, A]` probabilities. At α = 0 they are split over the actions that tie up to
            rounding.
        log_policy: `[..., S, A]`, its logarithm, which stays finite where a probability underflows.
        action: `[..., S]`, the likeliest action, or −1 in a lane whose values are NaN.
        entropy: `[..., S]`, the entropy of the policy in each state, or the regulariser's bonus.
        error_bound: `[...]`. No value is further than this from the true one, rounding included.
        iterations: `[...]`, the number of Bellman backups.
        status: `[...]` integers, which compare equal to the members of `Status`.
        converged: `[...]`, whether the status is `CONVERGED`.

    Example:
        >>> import softdp
        >>> solution = softdp.solve(softdp.problems.forest(), alpha=1.0)
        >>> print(solution.action, solution.policy[0].round(2))
        [0 0 0] [0.93 0.07]
    """

    value: Array
    start_value: Array

    @property
    def q(self) -> Array:
        """`[..., S, A]` action values: −inf where forbidden, and the value in terminal states."""
        return self.value[..., None] + self._advantage


@functools.partial(jax.jit, static_argnums=0)
@lenient
def _policy(function: Callable, advantage: Array, alpha: Array, log_weights: Array | None) -> Array:
    failed = jnp.isnan(alpha)
    alpha = per_entry(jnp.where(failed, 1.0, alpha), advantage)
    return spoil(function(advantage, alpha, log_weights, advantage.ndim - 1), failed)


@jax.jit
@lenient
def _mode(
    regulariser: Maximiser, advantage: Array, alpha: Array, log_weights: Array | None
) -> Array:
    alpha = per_entry(alpha, advantage)
    if log_weights is not None:
        advantage = jnp.where(
            alpha > 0,
            regulariser.log_policy(advantage, alpha, log_weights, advantage.ndim - 1),
            advantage,
        )
    return jnp.where(jnp.isnan(alpha[..., 0]), -1, jnp.argmax(advantage, -1))


def from_start(model: ModelArrays, value: Array) -> Array:
    """The `[...]` mean of `[..., S]` values, or the first of `[..., T, S]`, over the starts."""
    first, model = value if model.horizon is None else value[..., 0, :], model.at(0)
    weights = model.initial
    if weights is None:
        ended = jnp.zeros(first.shape[-1], bool) if model.terminal is None else model.terminal
        live = (~ended | ended.all(-1, keepdims=True)).astype(first.dtype)
        weights = live / live.sum(-1, keepdims=True)
    return (jnp.where((weights == 0) & jnp.isinf(first), 0, first) * weights).sum(-1)


def report[R: Certified](
    result: R,
    numbers: tuple[str, ...],
    strict: bool,
    model: ModelArrays | None = None,
    has_tol: bool = True,
) -> R:
    """Apply the failure table: raise if the verdict is known, else put NaN into `numbers`.

    The model, if given, helps to explain a divergence.
    """
    status = concrete(result.status)
    if status is None:
        return _masked(result, numbers, bool(strict))
    if not status.any():
        return result
    if (invalid := status == Status.INVALID).any():
        lane = subscript("mdp", first_index(invalid, status.shape))
        raise ValueError(f"{lane} has invalid values. Build it outside jit and vmap to see which.")
    if strict:
        raise ConvergenceError(_explanation(result, status, model, has_tol), result)
    return result


@functools.partial(jax.jit, static_argnums=(1, 2))
def _masked[R: Certified](result: R, numbers: tuple[str, ...], strict: bool) -> R:
    failed = result.status == INVALID
    if strict:
        bounded = (result.status == PRECISION_LIMIT) & (result.error_bound < jnp.inf)
        failed = ~result.converged & ~bounded
    changes = {name: spoil(getattr(result, name), failed) for name in numbers}
    if isinstance(result, Greedy):
        changes["_alpha"] = jnp.where(per_entry(failed, result._alpha), jnp.nan, result._alpha)
    changes["error_bound"] = jnp.where(failed, jnp.inf, result.error_bound)
    return type(result)(**{**vars(result), **changes})


def _divergence(result: Certified, index: tuple[int, ...], model: ModelArrays | None) -> str:
    """Why a lane has diverged. A solver marks the states to blame with +inf."""
    value = np.asarray(concrete(getattr(result, "value", result.error_bound)))[index]
    leaks = None if model is None or model.horizon else concrete(model.one_minus_discount)
    undiscounted = leaks is not None and np.broadcast_to(leaks, result.status.shape)[index] == 0
    if model is None or not undiscounted or not (value == np.inf).any() or np.isnan(value).any():
        return f"the values diverge: there is no solution that is finite in {value.dtype}"
    soft = isinstance(result, Greedy) and (np.asarray(concrete(result._alpha))[index] > 0).any()
    cause = "gains reward, or whose rewards cancel"
    if soft:
        cause += (
            ", or that earns entropy without limit, as a free loop with a choice does at any α > 0"
        )
    remedy = "Use a discount below 1, or give the loop a cost"
    if not isinstance(result, Greedy):
        cause += ", and this policy never ends the episode from there"
        remedy = "Use a discount below 1, a horizon, or a policy that ends"
    elif model.exit_prob is None:
        remedy = "This model never ends: use a discount below 1, or softdp.solve_average"
    state = (
        value.argmax()
        if result._loop_state is None
        else np.asarray(concrete(result._loop_state))[index]
    )
    return f"the values diverge: state {state} can stay in a loop that {cause}. {remedy}"


def _explanation(
    result: Certified, status: np.ndarray, model: ModelArrays | None, has_tol: bool
) -> str:
    index = first_index(status != 0, status.shape)
    bounds, backups = (np.asarray(concrete(x)) for x in (result.error_bound, result.iterations))
    reachable = 2 * bounds.max(where=status == Status.PRECISION_LIMIT, initial=0)
    remedy = (
        'use float64: call jax.config.update("jax_enable_x64", True) and pass float64 arrays'
        if bounds.dtype == np.float32
        else "rescale the model; float64 is the widest type"
    )
    limit = f"tol is below what {bounds.dtype} can certify for this model"
    if not has_tol or reachable == np.inf:
        limit = (
            f"{bounds.dtype} cannot resolve this model: its episodes last too long, or chances "
            "that count are too small"
        )
    ask = (
        f"The reachable tolerance is {reachable:.2g}; ask for that, or"
        if reachable < np.inf
        else "To solve it,"
    )
    cause = {
        Status.MAX_ITER: f"no convergence in {backups[index]} backups; the error bound is "
        f"{bounds[index]:.3g}. Raise max_iter, or pass strict=False to get the last iterate",
        Status.DIVERGED: _divergence(result, index, model),
        Status.PRECISION_LIMIT: f"{limit}. {ask} {remedy}",
        Status.INFEASIBLE: "no policy keeps to the budgets",
        Status.MULTICHAIN: "the long-run reward differs between states (the model is multichain), "
        "so there is no single gain",
    }[Status(status[index])]
    if not index:
        return cause
    failures = np.count_nonzero(status)
    return f"{failures} of {status.size} lanes failed. First, {subscript('lane', index)}: {cause}"
