"""Figures from Sutton and Barto, Puterman, QuantEcon, pymdptoolbox, Gymnasium and De Moor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_certified, deterministic

import softdp
from softdp import problems


def jumping_grid():
    row, column = np.divmod(np.arange(25)[:, None], 5)
    row, column = row + np.array([-1, 1, 0, 0]), column + np.array([0, 0, -1, 1])
    inside = (row % 5 == row) & (column % 5 == column)
    successors, rewards = np.where(inside, row * 5 + column, np.arange(25)[:, None]), inside - 1.0
    successors[1], rewards[1], successors[3], rewards[3] = 21, 10, 13, 5
    return deterministic(successors, rewards, 0.9).mdp()


def table(text):
    return np.array(text.split(), float)


def test_five_by_five_gridworld():
    optimal = table("""22.0 24.4 22.0 19.4 17.5  19.8 22.0 19.8 17.8 16.0  17.8 19.8 17.8 16.0 14.4
                       16.0 17.8 16.0 14.4 13.0  14.4 16.0 14.4 13.0 11.7""")
    uniform = table("""3.3 8.8 4.4 5.3 1.5  1.5 3.0 2.3 1.9 0.5  0.1 0.7 0.7 0.4 -0.4
                       -1.0 -0.4 -0.4 -0.6 -1.2  -1.9 -1.3 -1.2 -1.4 -2.0""")
    value = softdp.solve(jumping_grid()).value
    assert_allclose(value, optimal, atol=0.05)
    assert_allclose(value[1], 10 / (1 - 0.9**5))
    assert_allclose(
        softdp.evaluate(jumping_grid(), np.full((25, 4), 0.25)).value, uniform, atol=0.05
    )


def test_four_by_four_gridworld():
    mdp = problems.gridworld(["G...", "....", "....", "...G"], 1.0)
    uniform = -table("0 14 20 22  14 18 20 20  20 20 18 14  22 20 14 0")
    assert assert_certified(softdp.evaluate(mdp, np.full((16, 4), 0.25)), uniform) < 1e-10
    assert_certified(softdp.solve(mdp, tol=1e-9), -table("0 1 2 3  1 2 3 2  2 3 2 1  3 2 1 0"))


def test_gambler():
    solution = softdp.solve(problems.gambler())
    values = [0.00206562, 0.16, 0.4, 0.64, 0.96433297]
    assert_allclose(solution.value[np.array([1, 25, 50, 75, 99])], values, atol=1e-8)
    assert solution.error_bound < 1e-10
    assert np.flatnonzero(solution.policy[51]).tolist() == [0, 48]


def test_forest():
    values = softdp.solve(problems.forest(3, np.array([0.9, 0.96]))).value
    assert_allclose(values, [[26.244, 29.484, 33.484], [74.6496, 78.1056, 82.1056]])
    forest = problems.forest()
    finite = softdp.MDP(forest.transitions, forest.rewards, 0.9, horizon=3)
    assert_allclose(softdp.solve(finite).value[0], [2.6973, 5.9373, 9.9373])


def test_putermans_two_states():
    P, pairs = [[0.5, 0.5], [0, 1], [0, 1]], {"states": [0, 0, 1], "actions": [0, 1, 0]}
    solution = softdp.solve(softdp.from_arrays(P, [5, 10, -1], 0.95, layout="pairs", **pairs))
    assert_allclose(solution.value, [-8.57142857, -20])
    assert solution.action.tolist() == [0, 0]
    tied = softdp.solve(softdp.from_arrays(P, [5, 10, -1], 10 / 11, layout="pairs", **pairs))
    assert tied.policy[0].tolist() == [0.5, 0.5]


def test_simple_growth():
    eaten = np.arange(16)[:, None] - np.arange(6)
    rows = np.array([np.roll(np.arange(16) <= 10, kept) / 11 for kept in range(6)])
    transitions = softdp.post_decision(np.tile(np.arange(6), (16, 1)), rows)
    solution = softdp.solve(
        softdp.MDP(transitions, np.abs(eaten) ** 0.5, 0.9, action_mask=eaten >= 0)
    )
    values = table("""19.01740222 20.01740222 20.43161578 20.74945302 21.04078099 21.30873018
        21.54479816 21.76928181 21.98270358 22.18824323 22.38450480 22.57807736 22.76109127
        22.94376708 23.11533996 23.27761762""")
    assert_allclose(solution.value, values, atol=1e-8)
    assert solution.action.tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5, 5]


@pytest.mark.parametrize(
    ("name", "discounted", "undiscounted", "limited"),
    [
        ("FrozenLake-v1", 0.5420259320, 14 / 17, 0.7441902878),
        ("FrozenLake8x8-v1", 0.4146403618, 1, 0.9132201502),
        ("Taxi-v4", 6.3274643149, 7.93, 7.93),
        ("CliffWalking-v1", -12.2478977001, -13, None),
    ],
)
def test_gymnasium(name, discounted, undiscounted, limited):
    mdp = softdp.from_gymnasium(name, np.array([0.99, 1]))
    starts = softdp.solve(mdp).value @ mdp.initial[0]
    assert_allclose(starts, [discounted, undiscounted], atol=1e-9)
    if limited is not None:
        mdp = softdp.from_gymnasium(name, 1, time_limit=True)
        assert_allclose(softdp.solve(mdp).value[0] @ mdp.initial, limited, atol=1e-9)


def test_rusts_values():
    increments = np.array([1682, 2555, 55]) / 4292
    mdp = problems.replacement(cost=10.075, wear=0.002293 * 90, increments=increments)
    solution = softdp.solve(mdp, 1.0)
    assert_allclose(solution.value[np.array([0, 89])], [-1278.506215, -1285.959880], atol=1e-5)
    assert_allclose(solution.policy[np.array([0, 89]), 1], [4.211772e-5, 7.270266e-2], rtol=1e-6)


@pytest.mark.parametrize(("issue", "column"), [("lifo", 2), ("fifo", 3)])
def test_de_moors_policies(published_data, issue, column):
    rows = np.loadtxt(published_data / "demoor_m2_policy.csv", int, delimiter=",", skiprows=1)
    action = softdp.solve(problems.inventory(issue=issue)).action
    states = softdp.TupleSpace(11, 11).encode(rows[:, 0], rows[:, 1])
    assert action[states].tolist() == rows[:, column].tolist()
