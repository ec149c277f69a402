"""`tune_alpha` finds the temperature that meets a target entropy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.options import lane_options
from softdp._api.solve import solve, solve_arrays
from softdp._core.arrays import as_array, concrete, lenient, pad_rank, widen
from softdp._core.checks import Checks, common_batch, first_index, shaped, subscript
from softdp._core.derivatives import per_entry, spoil
from softdp._core.markers import unmarked
from softdp._core.records import record
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Solution, report
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import Maximiser
from softdp._regularisers.shannon import SHANNON

POINTS = 193  # of the first grid: 16 a decade over the default range
SPLITS = 17  # points of each later grid, which is 16 times finer than the one before
REFINEMENTS = 3  # after which interpolation is as good as the entropies are
# The default range, in spans of the rewards. Below it, rounding would decide the policy.
LOWEST, LOWEST_IN_FLOAT32, HIGHEST = 1e-8, 1e-5, 1e4
# A few huge rewards must not lift its start, so a span counts as at most this many typical rewards.
WIDEST_SPAN, TYPICAL_QUANTILE = 1e3, 0.25


@record
class Tuned:
    """The result of `tune_alpha`.

    Attributes:
        alpha: `[...]`, the smallest temperature found that meets the target, or NaN if none does.
        entropy: `[...]`, the mean entropy at `alpha`.
        attainable: `[..., 2]`, the least and the greatest mean entropy seen in the search range.
        solution: The `Solution` at `alpha`.

    Example:
        >>> import softdp
        >>> tuned = softdp.tune_alpha(softdp.problems.forest(), target_entropy=0.5)
        >>> print(tuned.attainable.round(2), tuned.solution.entropy.mean().round(2))
        [0.   0.69] 0.5
    """

    alpha: Array
    entropy: Array
    attainable: Array
    solution: Solution


class Bracket(NamedTuple):
    """An interval of log α in each lane."""

    low: Array
    high: Array
    root: Array  # where in it the target is met, by interpolation; NaN if it is not
    values: tuple[Array, Array] | None  # V at both ends, from which the solves inside start


def mean_entropy(solution: Solution, weights: Array) -> Array:
    """The policy's entropy averaged with `[..., S]` weights, and over any horizon."""
    entropy = solution.entropy
    if entropy.ndim > solution.status.ndim + 1:
        entropy = entropy.mean(-2)
    mass = weights.sum(-1)
    return (entropy * weights).sum(-1) / jnp.where(mass > 0, mass, 1)


@lenient
def tune_alpha(
    mdp: MDP,
    target_entropy: ArrayLike,
    *,
    bounds: tuple[float, float] | None = None,
    state_weights: ArrayLike | None = None,
    regulariser: Regulariser = SHANNON,
) -> Tuned:
    """Find the smallest temperature at which the optimal policy has a given mean entropy.

    Entropy need not rise with α, so the whole range is scanned, at 193 temperatures evenly spaced
    in log α, and the first crossing is refined. That grid is the resolution: an entropy that passes
    the target and returns within one step is not seen. The result is differentiable in the model,
    the target and the weights.

    Args:
        mdp: The model, or a batch of models.
        target_entropy: `[...]` in nats, measured as the `entropy` of a `Solution` is.
        bounds: The search range `(low, high)`. By default it is 10⁻⁸ to 10⁴ times the span of the
            rewards. In float32 it starts at 10⁻⁵ times, because rounding would decide the policy
            below that. It starts lower if most rewards are far smaller than that span.
        state_weights: `[..., S]` weights of the mean. By default they are equal over the states
            that are not terminal.
        regulariser: As in `solve`. The target is then for its bonus.

    Returns:
        A `Tuned` with `alpha` of shape `[...]`, and the solution there.

    Raises:
        ValueError: If the target cannot be reached, naming the range that can. Under `jit`, the
            lane's `alpha` is NaN instead.

    Example:
        >>> import softdp
        >>> print(softdp.tune_alpha(softdp.problems.forest(), target_entropy=0.5).alpha.round(1))
        3.0
    """
    arrays_of(mdp)
    checks, dtype = Checks(), mdp.dtype
    target = checks.finite("target_entropy", as_array("target_entropy", target_entropy), dtype, 0)
    weights = ~mdp.terminal
    if state_weights is not None:
        given = widen(shaped("state_weights", state_weights, (mdp.num_states,)), dtype)
        weights = weights * checks.within("state_weights", given, 0, 1e30, "finite and >= 0", 1)
    batch = common_batch(mdp=mdp.batch_shape, target=target.shape, weights=weights.shape[:-1])
    if bounds is None:
        rewards, by_step, _ = unmarked(mdp.rewards)
        if by_step:  # the steps count as further states
            rewards = rewards.reshape(*rewards.shape[:-3], -1, mdp.num_actions)
        elif arrays_of(mdp).terminal_value is not None:
            rewards += mdp.terminal_value[..., None]
        allowed, top = rewards > -jnp.inf, rewards.max((-2, -1))
        span = top - jnp.where(allowed, rewards, jnp.inf).min((-2, -1))
        span = jnp.where(span > 0, span, jnp.where(top != 0, jnp.abs(top), 1))
        sizes = jnp.where(allowed & (rewards != 0), jnp.abs(rewards), jnp.nan)
        typical = jnp.nanquantile(sizes, TYPICAL_QUANTILE, (-2, -1), method="lower")
        lowest = LOWEST if dtype == np.float64 else LOWEST_IN_FLOAT32
        low, high = lowest * jnp.fmin(span, WIDEST_SPAN * typical), HIGHEST * span
    elif len(bounds) == 2 and 0 < bounds[0] < bounds[1] < np.inf:
        low, high = (jnp.asarray(x, dtype) for x in bounds)
    else:
        raise ValueError(f"bounds must be (low, high) with 0 < low < high, got {bounds}")
    ends = (pad_rank(x, len(batch)) for x in (low, high))
    target = jnp.broadcast_to(jnp.where(checks.valid, target, jnp.nan), batch).astype(dtype)
    weights = weights.astype(dtype)
    alpha, attainable = _search(
        mdp, target, weights, *ends, lane_options(mdp, 0.0, regulariser=regulariser).regulariser
    )

    missed = concrete(jnp.isnan(alpha))
    if missed is not None and missed.any():
        lane = first_index(missed, missed.shape)
        least, most = np.asarray(concrete(attainable))[lane]
        raise ValueError(
            f"{subscript('target_entropy', lane)} is out of reach: within the search range, the "
            f"attainable mean entropy is {least:.4g} to {most:.4g}"
        )
    solution = solve(mdp, alpha, regulariser=regulariser)
    return Tuned(alpha, mean_entropy(solution, weights), attainable, solution)


@jax.jit
def _search(
    mdp: MDP, target: Array, weights: Array, low: Array, high: Array, maximiser: Maximiser
) -> tuple[Array, Array]:
    def solved(mdp: MDP, alpha: Array, init: Array | None = None) -> Solution:
        options = lane_options(mdp, alpha, init=init)._replace(regulariser=maximiser)
        return report(solve_arrays("auto", arrays_of(mdp), options), ("value",), strict=True)

    def scan(mdp: MDP, weights: Array, within: Bracket, points: int) -> tuple[Bracket, Array]:
        """The first step of a grid on which the target is met, and the entropies on the grid."""
        grid = jnp.linspace(within.low, within.high, points, dtype=target.dtype)
        init = None if within.values is None else jnp.linspace(*within.values, points)
        solution = solved(mdp, jnp.exp(grid), init)
        entropy = mean_entropy(solution, weights)
        grid, excess = lax.stop_gradient(jnp.broadcast_arrays(grid, entropy - target))
        excess = jnp.where(jnp.abs(excess) <= 8 * jnp.finfo(target.dtype).eps, 0, excess)
        crosses = jnp.sign(excess[:-1]) * jnp.sign(excess[1:]) <= 0
        first = jnp.argmax(crosses, 0)[None]

        def ends(x: Array) -> tuple[Array, Array]:
            index = per_entry(first, x)
            return jnp.take_along_axis(x, index, 0)[0], jnp.take_along_axis(x, index + 1, 0)[0]

        (a, b), (before, after) = ends(grid), ends(excess)
        value = lax.stop_gradient(solution.value)
        values = ends(jnp.where(jnp.isfinite(value), value, 0)) if mdp.horizon is None else None
        root = a + (b - a) * jnp.where(before == 0, 0, before / (before - after))
        return Bracket(a, b, jnp.where(crosses.any(0), root, jnp.nan), values), entropy

    low, high = jnp.log(low), jnp.log(high)
    bracket, entropy = scan(mdp, weights, Bracket(low, high, low, None), POINTS)

    def refine(_: Array, old: Bracket) -> Bracket:
        new = scan(*lax.stop_gradient((mdp, weights)), old, SPLITS)[0]
        lost = jnp.isnan(new.root) | jnp.isnan(old.root)  # rounding can hide a crossing this fine
        return jax.tree.map(lambda a, b: jnp.where(per_entry(lost, a), a, b), old, new)

    root = lax.fori_loop(0, REFINEMENTS, refine, bracket).root
    attainable = jnp.stack([jnp.nanmin(entropy, 0), jnp.nanmax(entropy, 0)], -1)

    missed = jnp.isnan(root)

    def excess(log_alpha: Array) -> Array:
        entropy = mean_entropy(solved(mdp, jnp.exp(log_alpha)), weights)
        return entropy - target + jnp.where(missed, log_alpha, 0)  # so that no slope is 0 there

    def divide(slope: Callable[[Array], Array], change: Array) -> Array:
        """Lanes are independent, so the linearised equation is diagonal."""
        return change / slope(jnp.ones_like(change))

    root = lax.custom_root(excess, jnp.where(missed, 0, root), lambda _, found: found, divide)
    return spoil(jnp.exp(root), missed), jnp.broadcast_to(attainable, (*root.shape, 2))
