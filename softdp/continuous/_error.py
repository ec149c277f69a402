"""This module estimates the error that the grids and the box add to a solution."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from softdp._api.solve import solve as solve_discrete
from softdp._core.arrays import lenient
from softdp.continuous._grid import Grid
from softdp.continuous._solution import Solution


@lenient
def discretisation_error(solution: Solution) -> jax.Array:
    """Estimate how far the values are from those of the continuous problem.

    It solves the problem again at half the spacings and doubles the change, which is right if
    halving the spacings halves the error. For a smooth V they quarter it, and the estimate is 1.5
    times too large. Unless clipping is part of the problem, it adds twice the change that comes
    from a box twice as wide. The result is an estimate, not a bound.

    Args:
        solution: The result of `solve`.

    Returns:
        The estimated absolute error at each grid state, `[..., S]`.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid(-2, 2, 21)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> error = continuous.discretisation_error(continuous.solve(model, 0.5))
        >>> print(f"{error.max():.2f}")
        0.08
    """
    if not isinstance(solution, Solution):
        raise TypeError("expected the result of continuous.solve; softdp.solve knows no grids")
    model, alpha, value = solution.model, solution.alpha, solution.discrete.value
    refined = model.refined()
    finer = Solution(refined, alpha, solve_discrete(refined.mdp, alpha))
    change = jnp.abs(finer.value(model.states.points) - value)
    if model._can_leave():
        change += jnp.abs(_on_a_wider_box(solution) - value)
    return 2 * change


def _on_a_wider_box(solution: Solution) -> jax.Array:
    """`[..., S]` values at the same states, with the open axes twice as long at equal spacing."""
    model = solution.model
    grid, dtype = model.states, model.mdp.dtype
    extra = np.isin(range(grid.dim), model._system.open_axes) * (np.array(grid.shape) // 2)
    margin = extra * grid.spacing
    wide = Grid(grid.low - margin, grid.high + margin, grid.shape + 2 * extra, grid.periodic)
    system = dataclasses.replace(model._system, states=wide)

    # The user's functions need not be defined out there. Such a state acts as the edge does.
    rows = system.table(model.actions)
    allowed = rows.rewards != -jnp.inf
    sound = jnp.isfinite(rows.rewards) & jnp.isfinite(rows.probs).all(-1)
    defined = (sound | ~allowed).all(-1) & allowed.any(-1)
    states = jnp.where(defined[:, None], wide.points, wide.points.clip(grid.low, grid.high))
    mdp = system.table(model.actions, states.astype(dtype)).mdp(model._discount, model.actions)

    places = np.indices(grid.shape).reshape(grid.dim, -1) + extra[:, None]
    inner = np.ravel_multi_index(tuple(places), wide.shape)
    return solve_discrete(mdp, solution.alpha).value[..., inner]
