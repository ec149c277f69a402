"""Each budget is kept at its own scale, by the policy that is returned.

Nearly all the lanes have one shape, so that each precision compiles one program.
"""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model
from scipy import optimize

import softdp
from softdp import Status

LANES, STATES, ACTIONS, GAMMA = 64, 3, 3, 0.9
START, INF = np.eye(STATES)[0], np.inf
PROMISE = {"float32": 1e-4, "float64": 1e-9}

# Rewards and costs of one state's self-loops, the budget, α, and the best value if there is one.
LOOPS = [
    ((1, 0, -INF), (1, 0, 1e9), 5, 0, 5),
    ((1, 0, 2), (1, 0, 1e6), 5, 0, 5),
    ((1, 0, 2), (1, 0, 1e30), 5, 0, 5),
    ((1, 0, 2), (1e-12, 0, 1), 5e-12, 0, 5),
    ((1, 0, 2), (1e-12, 0, 1e30), 5e-12, 0, 5),
    ((1, 0, 2), (2, 1, 1e12), 5, 0, None),
    ((1, 0, 2), (2e-12, 1e-12, 1), 5e-12, 0, None),
    ((1, 0, 2), (2, 1, 1e12), 10, 0, 0),
    ((1, 0, 2), (1, 0, 0), 1e7, 0, 20),
    ((1, 0, 2), (1, 0, 0), INF, 0, 20),
    ((1, 0, 2), (1, 0, 1e30), INF, 0, 20),
    ((1, 0, 2), (1e-12, 0, 1e12), 0, 0, 0),
    ((1, 1, 2), (0, 0, 1e-12), 0, 1, 10 + 10 * np.log(2)),
    ((1, 0, 2), (1, 0, 1e20), 5, 1, 5 + 10 * np.log(2)),
    ((1, 0, 2), (1, -1, 1e12), -5, 0, 2.5),
    ((1, 0, 2), (1, -1e20, 1e30), 0, 0, 10),
]


def solved(P, rewards, costs, budgets, alpha, strict=False):
    """The lanes, repeated until there are `LANES` of them."""
    P, rewards, costs, budgets, alpha = (
        np.resize(x, (LANES, *np.shape(x)[1:])).astype(float)
        for x in (P, rewards, costs, budgets, alpha)
    )
    mdp = softdp.MDP(P, rewards, GAMMA, initial=START)
    solution = softdp.solve_constrained(mdp, costs, budgets, alpha, strict=strict)
    return jax.tree.map(np.asarray, solution)


def solved_loops(cases, strict=False, elsewhere=1e25):
    """The other states are never visited, and cost a great deal. The second budget is loose."""
    rewards, costs, budgets, alpha, _ = zip(*cases, strict=True)
    P = np.broadcast_to(np.eye(STATES)[:, None], (1, STATES, ACTIONS, STATES))
    table = np.full((len(cases), 2, STATES, ACTIONS), elsewhere)
    table[:, 0, 0] = costs
    rewards = np.repeat(np.array(rewards)[:, None], STATES, 1)
    return solved(P, rewards, table, [(x, INF) for x in budgets], alpha, strict)


def test_budgets_beside_costs_of_other_sizes(precision):
    solution, promise = solved_loops(LOOPS), PROMISE[precision]
    plain = solved_loops(LOOPS, elsewhere=0.0)  # a gap covers the states that are not visited too
    for lane, (_, costs, budget, _, best) in enumerate(LOOPS):
        assert solution.status[lane] == (Status.INFEASIBLE if best is None else 0), lane
        if best is not None:
            spent = solution.policy[lane, 0] * np.array(costs) / (1 - GAMMA)
            assert spent.sum() - budget <= promise * (np.abs(spent).sum() + abs(budget)), lane
            assert abs(solution.value[lane] - best) <= solution.gap[lane], lane
            assert abs(solution.value[lane] - best) <= plain.gap[lane] < 200 * promise, lane
            assert solution.prices[lane, 1] == 0
            assert budget < 1e7 or solution.prices[lane, 0] == 0
    assert_allclose(solution.costs[0, 0], 5, rtol=promise)


def test_a_budget_that_the_precision_cannot_keep_is_reported(float32):
    """Keeping it takes a chance of 1e-42."""
    case = (1, 0, -INF), (1e-12, -1e30, 0), 0, 0, None
    with pytest.raises(softdp.ConvergenceError, match="float32 cannot resolve"):
        solved_loops([case], strict=True)


def test_an_overrun_within_the_error_of_an_evaluation_is_not_infeasible(float32):
    cases = [((1, 0, 2), (2, 1, 1e12), 10 * (1 - miss), 0, 0) for miss in (3e-5, 3e-4)]
    assert list(solved_loops(cases).status[:2]) == [Status.CONVERGED, Status.INFEASIBLE]


@pytest.mark.parametrize("budget", [-INF, np.nan])
def test_a_budget_is_a_number_or_inf(budget):
    with pytest.raises(ValueError, match=r"budgets\[0\] is .*, or inf"):
        softdp.solve_constrained(softdp.problems.forest(), np.ones((1, 3, 2)), [budget])


def test_an_infinite_budget_has_a_finite_gradient(float32):
    def value(rewards, costs, budgets):
        mdp = softdp.MDP(np.ones((1, 3, 1)), rewards, GAMMA, horizon=2)
        return softdp.solve_constrained(mdp, costs, budgets).value

    costs = np.array([[[1, 0, 1e20]], [[1, 1, 1]]])
    slopes = jax.jit(jax.grad(value, (0, 1, 2)))(np.array([[1.0, 0, 2]]), costs, np.r_[0.95, INF])
    assert_allclose(slopes[0], [[0.95, 0.95, 0]], atol=1e-4)
    assert_allclose(slopes[1], [[[-0.95, -0.95, 0]], [[0, 0, 0]]], atol=1e-4)
    assert_allclose(slopes[2], [1, 0], atol=1e-4)


def visits(model, policy):
    """By sums of positive terms, so that a state that is never visited gets exactly 0."""
    chain, states = GAMMA * (policy[..., None] * model.P).sum(1), START
    for _ in range(10):
        states, chain = states + states @ chain, chain @ chain
    return states[:, None] * policy


def test_random_budgets_of_any_scale_match_a_linear_program(precision):
    """An action whose cost is huge is as good as forbidden, and a row's scale changes nothing."""
    rng, promise = np.random.default_rng(0), PROMISE[precision]
    P = np.eye(STATES)[rng.integers(STATES, size=(2, LANES, STATES, ACTIONS))].mean(0)
    rewards = rng.normal(size=(LANES, STATES, ACTIONS))
    costs = rng.uniform(-0.3, 1, (LANES, 2, STATES, ACTIONS))
    budgets = rng.uniform(0, 6, (LANES, 2)) * (rng.random((LANES, 2)) < 0.9)
    huge = (rng.random(costs.shape) < 0.15) & (np.arange(ACTIONS) > 0)
    units = 10 ** rng.uniform(-12, 8, (LANES, 2))
    given = np.where(huge, 10 ** rng.uniform(13, 22, costs.shape), costs) * units[..., None, None]
    solution = solved(P, rewards, given, budgets * units, np.zeros(LANES))

    for lane in range(LANES):
        model, allowed = Model(P[lane], rewards[lane], GAMMA), ~huge[lane].any(0)
        choices = itertools.product(*map(np.flatnonzero, allowed))
        corners = np.array([visits(model, np.eye(ACTIONS)[list(x)]) for x in choices])
        best = optimize.linprog(
            -(corners * model.r).sum((1, 2)), np.einsum("csa,nsa->cn", costs[lane], corners),
            budgets[lane], np.ones((1, len(corners))), [1],
        )  # fmt: skip
        assert solution.status[lane] == (0 if best.success else Status.INFEASIBLE), lane
        if best.success:
            policy = solution.policy[lane].astype(float)
            spent = visits(model, policy / policy.sum(1, keepdims=True)) * given[lane]
            limits = budgets[lane] * units[lane]
            assert np.all(spent.sum((1, 2)) - limits <= promise * (abs(spent).sum((1, 2)) + limits))
            assert abs(solution.value[lane] + best.fun) <= solution.gap[lane] < 1000 * promise, lane
    assert 5 < solution.converged.sum() < LANES - 5
