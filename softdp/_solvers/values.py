"""The solvers hold values, and backups of them, in forms that lose little to rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import materialised

LARGEST_OFFSET = 2  # times the smallest |V|, which the offset then rounds by no more than that


class Centred(NamedTuple):
    """V = offset + rest. Near γ = 1 the offset is huge, and would swallow the differences."""

    offset: Array  # [L]
    rest: Array  # [S, L]
    radius: Array  # [L]: max|rest|

    @staticmethod
    def of(
        offset: Array, rest: Array, exact: Array | bool = True, by_state: bool = False
    ) -> "Centred":
        """Move the middle of `rest` into the offset. If `exact`, its rounding stays in `rest`.

        With `by_state`, the offset stays so small that each value is rounded at its own size.
        """
        rest = materialised(rest)
        low, high = rest.min(0), rest.max(0)
        middle = low / 2 + high / 2
        new = offset + middle
        if by_state:
            most = LARGEST_OFFSET * jnp.abs(jnp.clip(0, offset + low, offset + high))
            new, exact = jnp.clip(new, -most, most), exact | (jnp.abs(new) > most)
        moved = jnp.where(exact, new - offset, middle)
        return Centred(new, rest - moved, jnp.maximum(high - moved, moved - low))

    def magnitude(self) -> Array:
        """max|V|."""
        return jnp.abs(self.offset) + self.radius


class Backup(NamedTuple):
    """One application of T."""

    value: Centred
    flat_advantage: Array  # [S·A, L]; with three axes XLA would copy it
    residual: Array  # [S, L]: TV − V

    @property
    def advantage(self) -> Array:
        """Q − V, as `[S, A, L]`."""
        return self.flat_advantage.reshape(len(self.residual), -1, self.residual.shape[1])
