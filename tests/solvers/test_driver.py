"""The one loop: it counts, stops lane by lane, and can be resumed by another method."""

import jax
import jax.numpy as jnp
import numpy as np
from blocks import centred, operator_of
from numpy.testing import assert_allclose
from oracle import random_model

from softdp import Status
from softdp._core.status import INVALID, RUNNING
from softdp._linear.system import Solvers
from softdp._solvers import driver
from softdp._solvers.criteria.discounted import Discounted
from softdp._solvers.methods.policy_iteration import PolicyIteration
from softdp._solvers.methods.value_iteration import ValueIteration


def test_another_method_resumes_the_lanes_that_were_stopped():
    model, alphas = random_model(0, gamma=0.99), [0.0, 0.5, 0.5, 0.5]
    operator, start = operator_of(model.mdp(), alphas), np.zeros((4, 6))
    start[2] = model.optimal(0.5)

    @jax.jit
    def run():
        tol, limit = jnp.full(4, 1e-9), jnp.full(4, 100, np.int32)
        status = jnp.array([RUNNING, RUNNING, RUNNING, INVALID])
        brief = Discounted(operator, tol, limit // 25, contracts=True)
        stopped = brief.run([(ValueIteration(), None)], centred(start), 0 * limit, status)
        criterion, newton = Discounted(operator, tol, limit), PolicyIteration(Solvers(True, False))
        done = driver.run(operator, criterion, newton, stopped.resumed(limit), limit)
        return stopped, criterion.result(done)

    stopped, result = run()
    assert stopped.status.tolist() == [Status.MAX_ITER] * 2 + [Status.CONVERGED, Status.INVALID]
    assert stopped.iterations.tolist() == [4, 4, 1, 0]
    assert result.status.tolist() == [Status.CONVERGED] * 3 + [Status.INVALID]
    assert (result.iterations[:2] > 4).all() and result.iterations[2:].tolist() == [1, 0]
    assert_allclose(result.value.T[:3], [model.optimal(alpha) for alpha in alphas[:3]], atol=1e-9)
