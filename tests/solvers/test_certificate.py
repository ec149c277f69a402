"""What one backup proves, for values that no solver has touched."""

import jax
import numpy as np
import pytest
from blocks import centred, operator_of
from numpy.testing import assert_allclose
from oracle import goto, random_model

from softdp._solvers.certificate import certify

ALPHAS = np.array([0, 0.1, 3])


@jax.jit
def certified(operator, value):
    backup = operator.backup(value)
    proof = certify(operator, backup)
    return (value.offset + proof.shift + (value.rest + backup.residual)).T, proof


@pytest.mark.parametrize("extras", [False, True])
def test_the_bound_holds_at_any_distance_and_closes_in(extras, precision):
    rng = np.random.default_rng(0)
    for seed in range(10):
        model = random_model(seed, gamma=[0.5, 0.99][seed % 2], extras=extras)
        truth = np.stack([model.optimal(alpha) for alpha in ALPHAS])
        operator = operator_of(model.mdp(), ALPHAS)
        for distance in (1e3, 1, 1e-4, 0):
            start = truth + distance * (rng.normal(size=truth.shape) + rng.normal())
            value, proof = certified(operator, centred(start))
            assert np.all(np.abs(np.asarray(value, float) - truth).max(1) <= proof.bound)
        assert np.all(
            proof.bound <= 100 * np.finfo(precision).eps * proof.scale / (1 - model.gamma)
        )


def test_a_constant_error_is_removed_in_one_backup():
    model = goto(0.99)
    truth = np.stack([model.optimal(alpha) for alpha in ALPHAS])
    value, proof = certified(operator_of(model.mdp(), ALPHAS), centred(truth + 1000))
    assert_allclose(value, truth, rtol=1e-11)
    assert_allclose(proof.shift, -990)
    assert np.all(proof.bound < 1e-9)
