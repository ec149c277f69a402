"""`solve_constrained` maximises the start value under budgets, by column generation.

Each round solves the model with its costs priced in, and a small linear program then mixes the
policies found so far, which gives the next prices. The last solve bounds the optimum from above.
"""

import dataclasses
from collections.abc import Callable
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
from softdp._backend.kernels import product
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
from softdp._solvers.derivative import discounted_next_value
from softdp._solvers.master import Master

POLICIES_PER_ROW = 6  # of the linear program; with fewer, it forgets cuts that it needs again
ROUNDS_PER_ROW = 200  # the default `max_iter`
GOAL_AIMS = 2  # a round must gain this many times the accuracy of its solves
SLACK_AIMS = 4  # costs and budgets yield by this many, so that the least cost is reachable
DOUBT_SHARE = 1 / 4  # of the promise; a smaller overrun may be the error of an evaluation
HEADROOM = 64  # budgets, prices and priced values stay this many times below overflow
SETTLED_ROUNDINGS = 8  # an occupancy is settled when a step changes no state by more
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
        budgets: `[..., C]`. Each is kept to within 10⁻⁹ (in float32, 10⁻⁴) of its size plus the
            discounted absolute cost of the policy that is returned. `inf` sets no limit.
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
            `jit`, the lane is `INFEASIBLE` and NaN instead. If the precision cannot resolve the
            best policy, the lane is `PRECISION_LIMIT` with an infinite gap.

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
    top, rule = float(np.finfo(dtype).max), f"finite in {dtype}, or inf"
    budgets = checks.within("budgets", widen(budgets, dtype), -top, np.inf, rule, 1)
    require_discount(checks, model, "solve_constrained")
    rank = options.alpha.ndim
    costs = pad_rank(repair(widen(costs, dtype), bad, 0.0), rank + 3)
    limits = pad_rank(budgets.clip(max=top / HEADROOM), rank + 1)
    arrays = (x.astype(dtype) for x in (costs, limits, pad_rank(mdp.initial, rank + 1)))
    options = options._replace(valid=options.valid & checks.valid)
    result = _solve(raise_rank(model, rank - model.rank), options, *arrays)

    status = concrete(result.status)
    if strict and status is not None and not (status == INVALID).any():
        if (status == INFEASIBLE).any():
            raise ConvergenceError(_impossible(mdp, costs, budgets, result, status), result)
        unresolved = (status == PRECISION_LIMIT) & np.isinf(np.asarray(concrete(result.gap)))
        if unresolved.any():
            lane = first_index(unresolved, status.shape)
            text = f"{dtype} cannot resolve the best policy within the budgets. Loosen them"
            text += ", or use float64" if dtype == np.float32 else ""
            raise ConvergenceError(f"{subscript('lane', lane)}: {text}" if lane else text, result)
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


def _changed(model: ModelArrays, change: Callable[[Array], Array]) -> ModelArrays:
    """The model with a change to every finite amount that it pays."""

    def finite(x: Array) -> Array:
        return jnp.where(x > -jnp.inf, change(jnp.where(x > -jnp.inf, x, 0)), x)

    paid = {name: getattr(model, name) for name in ("rewards", "final_value", "terminal_value")}
    return dataclasses.replace(model, **jax.tree.map(finite, paid))


def _paid(model: ModelArrays, share: Array | float, extra: Array) -> ModelArrays:
    """The model that pays `[...]` shares of its own rewards, and `[..., S, A]` more."""
    shares = jnp.asarray(share, extra.dtype)
    extra = blank_terminal(extra[..., None, :, :] if model.timed else extra, model.terminal)
    model = _changed(model, lambda x: per_entry(shares, x) * x)
    return dataclasses.replace(model, rewards=model.rewards + extra, criteria=("discounted",))


def _from_start(model: ModelArrays, initial: Array, value: Array) -> Array:
    first = value if model.horizon is None else value[..., 0, :]
    return (jnp.where(initial > 0, first, 0) * initial).sum(-1)


class Collected(NamedTuple):
    """A policy's value and its C costs, from the start."""

    sums: Array  # [1 + C]
    sizes: Array  # [1 + C], the same with every term counted by its size
    bounds: Array  # [1 + C], on the errors in any state
    status: Array


class Problem(NamedTuple):
    """One lane."""

    model: ModelArrays
    options: Options
    costs: Array
    budgets: Array
    initial: Array

    @property
    def lifetime(self) -> Array | int:
        return self.model.horizon or 1 / self.model.one_minus_discount

    def _options(self, share: Array) -> Options:
        """Those of an inner solve, which has its default accuracy and this share of the bonus."""
        alpha, alphas = jax.tree.map(
            lambda x: per_entry(share, x) * x, (self.options.alpha, self.options.alphas)
        )
        return self.options._replace(alpha=alpha, alphas=alphas, tol=None, max_iter=None)

    def priced(self, share: Array, prices: Array, init: Array) -> Solution:
        """The best policy for a share of the value, less the costs at these prices."""
        most = jnp.finfo(prices.dtype).max / HEADROOM / self.lifetime / len(prices)
        charges = (prices[:, None, None] * self.costs).clip(-most, most)
        model = _paid(self.model, share, -charges.sum(0))
        options = self._options(share)._replace(init=init if model.horizon is None else None)
        return solve_arrays("auto", model, options)

    def collected(self, policy: Array) -> Collected:
        """Evaluate the rewards and each cost, and in further lanes their negative parts."""
        rows, lanes = 1 + len(self.costs), raise_rank(self, 1)
        index = jnp.arange(2 * rows)
        costs = jnp.pad(self.costs, [(1, 0), (0, 0), (0, 0)])[index % rows]
        model = _changed(
            _paid(lanes.model, index % rows == 0, costs),
            lambda x: jnp.where(per_entry(index < rows, x), x, jnp.maximum(-x, 0)),
        )
        ended = self.model.at(0).terminal
        if ended is not None:  # a terminal state keeps only its first action
            policy = jnp.where(ended[:, None], np.arange(policy.shape[-1]) == 0, policy)
        result = under_policy(model, *task(model, lanes._options(index == 0)), policy[None])[0]
        sums, negative = _from_start(model, self.initial, result.value).reshape(2, rows)
        sizes = jnp.abs(sums + negative) + jnp.abs(negative)
        return Collected(sums, sizes, result.error_bound[:rows], result.status.max())


class Search(NamedTuple):
    """How far one lane has come."""

    master: Master
    policies: Array  # [M, S, A], of the master's columns
    spare: Array  # [C], added to the budgets after overruns that are in doubt
    last: Solution
    prices: Array  # of that solve
    scale: Array  # the size of the value and the priced costs of that solve's policy
    rounds: Array
    status: Array


def _searched(problem: Problem) -> Search:
    budgets, options, rows = problem.budgets, problem.options, len(problem.budgets) + 1
    figures, dearest = precision(budgets.dtype), jnp.finfo(budgets.dtype).max / HEADROOM
    most = ROUNDS_PER_ROW * rows if options.max_iter is None else options.max_iter

    def round_(old: Search) -> Search:
        feasible, first = old.master.feasible, old.rounds == 0
        prices, share = old.master.duals[:-1].clip(0, dearest), feasible.astype(budgets.dtype)
        last = problem.priced(share, prices, old.last.value)
        # A chance this small adds no value, and its cost might underflow and so pass for 0.
        policy = jnp.where(last.policy < figures.roundoff**2, 0, last.policy)
        sums, sizes, _, evaluated = problem.collected(policy)
        over, spans = sums[1:] - budgets, sizes[1:] + jnp.abs(budgets)
        excess = over - old.spare - SLACK_AIMS * figures.aim * spans
        master, place = old.master.with_policy(excess, sums[0], old.rounds)

        scale = share * sizes[0] + product(prices, spans)
        goal = GOAL_AIMS * figures.aim * scale
        if options.tol is not None:
            goal = jnp.maximum(goal, share * TOL_SHARE * options.tol)
        done = ~first & (master.gains()[place] <= goal)
        # If even the cheapest policy at these prices costs more than the budgets, they all do.
        done &= feasible | (product(prices, excess) > 0)
        # Only rounding can make a policy seem to gain and yet add nothing to the program.
        stuck = old.master.holds(excess, sums[0])
        overrun = product(prices, over) / scale
        doubted = done & ~feasible & (overrun <= DOUBT_SHARE * figures.promise)
        extra = jnp.where(doubted & (prices > 0), jnp.maximum(overrun * spans - old.spare, 0), 0)
        done &= ~doubted
        master = select(done | (stuck & ~doubted), master, master.loosened(extra).optimised())
        stuck = ~first & ~doubted & (master.basis == old.master.basis).all()
        status = first_that_holds(
            ((done | stuck) & feasible, CONVERGED),
            (done, INFEASIBLE),
            (stuck, PRECISION_LIMIT),
            (old.rounds + 1 >= most, MAX_ITER),
            otherwise=RUNNING,
        )
        policies = old.policies.at[place - master.first].set(policy)
        worst = jnp.maximum(last.status, evaluated)
        status = jnp.where(worst == CONVERGED, status, worst)
        return Search(
            master, policies, old.spare + extra, last, prices, scale, old.rounds + 1, status
        )

    nothing, states = jnp.zeros_like(budgets), jnp.zeros_like(problem.initial)
    shapes = jax.eval_shape(problem.priced, nothing[0], nothing, states)
    last = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    master = Master.empty(len(budgets), POLICIES_PER_ROW * rows, budgets.dtype)
    policies = jnp.zeros((POLICIES_PER_ROW * rows, *last.q.shape), budgets.dtype)
    counts = jnp.int32(0), jnp.int32(RUNNING)
    start = Search(master, policies, nothing, last, nothing, nothing[0], *counts)
    return lax.while_loop(lambda state: state.status == RUNNING, round_, start)


def _visits(problem: Problem, policies: Array) -> Array:
    """The occupancies of `[N, S, A]` policies, with each state accurate to its own size.

    A policy may do anything in a state that it never visits, so noise there must not count as a
    visit. Steps of the chain restore the states that are within the noise of the linear solve.
    """
    lanes, figures = raise_rank(problem, 1), precision(policies.dtype)
    model = dataclasses.replace(lanes.model, criteria=("discounted",))
    options = lanes._options(jnp.ones(1, policies.dtype))
    largest = jnp.abs(problem.costs).max((1, 2), keepdims=True)
    uses = (jnp.abs(problem.costs) / jnp.where(largest > 0, largest, 1)).sum(0)
    visits = occupancy_arrays(_paid(model, 0.0, uses[None]), lanes.initial, policies, options)[0]
    if model.horizon is not None:  # these come from steps of the chain already
        return visits
    operator, states = task(model, options)[0], visits.sum(-1)
    inflow = jax.vjp(lambda value: discounted_next_value(operator, value), states)[1]
    most = -np.log(np.finfo(policies.dtype).tiny) * problem.lifetime  # any noise underflows by then

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, _, count = state
        new = lanes.initial + inflow(blank_terminal(old[..., None] * policies, model.terminal))[0]
        moved = jnp.abs(new - old) > SETTLED_ROUNDINGS * figures.roundoff * new
        # Until all are reached, a step only gives the newly reached states their solved values.
        reached = (old == 0) & (new > 0)
        new = jnp.where(reached.any(), jnp.where(reached, jnp.maximum(states, new), old), new)
        return new, moved.any() & (count < most), count + 1

    certain = states > figures.worst_linear_error * states.max(-1, keepdims=True)
    start = jnp.where(certain, states, 0), jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda state: state[1], step, start)[0][..., None] * policies


def _mixed(problem: Problem, search: Search) -> Array:
    """The one policy whose occupancy is that of the master's mixture."""
    master = search.master
    policies = search.policies[jnp.maximum(master.basis - master.first, 0)]
    weights = per_entry(master.weights(), policies)
    # A state that is never visited may do anything that the mixture does.
    visits = (weights * _visits(problem, policies)).sum(0)
    visits = jnp.where(visits.sum(-1, keepdims=True) > 0, visits, (weights * policies).sum(0))
    return visits / visits.sum(-1, keepdims=True)


def _judged(problem: Problem, search: Search, found: Collected) -> tuple[Array, Array]:
    """The gap and the status of the policy that is returned."""
    prices, budgets, figures = search.prices, problem.budgets, precision(search.prices.dtype)
    upper = _from_start(problem.model, problem.initial, search.last.value)
    upper += product(prices, budgets)
    gap = jnp.abs(upper - found.sums[0]) + found.bounds[0] + search.last.error_bound
    # Pricing the costs in rounds each reward, by C + 2 roundings of the sizes that it adds up.
    gap += (len(prices) + 2) * figures.roundoff * (search.scale + found.sizes[0])
    excess, spans = found.sums[1:] - budgets, found.sizes[1:] + jnp.abs(budgets)
    gap += product(prices, jnp.maximum(excess, 0) + found.bounds[1:])

    tol = problem.options.tol
    accuracy = jnp.maximum(figures.promise, figures.roundoff * problem.lifetime)
    allowed = accuracy * (search.scale + found.sizes[0] + product(prices, spans))
    near = upper - found.sums[0] <= (allowed if tol is None else jnp.maximum(allowed, tol))
    kept = (excess <= figures.promise * spans).all()
    status = jnp.where(search.status == CONVERGED, found.status, search.status)
    status = jnp.where((status == CONVERGED) & ~(near & kept), PRECISION_LIMIT, status)
    gap = jnp.where(status == CONVERGED, gap, jnp.inf)
    if tol is not None:
        status = jnp.where((status == CONVERGED) & (gap > tol), PRECISION_LIMIT, status)
    return gap, status


def _solve_lane(problem: Problem) -> ConstrainedSolution:
    fixed = lax.stop_gradient(problem)
    search = _searched(fixed)
    policy, prices = _mixed(fixed, search), search.prices
    found = problem.collected(policy)
    # The optimum moves as the Lagrangian does at this policy and these prices.
    lagrangian = found.sums[0] - (prices * (found.sums[1:] - problem.budgets)).sum()
    moved, found = lagrangian - lax.stop_gradient(lagrangian), lax.stop_gradient(found)
    value, costs, (gap, status) = found.sums[0], found.sums[1:], _judged(fixed, search, found)
    others = (without_derivative(x, moved) for x in (policy, costs, prices))
    return ConstrainedSolution(gap, search.rounds, status, next(others), value + moved, *others)


@jax.jit
def _solve(model: ModelArrays, options: Options, *arrays: Array) -> ConstrainedSolution:
    return broadcast_map(_solve_lane, options.alpha.ndim, Problem(model, options, *arrays))
