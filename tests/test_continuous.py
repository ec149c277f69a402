"""Discretisation against the closed form of the soft linear-quadratic regulator; the examples."""

import jax
import numpy as np
import pytest

import softdp
from examples import pendulum, two_peaks
from softdp import continuous
from softdp.continuous import Grid

P, H, K, ALPHA, C = 1.702810101036, 0.883132272733, 0.780900112262, 0.5, -2.3916652382
KEY = jax.random.key(0)


def regulator(dynamics=lambda x, u, noise: 0.9 * x + 0.5 * u + 0.5 * noise):
    return continuous.discretise(
        dynamics,
        lambda x, u: -(x @ x + 0.5 * u @ u),
        0.9,
        states=Grid(-5, 5, 81),
        actions=Grid(-7, 7, 57),
        noise=continuous.Normal(1, 5),
    )


@pytest.fixture(scope="module")
def solution():
    return continuous.solve(regulator(), ALPHA)


def test_the_error_falls_with_the_spacing_and_is_estimated(solution):
    x = solution.model.states.points[24:57]
    finer = continuous.solve(solution.model.refined(), ALPHA)
    coarse, fine = (abs(s.value(x) - (C - P * x[:, 0] ** 2)) for s in (solution, finer))
    assert fine.max() < coarse.max() / 3 < 0.02
    ratio = continuous.discretisation_error(solution)[24:57] / coarse
    assert 1 < ratio.min() <= ratio.max() < 2


def test_the_policy_between_grid_states(solution):
    u, x = np.linspace(-7, 7, 1401), np.array([1.03])
    density = solution.density(x, u[:, None]) * 0.01
    moments = [density.sum(), density @ u, density @ (u + K * x) ** 2]
    np.testing.assert_allclose(moments, [1, -K * x[0], ALPHA / (2 * H)], 0.01)
    assert abs(solution.sample(KEY, np.tile(x, (4000, 1))).mean() + K * x[0]) < 0.04


def test_a_coarse_action_grid_is_reported(solution):
    np.testing.assert_allclose(solution.coarseness[40], 0.25 / (ALPHA / (2 * H)) ** 0.5, 0.03)
    with pytest.warns(continuous.CoarseActionsWarning, match="alpha = 0.01"):
        assert continuous.solve(solution.model, 0.01).too_coarse


def test_uniform_policies_give_up_their_kl_at_every_step(solution):
    result = continuous.projected_policy_iteration(
        solution.model, ALPHA, softdp.Uniform(1), key=KEY
    )
    np.testing.assert_allclose(result.gap[24:57], ALPHA * np.log(np.pi * np.e / 6) / 0.2, 0.02)
    assert (np.diff(result.history, axis=0) > -1e-6).all()


def test_bad_input_is_refused(solution):
    with pytest.raises(ValueError, match="empty"):
        Grid(1, 1, 5)
    with pytest.raises(ValueError, match="alpha"):
        continuous.solve(solution.model, 0.0)
    with pytest.raises(ValueError, match="dynamics"):
        regulator(lambda x, u, noise: x * np.nan)


def test_the_two_peaks_example(tmp_path):
    kl = two_peaks.main(["--small", "--out", str(tmp_path / "plot.png")])
    assert kl[0.2, "mixture of 2"] < 0.05 < kl[0.2, "Gaussian"]
    assert (tmp_path / "plot.png").exists()


def test_the_pendulum_example(tmp_path):
    returns = pendulum.main(["--small", "--out", str(tmp_path / "plot.png")])
    assert returns[0.05] > max(-200, returns[10.0])
    assert (tmp_path / "plot.png").exists()
