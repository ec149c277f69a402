"""Continuous actions: many projections, the pendulum at many temperatures, and MountainCar."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.ndimage import map_coordinates

import softdp
from benchmarks import textbook
from benchmarks.harness import Row, measure, once
from examples.pendulum import pendulum

ALPHA = 0.5
SAME_KL = 0.002  # Adam has reached our KL when its mean is no more than this above ours


def suite(scale: str) -> Iterator[Row]:
    yield projections(scale)
    yield temperatures(scale)
    for side in (15,) if scale == "tiny" else (51, 301):
        yield mountain_car(side)


def q_fn(state, u):
    """Correlated and not quadratic; the state sets the centre, the widths and the shear."""
    a = (u[0] - state[0]) * jnp.exp(state[2] / 3)
    b = (u[1] - state[1]) * jnp.exp(state[3] / 3) + state[4] / 2 * a
    return -(a * a + b * b) / 2 - (a**4 + b**4) / 10


def true_kl(states, means, factors) -> np.ndarray:
    """KL of each Gaussian, by quadrature that neither contender uses."""
    nodes, weights = softdp.continuous.Normal(2, 5).rule()  # exact for this polynomial
    u = np.asarray(means)[:, None] + nodes @ np.asarray(factors).mT
    expected = np.asarray(jax.vmap(jax.vmap(q_fn, (None, 0)))(states, u)) @ weights / ALPHA
    entropy = np.linalg.slogdet(factors)[1] + np.log(2 * np.pi * np.e)
    t = np.linspace(-8, 8, 1601)
    axis = np.trapezoid(np.exp(-(t**2 / 2 + t**4 / 10) / ALPHA), t)
    return 2 * np.log(axis) - np.asarray(states[:, 2] + states[:, 3]) / 3 - expected - entropy


@functools.partial(jax.jit, static_argnums=(3, 4))
def adam_fit(state, key, rate, steps, samples):
    """The usual fit: reparameterised gradients from N(0, I), with a cosine schedule."""
    optimiser = optax.adam(lambda step: rate * optax.cosine_decay_schedule(1.0, steps)(step))

    def factor(raw):
        return jnp.tril(raw, -1) + jnp.diag(jnp.exp(jnp.diag(raw)))

    def loss(params, noise):
        u = params[0] + jnp.dot(noise, factor(params[1]).T, precision="highest")
        return -jax.vmap(q_fn, (None, 0))(state, u).mean() / ALPHA - jnp.trace(params[1])

    def step(carry, noise):
        params, memory = carry
        updates, memory = optimiser.update(jax.grad(loss)(params, noise), memory)
        return (optax.apply_updates(params, updates), memory), None

    params, noise = (jnp.zeros(2), jnp.zeros((2, 2))), jax.random.normal(key, (steps, samples, 2))
    mean, raw = jax.lax.scan(step, (params, optimiser.init(params)), noise)[0][0]
    return mean, factor(raw)


def projections(scale: str) -> Row:
    size, key = 16 if scale == "tiny" else 1024, jax.random.key(0)
    states = np.random.default_rng(0).uniform(-3, 3, (size, 5))
    keys = list(jax.random.split(key, size))

    def one(state):
        fit = softdp.project(functools.partial(q_fn, state), ALPHA, softdp.Gaussian(2), key=key)
        return fit.distribution.means[0], fit.distribution.factors[0]

    batched = jax.jit(jax.vmap(one))
    ours = measure(lambda: batched(states))
    kl = true_kl(states, *ours.result)

    def loop(setting, count=size):
        return [adam_fit(states[i], keys[i], *setting) for i in range(count)]

    def excess(fits):
        theirs = true_kl(states[: len(fits)], *map(np.stack, zip(*fits, strict=True)))
        return (theirs - kl[: len(fits)]).mean()

    # Adam gets its quickest setting: for each batch size, the fewest steps at the best rate.
    pilot, enough = min(size, 64), {}
    for samples in (64,) if scale == "tiny" else (16, 64, 256):
        for steps in (800,) if scale == "tiny" else (100, 200, 400, 800, 1600, 3200, 6400):
            settings = [(rate, steps, samples) for rate in (0.03, 0.1, 0.3)]
            best = min(settings, key=lambda setting: excess(loop(setting, pilot)))
            if scale == "tiny" or excess(loop(best, pilot)) <= SAME_KL:
                enough[best] = once(functools.partial(loop, best, pilot))[0]
                break
    setting = min(enough, key=enough.__getitem__)
    theirs = measure(lambda: loop(setting), repeats=3)
    return Row(
        f"project {size:,} states onto Gaussian(2)",
        ours.best,
        max(-excess(theirs.result), 0.0),
        SAME_KL,
        "loop of jitted Adam fits",
        theirs.best,
        None if scale == "tiny" else 10,
        {
            "first call s": ours.first,
            "mean KL": float(kl.mean()),
            "Adam's KL": float(kl.mean() + excess(theirs.result)),
            "Adam's (rate, steps, samples)": setting,
        },
    )


def temperatures(scale: str) -> Row:
    states, actions, lanes = (15, 5, 4) if scale == "tiny" else (101, 41, 64)
    discount, alphas = 0.99, np.geomspace(0.01, 10, lanes)
    mdp = pendulum(states, actions, discount).mdp
    tol = 1e-6 if mdp.dtype == np.float64 else 1.0
    ours = measure(lambda: softdp.solve(mdp, alphas, tol=tol).value, repeats=3)

    @jax.jit
    def plain(rows, rewards, log_weights, alphas):
        def lane(alpha):
            return textbook.solve(rows, rewards + alpha * log_weights, discount, alpha, tol)

        return jax.vmap(lane)(alphas)

    rows = mdp.transitions.next_states, mdp.transitions.probs
    some = np.unique(np.linspace(0, lanes - 1, 8).astype(int))  # all of them would take minutes
    args = rows, mdp.rewards, jnp.log(mdp.action_weights), alphas[some]
    compiled = plain.lower(*args).compile()
    seconds, expected = once(lambda: compiled(*args))
    return Row(
        f"pendulum, {states}x{states} states, {actions} actions, {lanes} temperatures",
        ours.best,
        float(jnp.abs(ours.result[some] - expected).max()),
        2 * tol,
        f"textbook, scaled from {len(some)}",
        seconds * lanes / len(some),
        None if scale == "tiny" else 20,
        {"first call s": ours.first},
    )


def drive(x, u, noise=None):
    speed = jnp.clip(x[1] + 0.001 * (u - 1) - 0.0025 * jnp.cos(3 * x[0]), -0.07, 0.07)
    place = jnp.clip(x[0] + speed, -1.2, 0.6)
    return jnp.stack([place, jnp.where((place <= -1.2) & (speed < 0), 0, speed)])


def arrives(x, u, after):
    return (after[0] >= 0.5) & (after[1] >= 0)


def step_cost(x, u):
    return -1.0


def mountain_car(side: int) -> Row:
    """From the dynamics to the values, against value iteration with bilinear interpolation."""
    grid, discount = softdp.continuous.Grid([-1.2, -0.07], [0.6, 0.07], side), 0.99
    points = jnp.asarray(grid.points)
    tol = 1e-6 if points.dtype == np.float64 else 0.1

    def ours():
        model = softdp.continuous.discretise(
            drive, step_cost, discount, states=grid, actions=3, done=arrives
        )
        return softdp.continuous.solve(model, 0.0, tol=tol).discrete.value

    @jax.jit
    def plain(points):
        after = jax.vmap(jax.vmap(drive, (0, None), 1), (None, 0), 1)(points, jnp.arange(3))
        places = [(after[i] - grid.low[i]) / grid.spacing[i] for i in range(2)]
        kept = discount * ~arrives(None, None, after)

        def sweep(state):
            ahead = map_coordinates(state[0].reshape(side, side), places, 1, mode="nearest")
            value = (kept * ahead).max(0) - 1
            return value, jnp.abs(value - state[0]).max() * discount / (1 - discount)

        start = jnp.zeros(grid.size), jnp.inf
        return jax.lax.while_loop(lambda state: state[1] > tol, sweep, start)[0]

    own, peer = measure(ours), measure(lambda: plain(points))
    error = float(jnp.abs(own.result - peer.result).max())
    work = f"MountainCar, {side}x{side} states"
    return Row(work, own.best, error, 2 * tol, "value iteration in plain JAX", peer.best, 1)
