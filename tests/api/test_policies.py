"""Given policies: evaluation, occupancy, comparison, simulation, and tuning α."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_certified, deterministic, from_mdp, goto, random_model

import softdp
from softdp import Order, problems


def random_policy(model, seed):
    return model.greedy(model.q(np.random.default_rng(seed).normal(size=len(model.r))), 1.0)


@pytest.mark.parametrize(("form", "states"), [("dense", 6), ("sparse", 40), ("operator", 6)])
def test_evaluate_and_occupancy(form, states):
    model = random_model(0, states, gamma=0.99, extras=True)
    mdp, policy = model.mdp(form), random_policy(model, 0)
    result = softdp.evaluate(mdp, policy, 0.3)
    assert_certified(result, model.evaluate(policy, 0.3))
    assert_allclose(result.q, model.q(model.evaluate(policy, 0.3)), atol=1e-8)
    assert_allclose(result.returns, model.evaluate(policy), atol=1e-8)
    assert_allclose(result.returns + 0.3 * result.entropy, result.value, atol=1e-8)
    visits = model.occupancy(policy, np.full(states, 1 / states))
    assert_allclose(softdp.occupancy(mdp, policy), visits, atol=1e-9)


def test_a_slow_chain(precision):
    mdp = problems.replacement(600, 0.9995)
    with jax.enable_x64(True):
        model = from_mdp(problems.replacement(600, 0.9995))
    actions = (np.arange(600) > np.array([[100], [500]])).astype(int)
    policies = np.eye(2)[actions]
    truth = np.stack([model.evaluate(policy) for policy in policies])
    assert assert_certified(softdp.evaluate(mdp, actions), truth).max() < 1e-4 * np.abs(truth).max()
    visits = [model.occupancy(policy, np.full(600, 1 / 600)) for policy in policies]
    assert_allclose(
        softdp.occupancy(mdp, actions), visits, rtol=1e-8 if precision == "float64" else 1e-3
    )


def test_soft_improvement_never_lowers_a_value():
    for seed in range(5):
        model = random_model(seed, gamma=0.99, extras=True)
        mdp, policy = model.mdp(), random_policy(model, seed)
        for _ in range(3):
            q = softdp.evaluate(mdp, policy, 0.3).q
            policy, before = softdp.soft_policy(q, 0.3, weights=model.w), policy
            assert int(softdp.compare(mdp, policy, before, 0.3)) in (Order.BETTER, Order.EQUAL)


def test_compare():
    mdp = softdp.MDP(np.eye(2)[:, None].repeat(2, 1), [[1, 0], [1, 0]], 0.9)
    others = np.array([[0, 1], [1, 1], [0, 0], [1, 0]])
    orders = [Order.EQUAL, Order.BETTER, Order.WORSE, Order.INCOMPARABLE]
    assert softdp.compare(mdp, [0, 1], others).tolist() == orders


def test_bad_policies():
    mdp = goto(rewards=[[1, -np.inf], [0, 2]]).mdp()
    for message, policy in [
        (r"policy\[1\] sums to 0.5", [[1, 0], [0.5, 0]]),
        (r"policy\[0, 1\] is 0.5, but that action is forbidden", [[0.5, 0.5], [1, 0]]),
        (r"policy\[0\] is 1, a forbidden", [1, 1]),
        (r"policy\[1\] is -1", [0, -1]),
        ("integers are actions", [0.0, 1.0]),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.evaluate(mdp, policy)
    assert np.isnan(jax.jit(softdp.occupancy)(mdp, np.array([1, 1]))).all()


@pytest.mark.parametrize(("form", "horizon"), [("dense", None), ("sparse", None), ("sparse", 4)])
def test_simulated_returns(form, horizon):
    model = random_model(1, gamma=0.8, extras=True)
    mdp = model.mdp(form, terminal=np.arange(6) == 5, horizon=horizon)
    policy = softdp.solve(mdp, 1.0).policy
    walks = softdp.simulate(jax.random.key(0), mdp, policy, 50, episodes=20_000)
    returns = walks.rewards @ 0.8 ** np.arange(50)
    exact = softdp.evaluate(mdp, policy).value.reshape(-1, 6)[0] @ mdp.initial
    assert abs(returns.mean() - exact) < 4 * returns.std() / 20_000**0.5
    assert (walks.alive[:, 1:] == (walks.alive & ~walks.done)[:, :-1]).all()


def test_an_operator_says_that_it_cannot_be_sampled():
    with pytest.raises(ValueError, match="cannot be sampled"):
        softdp.simulate(jax.random.key(0), goto().mdp("operator"), [0, 1], 3)


def test_tune_alpha_finds_the_smallest_of_several():
    mdp = softdp.from_gymnasium("FrozenLake-v1", 0.99)
    entropies = softdp.solve(mdp, [1e-5, 0.1, 100]).entropy[:, ~mdp.terminal].mean(1)
    assert_allclose(entropies, [0.06, 0.36, 0.30], atol=0.006)
    tuned = softdp.tune_alpha(mdp, [0.2, 0.33])
    assert_allclose(tuned.entropy, [0.2, 0.33], atol=1e-7)
    lower = softdp.solve(mdp, np.geomspace(1e-6, 0.99, 40)[:, None] * tuned.alpha)
    assert np.all(lower.entropy[..., ~mdp.terminal].mean(-1) < np.array([0.2, 0.33]))
    with pytest.raises(ValueError, match=r"target_entropy\[1\].*attainable mean entropy is 0.06"):
        softdp.tune_alpha(mdp, [0.2, 1.38])


@pytest.mark.parametrize("states", [6, 60])
def test_occupancy_in_float32_is_right_or_fails(states, float32):
    half, gamma, failures = states // 2, 0.999999, 0
    for seed in range(6):
        model = random_model(seed, states, gamma=gamma)
        if seed % 2:  # two classes, between which rounding moves mass
            model.P[:] = 0
            model.P[:half, :, :half] = random_model(seed, half).P
            model.P[half:, :, half:] = random_model(seed + 100, half).P
        policy = np.full((states, 3), 1 / 3)
        truth = model.occupancy(policy, np.full(states, 1 / states))
        try:
            visits = softdp.occupancy(model.mdp("sparse"), policy)
        except softdp.ConvergenceError as error:
            assert seed % 2 and "float32" in str(error)
            failures += 1
        else:
            assert np.abs(visits - truth).sum() <= 1e-3 * truth.sum()
    assert failures == (3 if states > 48 else 0)  # elimination resolves any lifetime


def test_policies_in_narrow_types():
    model = random_model(0, 6, 300)
    policy = jax.nn.softmax(jax.numpy.asarray(model.r, "bfloat16"))
    truth = model.evaluate(np.asarray(policy, float))
    assert_certified(softdp.evaluate(model.mdp(), policy), truth)
    rows = np.asarray(policy, float)
    assert_allclose(softdp.soft_value(model.r, 0, policy=policy), np.average(model.r, 1, rows))
    actions = np.full(6, 255, np.uint8)
    chosen = jax.jit(lambda actions: softdp.soft_value(model.r, 0, policy=actions))(actions)
    assert_allclose(chosen, model.r[:, 255])


def test_a_huge_penalty_does_not_hide_a_low_temperature():
    plain, penalised = (
        deterministic([[0, 1, 0]] * 2, [[1, 0, worst], [0, 2, worst]], 0.9).mdp()
        for worst in (-np.inf, -1e12)
    )
    assert_allclose(*(softdp.tune_alpha(mdp, 0.3).alpha for mdp in (plain, penalised)), rtol=1e-7)
