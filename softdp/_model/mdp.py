"""A model is validated once, and is then an immutable pytree."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import batching
from numpy.typing import ArrayLike

from softdp._backend.batching import batch_of, raise_rank
from softdp._core.arrays import Shape, is_traced, lenient
from softdp._core.checks import Checks
from softdp._core.markers import PerState, PerStep, unmarked
from softdp._model.arrays import ModelArrays, criteria_for
from softdp._model.construction import DISCOUNTS, built, repriced, with_arrays
from softdp._model.outcomes import placed
from softdp._transitions.base import Format
from softdp._transitions.outcomes import Averaged
from softdp._transitions.sharded import Sharded, refuse_other_mesh

type Names = tuple[tuple[str, ...] | None, tuple[str, ...] | None]  # of states and of actions

HIDING = ("action_mask", "terminal", "action_weights")  # these make a model ignore some entries
HIDDEN = (*HIDING, "rewards", "exit_prob", "final_value", "terminal_value")


@jax.tree_util.register_pytree_node_class
class MDP:
    """A Markov decision process, or a batch of them, as a validated and immutable pytree.

    The leading `...` axes of all arguments broadcast against each other. With a horizon,
    `transitions`, `rewards`, `exit_prob`, `action_mask` and `discount` may be `PerStep`. Each
    argument can be read back as an attribute of the same name.

    Args:
        transitions: `[..., S, A, S]` probabilities, a `Sparse` table or an `Operator`. A row may be
            off by float32 rounding, and is rescaled to sum to exactly `1 - exit_prob`.
        rewards: `[..., S, A]` expected rewards. −inf forbids the action.
        discount: `[...]`, γ in [0, 1]. It may be `PerState`.
        action_mask: `[..., S, A]`. False forbids the action, whose row and reward may then hold
            anything.
        terminal: `[..., S]`. True marks a state in which the episode is over.
        terminal_value: `[..., S]`, what each terminal state is worth. The default is 0.
        exit_prob: `[..., S, A]`, the chance that the episode ends on this step. If it is `PerStep`
            and the transitions are not, their rows may sum to 1.
        action_weights: The weights w ≥ 0 in α log Σ w exp(Q/α), which broadcast to `[..., S, A]`.
            0 forbids the action.
        initial: `[..., S]`, the start distribution. The default is uniform over the states that are
            not terminal.
        horizon: The number of decisions T, if it is finite.
        final_value: `[..., S]`, the value after the last decision. The default is 0. −inf forbids
            ending there, and a state that must do so is worth −inf.
        state_names: S labels, which files, sweeps and plots carry along.
        action_names: A labels, likewise.

    Attributes:
        num_states: S.
        num_actions: A.
        batch_shape: The shape of the `...` axes.
        dtype: The precision in which the model is solved.

    Raises:
        ValueError: If a shape is wrong or a value is bad, naming the argument and the first bad
            index. A bad value that is traced marks its lane as `INVALID` instead.
        TooLargeError: If the table does not fit in memory.

    Example:
        In both states, action 0 leads to state 0 and action 1 to state 1.

        >>> import softdp
        >>> moves = [[[1, 0], [0, 1]], [[1, 0], [0, 1]]]
        >>> mdp = softdp.MDP(moves, rewards=[[1, 0], [0, 2]], discount=0.9)
        >>> print(softdp.solve(mdp).value.round(1))
        [18. 20.]
    """

    _arrays: ModelArrays
    _names: Names
    _given: dict[str, Any]  # for `replace`, the arguments as they were; a pytree does not keep them

    @lenient
    def __init__(
        self,
        transitions: ArrayLike | Format | PerStep,
        rewards: ArrayLike | PerStep,
        discount: ArrayLike | PerStep | PerState,
        *,
        action_mask: ArrayLike | PerStep | None = None,
        terminal: ArrayLike | None = None,
        terminal_value: ArrayLike | None = None,
        exit_prob: ArrayLike | PerStep | None = None,
        action_weights: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        horizon: int | None = None,
        final_value: ArrayLike | None = None,
        state_names: Iterable[str] | None = None,
        action_names: Iterable[str] | None = None,
    ) -> None:
        given = {
            "transitions": transitions, "rewards": rewards, "discount": discount,
            "action_mask": action_mask, "terminal": terminal, "exit_prob": exit_prob,
            "action_weights": action_weights, "initial": initial, "final_value": final_value,
            "terminal_value": terminal_value,
        }  # fmt: skip
        made = _named(built(given, horizon), given, state_names, action_names)
        vars(self).update(vars(made))
        if type(self) is MDP:
            object.__setattr__(self, "__class__", type(made))

    def tree_flatten(self) -> tuple[tuple[ModelArrays], Names]:
        return (self._arrays,), self._names

    @classmethod
    def tree_unflatten(cls, names: Names, children: tuple[ModelArrays]) -> "MDP":
        mdp = object.__new__(cls)
        vars(mdp).update(_arrays=children[0], _names=names, _given={})
        return mdp

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError("an MDP is immutable; see MDP.replace")

    def __repr__(self) -> str:
        if not hasattr(self._arrays.rewards, "shape"):
            return "MDP(...)"
        return (
            f"MDP(states={self.num_states}, actions={self.num_actions}, batch={self.batch_shape}, "
            f"format={type(self._arrays.kernel).__name__}, dtype={self.dtype}, "
            f"horizon={self.horizon})"
        )

    @lenient
    def replace(self, **changes: Any) -> "MDP":
        """Make a copy of the model with some arguments of `MDP` changed.

        New `rewards` or a new `discount` alone skip the check of the rows, and what was forbidden
        then stays forbidden. A new `exit_prob` alone rescales the rows.

        New `rewards` are the same for every outcome. If the old ones depended on the outcome, new
        `transitions` or a new `exit_prob` alone leave only their means, so `risk` is refused.

        Args:
            **changes: Any arguments of `MDP`. None removes an optional one.

        Returns:
            The new `MDP`.

        Raises:
            ValueError: If a change brings back an action or a terminal state whose numbers are
                gone. They are kept unless the model has been stacked, saved or passed to `jit`.

        Example:
            >>> import softdp
            >>> softdp.problems.forest().replace(discount=[0.5, 0.9, 0.99]).batch_shape
            (3,)
        """
        old = self._arrays
        changes = {
            k: x for k, x in changes.items() if x is not None or k not in ("rewards", "discount")
        }
        if set(changes) <= {"rewards", "discount"}:
            mdp = from_model_arrays(repriced(old, changes), self._names)
            mdp._given.update({} if "rewards" in changes else self._given)
            return mdp
        others = {name: getattr(self, name) for name in ("horizon", "state_names", "action_names")}
        kept = self._kept()
        if unknown := set(changes) - set(kept) - set(others):
            raise TypeError(f"replace got {sorted(unknown)}, which MDP has no argument for")
        horizon, *names = (changes.get(name, x) for name, x in others.items())
        given = {name: changes.get(name, x) for name, x in kept.items()}
        if horizon is None and "final_value" not in changes:
            given["final_value"] = None
        if given["terminal"] is None and "terminal_value" not in changes:
            given["terminal_value"] = None
        model = built(given, horizon, conditional="transitions" not in changes)
        old = old.with_time() if model.timed else old.at(0)
        carried = {"valid": model.valid & old.valid & self._restorable(given, changes)}
        if "transitions" not in changes:  # the rows have now been rescaled twice
            carried["roundings"] = model.roundings + old.roundings
        if "transitions" not in changes or (
            "exit_prob" not in changes and given["exit_prob"] is not None
        ):
            carried["underflow"] = model.underflow | old.underflow
        carried["roundoff"] = jnp.maximum(model.roundoff, old.roundoff)
        if "discount" not in changes:  # 1 − γ has digits that γ has lost
            carried |= {name: getattr(old, name) for name in DISCOUNTS}
            both = self.horizon is not None or horizon is not None
            model = model if both else dataclasses.replace(model, criteria=old.criteria)
        model = raise_rank(model, max(old.rank - model.rank, 0))
        if old.outcomes is not None and "rewards" not in changes:
            moved = {"transitions", "exit_prob"} & set(changes)
            model = placed(model, Averaged() if moved else old.outcomes)
        return _named(with_arrays(model, **carried), given, *names)

    def _kept(self) -> dict[str, Any]:
        """Arguments that would build this model again, with rows that sum to 1."""
        model = self._arrays
        optional = ("terminal", "exit_prob", "initial", "final_value", "terminal_value")
        return {
            "transitions": self._marked(model.kernel),
            "rewards": self.rewards,
            "discount": self.discount,
            "action_mask": None,
            "action_weights": None if model.log_weights is None else self.action_weights,
            **{name: self._marked(getattr(model, name)) for name in optional},
            **self._given,
        }

    def _restorable(self, given: dict[str, Any], changes: dict[str, Any]) -> Array:
        """Refuse changes that would bring back entries which this model no longer has."""
        checks = Checks()
        if self._given:
            return jnp.asarray(checks.valid)
        problem = "brings back {0} whose numbers this model no longer has; pass {1} too"
        if "terminal" in changes and not {"rewards", "exit_prob"} <= set(changes):
            ended = jnp.asarray(False if given["terminal"] is None else given["terminal"], bool)
            words = problem.format("a state", "rewards and exit_prob")
            checks.refuse("terminal", self.terminal & ~ended, self.terminal, words, 1)
        for name in {"action_mask", "action_weights"} & set(changes):
            if "rewards" not in changes and not isinstance(mask := self.action_mask, PerStep):
                wanted = jnp.asarray(True if given[name] is None else unmarked(given[name])[0]) > 0
                wanted = wanted.any(-3) if isinstance(given[name], PerStep) else wanted
                words = problem.format("an action", "rewards")
                checks.refuse(name, wanted & ~mask, mask, words, 2)
        return jnp.asarray(checks.valid).all()

    def at_step(self, time: int | Array) -> "MDP":
        """Take one step's arrays from a model with a horizon, for `backup` and `q_values`.

        Args:
            time: The step, from 0 to T − 1. It may be traced.

        Returns:
            An `MDP` without a horizon.

        Example:
            >>> import softdp
            >>> discount = softdp.PerStep([1.0, 0.5])
            >>> forest = softdp.problems.forest().replace(horizon=2, discount=discount)
            >>> print(forest.at_step(1).discount)
            0.5
        """
        model = self._arrays
        if not is_traced(time) and not 0 <= operator.index(time) < (model.horizon or np.inf):
            raise ValueError(
                f"time must be from 0 to below the horizon, {model.horizon}; got {time}"
            )
        model = model.at(jnp.asarray(time))
        criteria = criteria_for(model.one_minus_discount, None)
        model = dataclasses.replace(model, horizon=None, final_value=None, criteria=criteria)
        return from_model_arrays(model, self._names)

    @property
    def num_states(self) -> int:
        """The number of states, S."""
        return self._arrays.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        """The number of actions, A."""
        return self._arrays.rewards.shape[-1]

    @property
    def state_names(self) -> tuple[str, ...] | None:
        """The labels of the states, if they have any."""
        return self._names[0]

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """The labels of the actions, if they have any."""
        return self._names[1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch axes."""
        return batch_of(self._arrays, self._arrays.rank)

    @property
    def dtype(self) -> np.dtype:
        """The precision in which the model is solved."""
        return self._arrays.rewards.dtype

    @property
    def horizon(self) -> int | None:
        """The number of decisions, or None if there is no limit."""
        return self._arrays.horizon

    @property
    def discount(self) -> Any:
        """An array, unless it is `PerState` or `PerStep`. The same goes for the other fields."""
        model = self._arrays
        by_state = model.state_discount is not None
        return self._marked(PerState(model.state_discount) if by_state else model.discount)

    @property
    def transitions(self) -> Any:
        """In the format given, with rows rescaled to `1 - exit_prob`.

        If only `exit_prob` changes with time, they sum to 1.
        """
        model = self._arrays
        exits = model.exit_prob
        if isinstance(self.exit_prob if model.timed else None, PerStep):
            exits = exits if isinstance(self._marked(model.kernel), PerStep) else None
        return self._marked(model.kernel.scaled(None if exits is None else 1 - exits))

    @property
    def rewards(self) -> Any:
        """−inf where the action is forbidden, and 0 in terminal states."""
        model = self._arrays
        if model.terminal is None:
            return self._marked(model.rewards)
        return self._marked(jnp.where(model.terminal[..., None], 0, model.rewards))

    @property
    def action_mask(self) -> Any:
        """`[..., S, A]`, whether each action is allowed, whichever argument forbade it."""
        return jax.tree.map(lambda rewards: rewards > -jnp.inf, self.rewards)

    @property
    def terminal(self) -> Array:
        """`[..., S]`, whether the episode is over in each state."""
        return self._or(self._arrays.terminal, False, 1)

    @property
    def terminal_value(self) -> Array:
        """`[..., S]`, what a terminal state is worth, and 0 elsewhere."""
        return self._or(self._arrays.terminal_value, 0.0, 1)

    @property
    def exit_prob(self) -> Any:
        """`[..., S, A]`, the chance that the episode ends on this step."""
        return self._or(self._arrays.exit_prob, 0.0, 2)

    @property
    def action_weights(self) -> Array:
        """`[..., S, A]`, the weights w."""
        return jnp.exp(self._or(self._arrays.log_weights, 0.0, 2))

    @property
    def final_value(self) -> Array | None:
        """`[..., S]`, the value after the last decision, or None without a horizon."""
        return None if self.horizon is None else self._or(self._arrays.final_value, 0.0, 1)

    @property
    def initial(self) -> Array:
        """`[..., S]`, the start distribution."""
        if self._arrays.initial is not None:
            return self._marked(self._arrays.initial)
        live = (~self.terminal | self.terminal.all(-1, keepdims=True)).astype(self.dtype)
        return live / live.sum(-1, keepdims=True)

    def _or(self, given: Array | None, default: float | bool, core: int) -> Any:
        if given is not None:
            return self._marked(given)
        shape = (1,) * self._arrays.rank + (self.num_states, self.num_actions)[:core]
        return jnp.full(shape, default, bool if default is False else self.dtype)

    def _marked(self, field: Any) -> Any:
        """A field as `PerStep` if it changes with time, and otherwise without a time axis."""
        rank = self._arrays.rank
        if not self._arrays.timed:
            return field
        if any(x.shape[rank] > 1 for x in jax.tree.leaves(field)):
            return PerStep(field)
        return jax.tree.map(lambda x: x.squeeze(rank), field)


@jax.tree_util.register_pytree_node_class
class _SharingMDP(MDP):
    """A batch that keeps some array once for several lanes.

    `jax.vmap` wants every leaf of a pytree to have the mapped axis in full, so this class tells it
    which leaves to map. Other models stay plain pytrees, which can be given an axis for each leaf.
    """

    @property
    def shape(self) -> Shape:
        """Where `jax.vmap` looks for the length of the mapped axis."""
        return self.batch_shape


def _enter_vmap(mapped: Callable, _: Callable, mdp: MDP, axis: int | None) -> MDP:
    if axis is None:
        return mdp
    size, axis = mdp.batch_shape[axis], axis % len(mdp.batch_shape)
    leaves = lambda x: mapped(x, axis) if x.shape[axis] == size else x.squeeze(axis)  # noqa: E731
    return from_model_arrays(jax.tree.map(leaves, mdp._arrays), mdp._names)


def _leave_vmap(stacked: Callable, size: int, mdp: MDP, axis: int | None) -> MDP:
    return from_model_arrays(
        jax.tree.map(lambda x: stacked(size, x, axis), mdp._arrays), mdp._names
    )


batching.register_vmappable(_SharingMDP, int, int, _enter_vmap, _leave_vmap, None)


def from_model_arrays(model: ModelArrays, names: Names) -> MDP:
    """The `MDP` that is kept in this form."""
    shapes = {x.shape[: model.rank] for x in jax.tree.leaves(model)}
    return (MDP if len(shapes) == 1 else _SharingMDP).tree_unflatten(names, (model,))


def with_model_arrays(mdp: MDP, model: ModelArrays) -> MDP:
    """The `MDP` with the names and the remembered arguments of one, and with these arrays."""
    made = from_model_arrays(model, mdp._names)
    made._given.update(mdp._given)
    return made


def arrays_of(mdp: object) -> ModelArrays:
    """The arrays of an argument that must be an `MDP`."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected a softdp.MDP, got {type(mdp).__name__}")
    if isinstance(mdp._arrays.kernel, Sharded):
        refuse_other_mesh(mdp._arrays.kernel.mesh)
    return mdp._arrays


def refuse_sharded(mdp: MDP, function: str, advice: str) -> None:
    """Raise if a function that needs the whole table in one place was given a sharded model."""
    if isinstance(arrays_of(mdp).kernel, Sharded):
        raise ValueError(f"{function} cannot take a sharded model. {advice}")


def _labels(kind: str, names: Iterable[str] | None, size: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = tuple(map(str, names))
    if not len(names) == len(set(names)) == size:
        raise ValueError(f"{kind}_names must be {size} different names, one for each {kind}")
    return names


def _named(
    model: ModelArrays,
    given: dict[str, Any],
    state_names: Iterable[str] | None,
    action_names: Iterable[str] | None,
) -> MDP:
    """The `MDP` with these arrays, which remembers the entries of its arguments that it ignores."""
    states, actions = model.rewards.shape[-2:]
    names = _labels("state", state_names, states), _labels("action", action_names, actions)
    mdp = from_model_arrays(model, names)
    hidden = HIDDEN if any(given[name] is not None for name in HIDING) else ("action_mask",)
    own = lambda x: x if isinstance(x, jax.Array) else copy.deepcopy(x)  # noqa: E731
    leaves = lambda x: isinstance(x, list | tuple)  # noqa: E731
    mdp._given.update(jax.tree.map(own, {name: given[name] for name in hidden}, is_leaf=leaves))
    return mdp
