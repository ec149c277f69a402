"""`evaluate` gives the values of a given policy, and `compare` orders two policies by them."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.options import Alpha, Options, lane_options, policy_options, task
from softdp._api.steps import blank_terminal
from softdp._backend.batching import broadcast_map
from softdp._backend.kernels import total
from softdp._core.arrays import AnyArray, concrete, is_traced, lenient
from softdp._core.checks import row_tolerance
from softdp._core.derivatives import spoil
from softdp._core.precision import precision
from softdp._core.records import record
from softdp._core.status import CONVERGED
from softdp._model.arrays import ModelArrays
from softdp._model.construction import CORE_AXES
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._model.results import Certified, from_start, report
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import expectation
from softdp._regularisers.shannon import SHANNON, LogSumExp
from softdp._solvers import engine
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.derivative import fixed_point
from softdp._solvers.leaks import leak_range
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Format
from softdp._transitions.mixture import Mixture

MIXING_ROUNDINGS = 6  # in rescaling a policy and summing over it, beside two for each action


@record
class Evaluation(Certified):
    """The result of `evaluate`. With a horizon, a time axis precedes the state axis.

    `returns` and `entropy` are solved to the default accuracy whatever `tol` is, and are NaN where
    that fails. `iterations`, `status` and `converged` are as in a `Solution`, and describe `value`.

    Attributes:
        value: `[..., S]`, the policy's soft value. It is `returns + alpha * entropy`, unless α is
            `PerState` or `PerStep`.
        start_value: `[...]`, the value from `mdp.initial`. A state that is never a start does not
            count, even if it is worth −inf.
        q: `[..., S, A]`, the value of taking each action once and then following the policy.
        returns: `[..., S]`, the expected discounted sum of rewards.
        entropy: `[..., S]`, the expected discounted sum of the policy's entropy, or of the
            regulariser's bonus.
        error_bound: `[...]`, a bound on the error of `value`.

    Example:
        >>> import numpy as np
        >>> import softdp
        >>> coin = softdp.evaluate(softdp.problems.forest(), np.full((3, 2), 0.5), alpha=1.0)
        >>> print(f"{coin.value[0]:.2f} = {coin.returns[0]:.2f} + {coin.entropy[0]:.2f}")
        13.06 = 6.13 + 6.93
    """

    value: Array
    start_value: Array
    q: Array
    returns: Array
    entropy: Array


class Order(enum.IntEnum):
    """How the first policy of `compare` stands to the second.

    Attributes:
        EQUAL: 0. They tie in every state.
        BETTER: 1. It is better in some state, and worse in none.
        WORSE: 2. It is worse in some state, and better in none.
        INCOMPARABLE: 3. Each is better in some state.

    Example:
        >>> import softdp
        >>> order = softdp.compare(softdp.problems.forest(), [1, 1, 1], [0, 0, 0])
        >>> softdp.Order(int(order)).name
        'WORSE'
    """

    EQUAL = 0
    BETTER = 1
    WORSE = 2
    INCOMPARABLE = 3


@lenient
def evaluate(
    mdp: MDP,
    policy: ArrayLike,
    alpha: Alpha = 0.0,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    strict: bool = True,
    regulariser: Regulariser = SHANNON,
) -> Evaluation:
    """Find the values of a given policy, with a proved bound on their error.

    It solves V = Σ π (Q − α log(π/w)), and works under `jit`, `vmap` and `grad`.

    Args:
        mdp: The model, or a batch of models.
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. With a horizon, the axis
            before the states, if there is one, is time.
        alpha: `[...]` temperatures ≥ 0, as in `solve`.
        tol: `[...]`, the largest `error_bound` to accept. The default is that of `solve`.
        max_iter: `[...]`, the most backups for a lane.
        strict: If False, a lane that did not converge gives its last result, as in `solve`.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        An `Evaluation` with `value`, `returns` and `entropy` of shape `[..., S]`, and `q` of shape
        `[..., S, A]`.

    Raises:
        ValueError: If the input is bad, as is a policy that takes a forbidden action. Under `jit`,
            the lane is `INVALID` and NaN instead.
        ConvergenceError: If a lane fails. Under `jit`, read the lane's `status` instead.

    Example:
        >>> import softdp
        >>> always_cut = [1, 1, 1]
        >>> print(softdp.evaluate(softdp.problems.forest(), always_cut).value.round(1))
        [0. 1. 2.]
    """
    model = arrays_of(mdp)
    policy, options = policy_options(
        mdp, policy, alpha, tol=tol, max_iter=max_iter, regulariser=regulariser
    )
    whole, q = _solved(model, policy, options)

    # The returns and the entropy do not depend on α, and always have the default accuracy.
    zero = np.zeros((1,) * options.alpha.ndim, mdp.dtype)
    plain = Options(zero, np.asarray(zero == 0), regulariser=options.regulariser)
    hard = isinstance(options.alpha, np.ndarray) and not options.alpha.any()
    same = hard and tol is None and max_iter is None
    returns = whole if same else _solved(model, policy, plain)[0]
    entropy = _solved(_unpaid(model), policy, plain._replace(alpha=np.ones_like(zero)))[0]
    numbers = "value", "start_value", "q", "returns", "entropy"
    return report(
        _evaluation(model, whole, q, returns, entropy), numbers, strict, model, tol is not None
    )


@lenient
def compare(
    mdp: MDP,
    first: ArrayLike,
    second: ArrayLike,
    alpha: Alpha = 0.0,
    *,
    regulariser: Regulariser = SHANNON,
) -> Array:
    """Tell whether one policy is at least as good as another in every state.

    A difference counts as a tie if it is within both the two error bounds and the default accuracy
    of its state.

    Args:
        mdp: The model, or a batch of models.
        first: A policy, as in `evaluate`.
        second: Another.
        alpha: `[...]` temperatures ≥ 0, as in `solve`.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        `[...]` integers, each an `Order` that says how `first` stands to `second`. Under `jit`, a
        lane that could not be evaluated is `INCOMPARABLE`.

    Raises:
        ValueError: If the input is bad.
        ConvergenceError: If a policy could not be evaluated.

    Example:
        >>> import softdp
        >>> wait, cut = [0, 0, 0], [1, 1, 1]
        >>> print(softdp.compare(softdp.problems.forest(), wait, cut) == softdp.Order.BETTER)
        True
    """
    a, b = (evaluate(mdp, policy, alpha, regulariser=regulariser) for policy in (first, second))
    axes = tuple(range(a.status.ndim - a.value.ndim, 0))
    own = sum(_own_scale(mdp, policy, alpha, regulariser) for policy in (first, second))
    bounds = jnp.expand_dims(a.error_bound + b.error_bound, axes)
    margin = jnp.fmin(bounds, precision(mdp.dtype).promise * own)
    difference = jnp.where(a.value == b.value, 0, a.value - b.value)
    better, worse = ~(difference <= margin).all(axes), ~(difference >= -margin).all(axes)
    return better * np.int32(Order.BETTER) + worse * np.int32(Order.WORSE)


def _own_scale(mdp: MDP, policy: ArrayLike, alpha: Alpha, regulariser: Regulariser) -> Array:
    """What each state collects under a policy, with every term counted by its size."""
    model, alpha = arrays_of(mdp), jnp.asarray(lane_options(mdp, alpha).alpha)
    paid = {name: getattr(model, name) for name in ("rewards", "final_value", "terminal_value")}
    paid = jax.tree.map(lambda x: jnp.where(x > -jnp.inf, jnp.abs(x), x), paid)
    sizes = from_model_arrays(dataclasses.replace(model, **paid), (None, None))
    collected = evaluate(sizes, policy, alpha, strict=False, regulariser=regulariser)
    axes = tuple(range(collected.status.ndim - collected.value.ndim, 0))
    return jnp.abs(collected.returns) + jnp.expand_dims(alpha, axes) * jnp.abs(collected.entropy)


def under_policy(
    model: ModelArrays, operator: BellmanOperator, settings: Settings, policy: Array
) -> tuple[Result, Array]:
    """The values of a policy, which are those of the model with it as the only action, and Q."""
    if model.horizon is not None:
        return engine.solve_horizon(operator, settings, model.horizon, policy)
    axis, alpha, log_weights = (
        policy.ndim - 1,
        operator.batch_temperature(),
        operator.log_weights,
    )
    rewards = operator.regulariser.policy_value(policy, operator.rewards, alpha, log_weights, axis)
    size = expectation(policy, jnp.abs(operator.rewards), axis).max(-1)
    size += operator.alpha * (1 + operator.largest_bonus)
    weights, exits = policy, None
    if operator.exit_prob is not None:
        exits = total(policy * operator.exit_prob, axis)[..., None]
        weights = policy * (1 - operator.exit_prob)
        mass = total(weights, axis)[..., None]
        # An empty row adds nothing, but with a weight it has its derivative.
        ones = jnp.ones((policy.shape[-2], 1), policy.dtype)
        sums = broadcast_map(lambda own: own.expected_next_value(ones), axis - 1, operator.kernel)
        weights += policy * (sums[..., 0] == 0)
        weights, exits = weights / jnp.where(mass > 0, mass, 1), jnp.where(mass > 0, exits, 1)
    mixing = 2 * policy.shape[-1] + MIXING_ROUNDINGS
    assert isinstance(operator.kernel, Format)
    table, roundings = operator.kernel.mixed(weights), operator.value_roundings
    if table is not None:  # a mixed row has the terms of all its actions, but at most S
        states, actions = policy.shape[-2:]
        roundings += jnp.minimum((actions - 1) * (roundings + 2), states)
    prior_error = None
    if log_weights is not None and "total" in model.criteria:
        bonus = operator.regulariser.bonus(policy, log_weights, axis)
        unpaid = expectation(policy, operator.rewards, axis) == 0
        prior_error = jnp.where(
            unpaid & (jnp.abs(bonus) <= row_tolerance(policy.shape[-1])), rewards, 0
        )
    one_action = operator._replace(
        prior_error=prior_error,
        kernel=table or Mixture(operator.kernel, weights),
        rewards=rewards[..., None],
        exit_prob=exits,
        log_weights=None,
        state_alpha=None,
        regulariser=LogSumExp(keeps_tiny_bonus=False),  # the bonus is in the rewards
        alpha=jnp.zeros_like(operator.alpha),
        leaks=leak_range(operator.one_minus_discount, exits, rewards[..., None]),
        value_roundings=roundings + 2 * mixing,
        fixed_error=lax.stop_gradient(operator.fixed_error + mixing * operator.roundoff * size),
    )
    result = fixed_point(Plan("auto", model.criteria), one_action, settings)
    q = operator.by_lane(BellmanOperator.action_values, result.value)
    return result, q


@jax.jit
def _solved(model: ModelArrays, policy: Array, options: Options) -> tuple[Result, Array]:
    """`under_policy` as one program, which the values, returns and entropy can all use."""
    operator, settings = task(model, options)
    result, q = under_policy(model, operator, settings, policy)
    terminal = operator.terminal
    if terminal is not None and model.horizon is not None:
        terminal = terminal[..., None, :]
    return result, blank_terminal(q, terminal, result.value)


def _unpaid(model: ModelArrays) -> ModelArrays:
    """The model without its rewards, and so without the lanes that differ only in them."""
    rank = model.rank

    def nothing(x: Array) -> np.ndarray:
        return np.zeros((1,) * rank + x.shape[rank:], x.dtype)

    def once(x: Array) -> AnyArray:
        if is_traced(x) or x.size == 1:
            return x
        known = np.asarray(concrete(x))
        for axis in range(rank):
            first = known.take([0], axis)
            known = first if (known == first).all() else known
        return known

    paid = {name: getattr(model, name) for name in ("rewards", "final_value", "terminal_value")}
    repeated = {name: getattr(model, name) for name, core in CORE_AXES.items() if core == 0}
    return dataclasses.replace(model, **jax.tree.map(nothing, paid), **jax.tree.map(once, repeated))


@jax.jit
def _evaluation(model: ModelArrays, whole: Result, q: Array, *parts: Result) -> Evaluation:
    values = (spoil(part.value, part.status != CONVERGED) for part in parts)
    returns, entropy = (jnp.broadcast_to(x, whole.value.shape) for x in values)
    numbers = whole.value, from_start(model, whole.value), q, returns, entropy
    return Evaluation(*whole[2:5], *numbers, _loop_state=whole.loop_state())
