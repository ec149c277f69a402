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


class Outcome(NamedTuple):
    """What one step gave."""

    row: Array
    reward: Array
    done: Array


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
    """

    def __init__(
        self, reset: Callable, step: Callable, identify: Callable | None, key: Array
    ) -> None:
        self._reset, self._step = reset, step
        state = state_layout(reset, step, key)
        identity = jax.eval_shape(identify, state.example) if identify else state.example
        if not Layout.of(identity).width:
            raise ValueError(f"{'identify' if identify else 'reset'} returned no numbers")
        naming = jax.make_jaxpr(identify or (lambda x: x))(state.example)

        def observed(key: Array, state: Any, action: Array) -> Any:
            after, *rest = step(key, state, action)
            return identify(after) if identify else after, rest

        program, size = jax.make_jaxpr(observed)(key, state.example, ACTION), len(state.leaves)
        self.identifying = [True] * size
        self._carried_keys, self._hidden = set[int](), list[int]()
        for i, like in enumerate(state.leaves if identify else ()):
            alone = [j == i for j in range(size)]
            self.identifying[i] = any(reach(naming, alone).outputs)
            effect = reach(program, [False, *alone, False])
            if not self.identifying[i] and _holds_keys(like, effect):
                self._carried_keys.add(i)
            elif any(effect.outputs):
                self._hidden.append(i)
        returned = {id(x) for x in naming.jaxpr.outvars}
        self._hidden = [i for i in self._hidden if id(naming.jaxpr.invars[i]) not in returned]
        self.hides_something = bool(self._hidden)
        floats = [jnp.issubdtype(like.dtype, jnp.inexact) for like in state.leaves]
        signed = bool(reach(program, [False, *floats, False]).uses & SIGN_READERS)
        self.encoding = Encoding(state, Layout.of(identity, signed), identify)

    def start(self, key: Array) -> Array:
        """The row of a first state."""
        return self.encoding.pack(self._reset(key))

    def start_is_certain(self, key: Array) -> Array:
        """Whether every key gives the same first state."""
        return is_certain(lambda key: self._essence(self._reset(key)), key)

    def step(self, key: Array, row: Array, action: Array) -> Outcome:
        """One step from the state in a row."""
        state, reward, done = self._advance(key, self.encoding.unpack(row), action)
        return Outcome(self.encoding.pack(state), reward, done)

    def step_is_certain(self, key: Array, row: Array, action: Array) -> Array:
        """Whether every key gives the same outcome. The state after an ending does not count."""

        def outcome(key: Array, state: Any, action: Array) -> Any:
            state, reward, done = self._advance(key, state, action)
            kept = [x if is_key(x) else jnp.where(done, 0, x) for x in self._essence(state)]
            return kept, reward, done

        return is_certain(outcome, key, self.encoding.unpack(row), action)

    def _essence(self, state: Any) -> list[Array]:
        """The identity, and the other leaves that a step reads."""
        leaves = jax.tree.leaves(state)
        parts = jax.tree.leaves([self.encoding.identity_of(state), [leaves[i] for i in self._hidden]])
        return [x if isinstance(x, Array) else jnp.asarray(x) for x in parts]

    def _advance(self, key: Array, state: Any, action: Array) -> tuple[Any, Array, Array]:
        leaves, tree = jax.tree.flatten(state)
        for i in sorted(self._carried_keys):  # a key that is no part of the identity is noise
            key, own = jax.random.split(key)
            leaves[i] = _redrawn(own, leaves[i])
        state, reward, done = self._step(key, tree.unflatten(leaves), action)
        return state, jnp.asarray(reward, float).reshape(()), jnp.asarray(done, bool).reshape(())


def state_layout(reset: Callable, step: Callable, key: Array) -> Layout:
    """The shapes of a state, with dtypes that hold whatever `reset` and `step` return."""
    state = jax.eval_shape(reset, key)
    for weak in (True, False):  # Python numbers first adapt to what `step` makes of them
        before = None
        while before != (layout := Layout.of(state)):
            before, state = layout, state if weak else layout.example
            state = jax.eval_shape(_promoted, state, _next_state(step, key, state))
    return Layout.of(state)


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


def _holds_keys(like: Any, effect: Reach) -> bool:
    """Whether a leaf holds PRNG keys, typed or raw."""
    raw = like.dtype == np.uint32 and like.ndim > 0 and ("random_wrap", 0) in effect.uses
    return is_key(like) or raw


def _redrawn(key: Array, old: Array) -> Array:
    data = jax.random.key_data(old) if is_key(old) else old
    bits = jax.random.bits(key, data.shape, data.dtype)
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(old)) if is_key(old) else bits
