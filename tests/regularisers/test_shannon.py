"""What the solvers assume of a regulariser."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from softdp._regularisers.shannon import LogSumExp


@pytest.mark.parametrize("actions", [3, 20])
def test_the_methods_agree_with_each_other(actions):
    rng, shannon = np.random.default_rng(0), LogSumExp()
    q, log_weights = rng.normal(size=(2, 4, actions))
    q[:, 1] = -np.inf

    @jax.jit
    def views(*arguments):
        policy = shannon.policy(*arguments, 1)
        slope = jax.grad(lambda q: shannon.value(q, *arguments[1:], 1).sum())(arguments[0])
        return (
            (shannon.maximum(*arguments, 1), shannon.policy_value(policy, *arguments, 1)),
            (shannon.greedy_bonus(*arguments, 1), shannon.bonus(policy, log_weights, 1)),
            (policy, slope),
            (policy, jax.numpy.exp(shannon.log_policy(*arguments, 1))),
        )

    pairs = views(q, np.array([[0], [1e-3], [1], [1e3]]), log_weights)
    for one, other in pairs:
        assert_allclose(one, other, rtol=1e-12, atol=1e-14)
    assert np.abs(pairs[1][0]).max() <= shannon.bounds(actions, np.abs(log_weights).max())[0]
