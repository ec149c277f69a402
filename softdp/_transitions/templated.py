"""Rows that differ only by an offset to their successors are kept once, as a template."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, scatter_add, take
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape, as_array, namespace
from softdp._core.checks import rows_with
from softdp._core.memory import require_memory
from softdp._core.records import record
from softdp._transitions.base import Entries, Format
from softdp._transitions.rows import Fault, Rows, normalise_rows
from softdp._transitions.sparse import BANDWIDTH_SAMPLES, Sparse, weighted_rows


@record
class Templated(Format):
    """A pair reaches `offset + moves[template]` with `probs[template]`. `from_events` builds this.

    Users never see it: `scaled` and `tabulated` write it out as a `Sparse` table.
    """

    template: AnyArray  # [..., S, A]
    offset: AnyArray  # [..., S, A]
    moves: AnyArray  # [..., T, K]; a short row is padded with 0
    probs: AnyArray  # [..., T, K]

    def batch_shape(self, states: int, actions: int) -> Shape:
        return self.template.shape[:-2]

    def floats(self) -> list[AnyArray]:
        return [self.probs]

    def _by_pair(self, x: AnyArray) -> AnyArray:
        """From one entry for each template, `[..., T, *rest]`, to `[..., S, A, *rest]`."""
        lanes = np.indices(self.template.shape, sparse=True)[:-2]
        return namespace(x, self.template).asarray(x)[*lanes, self.template]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        given = jax.tree.map(lambda x: as_array("transitions", x), self)
        probs, rows = normalise_rows("transitions", given.probs[..., None, :], dtype)
        mass, broken = (given._by_pair(x) for x in (rows.mass, rows_with(rows.faults[0].bad)))
        fault = Fault("transitions", broken, mass, "has a negative or non-finite entry")
        table = Templated(given.template, given.offset, given.moves, probs[..., 0, :])
        return table, rows._replace(mass=mass[..., 0], faults=[fault])

    def scaled(self, factor: AnyArray | None) -> Sparse:
        return self.tabulated().scaled(factor)

    def tabulated(self) -> Sparse:
        shape = (*self.template.shape, self.probs.shape[-1])
        require_memory(
            math.prod(shape) * (self.probs.itemsize + self.moves.itemsize),
            f"writing out the transitions as a Sparse table of shape {shape}",
            "Take fewer models at a time.",
        )
        successors = self._by_pair(self.moves)
        successors += self.offset[..., None]
        return Sparse(successors, self._by_pair(self.probs))

    def _rows(self, template: AnyArray, offset: AnyArray) -> tuple[Array, Array]:
        """The `[..., K]` successors and probabilities of some pairs."""
        return take(self.moves, template) + offset[..., None], take(self.probs, template)

    def _in_chunks(self, lanes: int, *others: Array) -> list[Array]:
        """`template`, `offset` and other `[S, A, ...]` arrays, padded with 0 to `[N, C, ...]`."""
        pairs, width = self.template.size, self.probs.shape[-1]
        chunk = min(pairs, max(profile().scratch_entries // max(width, lanes), 1))

        def cut(x: AnyArray) -> Array:
            spare = [(0, -pairs % chunk)] + [(0, 0)] * (x.ndim - 2)
            return jnp.pad(x.reshape(pairs, *x.shape[2:]), spare).reshape(-1, chunk, *x.shape[2:])

        return [cut(x) for x in (self.template, self.offset, *others)]

    def _expectation(self, value: Array, *base_states: Array) -> Array:
        """`weighted_rows`, on a chunk of rows at a time, less the values of any `[S, A]` states."""

        def one(chunk: list[Array]) -> Array:
            template, offset, *states = chunk
            rows = materialised(self._rows(template, offset))
            return weighted_rows(*rows, value, *(take(value, own) for own in states))

        lanes = value.shape[1]
        sums = lax.map(jax.checkpoint(one), self._in_chunks(lanes, *base_states))
        return sums.reshape(-1, lanes)[: self.template.size].reshape(*self.template.shape, lanes)

    def expected_next_value(self, value: Array) -> Array:
        return self._expectation(value)

    def expected_change(self, value: Array) -> Array:
        return self._expectation(value, lax.broadcasted_iota(np.int32, self.template.shape, 0))

    def inflow(self, flow: Array) -> Array:
        lanes = flow.shape[-1]

        def add(sums: Array, chunk: list[Array]) -> tuple[Array, None]:
            template, offset, amount = chunk
            successors, probs = self._rows(template, offset)
            moved = (probs[..., None] * amount[:, None]).reshape(-1, lanes)
            return scatter_add(sums, successors.ravel(), moved), None

        chunks = self._in_chunks(lanes * self.probs.shape[-1], flow)
        return lax.scan(add, jnp.zeros_like(flow[:, 0]), chunks)[0]

    def cost(self, lanes: int) -> float:
        shape = jax.ShapeDtypeStruct((*self.template.shape, self.probs.shape[-1]), self.probs.dtype)
        return Sparse(shape, shape).cost(lanes)  # type: ignore[arg-type]

    def bandwidth(self) -> Array:
        # The compiler gathers only the few rows that the estimate reads.
        return Sparse(*self._rows(self.template, self.offset)).bandwidth()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        successors, probs = self._rows(self.template[state, action], self.offset[state, action])
        return jax.random.choice(key, successors, p=probs)

    @property
    def chosen_rows(self) -> Callable[[Array], Sparse]:
        def rows_of(action: Array) -> Sparse:
            pairs = jnp.arange(len(action), dtype=np.int32), action
            chosen = (take(x, pairs)[:, None] for x in (self.template, self.offset))
            return Sparse(*self._rows(*materialised(tuple(chosen))))

        return rows_of

    @property
    def entries(self) -> Callable[[], Entries]:
        return lambda: self.tabulated().entries()
