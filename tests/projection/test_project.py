"""`project`, against closed forms. Targets are `Partial`s, so tests share compiled programs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import softdp
from softdp import Gaussian, GaussianMixture, Status, Uniform, project
from softdp._projection.distributions import Flat, Normals
from softdp._projection.target import Bounds

KEY = jax.random.key(0)


@pytest.fixture
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def quadric(mean, white, signs, slope, spike, u):
    smooth = slope @ u - signs @ (white @ (u - mean)) ** 2 / 2
    return jnp.maximum(smooth, spike[0] - spike[1] * ((u - spike[2:]) ** 2).sum())


def target(
    mean=(0, 0), white=((1, 0), (0, 1)), signs=(1, 1), slope=(0, 0), spike=(-np.inf, 0, 0, 0)
):
    """A quadric, or a second mode where that is higher: `spike` is (height, sharpness, *place)."""
    return Partial(quadric, *(np.array(x, float) for x in (mean, white, signs, slope, spike)))


def on_a_line(spike, u):
    return jnp.maximum(-(u[0] ** 2) / 2, spike[0] - spike[1] * (u[0] - spike[2]) ** 2)


def spikes(dim, sharpness, reach, count):
    """Narrow modes on the slope of a standard normal, with 1 to 3 nats more mass; and that mass."""
    rng = np.random.default_rng(0)
    place = rng.normal(size=(count, dim))
    place *= rng.uniform(0.7, reach, (count, 1)) / np.linalg.norm(place, axis=1, keepdims=True)
    sharp = np.exp(rng.uniform(*np.log(sharpness), count))
    log_mass = dim / 2 * np.log(2 * np.pi) + rng.uniform(1, 3, count)
    return np.c_[log_mass - dim / 2 * np.log(np.pi / sharp), sharp, place], log_mass


@jax.vmap
def bounded_uniform(alpha, spike):
    return project(Partial(on_a_line, spike), alpha, Uniform(1), key=KEY, bounds=(-3, 3))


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
        ({"scan": 0}, "scan"),
        ({"scan": 50, "family": Gaussian(3)}, "one or two dimensions"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        project(**{"q_fn": target(), "alpha": 1.0, "family": Gaussian(2), "key": KEY, **change})


def bells(means, sigma, weights, u):
    logs = jax.scipy.stats.norm.logpdf(u[None], means, sigma[:, None]).sum(1)
    return jax.nn.logsumexp(logs + jnp.log(weights))


@pytest.mark.parametrize(
    ("means", "sigma"),
    [
        ([[4, 4], [-5, 2], [0, -7]], [0.2, 1, 0.5]),
        ([[2.2, 1], [0, 0], [-1, -2.6]], [0.04, 1, 0.06]),  # two hide on the slope of the third
    ],
)
def test_a_mixture_finds_three_modes_from_every_key(float32, means, sigma):
    means, sigma, weights = np.array(means, float), np.array(sigma), np.array([0.1, 0.6, 0.3])
    q_fn = Partial(bells, means, sigma, weights)
    fit = jax.vmap(lambda key: project(q_fn, 1.0, GaussianMixture(2, 3), key=key))
    fits = fit(jax.random.split(KEY, 16))
    assert fits.converged.all() and (abs(fits.objective) < 0.01).all() and (fits.kl < 0.01).all()
    u = fits.distribution.sample(KEY, (500,))
    np.testing.assert_allclose(u.mean((0, 1)), weights @ means, atol=0.2)
    np.testing.assert_allclose(fits.distribution.log_prob(u)[0], jax.vmap(q_fn)(u[0]), atol=0.05)

    def drawn(log_weights):
        return dataclasses.replace(fits.distribution, log_weights=log_weights).sample(KEY).sum()

    with pytest.raises(TypeError, match="not differentiable in its weights"):
        jax.eval_shape(jax.grad(drawn), fits.distribution.log_weights)


def test_a_narrower_but_heavier_mode_is_found_in_six_dimensions():
    sigma, weights = np.array([1, 0.35]), np.array([0.3, 0.7])
    for seed, means in enumerate(np.random.default_rng(0).uniform(-3, 3, (20, 2, 6))):
        q_fn = Partial(bells, means, sigma, weights)
        fit = project(q_fn, 1.0, Gaussian(6), key=jax.random.key(seed))
        assert abs(fit.objective - np.log(0.7)) < 0.02, seed


def test_a_bounded_uniform_with_a_bad_lane():
    fits = bounded_uniform(jnp.array([0.25, 100.0, -1.0]), np.tile([-np.inf, 0, 0], (3, 1)))
    assert list(fits.status) == [Status.CONVERGED, Status.CONVERGED, Status.INVALID]
    np.testing.assert_allclose(fits.distribution.high[:, 0], [0.75**0.5, 3, np.nan], 0.01)
    np.testing.assert_allclose(fits.kl[0], np.log(np.pi * np.e / 6) / 2, atol=0.01)
    np.testing.assert_allclose(fits.objective[0], 0.25 * (fits.log_z - fits.kl)[0])
    assert abs(fits.distribution.sample(KEY, 100)[:, :2]).max() <= 3


def test_a_narrow_mode_is_found_whatever_the_key(float32, strict_promotion):
    def q_fn(u):
        return jnp.maximum(-(u[0] ** 2), 5 - 100 * (u[0] - 3) ** 2)

    fits = jax.vmap(lambda key: project(q_fn, 1.0, Gaussian(1), key=key))(
        jax.random.split(KEY, 300)
    )
    np.testing.assert_allclose(fits.objective, 5 + np.log(np.pi / 100) / 2, atol=0.01)


def test_narrow_modes_are_found_anywhere_on_a_slope():
    for seed, (spike, log_mass) in enumerate(zip(*spikes(2, (10, 300), 9, 100), strict=True)):
        fit = project(target(spike=spike), 1.0, Gaussian(2), key=jax.random.key(seed))
        assert abs(fit.objective - log_mass) < 0.02, spike


@pytest.mark.parametrize(
    ("width", "spike"),
    [
        (0.01, (8, 1e6, 0.02, -0.01)),  # both modes lie in one cell of the first scan
        (100, (8, 0.01, 200, -100)),  # the slope reaches far beyond the search range
        (1, (2, 1, -60, 45)),  # and here the better mode does
    ],
)
def test_the_search_follows_the_scale_of_the_target(width, spike):
    fit = project(target(white=np.eye(2) / width, spike=spike), 1.0, Gaussian(2), key=KEY)
    np.testing.assert_allclose(fit.objective, spike[0] + np.log(np.pi / spike[1]), atol=0.02)


def test_a_bounded_uniform_finds_narrow_modes():
    every, log_mass = spikes(1, (100, 1e5), 2.8, 120)
    for some, masses in zip(every.reshape(-1, 3, 3), log_mass.reshape(-1, 3), strict=True):
        best = masses - np.log(np.pi * np.e / 6) / 2
        np.testing.assert_allclose(bounded_uniform(jnp.ones(3), some).objective, best, atol=0.02)


def test_a_derivative_is_refused_where_it_is_used():
    def objective(alpha=1.0, q_fn=None):
        return project(q_fn or target(), alpha, Gaussian(2), key=KEY).objective

    def through_partial(slope):
        args = target().args
        return objective(q_fn=Partial(quadric, *args[:3], slope * np.ones(2), args[4]))

    def closed_over(scale):
        fit = project(lambda u: -scale * u @ u, 1.0, Uniform(3), key=KEY)
        return fit.distribution.high[0]

    for derivative in (
        jax.grad(objective),
        jax.jacfwd(objective),
        jax.grad(through_partial),
        lambda x: jax.eval_shape(jax.grad(closed_over), x),
    ):
        with pytest.raises(TypeError, match="project is not differentiable"):
            derivative(1.0)
    as_constant = jax.grad(lambda alpha: alpha * jax.lax.stop_gradient(objective(alpha)))
    np.testing.assert_allclose(as_constant(1.0), np.log(2 * np.pi), atol=0.01)


@pytest.mark.parametrize("bounds", [None, Bounds(np.full((4, 2), -3.0), np.full((4, 2), 3.0))])
def test_distributions_work_under_strict_promotion(bounds, strict_promotion):
    ones = np.ones((4, 3, 2))
    mixture = Normals(np.log(ones[..., 0] / 3), ones, ones[..., None] * np.eye(2), bounds)
    for policy in mixture, Flat(ones[:, 0], ones[:, 0] / 2, bounds):
        shapes = jax.eval_shape(
            lambda one: (one.log_prob(one.sample(KEY, 5)), one.mean, one.covariance), policy
        )
        assert [x.shape for x in shapes] == [(5, 4), (4, 2), (4, 2, 2)]
