"""A user's `reset`, `step` and `identify` are checked, and turned into functions on rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._build.environments.certainty import is_certain
from softdp._build.environments.dependence import SIGN_READERS, Reach, reach
from softdp._build.environments.words import Layout, is_key

ACTION = jax.ShapeDtypeStruct((), np.int32)


class Outcomes(NamedTuple):
    """What a batch of steps gave, and whether each would give the same with any other key."""

    row: Any
    reward: Any
    done: Any
    certain: Any


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A row holds a state's identity, and then the state itself unless that is the same."""

    state: Layout
    identity: Layout
    identify: Callable[[Any], Any] | None

    @property
    def width(self) -> int:
        return self.identity.width + (self.state.width if self.identify else 0)

    def identity_of(self, state: Any) -> Any:
        return self.identify(self.state.cast(state)) if self.identify else state

    def pack(self, state: Any) -> Array:
        words = self.identity.pack(self.identity_of(state))
        return jnp.concatenate([words, self.state.pack(state)]) if self.identify else words

    def unpack(self, rows: Any) -> Any:
        return self.state.unpack(rows[..., -self.state.width :])


class Dynamics:
    """An environment whose states are rows of words.

    Attributes:
        identifying: for each leaf of a state, whether `identify` reads it.
        hides_something: whether a step may depend on more than the identity.
        essential_words: the places in a row of the identity, and of all else that a step may read.
    """

    def __init__(
        self, reset: Callable, step: Callable, identify: Callable | None, key: Array
    ) -> None:
        step = with_either_integer(step)
        self._reset, self._step = reset, step
        state = state_layout(reset, step, key)
        identity = jax.eval_shape(identify, state.example) if identify else state.example
        if not Layout.of(identity).width:
            raise ValueError(f"{'identify' if identify else 'reset'} returned no numbers")
        naming = jax.make_jaxpr(identify or (lambda x: x))(state.example)

        def outcome(key: Array, state: Any, action: Array) -> Any:
            after, *rest = step(key, state, action)
            return after, rest, identify(after) if identify else after

        program, size = jax.make_jaxpr(outcome)(key, state.example, ACTION), len(state.leaves)
        alone = np.eye(size, dtype=bool).tolist()
        effects = [reach(program, [False, *flags, False]) for flags in alone]
        self.identifying = [any(reach(naming, flags).outputs) for flags in alone]
        self._carried_keys = [
            i
            for i, like in enumerate(state.leaves)
            if not self.identifying[i] and _holds_keys(like, effects[i])
        ]
        returned = {id(x) for x in naming.jaxpr.outvars}
        self._hidden = [
            i
            for i in _influential(effects)
            if i not in self._carried_keys and id(naming.jaxpr.invars[i]) not in returned
        ]
        self.hides_something = identify is not None and bool(self._hidden)
        signed = any(
            effect.uses & SIGN_READERS and jnp.issubdtype(like.dtype, jnp.inexact)
            for effect, like in zip(effects, state.leaves, strict=True)
        )
        self.encoding = Encoding(state, Layout.of(identity, signed), identify)
        named = self.encoding.identity.width
        hidden = [np.r_[state.columns[i]] + named for i in self._hidden] if identify else []
        self.essential_words = np.concatenate([np.arange(named), *hidden])

    def starts(self, size: int, key: Array, stream: Array) -> tuple[Array, Array]:
        """The rows of `size` first states, and whether every key gives the same one."""
        rows = jax.vmap(lambda key: self.encoding.pack(self._reset(key)))(_keys(key, stream, size))
        certain = is_certain(lambda key: self._essence(self._reset(key)), key)
        return rows, certain

    def steps(self, key: Array, stream: Array, rows: Array, actions: Array) -> Outcomes:
        """One step from the state in each row."""

        def one(key: Array, row: Array, action: Array) -> Outcomes:
            state = self.encoding.unpack(row)
            after, reward, done = self._advance(key, state, action)
            certain = self._is_certain(key, state, action)
            return Outcomes(self.encoding.pack(after), reward, done, certain)

        return jax.vmap(one)(_keys(key, stream, len(rows)), rows, actions)

    def _is_certain(self, key: Array, state: Any, action: Array) -> Array:
        """Whether every key gives the same outcome. The state after an ending does not count."""

        def outcome(key: Array, state: Any, action: Array) -> Any:
            state, reward, done = self._advance(key, state, action)
            kept = [x if is_key(x) else jnp.where(done, 0, x) for x in self._essence(state)]
            return kept, reward, done

        return is_certain(outcome, key, state, action)

    def _essence(self, state: Any) -> list[Array]:
        """The identity, and the other leaves that a step reads."""
        leaves = jax.tree.leaves(state)
        parts = jax.tree.leaves(
            [self.encoding.identity_of(state), [leaves[i] for i in self._hidden]]
        )
        return [x if isinstance(x, Array) else jnp.asarray(x) for x in parts]

    def _advance(self, key: Array, state: Any, action: Array) -> tuple[Any, Array, Array]:
        leaves, tree = jax.tree.leaves(state), self.encoding.state.tree
        for i in self._carried_keys:  # a key that is no part of the identity is noise
            key, own = jax.random.split(key)
            leaves[i] = _redrawn(own, leaves[i])
        state, reward, done = self._step(key, tree.unflatten(leaves), action)
        reward, done = jnp.asarray(reward, float).reshape(()), jnp.asarray(done, bool).reshape(())
        return state, reward, done | (reward == -jnp.inf)  # a forbidden action leads nowhere


def with_either_integer(step: Callable) -> Callable:
    """A step that gets its action as int32, or in JAX's default integer type if it needs that."""

    def adapted(key: Array, state: Any, action: Array) -> Any:
        try:
            return step(key, state, action)
        except TypeError:  # `lax.select` and `lax.cond` promote nothing
            if action.dtype == jnp.result_type(int):
                raise
        return step(key, state, action.astype(int))

    return adapted


def state_layout(reset: Callable, step: Callable, key: Array) -> Layout:
    """The shapes of a state, with dtypes that hold whatever `reset` and `step` return."""
    state = jax.eval_shape(reset, key)
    while True:  # Python numbers first adapt to what `step` makes of them, and then stay so
        layout, after = Layout.of(state), _next_state(step, key, state)
        weak = any(x.weak_type for x in jax.tree.leaves(state))
        wider = layout
        if Layout.of(after) != layout:
            wider = Layout.of(jax.eval_shape(_promoted, state, after))
        if wider == layout and not weak:
            return layout
        state = wider.example


def _keys(key: Array, stream: Array, size: int) -> Array:
    return jax.random.split(jax.random.fold_in(key, stream), size)


def _promoted(*states: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(lambda x, y: x if is_key(x) else jnp.where(True, x, y), *states)


def _next_state(step: Callable, key: Array, state: Any) -> Any:
    """The shapes of the state that `step` returns, once its whole result is checked."""
    result = jax.eval_shape(step, key, state, ACTION)
    if not isinstance(result, tuple | list) or len(result) != 3:
        got = f"{len(result)} items" if isinstance(result, tuple | list) else "no tuple"
        raise ValueError(f"step must return (state, reward, done), but returned {got}")
    for name, x in zip(("reward", "done"), result[1:], strict=True):
        if getattr(x, "size", None) != 1:
            raise ValueError(f"step must return a scalar {name}, got {getattr(x, 'shape', x)}")
    old, new = Layout.of(state), Layout.of(result[0])
    if old.tree != new.tree:
        raise ValueError(f"reset returns a state like {old.tree}, but step one like {new.tree}")
    for name, x, y in zip(old.names, old.leaves, new.leaves, strict=True):
        if x.shape != y.shape:
            raise ValueError(f"{name} has shape {x.shape} after reset, but {y.shape} after step")
    return result[0]


def _influential(effects: list[Reach]) -> list[int]:
    """The leaves that, in some number of steps, can affect an output that follows the state's."""
    size = len(effects)
    found = [i for i, effect in enumerate(effects) if any(effect.outputs[size:])]
    for leaf in found:  # which grows as it is read
        found.extend([i for i in range(size) if effects[i].outputs[leaf] and i not in found])
    return found


def _holds_keys(like: Any, effect: Reach) -> bool:
    """Whether a leaf holds PRNG keys, typed or raw."""
    raw = like.dtype == np.uint32 and like.ndim > 0 and ("random_wrap", 0) in effect.uses
    return is_key(like) or raw


def _redrawn(key: Array, old: Array) -> Array:
    data = jax.random.key_data(old) if is_key(old) else old
    bits = jax.random.bits(key, data.shape, data.dtype)
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(old)) if is_key(old) else bits
