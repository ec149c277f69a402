"""`project`, against closed forms. Targets are `Partial`s, so tests share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import softdp
from softdp import Gaussian, GaussianMixture, Status, Uniform, project

KEY = jax.random.key(0)


def quadric(mean, white, signs, slope, u):
    return slope @ u - signs @ (white @ (u - mean)) ** 2 / 2


def target(mean=(0, 0), white=((1, 0), (0, 1)), signs=(1, 1), slope=(0, 0)):
    return Partial(quadric, *(np.array(x, float) for x in (mean, white, signs, slope)))


@pytest.mark.parametrize("alpha", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("scales", [(1, 1), (1e-3, 1e3)])
def test_a_quadratic_projects_onto_its_exact_gaussian(alpha, scales):
    mean, factor = np.array([300, -2000]), np.diag(scales) @ [[1, 0], [0.99, 0.14]]
    fit = project(target(mean, np.linalg.inv(factor)), alpha, Gaussian(2), key=KEY)
    log_z = np.log(2 * np.pi * alpha * np.linalg.det(factor))
    np.testing.assert_allclose(fit.distribution.mean, mean)
    np.testing.assert_allclose(fit.distribution.covariance, alpha * factor @ factor.T, 1e-5)
    np.testing.assert_allclose(
        [fit.objective / alpha, fit.log_z, fit.kl], [log_z, log_z, 0], 0, 6e-3
    )


@pytest.mark.parametrize(
    "q_fn",
    [
        target(signs=(0, 0)),
        target(signs=(0, 0), slope=(1, 2)),
        target(signs=(1, -1)),
        target(white=((1, -0.7), (0, 0))),
    ],
)
def test_an_infinite_integral_is_loud(q_fn):
    with pytest.raises(softdp.ConvergenceError, match="no finite integral"):
        project(q_fn, 1.0, Gaussian(2), key=KEY)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 0.0}, "alpha"),
        ({"alpha": -1.0}, "alpha"),
        ({"bounds": (1, 1)}, "empty"),
        ({"q_fn": target(mean=(np.nan, 0))}, "NaN"),
        ({"q_fn": jnp.sin}, "scalar"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        project(**{"q_fn": target(), "alpha": 1.0, "family": Gaussian(2), "key": KEY, **change})


def test_a_mixture_finds_three_modes_from_every_key(float32):
    means, sigma = np.array([[4, 4], [-5, 2], [0, -7]]), np.array([0.2, 1, 0.5])
    weights = np.array([0.1, 0.6, 0.3])

    def q_fn(u):
        logs = jax.scipy.stats.norm.logpdf(u, means, sigma[:, None]).sum(1)
        return jax.nn.logsumexp(logs + np.log(weights))

    fit = jax.vmap(lambda key: project(q_fn, 1.0, GaussianMixture(2, 3), key=key))
    fits = fit(jax.random.split(KEY, 16))
    assert fits.converged.all() and (abs(fits.objective) < 0.01).all() and (fits.kl < 0.01).all()
    u = fits.distribution.sample(KEY, (500,))
    np.testing.assert_allclose(u.mean((0, 1)), weights @ means, atol=0.2)
    np.testing.assert_allclose(fits.distribution.log_prob(u)[0], jax.vmap(q_fn)(u[0]), atol=0.05)


def test_a_bounded_uniform_with_a_bad_lane():
    def fit(alpha):
        return project(lambda u: -(u[0] ** 2) / 2, alpha, Uniform(1), key=KEY, bounds=(-3, 3))

    fits = jax.vmap(fit)(jnp.array([0.25, 100.0, -1.0]))
    assert list(fits.status) == [Status.CONVERGED, Status.CONVERGED, Status.INVALID]
    np.testing.assert_allclose(fits.distribution.high[:, 0], [0.75**0.5, 3, np.nan], 0.01)
    np.testing.assert_allclose(fits.kl[0], np.log(np.pi * np.e / 6) / 2, atol=0.01)
    np.testing.assert_allclose(fits.objective[0], 0.25 * (fits.log_z - fits.kl)[0])
    assert abs(fits.distribution.sample(KEY, 100)[:, :2]).max() <= 3
