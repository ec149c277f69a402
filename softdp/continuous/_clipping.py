"""This module judges whether a policy leaves the box of states often enough to matter.

The measure is the discounted share of time spent in states that were clipped,
(1 − γ) Σ γᵗ Pr(xₜ was clipped). Clipping moves a value by at most that share of the gap between
the values at the edge and beyond it, over 1 − γ. It has no units, and it does not rely on the
reward inside the box to tell what lies outside. Where episodes end, the share is of the episode's
discounted length, in place of 1/(1 − γ).
"""

import jax
import jax.numpy as jnp
import numpy as np

from softdp._api.evaluate import evaluate
from softdp._core.arrays import AnyArray, as_array, concrete, where
from softdp._core.checks import first_index
from softdp._model.mdp import MDP
from softdp._projection.derivative import frozen
from softdp.continuous._grid import Grid
from softdp.continuous._model import Model

# The most that is allowed from any state in the middle half of the box. At this share, clipping
# costs a linear-quadratic model about as much as the grid does.
MIDDLE = 1e-3
# The most on average over the whole box. It is looser because, with noise or momentum, some states
# at the edge leave any box, however wide.
OVERALL = 0.05
ACCURACY = 0.01  # of a share, relative to the stricter limit; a verdict needs no more
LONGEST = 1e4  # steps; an undiscounted episode is judged over about this many, as it may never end


def leaves_box(
    model: Model,
    mdp: MDP,
    policy: jax.Array,
    leaving: jax.Array,
    alpha: AnyArray,
    solved: AnyArray,
    whose: str,
) -> jax.Array | None:
    """Refuse a policy that leaves the box too often. If that is traced, flag its lanes instead.

    Args:
        mdp: an MDP on the states of `model`.
        policy: `[..., S, A]`.
        leaving: `[S, A, axes]`, the chance of leaving along each of the model's open axes.
        alpha, whose: name the policy in the message.
        solved: `[...]`, the lanes to judge; the others have failed already.
    """
    mdp, policy, leaving = frozen((mdp, policy, leaving))
    anyhow = jnp.minimum(leaving.sum(-1), 1)
    policy = jnp.where(
        solved[..., None, None], policy, mdp.action_mask / mdp.action_mask.sum(-1, keepdims=True)
    ).astype(mdp.dtype)
    at_once = concrete((policy * anyhow).sum(-1))
    if at_once is not None and at_once.max() <= MIDDLE:  # no share can be larger
        return None

    ends = model._system.done is not None
    if ends:
        discount = as_array("discount", mdp.discount)
        mdp = mdp.replace(discount=where(discount < 1, discount, 1 - 1 / LONGEST))
    most_leak = 1 if ends else jnp.maximum(1 - mdp.discount, jnp.finfo(mdp.dtype).eps)

    def collected(rewards: jax.Array) -> jax.Array:
        tol = ACCURACY * MIDDLE / most_leak
        return evaluate(mdp.replace(rewards=rewards), policy, tol=tol, strict=False).value

    leak = 1 / collected(jnp.ones_like(anyhow)) if ends else (1 - mdp.discount)[..., None]

    def shares(chance: jax.Array) -> tuple[jax.Array, jax.Array]:
        share = collected(chance) * mdp.discount[..., None] * leak
        return share[..., _middle(model.states)].max(-1), share.mean(-1)

    middle, overall = shares(anyhow)
    failed = ~((middle <= MIDDLE) & (overall <= OVERALL)) & solved
    known = concrete(failed)
    if known is None:
        return failed
    if not known.any():
        return None

    lane = first_index(known, known.shape)

    def number(x: AnyArray) -> float:
        return float(np.broadcast_to(np.asarray(concrete(x)), np.shape(known))[lane])

    axes, grid = model._system.open_axes, model.states
    by_axis = [shares(leaving[..., i]) for i in range(len(axes))]
    worst = np.argmax([max(number(a) / MIDDLE, number(b) / OVERALL) for a, b in by_axis])
    box = " × ".join(f"[{low:g}, {high:g}]" for low, high in zip(grid.low, grid.high, strict=True))
    raise ValueError(
        f"the box of states {box} is too small: at alpha = {number(alpha):.3g}, {whose} leaves "
        f"it, most of all along axis {axes[worst]}. Up to {number(middle):.2%} of its steps are "
        f"clipped from the middle of the box (the limit is {MIDDLE:.1%}), and "
        f"{number(overall):.2%} from an average state (the limit is {OVERALL:.0%}). Widen the "
        "box; or, if states really stop at its edge, pass clip=True to discretise."
    )


def _middle(grid: Grid) -> np.ndarray:
    """The states in the middle half of each axis that has ends."""
    places = np.indices(grid.shape).reshape(grid.dim, -1).T
    cells = np.array(grid.shape) - 1
    inner = np.abs(places - cells / 2) <= np.maximum(cells / 4, 0.5)
    return np.flatnonzero((inner | np.array(grid.periodic)).all(1))
