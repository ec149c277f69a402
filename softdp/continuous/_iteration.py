"""This module runs projected soft policy iteration, the exact form of soft actor-critic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.solve import solve as solve_discrete
from softdp._core.arrays import AnyArray, as_array, lenient
from softdp._core.checks import Checks, count
from softdp._core.records import record, static
from softdp._core.status import ConvergenceError, Status
from softdp._model.mdp import MDP
from softdp._projection.distributions import Distribution
from softdp._projection.families import Family
from softdp.continuous._clipping import leaves_box
from softdp.continuous._model import Model, Rows
from softdp.continuous._solution import Solution, project_at, solve

FIT_STEPS = 100  # in one projection; a state keeps its old policy if they do not suffice
CHUNK = 64  # states projected together
# In one dimension, each scan for modes has this many points per grid action. V* sees nothing finer
# than the action grid, so the full scan of `project` would be wasted.
SCAN_PER_ACTION, LEAST_SCAN = 4, 256


@record
class ProjectedSolution:
    """The result of `projected_policy_iteration`, at the S grid states.

    Attributes:
        distribution: The policy, as a distribution with a leading axis of length S.
        history: The soft value of each policy in turn, `[iterations, S]`. It never falls.
        optimal: The `Solution` whose policy is not restricted to the family.
        family: The family of the policy.
        converged: Whether the values stopped rising.

    Example:
        >>> import jax, softdp
        >>> from softdp import continuous
        >>> grid, key = continuous.Grid(-2, 2, 21), jax.random.key(0)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> result = continuous.projected_policy_iteration(model, 0.5, softdp.Uniform(1), key=key)
        >>> print(result.converged, result.distribution.sample(key).shape)
        True (21, 1)
    """

    distribution: Distribution
    history: Array
    optimal: Solution
    family: Family = static()
    converged: bool = static()

    @property
    def value(self) -> Array:
        """The soft value of `distribution` at each grid state, `[S]`."""
        return self.history[-1]

    @property
    def gap(self) -> Array:
        """The optimal value less `value`, `[S]`, which is what the family gives up."""
        return self.optimal.discrete.value - self.value

    def policy(self, x: ArrayLike, *, key: Array) -> Distribution:
        """Compute the policy at any state, by projecting its own Q there.

        Args:
            x: One state, `[X]`.
            key: A JAX random key.

        Returns:
            A distribution over actions, with `sample` and `log_prob`.
        """
        model, alpha, x = self.optimal.model, self.optimal.alpha, self.optimal._states(x)
        return project_at(model, self.value, alpha, x, self.family, key).distribution


@lenient
def projected_policy_iteration(
    model: Model,
    alpha: ArrayLike,
    family: Family,
    *,
    key: Array,
    tol: float = 1e-3,
    max_iter: int = 50,
    strict: bool = True,
) -> ProjectedSolution:
    """Find a good policy within a family, by the exact form of soft actor-critic.

    Starting from the optimal Q, it alternates `softdp.project` at every grid state with soft
    evaluation of the result. A state keeps its old policy unless the new one is better. A policy
    is evaluated on its own quadrature points, not on the action grid. The loop runs in Python, so
    it cannot be traced or differentiated.

    Args:
        model: The result of `discretise`, with a `Grid` of actions.
        alpha: One temperature > 0.
        family: `softdp.Gaussian`, `softdp.Uniform` or `softdp.GaussianMixture`.
        key: A JAX random key, for the projections.
        tol: Stop once no value rises by more than `tol` nats for each step, which is
            `tol` · α/(1 − γ) if episodes never end.
        max_iter: The most policies to evaluate.
        strict: If False, return the last policy when `max_iter` is reached.

    Returns:
        A `ProjectedSolution`, with the policy at the grid states and its `gap` to the optimum.

    Raises:
        ValueError: If the optimal or the projected policy leaves the box of states too often.
        TypeError: If the model's actions are discrete, or an argument is traced.
        softdp.ConvergenceError: If the values still rise after `max_iter` policies.

    Example:
        >>> import jax, softdp
        >>> from softdp import continuous
        >>> grid, key = continuous.Grid(-2, 2, 21), jax.random.key(0)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> result = continuous.projected_policy_iteration(model, 0.5, softdp.Uniform(1), key=key)
        >>> print(f"{result.gap.mean():.1f}")  # the price of a uniform policy
        0.9
    """
    _require_concrete(model, alpha, key, tol, max_iter)
    if isinstance(model, Model):
        model._action_grid("projected_policy_iteration")
    if as_array("alpha", alpha).ndim:
        raise ValueError("alpha must be a scalar")
    Checks().refuse("tol", ~(as_array("tol", tol) > 0), np.asarray(tol), "is {}; it must be > 0")
    max_iter, optimal = count("max_iter", max_iter), solve(model, alpha)
    _require_concrete(optimal)  # under `jit`, concrete arguments give a traced result
    value, policy, converged = optimal.discrete.value, None, False
    history: list[Array] = []
    while len(history) < max_iter and not converged:
        new, status = _project_all(model, value, optimal.alpha, family, key)
        if (invalid := np.asarray(status) == Status.INVALID).any():
            state = model.states.points[invalid.argmax()]
            raise ValueError(f"Q is not finite on the whole box of actions at the state {state}")
        policy = _better(model, value, optimal.alpha, new if policy is None else policy, new)
        followed, leaving = _following(model, policy, optimal.alpha)
        value = solve_discrete(followed, init=value).value
        enough = tol * optimal.alpha * _lifetime(model, followed)
        converged = bool(history and (value - history[-1] <= enough).all())
        history.append(value)
    assert policy is not None
    if leaving.size:
        only = jnp.ones_like(followed.rewards)
        leaves_box(
            model, followed, only, leaving, optimal.alpha, np.array(True), "the projected policy"
        )
    result = ProjectedSolution(policy, jnp.stack(history), optimal, family, converged)
    if strict and not converged:
        message = f"the values did not settle in {max_iter} iterations; raise max_iter or tol"
        raise ConvergenceError(message, result)
    return result


def _lifetime(model: Model, followed: MDP) -> AnyArray:
    """The discounted number of steps that a policy takes from each state."""
    if model._system.done is None:
        return 1 / (1 - model._discount)
    return solve_discrete(followed.replace(rewards=np.ones(followed.rewards.shape))).value


def _require_concrete(*arguments: object) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
        raise TypeError(
            "projected_policy_iteration is not differentiable, and cannot run under jit or vmap: "
            "its loop runs in Python"
        )


@functools.partial(jax.jit, static_argnums=3)
def _project_all(
    model: Model, value: Array, alpha: Array, family: Family, key: Array
) -> tuple[Distribution, Array]:
    grid = model._action_grid("project")
    scan = max(SCAN_PER_ACTION * grid.size, LEAST_SCAN) if grid.dim == 1 else None

    def at(x: Array) -> tuple[Distribution, Array]:
        fit = project_at(
            model, value, alpha, x, family, key, scan=scan, strict=False, max_iter=FIT_STEPS
        )
        return fit.distribution, fit.status

    size = model.states.size
    states = np.pad(model.states.points, [(0, -size % CHUNK), (0, 0)], "edge").astype(value.dtype)
    return jax.tree.map(lambda x: x[:size], lax.map(at, states, batch_size=CHUNK))


@jax.jit
def _nodes(policy: Distribution) -> tuple[Array, Array, Array]:
    return jax.vmap(lambda one: one.nodes(one.standard()))(policy)


@jax.jit
def _better(
    model: Model, value: Array, alpha: Array, old: Distribution, new: Distribution
) -> Distribution:
    """In each state, the policy with the higher E[Q − α log π]."""

    def objective(x: Array, policy: Distribution) -> Array:
        actions, weights, density = policy.nodes(policy.standard())
        q = jax.vmap(lambda u: model._system.q(model.mdp.discount, value, x, u))(actions)
        return (weights * (q - alpha * density)).sum()

    def choose(x: Array, old: Distribution, new: Distribution) -> Distribution:
        gains = objective(x, new) > objective(x, old)
        return jax.tree.map(lambda a, b: jnp.where(gains, a, b), new, old)

    return jax.vmap(choose)(jnp.asarray(model.states.points, value.dtype), old, new)


def _following(model: Model, policy: Distribution, alpha: jax.Array) -> tuple[MDP, jax.Array]:
    """The model in which a policy is the only action, and its chances of leaving the box."""
    actions, weights, density = _nodes(policy)
    rows = model._system.table(actions)
    mixed = Rows(
        (weights * (rows.rewards - alpha * density)).sum(1, keepdims=True),
        rows.next_states.reshape(len(weights), 1, -1),
        (weights[..., None] * rows.probs).reshape(len(weights), 1, -1),
        None if rows.exit_prob is None else (weights * rows.exit_prob).sum(1, keepdims=True),
        (weights[..., None] * rows.leaving).sum(1, keepdims=True),
    )
    return mixed.mdp(model._discount, 1), mixed.leaving
