"""`discretise` turns dynamics and a reward on boxes into an `MDP`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._backend.kernels import take
from softdp._core.arrays import AnyArray, as_array, concrete, float_type, lenient
from softdp._core.checks import Checks, count
from softdp._core.memory import require_memory
from softdp._core.records import record, static
from softdp._model.mdp import MDP
from softdp._transitions.sparse import Sparse
from softdp.continuous._grid import Grid, Normal


class Rows(NamedTuple):
    """What follows an action in a state. The shapes leave out any axes of states and actions."""

    rewards: Array
    next_states: Array  # [K]
    probs: Array  # [K], which sum to 1 − `exit_prob`
    exit_prob: Array | None  # NaN where `done` is no probability
    leaving: Array  # [open axes], the chance of going on from outside the box

    def mdp(self, discount: AnyArray, actions: Grid | int) -> MDP:
        """The model with these `[S, A]` rows. Only an integral over actions has weights."""
        weights = actions.weights if isinstance(actions, Grid) else None
        table = Sparse(self.next_states, self.probs)
        return MDP(table, self.rewards, discount, exit_prob=self.exit_prob, action_weights=weights)


def action_points(actions: Grid | int, dtype: np.dtype) -> np.ndarray:
    """The `[A, D]` points of a grid, or the `[A]` numbers of discrete actions."""
    if isinstance(actions, Grid):
        return actions.points.astype(dtype)
    return np.arange(actions, dtype=np.int32)


@record
class System:
    """The user's functions, with the state grid and the rule for the noise."""

    dynamics: Callable[[Array, Array, Array], Array] = static()
    reward: Callable[[Array, Array], Array] = static()
    done: Callable[[Array, Array, Array], Array] | None = static()
    states: Grid = static()
    open_axes: tuple[int, ...] = static()  # along which leaving the box is a flaw of the model
    noise: AnyArray  # [N, E]
    chances: AnyArray  # [N]

    def row(self, x: Array, u: Array) -> Rows:
        """What follows one action in one state."""
        with jax.default_matmul_precision("highest"):
            reward = jnp.asarray(self.reward(x, u), x.dtype)
            after = jax.vmap(lambda e: jnp.asarray(self.dynamics(x, u, e), x.dtype))(self.noise)
        if reward.size != 1:
            raise ValueError(f"reward must return a scalar, got shape {reward.shape}")
        if after[0].size != len(x):
            raise ValueError(f"dynamics must return shape {x.shape}, got {after.shape[1:]}")
        after, chances, exit_prob = after.reshape(-1, len(x)), self.chances[:, None], None
        if self.done is not None:
            ends = self._ends(x, u, after)
            chances, exit_prob = chances * (1 - ends), (chances * ends).sum()
        index, weights = jax.vmap(self.states.corners)(after)
        outside = self.states.outside(after)[:, np.array(self.open_axes, int)]
        probs, leaving = (weights * chances).ravel(), (outside * chances).sum(0)
        return Rows(reward.reshape(()), index.ravel(), probs, exit_prob, leaving)

    def _ends(self, x: Array, u: Array, after: Array) -> Array:
        """`[N, 1]`, the chance that the step to each of the `[N, X]` next states is the last."""
        done = self.done
        assert done is not None
        with jax.default_matmul_precision("highest"):
            ends = jax.vmap(lambda y: jnp.asarray(done(x, u, y), x.dtype))(after)
        if ends.size != len(after):
            raise ValueError(f"done must return a scalar, got shape {ends.shape[1:]}")
        return jnp.where((ends >= 0) & (ends <= 1), ends, jnp.nan).reshape(-1, 1)

    def q(self, discount: Array, value: Array, x: Array, u: Array) -> Array:
        """Q at one state and action, given values on the grid."""
        row = self.row(x, u)
        q = row.rewards + discount * (row.probs * take(value, row.next_states)).sum()
        return jnp.where(row.rewards == -jnp.inf, -jnp.inf, q)  # whatever the dynamics give there

    def table(self, actions: Grid | int | Array, states: AnyArray | None = None) -> Rows:
        """The `[S, A]` rows of a model's actions, or of an `[S, A, D]` array of them.

        The `[S, X]` states are by default those of the grid.
        """
        if isinstance(actions, Array):
            size = actions.shape[1]
        else:
            size = actions.size if isinstance(actions, Grid) else actions
        entries = self.states.size * size * len(self.chances) * 2**self.states.dim
        dtype = self.noise.dtype
        require_memory(
            3 * entries * (dtype.itemsize + 4),
            f"a transition table of {entries:,} entries",
            "Use fewer states, actions or noise points.",
        )
        points = actions if isinstance(actions, Array) else action_points(actions, dtype)
        return _rows(self, self.states.points.astype(dtype) if states is None else states, points)


@jax.jit
def _rows(system: System, states: Array, actions: Array) -> Rows:
    per_state = jax.vmap(system.row, (None, 0))
    return jax.vmap(per_state, (0, 0 if actions.ndim == 3 else None))(states, actions)


@record
class Model:
    """A problem with continuous states on its grids, as `discretise` returns it.

    Attributes:
        mdp: The finite `softdp.MDP` on the grid points, with next states clipped to the box.
        actions: The `Grid` of actions, or their number if they are discrete.
        clip: For each axis of the states, whether clipping to the box is part of the problem.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid(-2, 2, 21)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> print(model.bounds, model.states.spacing)
        ((-2.0,), (2.0,)) [0.2]
    """

    mdp: MDP
    actions: Grid | int = static()
    clip: tuple[bool, ...] = static()
    _system: System
    _normal: Normal | None = static()
    _discount: AnyArray  # as given, so that 1 − γ keeps its digits
    _leaving: Array  # [S, A, open axes], the chance of leaving the box

    @property
    def states(self) -> Grid:
        """The `Grid` of states."""
        return self._system.states

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The corners `(low, high)` of the box of actions, as `softdp.project` takes them."""
        grid = self._action_grid("bounds")
        return grid.low, grid.high

    def refined(self) -> "Model":
        """Return the problem at half the spacings, with twice the nodes of `Normal` noise."""
        system = self._system
        return discretise(
            system.dynamics,
            system.reward,
            self._discount,
            states=self.states.refined(),
            actions=self.actions.refined() if isinstance(self.actions, Grid) else self.actions,
            noise=self._normal.refined() if self._normal else (system.noise, system.chances),
            clip=self.clip,
            done=system.done,
        )

    def _action_grid(self, user: str) -> Grid:
        """The grid of actions, for a `user` that has no meaning for discrete ones."""
        if not isinstance(self.actions, Grid):
            raise TypeError(f"{user} needs a Grid of actions, but this model's are discrete")
        return self.actions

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
    actions: Grid | int,
    noise: Normal | tuple[ArrayLike, ArrayLike] | None = None,
    clip: ArrayLike = False,
    done: Callable[[Array, Array, Array], Array] | None = None,
) -> Model:
    """Turn a problem with continuous states into a finite model on a grid.

    A next state is shared among the grid points around it by multilinear interpolation.
    Derivatives reach the discount and whatever the functions close over.

    Args:
        dynamics: A function `(x[X], u[D], noise[E]) -> [X]` that gives the next state. That is
            then clipped to the box, or wrapped on a periodic axis.
        reward: A function `(x[X], u[D]) -> scalar`. A reward of −inf forbids the action.
        discount: A scalar in [0, 1), or 1 if episodes end.
        states: The `Grid` of states, with X axes.
        actions: A `Grid` with D axes, which is integrated by the trapezoid rule. Or a number of
            discrete actions, which are summed. Each `u` is then an integer scalar, from 0.
        noise: `Normal(E)`, or your own rule `(nodes[N, E], probabilities[N])`. If it is None,
            `dynamics` is passed a single zero.
        clip: Whether states really stop at the edge of the box, as one flag or one for each axis.
            Where they do not, `solve` refuses a model whose policy leaves the box too often.
        done: A function `(x[X], u, next_x[X]) -> scalar` that says whether this step ends the
            episode, or gives the chance that it does. `next_x` is not yet clipped or wrapped.

    Returns:
        The `Model`, for `solve`.

    Raises:
        ValueError: If a function returns the wrong shape, or a bad value on the grid.
        softdp.TooLargeError: If the table of transitions does not fit in memory.

    Example:
        >>> from softdp import continuous
        >>> grid = continuous.Grid(-2, 2, 21)
        >>> step, reward = lambda x, u, noise: (x + u) / 2, lambda x, u: -(x @ x + u @ u)
        >>> model = continuous.discretise(step, reward, 0.9, states=grid, actions=grid)
        >>> print(model.mdp.num_states, model.mdp.num_actions)
        21 21
    """
    if not isinstance(states, Grid):
        raise TypeError("states must be a softdp.continuous.Grid")
    if not isinstance(actions, Grid):
        if not hasattr(actions, "__index__") or np.ndim(actions):
            raise TypeError(
                "actions must be a softdp.continuous.Grid, or the number of discrete actions"
            )
        actions = count("actions", actions)
    if done is not None and not callable(done):
        raise TypeError(f"done must be a function of (x, u, next_x), got {type(done).__name__}")
    discount = as_array("discount", discount)
    if discount.ndim:
        raise ValueError(f"discount must be a scalar, got shape {discount.shape}")
    dtype, checks = float_type(), Checks()
    stops = _clip(clip, states)
    open_axes = tuple(i for i in range(states.dim) if not (stops[i] or states.periodic[i]))
    system = System(dynamics, reward, done, states, open_axes, *_rule(noise, dtype))
    rows = system.table(actions)
    allowed, place = rows.rewards != -jnp.inf, "at the grid's state and action "
    if rows.exit_prob is not None:
        bad = jnp.isnan(rows.exit_prob) & allowed
        checks.refuse(f"done {place}", bad, bad, "is not True, False or a probability", 2)
    lost = jnp.isnan(rows.probs).any(-1) & allowed
    checks.refuse(f"dynamics {place}", lost, lost, "is not finite", 2)
    mdp, normal = rows.mdp(discount, actions), noise if isinstance(noise, Normal) else None
    return Model(mdp, actions, stops, system, normal, discount, rows.leaving)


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
