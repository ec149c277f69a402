"""A user's regulariser is checked on probes, and then applied state by state."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.kernels import largest, total
from softdp._core.arrays import is_traced
from softdp._regularisers.base import Regulariser
from softdp._regularisers.maximiser import Maximiser, scaled_advantage

PROBES = 96  # random action values, whose spreads over α cover these powers of ten
SPREADS = (-3, 3)
RIVALS = 16  # other policies, towards which each probe's own is moved by each of these shares
SHARES = np.geomspace(1e-7, 1, 15)
FIXED_ROUNDINGS, ROUNDINGS_PER_ACTION = 64, 8  # that the probes allow, in units of the bonus
SAFETY = 4  # the bound allows this many times as much as the probes do
FLOOR_EXPONENT = 0.4  # of the largest float: far down, but its square is still finite


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Custom(Maximiser):
    """Equal regularisers share compiled programs."""

    key: Hashable
    regulariser: Regulariser = dataclasses.field(compare=False)
    largest_bonus: float = 0.0

    def maximum(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        best = largest(q, axis, keepdims=True)
        policy = self.policy(jnp.where(best > -jnp.inf, q, 0), alpha, None, axis)
        behind = jnp.where((policy > 0) & (q < best), q - best, 0)
        bonus = jnp.expand_dims(self.bonus(policy, None, axis), axis)
        return (best + (total(policy * behind, axis, True) + alpha * bonus)).squeeze(axis)

    def policy(self, q: Array, alpha: Array, log_weights: Array | None, axis: int) -> Array:
        floor = float(jnp.finfo(q.dtype).max) ** FLOOR_EXPONENT
        z = scaled_advantage(q, alpha, axis, floor)
        policy = _by_state(lambda z: self.regulariser.policy(z, jnp.ones((), z.dtype)), z, axis)
        policy = jnp.where(z > -floor, jnp.moveaxis(policy, -1, axis), 0)
        return policy / total(policy, axis, keepdims=True)

    def bonus(self, policy: Array, log_weights: Array | None, axis: int) -> Array:
        return _by_state(self.regulariser.bonus, policy, axis)

    def bounds(self, actions: int, largest_log_weight: Array | float) -> tuple[Array | float, ...]:
        return self.largest_bonus, SAFETY * _roundings(actions, self.largest_bonus)


def _by_state(function: Callable[[Array], Array], x: Array, axis: int) -> Array:
    rows = jnp.moveaxis(x, axis, -1)
    with jax.default_matmul_precision("highest"):
        results = jax.vmap(function)(rows.reshape(-1, rows.shape[-1])).astype(x.dtype)
    return results.reshape(rows.shape[:-1] + results.shape[1:])


def _roundings(actions: int, largest_bonus: float) -> float:
    return (FIXED_ROUNDINGS + ROUNDINGS_PER_ACTION * actions) * largest_bonus


def maximiser_of(regulariser: object, actions: int, dtype: np.dtype) -> Maximiser:
    """What the solvers use for an argument that must be a `Regulariser`."""
    if not isinstance(regulariser, Regulariser):
        raise TypeError(
            f"regulariser must be an instance of softdp.Regulariser, such as softdp.Tsallis(), "
            f"got {regulariser!r}"
        )
    if (tuned := regulariser._maximiser()) is not None:
        return tuned
    leaves, tree = jax.tree.flatten(getattr(regulariser, "__dict__", regulariser))
    if is_traced(leaves):
        raise TypeError("regulariser holds traced values; it is a constant of the compiled program")
    contents = [np.asarray(x).tobytes() if hasattr(x, "shape") else x for x in leaves]
    key = type(regulariser), tree, tuple(contents)
    return _checked(Custom(key, copy.deepcopy(regulariser)), actions, dtype)


@functools.lru_cache(maxsize=64)
def _checked(custom: Custom, actions: int, dtype: np.dtype) -> Custom:
    """Refuse a regulariser whose policy does not maximise what its bonus says."""
    random, own = np.random.default_rng(0), custom.regulariser
    q = random.normal(size=(PROBES, actions)) * np.logspace(*SPREADS, PROBES)[:, None]
    q -= q.max(1, keepdims=True)
    q[::3] = np.where((random.random(actions) < 0.5) & (q[::3] < 0), -np.inf, q[::3])
    q[1], alphas = 0, random.uniform(0.5, 2, PROBES).astype(dtype)

    def refuse(fails: np.ndarray | np.bool_ | bool, problem: str) -> None:
        if np.any(fails):
            raise ValueError(f"regulariser {type(own).__name__} is inconsistent: {problem}")

    def evaluated(function: Callable, *arguments: np.ndarray) -> np.ndarray:
        with jax.core.eval_context():  # even under the caller's `jit`
            return np.asarray(jax.jit(function)(*(x.astype(dtype) for x in arguments)), np.float64)

    def bonus(policies: np.ndarray) -> np.ndarray:
        bonuses = evaluated(lambda x: custom.bonus(x, None, x.ndim - 1), policies)
        refuse(bonuses.shape != policies.shape[:-1], "bonus must return one number")
        refuse(~np.isfinite(bonuses), "bonus must be finite, also where a probability is 0")
        return bonuses

    finite = np.maximum(q, -(10.0 ** (2 * SPREADS[1])))
    raw = evaluated(jax.vmap(own.policy), finite * alphas[:, None], alphas)
    eps = float(np.finfo(dtype).eps)
    refuse(raw.shape != q.shape, "policy must return one probability for each action")
    refuse(~(raw >= 0).all() or ~(abs(raw.sum(1) - 1) < eps**0.5), "policy is not a distribution")
    policy = evaluated(lambda x: custom.policy(x, jnp.ones((), dtype), None, 1), q)
    refuse(~np.isfinite(policy), "policy is not finite where an action is far behind")
    unscaled = abs(raw - policy)[np.isfinite(q).all(1)]
    refuse(unscaled > eps ** (1 / 3), "policy must depend on q and alpha only through q / alpha")

    vertices = np.eye(actions)[random.permutation(actions)[: RIVALS // 2]]
    rivals = np.concatenate([vertices, random.dirichlet(np.ones(actions), RIVALS // 2)])
    own_bonus, corners = bonus(policy), bonus(np.eye(actions))
    size = 2 * float(abs(own_bonus).max())
    slack = _roundings(actions, size) * eps / 2
    refuse(abs(corners) > slack, "bonus must be 0 for a deterministic policy; add a constant to it")
    rivals = np.where(q[:, None] > -np.inf, rivals, 0) + eps * policy[:, None]
    rivals /= rivals.sum(-1, keepdims=True)
    moved = policy[:, None, None] + SHARES[:, None] * (rivals - policy[:, None])[:, :, None]
    moved = moved.astype(dtype).astype(np.float64)
    q = np.where(q > -np.inf, q, 0)
    value, bonuses = (policy * q).sum(1) + own_bonus, bonus(moved)
    better = (moved * q[:, None, None]).sum(-1) + bonuses - value[:, None, None]
    refuse(better > slack, f"another policy beats its own by {better.max():.2g} α")
    chords = own_bonus[:, None, None] * (1 - SHARES) + bonuses[..., -1:] * SHARES
    refuse(bonuses < chords - slack, "bonus is not concave")
    told = evaluated(jax.vmap(own.value), finite, np.ones(PROBES))
    refuse(~(abs(told - value) <= eps**0.5 * (1 + size)), "value is not the maximum")
    return dataclasses.replace(custom, largest_bonus=size)
