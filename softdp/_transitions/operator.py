"""An operator gives the transitions as a function, for models whose structure the user knows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import broadcast_map
from softdp._backend.kernels import in_full_precision
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape, as_array, namespace, to_device, where
from softdp._core.checks import row_tolerance
from softdp._core.precision import precision
from softdp._core.records import record, static
from softdp._transitions.base import Format
from softdp._transitions.rows import Fault, Rows, roundings

DEFAULT_TERMS = 256  # the longest sum that the bound allows for, unless the user says more
DEFECT_FACTOR = 8  # the bound allows this many times the rounding that the test vectors show
SCALE_ROUNDINGS = 4  # of finding a row's sum, and dividing by it
GOLDEN = 0.6180339887  # its multiples fill [0, 1) evenly, in no order that a model would share


@record
class Operator(Format):
    """Transitions that are given as a function, so that no table is stored.

    The model checks the function on test vectors, not entry by entry. It cannot be saved or
    sharded, and a new function compiles anew.

    Args:
        expect: `expect(params, v)` takes `[S]` values and gives their `[S, A]` expectations after
            one step. It must be linear in `v`.
        params: A pytree, without batch axes, of every array that `expect` needs. Derivatives reach
            `params`, but not what the function closes over.
        terms: The most products that are summed for one expectation, from which the error bound
            takes its rounding. The default is S, up to 256. If the test vectors show more rounding
            than that explains, the bound allows for eight times what they show.
        choose: Optional, and faster at α = 0. `choose(params, action)` takes `[S]` actions, and
            gives params for which `expect` returns `[S, 1]`, the rows of those actions alone.
        draw: Needed by `simulate`. `draw(params, key, state, action)` gives a random successor.

    Example:
        On a ring of three states, action 0 stays and action 1 moves on.

        >>> import jax.numpy as jnp
        >>> import softdp
        >>> ring = softdp.Operator(lambda params, v: jnp.stack([v, jnp.roll(v, -1)], 1))
        >>> print(softdp.solve(softdp.MDP(ring, [[1, 0], [0, 0], [0, 0]], 0.9)).action)
        [0 1 1]
    """

    expect: Callable[[Any, Array], Array] = static()
    params: Any = None
    terms: int | None = static(default=None, kw_only=True)
    choose: Callable[[Any, Array], Any] | None = static(default=None, kw_only=True)
    draw: Callable[[Any, Array, Array, Array], Array] | None = static(default=None, kw_only=True)
    _work: float | None = static(default=None, kw_only=True, repr=False)  # `cost` for each pair
    _scale: AnyArray | None = dataclasses.field(default=None, kw_only=True, repr=False)  # of rows

    def batch_shape(self, states: int, actions: int) -> Shape:
        return () if self._scale is None else self._scale.shape[:-2]

    def floats(self) -> list[AnyArray]:
        return [x for x in jax.tree.leaves(self.params) if hasattr(x, "dtype")]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        params = jax.tree.map(lambda x: to_device(as_array("params", x)), self.params)
        scale = np.ones((states, actions), dtype) if self._scale is None else self._scale
        given = dataclasses.replace(self, params=params, _scale=scale)
        terms = np.asarray(self.terms or min(states, DEFAULT_TERMS))
        mass, bent, defect = (as_array("transitions", x) for x in _probe(given, states, dtype))
        problem = "is not a row of probabilities: expect must be linear in v, with weights >= 0"
        faults = [Fault("transitions", bent[..., None], mass, problem)]
        usable = (mass > 0) & (mass < np.inf)
        scale = where(usable, scale / where(usable, mass, 1), 0)
        seen = where(usable & ~bent, defect, 0).max((-2, -1)) / precision(dtype).roundoff
        most = namespace(seen).maximum(roundings(terms), DEFECT_FACTOR * (seen - SCALE_ROUNDINGS))
        rows = Rows(mass, terms, most + SCALE_ROUNDINGS, faults, np.array(False))
        return dataclasses.replace(given, _scale=scale), rows

    def scaled(self, factor: AnyArray | None) -> "Operator":
        assert self._scale is not None
        return self if factor is None else dataclasses.replace(self, _scale=self._scale * factor)

    def expected_next_value(self, value: Array) -> Array:
        assert self._scale is not None
        rows = in_full_precision(lambda: jax.vmap(self.expect, (None, -1), -1)(self.params, value))
        if rows.shape[:-1] != self._scale.shape:
            raise ValueError(
                f"transitions: expect must return shape {self._scale.shape} to match the rewards, "
                f"got {rows.shape[:-1]}"
            )
        scale = self._scale[..., None]
        return jnp.where(scale > 0, rows, 0).astype(value.dtype) * scale

    def cost(self, lanes: int) -> float:
        assert self._scale is not None
        return self._scale.size * (self._work or profile().costs.operator_pair)

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        if self.draw is None:
            raise ValueError(
                "this Operator gives expectations only, so it cannot be sampled. "
                "Pass Operator(..., draw=...), or use a Sparse table or from_events."
            )
        return self.draw(self.params, key, state, action)

    @property
    def chosen_rows(self) -> Callable[[Array], Format] | None:
        choose, scale = self.choose, self._scale
        if choose is None or scale is None:
            return None
        return lambda action: dataclasses.replace(
            self,
            params=choose(self.params, action),
            _scale=jnp.take_along_axis(scale, action[:, None], 1),
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _probe(operator: Operator, states: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """For each row: its sum, whether test vectors show it to be no distribution, and its defect.

    The defect is the relative amount by which the results for two vectors miss that for their sum.
    """
    assert operator._scale is not None
    rank = operator._scale.ndim - 2
    share = jnp.arange(states, dtype=dtype) * GOLDEN % 1
    share = share**8  # mostly near 0, so that a negative weight shows
    vectors = jnp.stack([jnp.ones(states, dtype), share, GOLDEN * (1 - share)], -1)
    rows = broadcast_map(Operator.expected_next_value, rank, operator, vectors[(None,) * rank])
    mass, part, rest = jnp.unstack(rows, axis=-1)
    slack = 4 * row_tolerance(states)
    rest /= GOLDEN  # with this factor, two roundings do not cancel by chance
    defect = jnp.abs(part + rest - mass)
    bent = (jnp.minimum(part, rest) < -slack) | (defect > slack)
    return mass, bent, lax.stop_gradient(defect) / lax.stop_gradient(mass)
