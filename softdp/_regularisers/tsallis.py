"""Tsallis entropy, H = (1 − Σ π²)/2, gives sparsemax policies, which have exact zeros."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, total
from softdp._backend.profile import profile
from softdp._core.loops import loop
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import Maximiser, scaled_advantage

FLOOR = 2.0  # an action that is more than α behind the best is never taken
FIXED_ROUNDINGS, ROUNDINGS_PER_ACTION = 12, 4  # of α, in the threshold and the sum that uses it


@dataclasses.dataclass(frozen=True)
class Tsallis(Regulariser):
    """The `Regulariser` H = (1 − Σ π²)/2, whose policies have exact zeros.

    Its policy is sparsemax(Q/α), which never takes an action that is α or more behind the best.

    Example:
        >>> import softdp
        >>> print(softdp.soft_policy([1.0, 0.5, -1.0], 1.0, regulariser=softdp.Tsallis()).round(2))
        [0.75 0.25 0.  ]
    """

    def bonus(self, policy: Array) -> Array:
        return Sparsemax().bonus(policy, None, 0)

    def policy(self, q: Array, alpha: Array) -> Array:
        return Sparsemax().policy(q, jnp.asarray(alpha, q.dtype), None, 0)

    def _maximiser(self) -> Maximiser | None:
        return Sparsemax() if type(self) is Tsallis else None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sparsemax(Maximiser):
    """The policy is max(Q/α − τ, 0), with the threshold τ at which it sums to 1."""

    def maximum(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        q = materialised(q)  # if XLA computed q twice, a tiny α would magnify the difference
        best = largest(q, axis, keepdims=True)
        z = (q - best) * (1 / jnp.maximum(alpha, jnp.finfo(q.dtype).tiny))
        z = materialised(jnp.where(q >= best, 0.0, jnp.maximum(z, -FLOOR)))
        policy = jnp.maximum(z - _threshold(z, axis), 0)
        # Each term is of the size of the bonus, so a tiny one keeps its digits.
        others = total(jnp.where(z < 0, policy, 0), axis, keepdims=True)
        ties = total((z == 0).astype(q.dtype), axis, keepdims=True)
        gain = total(jnp.where(z < 0, policy * (z + (1 - policy) / 2), 0), axis, keepdims=True)
        gain += (1 - others) * (ties - 1 + others) / (2 * ties)
        return (best + alpha * gain).squeeze(axis)

    def policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        z = scaled_advantage(q, alpha, axis, FLOOR)
        fixed = lax.stop_gradient(z)
        taken = materialised(fixed > _threshold(fixed, axis))
        return jnp.where(taken, jnp.maximum(z - _level(z, taken, axis), 0), 0)

    def bonus(self, policy: Array, log_weights: Array | None, axis: int) -> Array:
        return total(policy * (1 - policy), axis) / 2

    def bounds(self, actions: int, largest_log_weight: Array | float) -> tuple[Array | float, ...]:
        return 1 / 2, FIXED_ROUNDINGS + ROUNDINGS_PER_ACTION * actions


def _level(z: Array, taken: Array, axis: int) -> Array:
    """The threshold if exactly these actions were taken. No set gives more than the true one."""
    count = total(taken.astype(z.dtype), axis, keepdims=True)
    return (total(jnp.where(taken, z, 0), axis, keepdims=True) - 1) / count


def _threshold(z: Array, axis: int) -> Array:
    """τ, for scores whose largest is 0."""
    actions = z.shape[axis]
    if actions <= profile().unrolled_axis:
        cuts = (lax.index_in_dim(z, i, axis) for i in range(actions))
        return largest(
            jnp.concatenate([_level(z, z >= cut, axis) for cut in cuts], axis), axis, True
        )
    if profile().costs.round_trip:  # there, sorting is cheaper than asking when to stop
        counts = lax.broadcasted_iota(z.dtype, z.shape, axis) + 1
        return ((jnp.sort(z, axis, descending=True).cumsum(axis) - 1) / counts).max(
            axis, keepdims=True
        )

    def newton(levels: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.maximum(_level(z, z > levels[0], axis), levels[0]), levels[0]

    start = jnp.full_like(lax.index_in_dim(z, 0, axis), -1)
    return loop(lambda levels: levels[0] > levels[1], newton, (start, start - 1))[0]
