"""`solve` finds the soft solution on the grid, and its result extends that to any state."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from softdp._api.solve import solve as solve_discrete
from softdp._core.arrays import AnyArray, as_array, concrete, lenient
from softdp._core.checks import Checks, first_index, shaped
from softdp._core.derivatives import spoil
from softdp._core.integers import wide_integers
from softdp._core.loops import when
from softdp._core.records import record
from softdp._core.status import Status
from softdp._model.results import Solution as DiscreteSolution
from softdp._model.results import report
from softdp._projection.derivative import frozen, no_derivative
from softdp._projection.families import Family
from softdp._projection.projection import Projection, positive_alpha, project
from softdp._regularisers.shannon import LogSumExp
from softdp.continuous._cells import Cells, resolved
from softdp.continuous._clipping import leaves_box
from softdp.continuous._grid import Grid
from softdp.continuous._model import Model, System, action_points

# An action spacing of up to this many standard deviations integrates a Gaussian to 1e-8, and
# widens its samples by 4%.
COARSE = 1


class CoarseActionsWarning(UserWarning):
    """The policy is narrower than the spacing of the actions, so that spacing limits the values.

    The best action may lie between two grid points. `discretisation_error` estimates what that
    costs. Samples and densities are not limited in this way, as they refine the grid themselves.

    Example:
        >>> import warnings
        >>> from softdp import continuous
        >>> with warnings.catch_warnings():  # refuse a coarse grid in the solves of this block
        ...     warnings.simplefilter("error", continuous.CoarseActionsWarning)
    """


@record
class Solution:
    """The result of `solve`, which gives values and the policy at any state.

    The result of a method has the axes of `alpha` first, and then those of its arguments.
    Discrete actions are integers of shape `[...]`, without the axis D, and their density is a
    probability.

    Attributes:
        model: The `Model` that was solved.
        alpha: The `[...]` temperatures.
        discrete: The `softdp.Solution` of `model.mdp`. Its `error_bound` covers that finite model,
            and `discretisation_error` estimates the error of the grids.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid(-2, 2, 21)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> solution = continuous.solve(model, 0.5)
        >>> print(f"{solution.q([1.0], [-0.2]):.2f} {solution.density([1.0], [-0.2]):.2f}")
        -0.79 0.91
    """

    model: Model
    alpha: Array
    discrete: DiscreteSolution

    def value(self, x: ArrayLike) -> Array:
        """Compute V = α log ∫ exp(Q/α) du, with the integral taken on the grid of actions.

        Args:
            x: States, `[..., X]`.

        Returns:
            The `[...]` values. At the grid states, they are `discrete.value`.
        """
        return _everywhere(_value, self, self._states(x))

    def q(self, x: ArrayLike, u: ArrayLike) -> Array:
        """Compute the reward plus the discounted, interpolated value of the next state.

        Args:
            x: States, `[..., X]`.
            u: Actions, `[..., D]`, whose leading axes broadcast against those of `x`.

        Returns:
            The `[...]` values of Q.
        """
        return _everywhere(_q, self, self._states(x), self._actions(u))

    def log_density(self, x: ArrayLike, u: ArrayLike) -> Array:
        """Compute the log-density of the optimal policy, (Q − V)/α.

        Where the policy is narrower than the grid's spacing, it is normalised on finer cells.

        Args:
            x: States, `[..., X]`.
            u: Actions, `[..., D]`, whose leading axes broadcast against those of `x`.

        Returns:
            The `[...]` log-densities, which are −inf outside the box of actions.
        """
        return _everywhere(_log_density, self, self._states(x), self._actions(u))

    def density(self, x: ArrayLike, u: ArrayLike) -> Array:
        """Compute the density of the optimal policy, the exponential of `log_density`.

        Args:
            x: States, `[..., X]`.
            u: Actions, `[..., D]`, whose leading axes broadcast against those of `x`.

        Returns:
            The `[...]` densities.
        """
        return jnp.exp(self.log_density(x, u))

    def policy(self, x: ArrayLike) -> Array:
        """Compute the probabilities of the discrete actions, or of the points of the action grid.

        Args:
            x: States, `[..., X]`.

        Returns:
            The `[..., A]` probabilities. At the grid states, they are `discrete.policy`.
        """
        return _everywhere(_policy, self, self._states(x))

    def sample(self, key: Array, x: ArrayLike) -> Array:
        """Draw one action for each state. A sample is not differentiable, but `log_density` is.

        It picks a cell of the action grid, and then a uniform point in that cell. Where the policy
        is narrower than the grid's spacing, it uses finer cells.

        Args:
            key: A JAX random key.
            x: States, `[..., X]`.

        Returns:
            Actions of shape `[..., D]`. Discrete actions are integers of shape `[...]`, and are −1
            where the values are NaN.
        """
        x = self._states(x)
        message = (
            "sample is not differentiable. Apply jax.lax.stop_gradient to its result, and "
            "differentiate log_density there instead"
        )
        return no_derivative(_sample(frozen(self), key, frozen(x)), (self, x), message)

    def project(self, x: ArrayLike, family: Family, *, key: Array, **options: Any) -> Projection:
        """Fit a family to the policy at one state, within the box of actions.

        The solution must have a single temperature.

        Args:
            x: One state, `[X]`.
            family: The family of distributions, as in `softdp.project`.
            key: A JAX random key.
            **options: Further options of `softdp.project`.

        Returns:
            The result of `softdp.project`.
        """
        x = self._states(x)
        if x.ndim > 1 or self.alpha.ndim:
            raise ValueError("project takes one state and one alpha; use jax.vmap for many")
        return project_at(self.model, self.discrete.value, self.alpha, x, family, key, **options)

    @property
    def coarseness(self) -> Array:
        """The spacing of the actions in standard deviations of the policy, `[..., S]`.

        It is that of the worst axis, and is 0 for discrete actions, whose sum is exact.
        """
        if not isinstance(self.model.actions, Grid):
            return jnp.zeros_like(self.discrete.value)
        return _coarseness(self.discrete.log_policy, self.model.actions)

    @property
    def too_coarse(self) -> Array:
        """Whether `coarseness` exceeds 1 in any state, `[...]`."""
        return self.coarseness.max(-1) > COARSE

    def _states(self, x: ArrayLike) -> AnyArray:
        return shaped("x", x, (self.model.states.dim,)).astype(self.model.mdp.dtype)

    def _actions(self, u: ArrayLike) -> AnyArray:
        actions = self.model.actions
        if isinstance(actions, Grid):
            return shaped("u", u, (actions.dim,)).astype(self.model.mdp.dtype)
        u = as_array("u", u)
        if u.dtype.kind not in "iu":
            raise ValueError(f"u must hold integers, as the actions are discrete; got {u.dtype}")
        u = wide_integers(u)
        problem = f"is {{}}; actions are numbered 0 to {actions - 1}"
        Checks().refuse("u", (u < 0) | (u >= actions), u, problem)
        return u.clip(-1, actions).astype(np.int32)[..., None]


@lenient
def solve(model: Model, alpha: ArrayLike, *, warn: bool = True, **options: Any) -> Solution:
    """Solve a discretised problem, and check that its box of states is large enough.

    Works under `jit`, `vmap` and differentiation.

    Args:
        model: The result of `discretise`.
        alpha: `[...]` temperatures > 0. With discrete actions, they may also be 0.
        warn: If False, do not issue a `CoarseActionsWarning`.
        **options: Options of `softdp.solve`, such as `tol`.

    Returns:
        A `Solution`, which gives values, densities and samples at any state.

    Raises:
        ValueError: If the optimal policy leaves the box often enough to matter, along an axis
            without `clip`. Under `jit`, the lane is `INVALID` and NaN instead.

    Warns:
        CoarseActionsWarning: If the result is `too_coarse`, and is not traced.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid(-2, 2, 21)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> print(f"{continuous.solve(model, alpha=0.5).value([1.0]):.2f}")
        -0.74
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected the result of discretise, got {type(model).__name__}")
    checks = Checks()
    if isinstance(model.actions, Grid):
        alpha = positive_alpha(checks, alpha, model.mdp.dtype)
        if concrete(checks.valid) is None:
            alpha = jnp.where(alpha > jnp.finfo(alpha.dtype).tiny, alpha, jnp.nan)
    else:
        alpha = as_array("alpha", alpha)
    discrete = _inside_box(model, alpha, solve_discrete(model.mdp, alpha, **options))
    solution = Solution(model, jnp.asarray(alpha, model.mdp.dtype), discrete)
    if warn and (coarse := concrete(solution.coarseness)) is not None and (coarse > COARSE).any():
        lane = first_index((coarse > COARSE).any(-1), coarse.shape[:-1])
        shown = np.broadcast_to(np.asarray(concrete(alpha)), coarse.shape[:-1])[lane]
        warnings.warn(
            f"the action grid is too coarse for alpha = {shown:.3g}: its spacing exceeds the "
            f"policy's standard deviation in {(coarse[lane] > COARSE).mean():.1%} of the states, "
            f"by a factor of up to {coarse[lane].max():.2g}. More actions would make the values "
            "more accurate; discretisation_error estimates their error.",
            CoarseActionsWarning,
            stacklevel=3,
        )
    return solution


def _inside_box(model: Model, alpha: AnyArray, discrete: DiscreteSolution) -> DiscreteSolution:
    """Refuse the lanes whose policy leaves the box too often, or mark them if that is traced."""
    if not model._can_leave():
        return discrete
    solved = discrete.converged | (discrete.status == np.int32(Status.PRECISION_LIMIT))
    failed = leaves_box(
        model, model.mdp, discrete.policy, model._leaving, alpha, solved, "the optimal policy"
    )
    if failed is None:
        return discrete
    status = jnp.where(failed, np.int32(Status.INVALID), discrete.status)
    return report(dataclasses.replace(discrete, status=status), ("value",), False)


def project_at(
    model: Model,
    value: Array,
    alpha: Array,
    x: AnyArray,
    family: Family,
    key: Array,
    **options: Any,
) -> Projection:
    """The projection at one state of the Q that follows from `value`."""
    dim = model._action_grid("project").dim
    if isinstance(family, Family) and family.dim != dim:
        raise ValueError(f"family has dim {family.dim}, but actions have {dim}")
    q_fn = Partial(System.q, model._system, model.mdp.discount, value, x)
    return project(q_fn, alpha, family, key=key, bounds=model.bounds, **options)


# These take the model, one lane's α and grid values, and one point. A discrete action is `u[1]`.


def _q(model: Model, alpha: Array, value: Array, x: Array, u: Array) -> Array:
    q = functools.partial(model._system.q, model.mdp.discount, value, x)
    if isinstance(model.actions, Grid):
        return q(u)
    return jnp.where((u[0] >= 0) & (u[0] < model.actions), q(u[0]), jnp.nan)


def _grid_q(model: Model, alpha: Array, value: Array, x: Array) -> Array:
    """Q + α log w at the model's actions."""
    at = functools.partial(model._system.q, model.mdp.discount, value, x)
    q = jax.vmap(at)(jnp.asarray(action_points(model.actions, x.dtype)))
    if not isinstance(model.actions, Grid):
        return q
    return q + alpha * np.log(model.actions.weights).astype(x.dtype)


def _policy(model: Model, alpha: Array, value: Array, x: Array) -> Array:
    q = _grid_q(model, alpha, value, x)
    return spoil(LogSumExp().policy(q, alpha, None, 0), _is_undefined(q))


def _is_undefined(q: Array) -> Array:
    """Whether the lane has failed, or the state allows no action."""
    return jnp.isnan(q).any(-1) | (q == -jnp.inf).all(-1)


def _value(model: Model, alpha: Array, value: Array, x: Array) -> Array:
    return LogSumExp().value(_grid_q(model, alpha, value, x), alpha, None, 0)


def _log_density(model: Model, alpha: Array, value: Array, x: Array, u: Array) -> Array:
    if not isinstance(model.actions, Grid):
        q = _grid_q(model, alpha, value, x)
        logs = LogSumExp().log_policy(q, alpha, None, 0)
        return spoil(logs[u[0]], _is_undefined(q) | (u[0] < 0) | (u[0] >= len(q)))
    low, high = jnp.asarray(model.bounds, u.dtype)
    cells, q, finer = _finer_cells(model, alpha, value, x)
    on_cells = LogSumExp().value(q, alpha, None, 0) + alpha * jnp.log(cells.width).sum()
    normaliser = jnp.where(finer, on_cells, _value(model, alpha, value, x))
    advantage = _q(model, alpha, value, x, u) - normaliser
    return jnp.where(((u < low) | (u > high)).any(), -jnp.inf, advantage / alpha)


def _finer_cells(model: Model, alpha: Array, value: Array, x: Array) -> tuple[Cells, Array, Array]:
    """Cells that resolve the policy, Q at their centres, and whether to prefer them to the grid."""
    grid, q_fn = model._action_grid("sample"), functools.partial(_q, model, alpha, value, x)
    logs = LogSumExp().log_policy(_grid_q(model, alpha, value, x), alpha, None, 0)
    coarse = _coarseness(frozen(logs), grid) > COARSE
    cells = resolved(q_fn, alpha, grid, coarse)
    q = when(coarse, lambda _: jax.vmap(q_fn)(cells.centres), 0 * cells.centres[:, 0])
    finer = coarse & ~_is_undefined(q)  # the only allowed action may be a point of the grid
    return cells, jnp.where(finer, q, 0), finer


def _draw(model: Model, alpha: Array, value: Array, x: Array, luck: Array) -> Array:
    """A random cell of actions and a point in it, from `[1 + D]` numbers uniform on [0, 1)."""
    grid = model._action_grid("sample")

    def chosen(centres: AnyArray, q: Array) -> Array:
        below = jnp.cumsum(jnp.exp((q - q.max()) / alpha))
        return jnp.asarray(centres, x.dtype)[jnp.argmax(below >= (1 - luck[0]) * below[-1])]

    cells, finer_q, finer = _finer_cells(model, alpha, value, x)
    q = _grid_q(model, alpha, value, x)
    width = jnp.where(finer, cells.width, grid.spacing.astype(x.dtype))
    centre = jnp.where(finer, chosen(cells.centres, finer_q), chosen(grid.points, q))
    u = centre + width * (luck[1:] - 0.5)
    low, high = jnp.asarray(model.bounds, x.dtype)
    u = jnp.where(u < low, u + jnp.where(np.array(grid.periodic), high - low, 2 * (low - u)), u)
    u = jnp.clip(jnp.where(u > high, 2 * high - u, u), low, high)
    u = jnp.where(_q(model, alpha, value, x, u) == -jnp.inf, centre, u)  # a cell partly forbidden
    return jnp.where(_is_undefined(q), jnp.nan, u)


@functools.partial(jax.jit, static_argnums=0)
@lenient
def _everywhere(
    function: Callable, solution: Solution, *points: Array, luck: Array | None = None
) -> Array:
    """Apply one of those to every lane and point. The `luck` of `_draw` has the axes of both."""
    value, rank = solution.discrete.value, max(x.ndim for x in points) - 1
    points = points if luck is None else (*points, luck)
    lanes = value.shape[:-1] + (1,) * rank
    alpha = jnp.broadcast_to(solution.alpha, value.shape[:-1]).reshape(lanes)
    core = ",".join(["()", "(s)", "(x)", "(u)"][: 2 + len(points)])
    out = "(a)" if function in (_draw, _policy) else "()"
    mapped = jnp.vectorize(functools.partial(function, solution.model), signature=f"{core}->{out}")
    return mapped(alpha, value.reshape(*lanes, -1), *points)


@jax.jit
@lenient
def _sample(solution: Solution, key: Array, x: Array) -> Array:
    grid = solution.model.actions
    if isinstance(grid, Grid):
        shape = (*solution.discrete.value.shape[:-1], *x.shape[:-1], 1 + grid.dim)
        return _everywhere(_draw, solution, x, luck=jax.random.uniform(key, shape, x.dtype))
    policy = _everywhere(_policy, solution, x)
    chosen = jax.random.categorical(key, jnp.log(policy))
    return jnp.where(jnp.isnan(policy).any(-1), -1, chosen)


@functools.partial(jax.jit, static_argnums=1)
@lenient
def _coarseness(log_policy: Array, actions: Grid) -> Array:
    """A Gaussian's overlap with itself, shifted by h, is exp(−h²/8σ²); solve that for h/σ."""
    logs = log_policy - np.log(actions.weights).astype(log_policy.dtype)
    root = jnp.exp(logs / 2).reshape(*logs.shape[:-1], *actions.shape)
    overlaps, every = [], tuple(range(-actions.dim, 0))
    for axis in every:
        along = jnp.moveaxis(root, axis, -1)
        a, b = along[..., :-1], along[..., 1:]
        overlaps.append(2 * (a * b).sum(every) / (a * a + b * b).sum(every))
    overlap = jnp.stack(overlaps).min(0)
    # At either extreme the derivative is infinite, and would spoil that of the other states.
    sharp, flat = overlap < jnp.finfo(overlap.dtype).tiny, overlap >= 1
    ratio = jnp.sqrt(-8 * jnp.log(jnp.where(sharp | flat, 0.5, overlap)))
    return jnp.where(sharp, jnp.inf, jnp.where(flat, 0, ratio))
