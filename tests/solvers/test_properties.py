"""Seeded properties, against the NumPy oracle and against brute force."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, assert_certified, deterministic, from_mdp, goto, random_model, ring

import softdp
from softdp import problems

ALPHAS = np.array([0, 1e-6, 0.03, 1, 30])
METHODS = ["auto", "value_iteration", "policy_iteration"]


def assert_default_accuracy(solution, truth):
    error = assert_certified(solution, truth)
    share = 1e-9 if solution.value.dtype == np.float64 else 1e-4
    assert np.all(error <= share * np.abs(truth).max(-1))


@pytest.mark.parametrize(
    ("form", "method", "extras"),
    [
        ("dense", "auto", False),
        ("sparse", "auto", True),
        ("operator", "auto", True),
        ("sparse", "value_iteration", False),
        ("dense", "policy_iteration", True),
    ],
)
def test_the_bound_covers_the_error(form, method, extras, precision):
    for seed, gamma in enumerate([0.1, 0.5, 0.9, 0.99, 0.999, 0.9995] * 2):
        model = random_model(seed, 40, 3, gamma, extras)
        model = model._replace(r=model.r * 10.0 ** (seed % 5 - 2) + 3 * (seed % 2))
        truth = np.stack([model.optimal(alpha) for alpha in ALPHAS])
        solution = softdp.solve(model.mdp(form), ALPHAS, method=method)
        assert_default_accuracy(solution, truth)
        q = np.stack([model.q(value) for value in truth])
        assert_allclose(solution.q, q, rtol=1e-6, atol=3 * float(solution.error_bound.max()))


def test_the_bound_holds_at_every_iteration(precision):
    for seed in range(4):
        model = random_model(seed, 40, 3, 0.99, extras=seed % 2)
        cap = np.arange(1, 25)
        solution = softdp.solve(
            model.mdp(), 0.2, max_iter=cap, strict=False, method="value_iteration"
        )
        error = np.abs(solution.value - model.optimal(0.2)).max(-1)
        assert np.all(error <= solution.error_bound) and np.all(solution.iterations <= cap)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_closed_classes_with_different_values(form, precision):
    """Nothing mixes, so the offset cannot help."""
    for seed in range(20):
        a, b = random_model(seed, 3), random_model(seed + 100, 3)
        P = np.zeros((6, 3, 6))
        P[:3, :, :3], P[3:, :, 3:] = a.P, b.P
        model = Model(P, np.concatenate([a.r * 0.1 + 1, b.r * 0.1 - 1]), 0.9995)
        assert_default_accuracy(softdp.solve(model.mdp(form)), model.optimal())


@pytest.mark.parametrize("method", ["auto", "policy_iteration"])
def test_slowly_mixing_models(method, precision):
    """These are large enough for the sparse factorisation, and one compiled program serves all."""
    with jax.enable_x64(True):
        walk = from_mdp(problems.gridworld(["." * 20] * 14 + ["." * 19 + "G"], 0.999, slip=0.2))
        wear = from_mdp(problems.replacement(300, 0.9995))
    wear = wear._replace(P=np.tile(wear.P, (1, 2, 1)), r=np.tile(wear.r, 2))
    rewards = np.random.default_rng(0).random((300, 4))
    cycle = deterministic((np.arange(300)[:, None] + np.array([1, 1, 2, 3])) % 300, rewards, 0.9995)
    for model, alpha in itertools.product([walk, wear, cycle], [0.0, 0.05, 1.0]):
        mdp = model.mdp("sparse", exit_prob=1 - model.P.sum(-1))
        assert_default_accuracy(softdp.solve(mdp, alpha, method=method), model.optimal(alpha))


def test_a_cycle_without_a_direct_solver():
    rewards = np.random.default_rng(0).random(1100)
    step = softdp.Operator(lambda _, v: jax.numpy.roll(v, -1)[:, None], terms=1)
    solution = softdp.solve(softdp.MDP(step, rewards[:, None], 0.999))
    assert_default_accuracy(solution, ring(rewards, 0.999).optimal())


def test_wide_rows():
    rng = np.random.default_rng(0)
    model = Model(rng.dirichlet(np.ones(50), (50, 14)), rng.random((50, 14)), 0.95)
    assert_default_accuracy(softdp.solve(model.mdp("sparse"), 0.1), model.optimal(0.1))


def test_backups_contract_and_are_monotone():
    rng = np.random.default_rng(0)
    for seed in range(10):
        model = random_model(seed, extras=True)
        u, v = rng.normal(size=(2, 6)) * 10
        tu, tv, higher = (softdp.backup(model.mdp(), x, ALPHAS) for x in (u, v, np.maximum(u, v)))
        assert np.abs(tu - tv).max() <= model.gamma * np.abs(u - v).max() + 1e-12
        assert np.all(higher >= np.maximum(tu, tv) - 1e-12)


def test_soft_values_lie_just_above_the_hard_ones():
    for seed in range(10):
        values = softdp.solve(random_model(seed).mdp(), ALPHAS).value
        excess = values - values[0]
        assert np.all(excess >= -1e-8)
        assert np.all(excess <= ALPHAS[:, None] * np.log(3) / 0.1 + 1e-8)
        assert np.all(np.diff(values, axis=0) >= -1e-8) and excess[1].max() < 2e-5


def brute_force(model):
    states, actions = model.r.shape
    policies = list(itertools.product(range(actions), repeat=states))
    values = np.array([model.evaluate(np.eye(actions)[list(policy)]) for policy in policies])
    best = values.max(0)
    return best, [p for p, v in zip(policies, values, strict=True) if np.allclose(v, best)]


@pytest.mark.parametrize("method", METHODS)
def test_brute_force(method):
    stay, indifferent = goto(rewards=[[1, -900], [-900, 1]]), goto(rewards=[[1, 1], [0, 1]])
    assert brute_force(stay)[1] == [(0, 1)] and len(brute_force(indifferent)[1]) == 2
    for model in [stay, indifferent, *(random_model(seed, 4, 3) for seed in range(10))]:
        best, optimal = brute_force(model)
        solution = softdp.solve(model.mdp(), method=method)
        assert_certified(solution, best)
        assert tuple(solution.action.tolist()) in optimal
        assert set(itertools.product(*map(np.flatnonzero, solution.policy))) == set(optimal)


def test_a_start_changes_the_time_but_not_the_answer(precision):
    model = random_model(0, 40, 3, 0.99)
    truth = model.optimal(0.1)
    starts = np.stack([truth, 0 * truth, truth * -1e25, np.arange(40) * 1e6])
    solution = softdp.solve(model.mdp(), 0.1, init=starts)
    assert_default_accuracy(solution, truth)
    assert solution.iterations[0] <= 2 < solution.iterations[1]
