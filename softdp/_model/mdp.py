"""A model is validated once, and is then an immutable pytree."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import batching
from numpy.typing import ArrayLike

from softdp._backend.batching import batch_of, raise_rank
from softdp._core.arrays import (
    AnyArray,
    Shape,
    as_array,
    float_type,
    lenient,
    namespace,
    pad_rank,
    to_device,
)
from softdp._core.checks import Checks, common_batch, count, shaped
from softdp._model.arrays import ModelArrays, criteria_for
from softdp._model.validation import checked_discounts, checked_rewards, on_device, validated
from softdp._transitions.base import Format
from softdp._transitions.dense import Dense
from softdp._transitions.sharded import Sharded, refuse_other_mesh

Names = tuple[tuple[str, ...] | None, tuple[str, ...] | None]  # of states and of actions


@jax.tree_util.register_pytree_node_class
class MDP:
    """A Markov decision process, or a batch of them.

    The leading `...` axes of all arguments broadcast against each other. Bad values raise a
    `ValueError` if they are concrete, and mark their lane as invalid if they are traced.

    Args:
        transitions: `[..., S, A, S]`, a `Sparse` table or an `Operator`. A row may be off by
            float32 rounding, and is rescaled to sum to exactly `1 - exit_prob`.
        rewards: `[..., S, A]`, expected. −inf forbids the action.
        discount: `[...]`, in [0, 1].
        action_mask: `[..., S, A]`. False forbids the action; its row and reward are ignored.
        terminal: `[..., S]`. The episode is over here: no value, reward or entropy.
        exit_prob: `[..., S, A]`, the chance that the episode ends on this step.
        action_weights: w ≥ 0 in α log Σ w exp(Q/α); broadcasts to `[..., S, A]`. 0 forbids.
        initial: `[..., S]`, the start distribution; by default uniform over non-terminal states.
        horizon: the number of decisions, if finite.
        final_value: `[..., S]`, the value after the last decision; by default 0. −inf forbids
            ending there.
        state_names, action_names: optional labels, which files, sweeps and plots carry along.
    """

    _arrays: ModelArrays
    _names: Names

    @lenient
    def __init__(
        self,
        transitions: ArrayLike | Format,
        rewards: ArrayLike,
        discount: ArrayLike,
        *,
        action_mask: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        exit_prob: ArrayLike | None = None,
        action_weights: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        horizon: int | None = None,
        final_value: ArrayLike | None = None,
        state_names: Iterable[str] | None = None,
        action_names: Iterable[str] | None = None,
    ) -> None:
        rewards = as_array("rewards", rewards)
        if rewards.ndim < 2 or rewards.size == 0:
            raise ValueError(
                f"rewards must have shape [..., S, A] with at least one state and one action, got "
                f"{rewards.shape}. from_arrays takes rewards per state or per transition."
            )
        pairs = states, actions = rewards.shape[-2:]
        if not isinstance(transitions, Format):
            if hasattr(transitions, "tocsr"):
                raise ValueError("transitions is a SciPy sparse matrix; pass it to from_arrays")
            transitions = Dense(as_array("transitions", transitions))
        if final_value is not None and horizon is None:
            raise ValueError("final_value needs a horizon")
        if action_weights is not None:
            action_weights = _spread_weights(as_array("action_weights", action_weights), pairs)

        given = {
            "rewards": (rewards, pairs),
            "discount": (as_array("discount", discount), ()),
            "action_mask": (action_mask, pairs),
            "terminal": (terminal, (states,)),
            "exit_prob": (exit_prob, pairs),
            "action_weights": (action_weights, pairs),
            "initial": (initial, (states,)),
            "final_value": (final_value, (states,)),
        }
        arrays, batches = {}, {"transitions": transitions.batch_shape(states, actions)}
        for name, (x, core) in given.items():
            if x is not None:
                x = arrays[name] = shaped(name, x, core)
                batches[name] = x.shape[: x.ndim - len(core)]
        batch = common_batch(**batches)
        if 0 in batch:
            raise ValueError(f"the batch is empty: its shape is {batch}")
        dtype = float_type(rewards, *transitions.floats())
        horizon = None if horizon is None else count("horizon", horizon)
        with np.errstate(invalid="ignore", over="ignore"):
            model = validated(transitions, arrays, dtype, horizon)
        names = _labels("state", state_names, states), _labels("action", action_names, actions)
        built = from_model_arrays(on_device(model, len(batch), len(batches["transitions"])), names)
        vars(self).update(vars(built))
        if type(self) is MDP:
            object.__setattr__(self, "__class__", type(built))

    def tree_flatten(self) -> tuple[tuple[ModelArrays], Names]:
        return (self._arrays,), self._names

    @classmethod
    def tree_unflatten(cls, names: Names, children: tuple[ModelArrays]) -> "MDP":
        mdp = object.__new__(cls)
        vars(mdp).update(_arrays=children[0], _names=names)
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
    def replace(
        self, *, rewards: ArrayLike | None = None, discount: ArrayLike | None = None
    ) -> "MDP":
        """The same model with other rewards or another discount, without rechecking its rows.

        An action that was forbidden stays forbidden.
        """
        model, checks = self._arrays, Checks(self._arrays.valid)
        new: dict[str, AnyArray] = {}
        batches = {"mdp": self.batch_shape}
        if discount is not None:
            discount = as_array("discount", discount)
            batches["discount"] = discount.shape
            new["discount"], new["one_minus_discount"] = checked_discounts(
                checks, discount, self.dtype
            )
        if rewards is not None:
            rewards = shaped("rewards", rewards, (self.num_states, self.num_actions))
            batches["rewards"] = rewards.shape[:-2]
        rank = len(common_batch(**batches))
        if rewards is not None:
            allowed = as_array("rewards", model.rewards) > -np.inf
            ended = None if model.terminal is None else as_array("terminal", model.terminal)
            new["rewards"] = checked_rewards(checks, rewards, allowed, ended, self.dtype)
        model = raise_rank(model, rank - model.discount.ndim)
        changed = {
            name: to_device(pad_rank(x, getattr(model, name).ndim), getattr(model, name).dtype)
            for name, x in {**new, "valid": checks.valid}.items()
        }
        if discount is not None:
            criteria = criteria_for(new["one_minus_discount"], model.horizon)
            model = dataclasses.replace(model, criteria=criteria)
        return from_model_arrays(dataclasses.replace(model, **changed), self._names)  # type: ignore[arg-type]

    @property
    def num_states(self) -> int:
        return self._arrays.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        return self._arrays.rewards.shape[-1]

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self._names[0]

    @property
    def action_names(self) -> tuple[str, ...] | None:
        return self._names[1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return batch_of(self._arrays, self._arrays.discount.ndim)

    @property
    def dtype(self) -> np.dtype:
        return self._arrays.rewards.dtype

    @property
    def horizon(self) -> int | None:
        return self._arrays.horizon

    @property
    def discount(self) -> Array:
        return self._arrays.discount

    @property
    def transitions(self) -> Any:
        """In the format given, with rows rescaled to `1 - exit_prob`."""
        exits = self._arrays.exit_prob
        return self._arrays.kernel.scaled(None if exits is None else 1 - exits)

    @property
    def rewards(self) -> Array:
        """−inf where the action is forbidden, and 0 in terminal states."""
        model = self._arrays
        if model.terminal is None:
            return model.rewards
        return jnp.where(model.terminal[..., None], 0, model.rewards)

    @property
    def action_mask(self) -> Array:
        return self.rewards > -jnp.inf

    @property
    def terminal(self) -> Array:
        return self._or(self._arrays.terminal, False, 1)

    @property
    def exit_prob(self) -> Array:
        return self._or(self._arrays.exit_prob, 0.0, 2)

    @property
    def action_weights(self) -> Array:
        return jnp.exp(self._or(self._arrays.log_weights, 0.0, 2))

    @property
    def final_value(self) -> Array | None:
        return None if self.horizon is None else self._or(self._arrays.final_value, 0.0, 1)

    @property
    def initial(self) -> Array:
        if self._arrays.initial is not None:
            return self._arrays.initial
        live = (~self.terminal | self.terminal.all(-1, keepdims=True)).astype(self.dtype)
        return live / live.sum(-1, keepdims=True)

    def _or(self, given: Array | None, default: float | bool, core: int) -> Array:
        if given is not None:
            return given
        shape = (1,) * self.discount.ndim + (self.num_states, self.num_actions)[:core]
        return jnp.full(shape, default, bool if default is False else self.dtype)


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
    shapes = {x.shape[: model.discount.ndim] for x in jax.tree.leaves(model)}
    return (MDP if len(shapes) == 1 else _SharingMDP).tree_unflatten(names, (model,))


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


def _spread_weights(weights: AnyArray, pairs: Shape) -> AnyArray:
    weights = pad_rank(weights, max(weights.ndim, 2))
    if any(n not in (1, full) for n, full in zip(weights.shape[-2:], pairs, strict=True)):
        raise ValueError(
            f"action_weights must broadcast to [..., {pairs[0]}, {pairs[1]}], got {weights.shape}"
        )
    return namespace(weights).broadcast_to(weights, weights.shape[:-2] + pairs)
