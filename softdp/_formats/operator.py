"""Transitions as a function, for models whose structure the user knows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array, as_array, namespace, record, static, to_device
from softdp._batch import broadcast_map
from softdp._checks import row_tolerance
from softdp._formats.base import Fault, Format, Rows, roundings


@record
class Operator(Format):
    """Matrix-free transitions: `expect(params, v[S])` gives `[S, A]`, and is linear in `v`.

    Put every array that `expect` needs into `params`, a pytree without batch axes. Derivatives
    reach `params` but not what the function closes over, and a new function recompiles.

    Attributes:
        terms: the most products summed for one entry of the result, which the error bound needs.
            By default the number of states, up to 256.
        choose: optional, and faster at α = 0. `choose(params, action[S])` gives params for which
            `expect` returns `[S, 1]`, the rows of those actions alone.
        draw: optional, for `simulate`. `draw(params, key, state, action)` gives a successor.
    """

    expect: Callable[[Any, Array], Array] = static()
    params: Any = None
    terms: int | None = static(default=None, kw_only=True)
    choose: Callable[[Any, Array], Any] | None = static(default=None, kw_only=True)
    draw: Callable[[Any, Array, Array, Array], Array] | None = static(default=None, kw_only=True)
    _work: float = static(default=2.0, kw_only=True, repr=False)  # `cost` for each entry
    _scale: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)  # of the rows

    def batch_shape(self, states: int, actions: int) -> tuple[int, ...]:
        return () if self._scale is None else self._scale.shape[:-2]

    def floats(self) -> list[Array]:
        return [x for x in jax.tree.leaves(self.params) if hasattr(x, "dtype")]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        params = jax.tree.map(lambda x: to_device(as_array("params", x)), self.params)
        scale = np.ones((states, actions), dtype) if self._scale is None else self._scale
        given = dataclasses.replace(self, params=params, _scale=scale)
        terms = np.asarray(self.terms or min(states, 256))
        mass, bent = (as_array("transitions", x) for x in _probe(given, states, dtype))
        problem = "is not a row of probabilities: expect must be linear in v, with weights >= 0"
        faults = [Fault("transitions", bent[..., None], mass, problem)]
        usable = (mass > 0) & (mass < np.inf)
        where = namespace(mass).where
        scale = where(usable, scale / where(usable, mass, 1), 0)
        return dataclasses.replace(given, _scale=scale), Rows(
            mass, terms, roundings(terms) + 4, faults
        )

    def scaled(self, factor: Array | None) -> Any:
        return self if factor is None else dataclasses.replace(self, _scale=self._scale * factor)

    def expected(self, value: Array) -> Array:
        assert self._scale is not None
        rows = jax.vmap(self.expect, (None, -1), -1)(self.params, value)
        if rows.shape[:-1] != self._scale.shape:
            raise ValueError(
                f"transitions: expect must return shape {self._scale.shape} to match the rewards, "
                f"got {rows.shape[:-1]}"
            )
        scale = self._scale[..., None]
        return scale * jnp.where(scale > 0, rows, 0).astype(value.dtype)

    def cost(self, lanes: int) -> float:
        assert self._scale is not None
        return self._scale.size * self._work

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        if self.draw is None:
            raise ValueError(
                "this Operator gives expectations only, so it cannot be sampled. "
                "Pass Operator(..., draw=...), or use a Sparse table or from_events."
            )
        return self.draw(self.params, key, state, action)

    @property
    def pick(self) -> Callable[[Array], Format] | None:
        choose, scale = self.choose, self._scale
        if choose is None or scale is None:
            return None
        return lambda action: dataclasses.replace(
            self,
            params=choose(self.params, action),
            _scale=jnp.take_along_axis(scale, action[:, None], 1),
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _probe(operator: Operator, states: int, dtype: np.dtype) -> tuple[Array, Array]:
    """The row sums, and the rows that two test vectors show not to be distributions."""
    assert operator._scale is not None
    rank = operator._scale.ndim - 2
    share = jnp.arange(states, dtype=dtype) * 0.6180339887 % 1
    vectors = jnp.stack([jnp.ones(states, dtype), share**8, 1 - share**8], -1)
    rows = broadcast_map(Operator.expected, rank, operator, vectors[(None,) * rank])
    mass, part, rest = jnp.unstack(rows, axis=-1)
    slack = 4 * row_tolerance(states)
    return mass, (jnp.minimum(part, rest) < -slack) | (jnp.abs(part + rest - mass) > slack)
