"""The solvers hold values, and backups of them, in forms that lose little to rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import unfused


class Centred(NamedTuple):
    """V = offset + rest. Near γ = 1 the offset is huge, and would swallow the differences."""

    offset: Array  # [L]
    rest: Array  # [S, L]
    radius: Array  # [L]: max|rest|

    @staticmethod
    def of(offset: Array, rest: Array, exact: Array | bool = True) -> "Centred":
        """Move the middle of `rest` into the offset. If `exact`, its rounding stays in `rest`."""
        rest = unfused(rest)
        low, high = rest.min(0), rest.max(0)
        middle = low / 2 + high / 2
        moved = jnp.where(exact, (offset + middle) - offset, middle)
        return Centred(offset + middle, rest - moved, jnp.maximum(high - moved, moved - low))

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
