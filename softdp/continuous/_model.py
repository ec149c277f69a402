"""`discretise` turns dynamics and a reward on boxes into an `MDP`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._backend.kernels import take
from softdp._core.arrays import AnyArray, as_array, concrete, float_type, lenient
from softdp._core.checks import Checks
from softdp._core.memory import require_memory
from softdp._core.records import record, static
from softdp._model.mdp import MDP
from softdp._transitions.sparse import Sparse
from softdp.continuous._grid import Grid, Normal


@record
class System:
    """The user's functions, with the state grid and the rule for the noise."""

    dynamics: Callable[[Array, Array, Array], Array] = static()
    reward: Callable[[Array, Array], Array] = static()
    states: Grid = static()
    open_axes: tuple[int, ...] = static()  # along which leaving the box is a flaw of the model
    noise: AnyArray  # [N, E]
    chances: AnyArray  # [N]

    def row(self, x: Array, u: Array) -> tuple[Array, Array, Array, Array]:
        """The reward of one state and action, and its `[K]` successors and probabilities.

        Last comes the chance that it leaves the box along each open axis.
        """
        with jax.default_matmul_precision("highest"):
            reward = jnp.asarray(self.reward(x, u), x.dtype)
            after = jax.vmap(lambda e: jnp.asarray(self.dynamics(x, u, e), x.dtype))(self.noise)
        if reward.size != 1:
            raise ValueError(f"reward must return a scalar, got shape {reward.shape}")
        if after[0].size != len(x):
            raise ValueError(f"dynamics must return shape {x.shape}, got {after.shape[1:]}")
        after, chances = after.reshape(-1, len(x)), self.chances[:, None]
        index, weights = jax.vmap(self.states.corners)(after)
        outside = self.states.outside(after)[:, np.array(self.open_axes, int)]
        leaving = (outside * chances).sum(0)
        return reward.reshape(()), index.ravel(), (weights * chances).ravel(), leaving

    def q(self, discount: Array, value: Array, x: Array, u: Array) -> Array:
        """Q at one state and action, given values on the grid."""
        reward, index, probs, _ = self.row(x, u)
        return reward + discount * (probs * take(value, index)).sum()

    def table(
        self, actions: AnyArray, states: AnyArray | None = None
    ) -> tuple[Array, Sparse, Array]:
        """Rewards, transitions and chances of leaving, for `[A, D]` or `[S, A, D]` actions.

        The `[S, X]` states are by default those of the grid.
        """
        entries = self.states.size * np.shape(actions)[-2] * len(self.chances) * 2**self.states.dim
        require_memory(
            3 * entries * (self.noise.dtype.itemsize + 4),
            f"a transition table of {entries:,} entries",
            "Use fewer states, actions or noise points.",
        )
        states = self.states.points.astype(self.noise.dtype) if states is None else states
        rewards, index, probs, leaving = _rows(self, states, actions)
        return rewards, Sparse(index, probs), leaving


@jax.jit
def _rows(system: System, states: Array, actions: Array) -> tuple[Array, ...]:
    per_state = jax.vmap(system.row, (None, 0))
    return jax.vmap(per_state, (0, 0 if actions.ndim == 3 else None))(states, actions)


@record
class Model:
    """The result of `discretise`.

    Attributes:
        mdp: an ordinary `MDP` on `states.points` and `actions.points`.
        states, actions: the two `Grid`s.
        clip: for each axis of the states, whether clipping to the box is part of the model.
    """

    mdp: MDP
    actions: Grid = static()
    clip: tuple[bool, ...] = static()
    _system: System
    _normal: Normal | None = static()
    _discount: AnyArray  # as given, so that 1 − γ keeps its digits
    _leaving: Array  # [S, A, open axes], the chance of leaving the box

    @property
    def states(self) -> Grid:
        return self._system.states

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The box of actions, as `project` takes it."""
        return self.actions.low, self.actions.high

    def refined(self) -> "Model":
        """The same problem at half the spacings, and with twice the points of `Normal` noise."""
        system = self._system
        return discretise(
            system.dynamics,
            system.reward,
            self._discount,
            states=self.states.refined(),
            actions=self.actions.refined(),
            noise=self._normal.refined() if self._normal else (system.noise, system.chances),
            clip=self.clip,
        )

    def _can_leave(self) -> bool:
        """Whether any action may leave the box along an open axis, as far as is known now."""
        leaving = concrete(self._leaving)
        return self._leaving.size > 0 and (leaving is None or bool(leaving.any()))


@lenient
def discretise(
    dynamics: Callable[[Array, Array, Array], Array],
    reward: Callable[[Array, Array], Array],
    discount: ArrayLike,
    *,
    states: Grid,
    actions: Grid,
    noise: Normal | tuple[ArrayLike, ArrayLike] | None = None,
    clip: ArrayLike = False,
) -> Model:
    """Interpolate between grid states, and integrate over actions by the trapezoid rule.

    Derivatives reach the discount and whatever the two functions close over.

    Args:
        dynamics: `(x[X], u[D], noise[E]) -> [X]`, the next state. It is clipped to the box, or
            wrapped on a periodic axis.
        reward: `(x[X], u[D]) -> scalar`.
        discount: a scalar in [0, 1).
        noise: `Normal(E)`, or your own rule `(nodes[N, E], probabilities[N])`. If None, `dynamics`
            is passed a single zero.
        clip: whether states really stop at the edge of the box; one flag, or one for each axis.
            Where they do not, `solve` refuses a model whose policy leaves the box too often.
    """
    if not isinstance(states, Grid) or not isinstance(actions, Grid):
        raise TypeError("states and actions must each be a softdp.continuous.Grid")
    discount = as_array("discount", discount)
    if discount.ndim:
        raise ValueError(f"discount must be a scalar, got shape {discount.shape}")
    dtype, checks = float_type(), Checks()
    stops = _clip(clip, states)
    open_axes = tuple(i for i in range(states.dim) if not (stops[i] or states.periodic[i]))
    system = System(dynamics, reward, states, open_axes, *_rule(noise, dtype))
    rewards, transitions, leaving = system.table(actions.points.astype(dtype))
    lost = jnp.isnan(transitions.probs).any(-1) & (rewards != -jnp.inf)
    checks.refuse("dynamics at the grid's state and action ", lost, lost, "is not finite", 2)
    mdp = MDP(transitions, rewards, discount, action_weights=actions.weights)
    normal = noise if isinstance(noise, Normal) else None
    return Model(mdp, actions, stops, system, normal, discount, leaving)


def _clip(clip: ArrayLike, states: Grid) -> tuple[bool, ...]:
    flags = concrete(as_array("clip", clip))
    if flags is None or flags.shape not in ((), (1,), (states.dim,)):
        raise ValueError(f"clip must be True, False or {states.dim} such flags, and not traced")
    return tuple(np.broadcast_to(Checks().flags("clip", flags, 0), states.dim).tolist())


def _rule(
    noise: Normal | tuple[ArrayLike, ArrayLike] | None, dtype: np.dtype
) -> tuple[AnyArray, AnyArray]:
    """The `[N, E]` nodes and `[N]` probabilities of the noise."""
    if noise is None:
        noise = Normal(1, 1)
    if isinstance(noise, Normal):
        noise = noise.rule()
    rule = [as_array("noise", x) for x in noise] if isinstance(noise, tuple | list) else []
    if len(rule) != 2 or rule[0].ndim not in (1, 2) or rule[1].shape != rule[0].shape[:1]:
        raise ValueError("noise must be None, Normal(dim) or (nodes[N, E], probabilities[N])")
    # If these are traced and bad, the model's own check of its rows catches them.
    Checks().distribution("noise probabilities", rule[1], dtype, 1)
    return rule[0].reshape(len(rule[0]), -1).astype(dtype), rule[1].astype(dtype)
