"""Successor features against linear algebra in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import softdp

S, A, D, DISCOUNT = 4, 2, 3, 0.9
RANDOM = np.random.default_rng(0)
P, POLICY = RANDOM.dirichlet(np.ones(S), (S, A)), RANDOM.dirichlet(np.ones(A), S)
POLICY[0] = 1, 0
TERMINAL, ALLOWED = np.arange(S) == S - 1, POLICY > 0
USED = (ALLOWED & ~TERMINAL[:, None])[..., None]
FEATURES = np.where(USED, RANDOM.normal(size=(2, S, A, D)) * [1, 1e-6, 1e6], np.nan)


def model(**options):
    return softdp.MDP(
        P, np.ones((S, A)), DISCOUNT, terminal=TERMINAL, action_mask=ALLOWED, **options
    )


def unrolled(features, steps):
    """The sums for pairs, with 1 to `steps` steps to go."""
    sums = [np.zeros((S, A, D))]
    for _ in range(steps):
        after = np.einsum("sat,tb,...tbd->...sad", P, POLICY, sums[-1])
        sums.append(np.where(USED, features + DISCOUNT * after, 0))
    return np.array(sums[1:])


@jax.numpy_rank_promotion("raise")
@jax.numpy_dtype_promotion("strict")
def test_a_batch_of_features_in_any_units():
    result, q = softdp.successor_features(model(), POLICY, FEATURES), unrolled(FEATURES, 400)[-1]
    value = np.einsum("sa,bsad->bsd", POLICY, q)
    assert_allclose(result.q, q, 1e-8)
    assert_allclose(result.value, value, 1e-8)
    assert (abs(result.value - value).max((1, 2)) <= result.error_bound).all()
    assert result.converged.tolist() == [True, True] and result.error_bound.max() < 1e-2


def test_features_of_states_with_a_horizon_and_their_derivative(float32):
    mdp, features = model(horizon=3, final_value=np.ones(S)), np.eye(S, D)

    def total(features):
        result = softdp.successor_features(mdp, POLICY, features)
        return result.value[0, :, 0] @ mdp.initial, result.q

    gradient, q = jax.jit(jax.grad(total, has_aux=True))(features)
    expected = unrolled(features[:, None], 3)[::-1]
    visits = np.einsum("s,sa,sad->d", mdp.initial, POLICY, expected[0])
    assert_allclose(q, expected, 1e-5)
    assert_allclose(gradient[:, 0], [*visits, 0], 1e-5)


def test_a_derivative_beside_a_bad_traced_lane():
    mdp, features = softdp.MDP(P, POLICY, DISCOUNT), np.ones((2, S, 1, 1))
    features[1, 2] = np.inf

    def steps(features):
        return softdp.successor_features(mdp, POLICY, features, tol=1e-9).q[:, 0, 0, 0]

    q, slope = jax.jit(lambda x: jax.jvp(steps, (x,), (jnp.full_like(x, 2),)))(features)
    assert_allclose([q[0], slope[0]], [10, 20])
    assert np.isnan([q[1], slope[1]]).all()


def test_bad_features_are_refused():
    for message, features in [
        (r"features\[1, 2, 0, 0\] is inf", np.where(FEATURES[1, 2, 0, 0] == FEATURES, np.inf, 0)),
        (r"features\[0, 0\] is nan", np.full((S, D), np.nan)),
        (r"\[\.\.\., 4, 1, D\] in a batch", np.ones((5, S, D))),
        ("must have shape", np.ones(S)),
        ("must have shape", np.ones((S, 0))),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.successor_features(model(), POLICY, features)
