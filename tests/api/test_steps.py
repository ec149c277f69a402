"""The single steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import random_model
from scipy import special

import softdp


def test_soft_value_and_policy_on_any_array():
    rng = np.random.default_rng(0)
    q, weights = rng.normal(size=(2, 5, 20)), rng.random(20)
    alpha = np.array([[0.5], [2.0]])
    scaled = q / alpha[..., None]
    expected = alpha * special.logsumexp(scaled, -1, weights)
    assert_allclose(softdp.soft_value(q, alpha, weights=weights), expected)
    policy = softdp.soft_policy(q, alpha, weights=weights)
    assert_allclose(policy, special.softmax(scaled + np.log(weights), -1))
    assert_allclose(softdp.soft_value(q, 0), q.max(-1))
    assert_allclose(softdp.soft_value(q, 1.0, policy=q.argmax(-1)), q.max(-1))


def test_improvement_is_a_kl_projection():
    rng = np.random.default_rng(0)
    q, weights, policy = rng.normal(size=(7, 4)), rng.random(4), rng.dirichlet(np.ones(4), 7)
    policy[0] = [0.5, 0.5, 0, 0]
    kl = special.rel_entr(policy, softdp.soft_policy(q, 0.3, weights=weights)).sum(-1)
    best = softdp.soft_value(q, 0.3, weights=weights)
    assert_allclose(softdp.soft_value(q, 0.3, policy=policy, weights=weights), best - 0.3 * kl)


def test_forbidden_and_tied_actions(precision):
    q = [[1, -np.inf, 1], [-np.inf, -np.inf, -np.inf]]
    assert_allclose(softdp.soft_value(q, 1.0), [1 + np.log(2), -np.inf], rtol=1e-6)
    assert softdp.soft_policy(q[0], 0).tolist() == [0.5, 0, 0.5]
    assert softdp.soft_policy([5, 1], 0, weights=[0, 1]).tolist() == [0, 1]
    for alpha in (0.0, 1e-30, 1.0):
        for mode in (jax.jacfwd, jax.jacrev):
            by_q, by_alpha = jax.jit(mode(softdp.soft_value, (0, 1)))(jnp.array(q[0]), alpha)
            assert_allclose(by_q, [0.5, 0, 0.5])
            assert_allclose(by_alpha, np.log(2), rtol=1e-6)


def test_backup_and_q_values():
    model = random_model(0, extras=True)
    value = np.random.default_rng(1).normal(size=6)
    assert_allclose(softdp.q_values(model.mdp(), value), model.q(value))
    fixed = model.optimal(0.4)
    assert_allclose(softdp.backup(model.mdp("sparse"), fixed, 0.4), fixed)
    policy = model.greedy(model.q(value), 1.0)
    own = model.evaluate(policy, 0.4)
    assert_allclose(softdp.backup(model.mdp(), own, [0.4] * 2, policy=policy), [own] * 2)


def test_terminal_states_are_zero_whatever_the_value_says():
    mdp = softdp.MDP([[[0, 1]] * 2] * 2, [[1, 1], [1, 1]], 0.9, terminal=[0, 1])
    assert softdp.q_values(mdp, [3, 5]).tolist() == [[1, 1], [0, 0]]
    assert_allclose(softdp.backup(mdp, [3, 5], 1), [1 + np.log(2), 0])


def test_bad_input():
    for message, arguments in [
        ("alpha is -1", {"alpha": -1}),
        ("weights", {"weights": [1, -1]}),
        ("sums to 0.9", {"policy": [0.9, 0.0]}),
        ("forbidden", {"policy": [0.5, 0.5]}),
        ("numbered 0 to 1", {"policy": 2}),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.soft_value([1, -np.inf], **{"alpha": 1, **arguments})
    assert np.isnan(jax.jit(softdp.soft_value)(np.ones(2), -1.0))
