"""At γ = 1: free loops, traps and ties, against the enumeration of all policies."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, deterministic, goto
from scipy.linalg import block_diag

import softdp
from softdp import Status, problems

S, A = 5, 2


def total_reward(chain, paid):
    """The values of one policy. They are NaN where it may stay in a loop whose rewards cancel."""
    reach = np.linalg.matrix_power(np.eye(len(paid)) + chain, len(paid)) > 0
    recurrent = (reach <= reach.T).all(1) & ~(reach @ (chain.sum(1) < 1 - 1e-9))
    value, passing = np.zeros(len(paid)), ~recurrent
    value[passing] = np.linalg.solve(
        (np.eye(len(paid)) - chain)[passing][:, passing], paid[passing]
    )
    for members in reach[recurrent]:
        system = (np.eye(len(paid)) - chain + 1)[members][:, members]
        gain = np.linalg.solve(system, paid[members]).sum()
        if paid[members].any():
            with np.errstate(invalid="ignore"):
                value[reach[:, members].any(1)] += np.inf * np.round(gain, 9)
    return value


@functools.cache
def case(seed):
    """A model, its values, and whether some loop gains, or cancels. Odd seeds have mixed signs."""
    rng = np.random.default_rng(seed)
    targets = np.where(
        rng.random((S, A, 2)) < 0.2, np.arange(S)[:, None, None], rng.integers(S, size=(S, A, 2))
    )
    share = rng.choice([1, 1, 0.5, 0.25], (S, A, 1))
    P = share * np.eye(S)[targets[..., 0]] + (1 - share) * np.eye(S)[targets[..., 1]]
    exits = rng.choice([0] * 7 + [0.5, 1], (S, A))
    r = rng.choice([0, 0, -1, -2, seed % 2], (S, A)) + exits * rng.integers(-2, 6, (S, A))
    r[:, 1] = np.where(rng.random(S) < 0.3, -np.inf, r[:, 1])
    model, states = Model(P * (1 - exits[..., None]), r, 1.0), np.arange(S)
    policies = (x for x in itertools.product(range(A), repeat=S) if np.isfinite(r[states, x]).all())
    values = np.array([total_reward(model.P[states, x], r[states, x]) for x in policies])
    best = np.where(np.isnan(values), -np.inf, values).max(0)
    return model, best, (values == np.inf).any(), np.isnan(values).any()


def assert_right(model, truth, solution, action):
    value, finite, states = (
        np.asarray(solution.value, float),
        truth > -np.inf,
        np.arange(len(truth)),
    )
    assert solution.converged and np.array_equal(value > -np.inf, finite)
    assert (
        np.abs(value - truth, where=finite, out=0 * states.astype(float)).max()
        <= solution.error_bound + 1e-15
    )
    assert solution.error_bound < (1e-10 if solution.value.dtype == np.float64 else 0.1)
    if action is not None:
        assert_allclose(
            total_reward(model.P[states, action], model.r[states, action]), truth, atol=1e-9
        )


@pytest.mark.filterwarnings("ignore:invalid value")
def test_random_models_with_free_loops_traps_and_ties(precision):
    cases = [case(seed) for seed in range(300)]
    P, r = (np.stack([model[i] for model, *_ in cases]) for i in range(2))
    mdp = softdp.MDP(P, r, 1, exit_prob=1 - P.sum(-1))
    solutions = jax.tree.map(np.asarray, softdp.solve(mdp, strict=False))
    actions = np.asarray(solutions.action)
    for lane, (model, truth, gains, cancels) in enumerate(cases):
        solution = jax.tree.map(lambda x, lane=lane: x[lane], solutions)
        if gains or (cancels and not solution.converged):
            assert solution.status == Status.DIVERGED, lane
        else:
            assert_right(model, truth, solution, actions[lane])
    assert sum(np.isinf(truth).any() and not gains for _, truth, gains, _ in cases) > 30


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_large_sparse_model_is_searched_by_the_host():
    parts = [x for x in map(case, range(200)) if not x[2] and not x[3]]
    P = np.stack([block_diag(*(model.P[:, a] for model, *_ in parts)) for a in range(A)], 1)
    model = Model(P, np.concatenate([model.r for model, *_ in parts]), 1.0)
    solution = jax.jit(softdp.solve)(model.mdp("sparse"), tol=1e-9)
    assert_right(model, np.concatenate([truth for _, truth, *_ in parts]), solution, None)


def test_a_deep_model_with_restarts_takes_few_backups():
    """Each state steps on, or skips one at a higher cost. The last may send the walk back."""
    size, rng = 3000, np.random.default_rng(0)
    order = rng.permutation(size)
    targets = (
        np.minimum(np.arange(size)[:, None] + [1, 2], size - 1)
        * (np.arange(size) < size - 1)[:, None]
    )
    costs, exits = rng.uniform(1, 2, (size, 2)) * [1, 1.8], np.zeros((size, 2))
    exits[-1], costs[-1], truth = 0.5, 1, np.zeros(size)
    for state in reversed(range(size - 1)):
        truth[state] = (truth[targets[state]] - costs[state]).max()
    truth += truth[0] - 2
    table = softdp.Sparse(np.argsort(order)[targets][order, :, None], 1 - exits[order, :, None])
    solution = softdp.solve(softdp.MDP(table, -costs[order], 1, exit_prob=exits[order]))
    assert np.abs(solution.value - truth[order]).max() <= solution.error_bound < 1e-4
    assert solution.iterations < 20


def test_a_sealed_cell_spoils_no_other_under_jit_with_a_goal_for_each_lane():
    maze = problems.gridworld(["..#.", "..##", "...."], 1.0)
    goals = np.eye(12, dtype=bool)[[0, 11]] | np.asarray(maze.terminal)

    def solved(rewards, terminal):
        solution = softdp.solve(
            maze.replace(rewards=rewards, terminal=terminal), np.array([[0], [0.1]])
        )
        return solution.value[0, 0, 11], solution

    (_, solution), slope = jax.jit(jax.value_and_grad(solved, has_aux=True))(
        -np.ones((12, 4)), goals
    )
    assert solution.converged.all() and (solution.error_bound < 1e-10).all()
    assert_allclose(solution.value[0][:, [0, 11]], [[0, -5], [-5, 0]], atol=1e-12)
    assert np.array_equal(solution.value == -np.inf, np.tile(np.arange(12) == 3, (2, 2, 1)))
    assert np.isfinite(solution.policy).all() and slope.sum() == pytest.approx(5)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake8x8-v1"])
def test_frozen_lake_has_a_tight_bound(name):
    solution = softdp.solve(softdp.from_gymnasium(name, 1), tol=1e-6)
    assert abs(solution.value[0] - (1 if "8" in name else 14 / 17)) <= solution.error_bound <= 1e-6


def test_divergence_is_explained():
    waits = deterministic([[1, 1], [1, 2], [2, 2]], [[-1, -1], [0, 1], [0, -np.inf]], 1)
    with pytest.raises(softdp.ConvergenceError, match=r"state 1 .* entropy without limit"):
        softdp.solve(waits.mdp(), 1e-3)
    assert_allclose(
        softdp.solve(waits._replace(w=np.array([[0.5] * 2] * 2 + [[1, 1]])).mdp(), 1e-3).value,
        [0, 1, 0],
        atol=1e-9,
    )
    with pytest.raises(softdp.ConvergenceError, match="solve_average"):
        softdp.solve(goto(1.0).mdp())
