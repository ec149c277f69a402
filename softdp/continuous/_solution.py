"""The soft solution at any state, and what the grids cost it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import softdp
from softdp import _soft
from softdp._arrays import Array, concrete, record
from softdp._checks import Checks, first_index, shaped
from softdp._projection.families import Family
from softdp._projection.projection import Projection, positive_alpha, project
from softdp.continuous._grid import Grid
from softdp.continuous._model import Model, System


class CoarseActionsWarning(UserWarning):
    """The policy is narrower than the action spacing, so the integral over actions is inexact."""


@record
class Solution:
    """The result of `solve`. A method's result has the axes of α, then those of its arguments.

    Attributes:
        model: the `Model`.
        alpha: `[...]`.
        discrete: the `softdp.Solution` of `model.mdp`. Its `error_bound` covers that discrete
            model only; see `discretisation_error`.
    """

    model: Model
    alpha: Array
    discrete: softdp.Solution

    def value(self, x: Any) -> Array:
        """α log ∫ exp(Q/α) du at the states `x[..., X]`; on the grid, this is `discrete.value`."""
        return _everywhere(_value, self, self._states(x))

    def q(self, x: Any, u: Any) -> Array:
        """Q at the states `x[..., X]` and actions `u[..., D]`, which broadcast."""
        return _everywhere(_q, self, self._states(x), self._actions(u))

    def log_density(self, x: Any, u: Any) -> Array:
        """(Q − V)/α, and −inf outside the box of actions."""
        return _everywhere(_log_density, self, self._states(x), self._actions(u))

    def density(self, x: Any, u: Any) -> Array:
        """The density of the optimal policy."""
        return jnp.exp(self.log_density(x, u))

    def sample(self, key: Array, x: Any) -> Array:
        """One action `[..., D]` per state: a random grid action, spread over its cell."""
        return _sample(self, key, self._states(x))

    def project(self, x: Any, family: Family, *, key: Array, **options: Any) -> Projection:
        """`softdp.project` at one state `x[X]` and one α, within the box of actions."""
        x = self._states(x)
        if x.ndim > 1 or self.alpha.ndim:
            raise ValueError("project takes one state and one alpha; use jax.vmap for many")
        return project_at(self.model, self.discrete.value, self.alpha, x, family, key, **options)

    @property
    def coarseness(self) -> Array:
        """`[..., S]`, the action spacing in standard deviations of the policy, at worst."""
        return _coarseness(self.discrete, self.model.actions)

    @property
    def too_coarse(self) -> Array:
        """`[...]`, whether `coarseness` exceeds 1 in any state."""
        return self.coarseness.max(-1) > 1

    def _states(self, x: Any) -> Array:
        return shaped("x", x, (self.model.states.dim,)).astype(self.model.mdp.dtype)

    def _actions(self, u: Any) -> Array:
        return shaped("u", u, (self.model.actions.dim,)).astype(self.model.mdp.dtype)


def solve(model: Model, alpha: Any, *, warn: bool = True, **options: Any) -> Solution:
    """`softdp.solve` on `model.mdp`, at `[...]` temperatures > 0, with the same `options`.

    Warns:
        CoarseActionsWarning: if `warn`, and the result is `too_coarse` and not traced.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected the result of discretise, got {type(model).__name__}")
    checks = Checks()
    alpha = positive_alpha(checks, alpha, model.mdp.dtype)
    if concrete(checks.valid) is None:
        alpha = jnp.where(alpha > jnp.finfo(alpha.dtype).tiny, alpha, jnp.nan)
    solution = Solution(model, jnp.asarray(alpha), softdp.solve(model.mdp, alpha, **options))
    if warn and (coarse := concrete(solution.coarseness)) is not None and (coarse > 1).any():
        lane = first_index((coarse > 1).any(-1), coarse.shape[:-1])
        shown = np.broadcast_to(np.asarray(concrete(alpha)), coarse.shape[:-1])[lane]
        warnings.warn(
            f"the action grid is too coarse for alpha = {shown:.3g}: its spacing exceeds the "
            f"policy's standard deviation in {(coarse[lane] > 1).mean():.1%} of the states, by a "
            f"factor of up to {coarse[lane].max():.2g}. Use more actions, or a higher alpha.",
            CoarseActionsWarning,
            stacklevel=2,
        )
    return solution


def discretisation_error(solution: Solution) -> Array:
    """An estimate, not a bound, of |V − the continuous problem's V| at the grid states: `[..., S]`.

    It solves `model.refined()` and doubles the change, which is right if halving the spacings
    halves the error. For a smooth V they quarter it, and the estimate is 1.5 times too large.
    The effect of clipping states to the box is not included.
    """
    model = solution.model
    finer = solve(model.refined(), solution.alpha, warn=False)
    return 2 * jnp.abs(finer.value(model.states.points) - solution.discrete.value)


def project_at(
    model: Model, value: Array, alpha: Array, x: Array, family: Family, key: Array, **options: Any
) -> Projection:
    """The projection at one state of the Q that follows from `value`."""
    if isinstance(family, Family) and family.dim != model.actions.dim:
        raise ValueError(f"family has dim {family.dim}, but actions have {model.actions.dim}")
    q_fn = Partial(System.q, model._system, model.mdp.discount, value, x)
    return project(q_fn, alpha, family, key=key, bounds=model.bounds, **options)


# These take the model, one lane's α and grid values, and one point.


def _q(model: Model, alpha: Array, value: Array, x: Array, u: Array) -> Array:
    return model._system.q(model.mdp.discount, value, x, u)


def _grid_q(model: Model, alpha: Array, value: Array, x: Array) -> Array:
    """Q + α log w at the grid actions."""
    q = jax.vmap(lambda u: _q(model, alpha, value, x, u))(model.actions.points.astype(x.dtype))
    return q + alpha * np.log(model.actions.weights).astype(x.dtype)


def _value(model: Model, alpha: Array, value: Array, x: Array) -> Array:
    return _soft.soft_max(_grid_q(model, alpha, value, x), alpha, None, 0)


def _log_density(model: Model, alpha: Array, value: Array, x: Array, u: Array) -> Array:
    low, high = jnp.asarray(model.bounds, u.dtype)
    gap = _q(model, alpha, value, x, u) - _value(model, alpha, value, x)
    return jnp.where(((u < low) | (u > high)).any(), -jnp.inf, gap / alpha)


@functools.partial(jax.jit, static_argnums=0)
def _everywhere(function: Callable, solution: Solution, *points: Array) -> Array:
    value, rank = solution.discrete.value, max(x.ndim for x in points) - 1
    lanes = value.shape[:-1] + (1,) * rank
    alpha = jnp.broadcast_to(solution.alpha, value.shape[:-1]).reshape(lanes)
    core = ",".join(["()", "(s)", "(x)", "(u)"][: 2 + len(points)])
    out = "(a)" if function is _grid_q else "()"
    mapped = jnp.vectorize(functools.partial(function, solution.model), signature=f"{core}->{out}")
    return mapped(alpha, value.reshape(*lanes, -1), *points)


@jax.jit
def _sample(solution: Solution, key: Array, x: Array) -> Array:
    grid, (first, second) = solution.model.actions, jax.random.split(key)
    q = _everywhere(_grid_q, solution, x)
    alpha = solution.alpha.reshape(solution.alpha.shape + (1,) * x.ndim)
    chosen = jax.random.categorical(first, (q - q.max(-1, keepdims=True)) / alpha)
    u = jnp.asarray(grid.points, x.dtype)[chosen]
    u += grid.spacing.astype(x.dtype) * jax.random.uniform(second, u.shape, x.dtype, -0.5, 0.5)
    low, high = jnp.asarray(solution.model.bounds, x.dtype)
    u = jnp.where(u < low, u + jnp.where(np.array(grid.periodic), high - low, 2 * (low - u)), u)
    u = jnp.clip(jnp.where(u > high, 2 * high - u, u), low, high)
    return jnp.where(jnp.isnan(q).any(-1, keepdims=True), jnp.nan, u)


@functools.partial(jax.jit, static_argnums=1)
def _coarseness(discrete: softdp.Solution, actions: Grid) -> Array:
    """A Gaussian's overlap with itself, shifted by h, is exp(−h²/8σ²); solve that for h/σ."""
    density = discrete.policy / actions.weights.astype(discrete.value.dtype)
    root = jnp.sqrt(density).reshape(*density.shape[:-1], *actions.shape)
    overlaps, every = [], tuple(range(-actions.dim, 0))
    for axis in every:
        along = jnp.moveaxis(root, axis, -1)
        a, b = along[..., :-1], along[..., 1:]
        overlaps.append(2 * (a * b).sum(every) / (a * a + b * b).sum(every))
    return jnp.sqrt(-8 * jnp.log(jnp.stack(overlaps).min(0).clip(max=1)))
