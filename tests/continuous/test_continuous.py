"""Discretisation against the closed form of the soft linear-quadratic regulator; the examples."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import softdp
from examples import pendulum, two_peaks
from softdp import continuous
from softdp.continuous import Grid

P, H, K, ALPHA, C = 1.702810101036, 0.883132272733, 0.780900112262, 0.5, -2.3916652382
KEY = jax.random.key(0)


def drift(x, u, noise):
    return 0.9 * x + 0.5 * u + 0.5 * noise


def cost(x, u):
    return -(x @ x + 0.5 * u @ u)


def regulator(dynamics=drift, reward=cost, box=(-5, 5), discount=0.9, **options):
    return continuous.discretise(
        dynamics,
        reward,
        discount,
        states=Grid(*box, 81),
        actions=Grid(-7, 7, 57),
        noise=continuous.Normal(1, 5),
        **options,
    )


def strict_promotion(test):
    return jax.numpy_rank_promotion("raise")(jax.numpy_dtype_promotion("strict")(test))


@pytest.fixture(scope="module")
def solution():
    return continuous.solve(regulator(), ALPHA)


@strict_promotion
def test_the_error_falls_with_the_spacing_and_is_estimated(solution):
    x = solution.model.states.points[24:57]
    finer = continuous.solve(solution.model.refined(), ALPHA)
    coarse, fine = (abs(s.value(x) - (C - P * x[:, 0] ** 2)) for s in (solution, finer))
    assert fine.max() < coarse.max() / 3 < 0.02
    ratio = continuous.discretisation_error(solution)[24:57] / coarse
    assert 1 < ratio.min() <= ratio.max() < 2


@strict_promotion
def test_the_policy_between_grid_states(solution):
    u, x = np.linspace(-7, 7, 1401), np.array([1.03])
    density = solution.density(x, u[:, None]) * 0.01
    moments = [density.sum(), density @ u, density @ (u + K * x) ** 2]
    np.testing.assert_allclose(moments, [1, -K * x[0], ALPHA / (2 * H)], 0.01)
    assert abs(solution.sample(KEY, np.tile(x, (4000, 1))).mean() + K * x[0]) < 0.04


@strict_promotion
def test_a_coarse_action_grid_is_reported(solution):
    np.testing.assert_allclose(solution.coarseness[40], 0.25 / (ALPHA / (2 * H)) ** 0.5, 0.03)
    with pytest.warns(continuous.CoarseActionsWarning, match="alpha = 0.01"):
        assert continuous.solve(solution.model, 0.01).too_coarse


def test_a_policy_narrower_than_the_grid_is_resolved():
    def wells(x, u):  # one lies on a point of the grid, and one between two
        return jnp.maximum(-((u[0] + 2) ** 2), -4 * (u[0] - 1.37) ** 2) - (u[1] - x[0]) ** 2 / 100

    actions, alpha, x = Grid(-4, 4, [9, 9]), 1e-3, np.array([0.5])
    model = continuous.discretise(
        lambda x, u, noise: x, wells, 0.0, states=Grid(0, 1, 2), actions=actions
    )
    narrow = continuous.solve(model, alpha, warn=False)
    u = np.asarray(narrow.sample(KEY, np.tile(x, (1000, 1))))
    left = u[u[:, 0] < 0]
    np.testing.assert_allclose([len(left) / len(u), *left.mean(0)], [2 / 3, -2, 0.5], atol=0.04)
    np.testing.assert_allclose(left.std(0), np.sqrt(alpha / 2) * np.array([1, 10]), 0.1)

    def log_peak(alpha):
        return dataclasses.replace(narrow, alpha=alpha).log_density(x, [1.37, 0.5])

    peak, slope = jax.value_and_grad(log_peak)(alpha)
    np.testing.assert_allclose([peak, slope], [-np.log(15 * np.pi * alpha), -1 / alpha], 5e-3)


def test_a_sample_is_never_a_forbidden_action():
    def reward(x, u):
        return jnp.where(u[0] > 0.52, -jnp.inf, 0)

    grids = {"states": Grid(0, 1, 2), "actions": Grid(0, 1, 11)}
    model = continuous.discretise(lambda x, u, noise: x, reward, 0.0, **grids)
    u = continuous.solve(model, 1.0, warn=False).sample(KEY, np.zeros((1000, 1)))
    assert 0.5 < u.max() <= 0.52


@strict_promotion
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
    with pytest.raises(ValueError, match="clip"):
        regulator(clip=[True, False])


@pytest.mark.parametrize(
    ("box", "dynamics"),
    [
        ((-1, 1), drift),
        ((-2, 2), drift),
        ((-1, 9), drift),
        ((-5, 5), lambda x, u, noise: 1.5 * x + 0.2 * u),  # only the outer states run away
    ],
)
def test_a_box_that_the_policy_leaves_is_refused(box, dynamics):
    message = rf"box of states \[{box[0]}, {box[1]}\]"
    with pytest.raises(ValueError, match=message):
        continuous.solve(regulator(dynamics, box=box), ALPHA)
    with pytest.raises(ValueError, match=message):
        continuous.projected_policy_iteration(
            regulator(dynamics, box=box), ALPHA, softdp.Uniform(1), key=KEY
        )


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_verdict_on_the_box_ignores_the_units_of_reward(scale):
    def scaled(x, u):
        return scale * (cost(x, u) + 100)

    value = continuous.solve(regulator(reward=scaled), scale * ALPHA).discrete.value[40]
    np.testing.assert_allclose(value / scale - 1000, C, atol=0.05)
    with pytest.raises(ValueError, match="box"):
        continuous.solve(regulator(reward=scaled, box=(-1, 1)), scale * ALPHA)


def test_clipping_may_be_the_model():
    said = continuous.solve(regulator(box=(-1, 1), clip=True), ALPHA)
    done = continuous.solve(regulator(lambda *xs: drift(*xs).clip(-1, 1), box=(-1, 1)), ALPHA)
    np.testing.assert_allclose(said.discrete.value, done.discrete.value)
    assert said.discrete.value[40] > C + 1
    assert continuous.discretisation_error(said).max() < 0.05


def test_clipping_is_judged_per_axis():
    def solve(**options):
        model = continuous.discretise(
            lambda x, u, noise: x * np.array([0.5, 1]) + u * np.array([0, 1]),
            lambda x, u: x[1],
            0.9,
            states=Grid(-1, [1, 2], 50, options.pop("periodic", False)),
            actions=Grid(-1, 1, 11),
            **options,
        )
        return continuous.solve(model, [ALPHA, 1.0], warn=False)  # the pendulum's shapes

    with pytest.raises(ValueError, match=r"\[-1, 1\] × \[-1, 2\].*axis 1"):
        solve(clip=[True, False])
    assert solve(clip=[False, True]).discrete.converged.all()
    assert solve(periodic=[False, True]).discrete.converged.all()


def test_a_traced_lane_that_leaves_the_box_fails(solution):
    @jax.jit
    def solve(alpha):
        return continuous.solve(solution.model, alpha, method="value_iteration").discrete

    lanes = solve(np.array([ALPHA, 100.0]))
    assert list(lanes.status) == [softdp.Status.CONVERGED, softdp.Status.INVALID]
    np.testing.assert_allclose(lanes.value[0], solution.discrete.value)
    assert np.isnan(lanes.value[1]).all() and np.isnan(lanes.policy[1]).all()


@pytest.mark.parametrize("reward", [cost, lambda x, u: cost(x, u) + 0 * jnp.sqrt(16 - x @ x)])
def test_the_estimate_covers_clipping(reward):
    tight = continuous.solve(regulator(reward=reward, box=(-2.25, 2.25)), ALPHA)
    error = abs(tight.discrete.value - (C - P * tight.model.states.points[:, 0] ** 2))
    estimate = continuous.discretisation_error(tight)
    assert error[0] > 0.02 and (error < estimate).all() and estimate.max() < 4 * error.max()


def test_derivatives_match_finite_differences(solution):
    def numbers(alpha):
        solved = continuous.solve(solution.model, alpha)
        error = continuous.discretisation_error(solved)
        return jnp.stack([solved.value([1.03]), solved.coarseness[40], error[40]])

    differences = (numbers(ALPHA + 1e-4) - numbers(ALPHA - 1e-4)) / 2e-4
    np.testing.assert_allclose(jax.jvp(numbers, (ALPHA,), (1.0,))[1], differences, 1e-3)


def test_the_value_has_a_slope_at_every_state(solution):
    x = np.random.default_rng(0).uniform(-3, 3, (200, 1))
    slopes = jax.jvp(solution.value, (x,), (np.ones_like(x),))[1]
    differences = (solution.value(x + 1e-7) - solution.value(x - 1e-7)) / 2e-7
    np.testing.assert_allclose(slopes, differences, atol=1e-5)


def test_what_has_no_derivative_says_so(solution):
    def action(x):
        return solution.sample(KEY, x * np.ones((4000, 1))).sum()

    def iterated(alpha):
        family = softdp.Uniform(1)
        return continuous.projected_policy_iteration(solution.model, alpha, family, key=KEY).gap[0]

    for function in action, iterated, lambda high: Grid(0, high, 5).spacing[0]:
        with pytest.raises(TypeError, match="not differentiable"):
            jax.grad(function)(1.0)
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(action(x)))(1.0) == action(1.0)


def test_the_two_peaks_example(tmp_path):
    kl = two_peaks.main(["--small", "--out", str(tmp_path / "plot.png")])
    assert kl[0.2, "mixture of 2"] < 0.05 < kl[0.2, "Gaussian"]
    assert (tmp_path / "plot.png").exists()


def test_the_pendulum_example(tmp_path):
    returns = pendulum.main(["--small", "--out", str(tmp_path / "plot.png")])
    assert returns[0.05] > max(-200, returns[10.0])
    assert (tmp_path / "plot.png").exists()
