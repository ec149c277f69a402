"""Every format answers the solvers' questions as its dense array would."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import random_model

import softdp
from softdp._model.mdp import arrays_of
from softdp._transitions.base import Choice


@pytest.mark.parametrize("form", ["dense", "sparse", "operator", "ragged"])
def test_a_kernel_against_its_array(form):
    rng, model = np.random.default_rng(0), random_model(0, 100 if form == "ragged" else 6)
    P = model.P
    if form == "ragged":
        P[0, 0] = 1 / len(P)
        kernel = arrays_of(softdp.from_arrays(P, model.r, 0.9, layout="sas")).kernel
        assert type(kernel).__name__ == "Ragged"
    else:
        kernel = arrays_of(model.mdp(form)).kernel
    value = rng.normal(size=(len(P), 1))

    @jax.jit
    def answers(weights):
        chains = [kernel.chain(Choice.of(weights[..., None]), flip) for flip in (False, True)]
        products = [chain.using(lambda apply: apply(value)) for chain in chains]
        expectations = kernel.expected_next_value(value), kernel.expected_change(value)
        return *expectations, kernel.matrix(weights), *products

    for weights in (rng.random(model.r.shape), np.eye(3)[rng.integers(3, size=len(P))]):
        matrix = np.einsum("sa,sat->st", weights, P)
        truth = P @ value, P @ value - value[:, None], matrix, matrix @ value, matrix.T @ value
        for ours, theirs in zip(answers(weights), truth, strict=True):
            assert_allclose(ours, theirs, atol=1e-13)


def test_the_bound_of_an_operator_covers_rounding_that_it_was_not_told_of():
    P = np.full((4, 1, 4), 1 / 4, np.float32)
    rewards = np.random.default_rng(0).random((4, 1))
    narrow = softdp.Operator(lambda _, value: P @ value.astype(np.float32))
    solution = softdp.solve(softdp.MDP(narrow, rewards, 0.9))
    error = np.abs(solution.value - (rewards[:, 0] + 9 * rewards.mean())).max()
    assert 1e-10 < error <= solution.error_bound
