"""`solve_constrained` maximises the start value under budgets, by column generation.

Each round solves the model with its costs priced in, and a small linear program then mixes the
policies found so far, which gives the next prices. The last solve bounds the optimum from above.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.evaluate import under_policy
from softdp._api.occupancy import occupancy_arrays
from softdp._api.options import Alpha, Options, lane_options, task
from softdp._api.solve import solve_arrays
from softdp._api.steps import blank_terminal
from softdp._backend.batching import broadcast_map, raise_rank
from softdp._core.arrays import AnyArray, as_array, concrete, lenient, pad_rank, widen
from softdp._core.checks import Checks, first_index, shaped, subscript
from softdp._core.derivatives import per_entry, repair, without_derivative
from softdp._core.loops import select
from softdp._core.precision import precision
from softdp._core.records import record
from softdp._core.status import (
    CONVERGED,
    INFEASIBLE,
    INVALID,
    MAX_ITER,
    PRECISION_LIMIT,
    RUNNING,
    ConvergenceError,
    first_that_holds,
)
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Certified, Solution, report
from softdp._model.validation import require_discount
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON
from softdp._solvers.master import Master

POLICIES_PER_ROW = 6  # of the linear program; with fewer, it forgets cuts that it needs again
ROUNDS_PER_ROW = 200  # the default `max_iter`
GOAL_AIMS = 2  # a round must gain this many times the accuracy of its solves
SLACK_AIMS = 8  # budgets are relaxed by this many, so that the least reachable cost is reachable
TOL_SHARE = 1 / 2  # for the search; the rest is for the bounds of the last solves


@record
class ConstrainedSolution(Certified):
    """The result of `solve_constrained`.

    Attributes:
        policy: `[..., S, A]`, which is in general random even at α = 0. With a horizon, a time axis
            precedes the state axis.
        value: `[...]`, its value from `mdp.initial`, with the bonus. `start_value` is the same.
        costs: `[..., C]`, its discounted costs from there.
        prices: `[..., C]`, what one more unit of each budget would add to the value.
        gap: `[...]`. No policy within the budgets is better by more. `error_bound` is the same.
        iterations: `[...]`, the number of solves.
        status: `[...]`, each a `Status`.
        converged: `[...]`, whether the status is `CONVERGED`.

    Example:
        >>> import softdp
        >>> waiting = [[[1, 0], [1, 0], [1, 0]]]  # one cost: 1 for each year without a cut
        >>> best = softdp.solve_constrained(softdp.problems.forest(), waiting, budgets=[5.0])
        >>> print(f"{best.prices[0]:.2f}", best.gap < 0.01)
        2.62 True
    """

    policy: Array
    value: Array
    costs: Array
    prices: Array

    @property
    def gap(self) -> Array:
        """The certified duality gap."""
        return self.error_bound

    @property
    def start_value(self) -> Array:
        """`value`, under the name that a sweep gives it."""
        return self.value


@lenient
def solve_constrained(
    mdp: MDP,
    costs: ArrayLike,
    budgets: ArrayLike,
    alpha: Alpha = 0.0,
    *,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    strict: bool = True,
    regulariser: Regulariser = SHANNON,
) -> ConstrainedSolution:
    """Maximise the value from `mdp.initial`, while each discounted cost stays within its budget.

    `value` is differentiable in every argument, and its derivative in a budget is that budget's
    price. The other fields have no derivative, and give NaN if a loss uses them.

    Args:
        mdp: A model, or a batch of models, with a discount below 1 or a horizon.
        costs: `[..., C, S, A]`. Those of terminal states and forbidden actions are ignored.
        budgets: `[..., C]`. They are kept to within 10⁻⁹ of the costs' size (in float32, 10⁻⁵).
        alpha: `[...]` temperatures ≥ 0, as in `solve`.
        tol: `[...]`, the largest `gap` to accept. By default the search goes as far as the
            precision allows.
        max_iter: `[...]`, the most solves. The default is 200 (C + 1).
        strict: If False, a failed lane gives its last result. An infeasible one then holds the
            policy that comes closest.
        regulariser: The bonus that α multiplies, as in `solve`.

    Returns:
        A `ConstrainedSolution` with the policy, its value and costs, and the budgets' prices.

    Raises:
        ValueError: If the input is bad. Under `jit`, the lane is `INVALID` and NaN instead.
        ConvergenceError: If no policy keeps to the budgets, naming the least reachable costs. Under
            `jit`, the lane is `INFEASIBLE` and NaN instead.

    Example:
        >>> import softdp
        >>> waiting = [[[1, 0], [1, 0], [1, 0]]]  # one cost: 1 for each year without a cut
        >>> best = softdp.solve_constrained(softdp.problems.forest(), waiting, budgets=[5.0])
        >>> print(best.value.round(1), best.costs.round(1))
        16.6 [5.]
    """
    model, checks, dtype = arrays_of(mdp), Checks(), mdp.dtype
    costs = shaped("costs", costs, (mdp.num_states, mdp.num_actions))
    if costs.ndim < 3 or costs.shape[-3] == 0:
        raise ValueError(f"costs must have shape [..., C, S, A] with C >= 1, got {costs.shape}")
    budgets = shaped("budgets", budgets, costs.shape[-3:-2])
    options = lane_options(
        mdp, alpha, tol=tol, max_iter=max_iter, regulariser=regulariser,
        costs=costs.shape[:-3], budgets=budgets.shape[:-1],
    )  # fmt: skip
    used: Any = as_array("rewards", model.rewards) > -np.inf
    used = (
        used if model.terminal is None else used & ~as_array("terminal", model.terminal)[..., None]
    )
    used = used.any(model.rank) if model.timed else used
    bad = ~(abs(costs) <= np.finfo(dtype).max)
    checks.refuse(
        "costs", bad & used[..., None, :, :], costs, f"is {{}}; it must be finite in {dtype}", 3
    )
    budgets = checks.finite("budgets", budgets, dtype, 1)
    require_discount(checks, model, "solve_constrained")
    rank = options.alpha.ndim
    given = pad_rank(repair(widen(costs, dtype), bad, 0.0), rank + 3), pad_rank(budgets, rank + 1)
    arrays = (x.astype(dtype) for x in (*given, pad_rank(mdp.initial, rank + 1)))
    options = options._replace(valid=options.valid & checks.valid)
    result = _solve(raise_rank(model, rank - model.rank), options, *arrays)

    status = concrete(result.status)
    if (
        strict
        and status is not None
        and (status == INFEASIBLE).any()
        and not (status == INVALID).any()
    ):
        raise ConvergenceError(_impossible(mdp, given[0], budgets, result, status), result)
    return report(result, ("policy", "value", "costs", "prices"), strict)


def _impossible(
    mdp: MDP, costs: AnyArray, budgets: AnyArray, result: ConstrainedSolution, status: np.ndarray
) -> str:
    lane = first_index(status == INFEASIBLE, status.shape)
    model, costs = lax.stop_gradient(
        (arrays_of(mdp), jnp.moveaxis(jnp.asarray(costs, mdp.dtype), -3, 0))
    )
    model = raise_rank(model, costs.ndim - 2 - model.rank)
    zero = np.zeros((1,) * model.rank, mdp.dtype)
    least = solve_arrays("auto", _paid(model, 0.0, -costs), Options(zero, zero == 0)).value
    least = jnp.moveaxis(-_from_start(model, lax.stop_gradient(mdp.initial), least), 0, -1)

    def shown(x: AnyArray) -> str:
        numbers = np.broadcast_to(np.asarray(concrete(x)), result.costs.shape)[lane]
        return "[" + ", ".join(f"{number + 0:.7g}" for number in numbers) + "]"

    text = f"no policy keeps to the budgets {shown(budgets)}: "
    text += f"the least reachable costs are {shown(least)}"
    if len(costs) > 1:
        text += f", each on its own, and the policy that comes closest costs {shown(result.costs)}"
    return f"{subscript('lane', lane)}: {text}" if lane else text


def _paid(model: ModelArrays, share: Array | float, extra: Array) -> ModelArrays:
    """The model that pays `[...]` shares of its own rewards, and `[..., S, A]` more."""
    share = jnp.asarray(share, extra.dtype)
    extra = blank_terminal(extra[..., None, :, :] if model.timed else extra, model.terminal)

    def scaled(x: Array) -> Array:
        return jnp.where(x > -jnp.inf, per_entry(share, x) * jnp.where(x > -jnp.inf, x, 0), x)

    names = "rewards", "final_value", "terminal_value"
    paid = jax.tree.map(scaled, {name: getattr(model, name) for name in names})
    paid["rewards"] += extra
    return dataclasses.replace(model, **paid, criteria=("discounted",))


def _from_start(model: ModelArrays, initial: Array, value: Array) -> Array:
    first = value if model.horizon is None else value[..., 0, :]
    return (jnp.where(initial > 0, first, 0) * initial).sum(-1)


class Problem(NamedTuple):
    """One lane."""

    model: ModelArrays
    options: Options
    costs: Array
    budgets: Array
    initial: Array

    def _options(self, share: Array) -> Options:
        """Those of an inner solve, which has its default accuracy and this share of the bonus."""
        alpha, alphas = jax.tree.map(
            lambda x: per_entry(share, x) * x, (self.options.alpha, self.options.alphas)
        )
        return self.options._replace(alpha=alpha, alphas=alphas, tol=None, max_iter=None)

    def priced(self, share: Array, prices: Array, init: Array) -> Solution:
        """The best policy for a share of the value, less the costs at these prices."""
        model = _paid(self.model, share, -(prices[:, None, None] * self.costs).sum(0))
        options = self._options(share)._replace(init=init if model.horizon is None else None)
        return solve_arrays("auto", model, options)

    def collected(self, policy: Array) -> tuple[Array, Array, Array]:
        """`[1 + C]`: a policy's value and costs from the start, their bounds and statuses."""
        share = jnp.eye(1, 1 + len(self.costs), dtype=policy.dtype)[0]
        lanes = raise_rank(self, 1)
        model = _paid(lanes.model, share, jnp.pad(self.costs, [(1, 0), (0, 0), (0, 0)]))
        ended = self.model.at(0).terminal
        if ended is not None:  # a terminal state keeps only its first action
            policy = jnp.where(ended[:, None], np.arange(policy.shape[-1]) == 0, policy)
        result = under_policy(model, *task(model, lanes._options(share)), policy[None])[0]
        return _from_start(model, self.initial, result.value), result.error_bound, result.status


class Search(NamedTuple):
    """How far one lane has come."""

    master: Master
    policies: Array  # [M, S, A], of the master's real columns
    unit: Array  # [C], in which costs are counted
    last: Solution
    prices: Array  # of that solve
    rounds: Array
    status: Array


def _searched(problem: Problem) -> Search:
    budgets, options, rows = problem.budgets, problem.options, len(problem.budgets) + 1
    aim = precision(budgets.dtype).aim
    most = ROUNDS_PER_ROW * rows if options.max_iter is None else options.max_iter

    def round_(old: Search) -> Search:
        feasible, first = old.master.feasible, old.rounds == 0
        prices = jnp.maximum(old.master.duals()[:-1], 0) / old.unit
        share = (feasible | first).astype(budgets.dtype)
        last = problem.priced(share, prices, old.last.value)
        sums, _, statuses = problem.collected(last.policy)
        typical = jnp.abs(problem.costs).mean((1, 2))
        unit = jnp.where(first, jnp.abs(sums[1:]) + jnp.where(typical > 0, typical, 1), old.unit)
        excess = (sums[1:] - budgets) / unit - SLACK_AIMS * aim
        master, place = old.master.with_policy(excess, sums[0], old.rounds)

        scale = share * jnp.abs(last.value).max(where=last.value > -jnp.inf, initial=0)
        goal = GOAL_AIMS * aim * (scale + (prices * (unit + jnp.abs(budgets))).sum())
        if options.tol is not None:
            goal = jnp.maximum(goal, share * TOL_SHARE * options.tol)
        done = ~first & (master.gains()[place] <= goal)
        worst = jnp.maximum(last.status, statuses.max())
        status = first_that_holds(
            (done & feasible, CONVERGED),
            (done, INFEASIBLE),
            (old.rounds + 1 >= most, MAX_ITER),
            otherwise=RUNNING,
        )
        master = select(done, master, master.optimised())
        policies = old.policies.at[place - master.first].set(last.policy)
        status = jnp.where(worst == CONVERGED, status, worst)
        return Search(master, policies, unit, last, prices, old.rounds + 1, status)

    nothing, states = jnp.zeros_like(budgets), jnp.zeros_like(problem.initial)
    shapes = jax.eval_shape(problem.priced, nothing[0], nothing, states)
    last = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    master = Master.empty(len(budgets), POLICIES_PER_ROW * rows, budgets.dtype)
    policies = jnp.zeros((POLICIES_PER_ROW * rows, *last.q.shape), budgets.dtype)
    start = Search(master, policies, nothing + 1, last, nothing, jnp.int32(0), jnp.int32(RUNNING))
    return lax.while_loop(lambda state: state.status == RUNNING, round_, start)


def _mixed(problem: Problem, search: Search) -> Array:
    """The one policy whose occupancy is that of the master's mixture."""
    master, lanes = search.master, raise_rank(problem, 1)
    policies = search.policies[jnp.maximum(master.basis - master.first, 0)]
    one = jnp.ones(1, policies.dtype)
    model = dataclasses.replace(lanes.model, criteria=("discounted",))
    visits = occupancy_arrays(model, lanes.initial, policies, lanes._options(one))[0]
    weights = per_entry(master.weights(), visits)
    # A state that is never visited may do anything that the mixture does.
    visits = (weights * jnp.maximum(visits, 0)).sum(0)
    visits = jnp.where(visits.sum(-1, keepdims=True) > 0, visits, (weights * policies).sum(0))
    return visits / visits.sum(-1, keepdims=True)


def _solve_lane(problem: Problem) -> ConstrainedSolution:
    fixed = lax.stop_gradient(problem)
    search = _searched(fixed)
    policy, prices, last = _mixed(fixed, search), search.prices, search.last
    sums, bounds, statuses = problem.collected(policy)
    # The optimum moves as the Lagrangian does at this policy and these prices.
    lagrangian = sums[0] - (prices * (sums[1:] - problem.budgets)).sum()
    moved, sums = lagrangian - lax.stop_gradient(lagrangian), lax.stop_gradient(sums)

    charged = (prices * fixed.budgets).sum()
    upper = _from_start(fixed.model, fixed.initial, last.value) + charged
    # Pricing the costs in rounds each reward, by C + 2 roundings of the sizes that it adds up.
    lifetime = fixed.model.horizon or 1 / fixed.model.one_minus_discount
    steps = jnp.abs(_paid(fixed.model, 1.0, jnp.zeros_like(fixed.costs[0])).rewards)
    steps = (
        steps.max(where=steps < jnp.inf, initial=0)
        + (prices[:, None, None] * jnp.abs(fixed.costs)).sum(0).max()
    )
    sizes = lifetime * steps + jnp.abs(upper) + (prices * jnp.abs(fixed.budgets)).sum()
    rounding = (len(prices) + 2) * precision(prices.dtype).roundoff * sizes
    gap = jnp.abs(upper - sums[0]) + last.error_bound + bounds[0] + rounding
    gap += (prices * (jnp.maximum(sums[1:] - fixed.budgets, 0) + bounds[1:])).sum()
    gap = lax.stop_gradient(
        jnp.where(search.master.feasible & (search.status == CONVERGED), gap, jnp.inf)
    )
    status = jnp.where(search.status == CONVERGED, statuses.max(), search.status)
    if fixed.options.tol is not None:
        status = jnp.where(
            (status == CONVERGED) & (gap > fixed.options.tol), PRECISION_LIMIT, status
        )
    others = (without_derivative(x, moved) for x in (policy, sums[1:], prices))
    return ConstrainedSolution(gap, search.rounds, status, next(others), sums[0] + moved, *others)


@jax.jit
def _solve(model: ModelArrays, options: Options, *arrays: Array) -> ConstrainedSolution:
    return broadcast_map(_solve_lane, options.alpha.ndim, Problem(model, options, *arrays))
