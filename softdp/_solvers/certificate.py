"""One backup proves a bound on the error, however V was found (docs/mathematics.md)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from softdp._core.precision import precision
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.values import Backup

FINAL_ROUNDINGS = 10  # of V: the errors that are proportional to the leak, and the last sum


class Certificate(NamedTuple):
    """max|TV + shift − V*| ≤ slack + rounding. Every field has one number for each lane."""

    shift: Array
    slack: Array  # what more iterations can remove
    rounding: Array  # what they cannot
    scale: Array  # about max|V*|
    size: Array  # of the residual, leaving out a constant where that is harmless
    noise: Array  # see `BellmanOperator.noise`
    floor: Array  # a size below this may be nothing but rounding

    @property
    def bound(self) -> Array:
        return self.slack + self.rounding


def certify(operator: BellmanOperator, backup: Backup, shifts: Array | bool = True) -> Certificate:
    """The certificate of a backup, for lanes that leak. It may shift TV in those with `shifts`."""
    value, leaks = backup.value, operator.leaks
    low, high = backup.residual.min(0), backup.residual.max(0)
    lower = jnp.minimum(low / leaks.least, low / leaks.most) - low
    upper = jnp.maximum(high / leaks.least, high / leaks.most) - high
    # V* − TV lies in [lower, upper]. Move to the middle, unless 0 is within rounding of them.
    blur = 2 * precision(low.dtype).roundoff * value.radius
    shift = jnp.where(shifts & ((low > blur) | (high < -blur)), lower / 2 + upper / 2, 0.0)
    largest = jnp.maximum(high, -low)
    scale = jnp.abs(value.offset + shift) + value.radius + largest
    rounding, noise = operator.rounding(value.radius, largest), operator.noise(value, largest)
    final = FINAL_ROUNDINGS * operator.roundoff * (scale + jnp.abs(shift))
    return Certificate(
        shift=shift,
        slack=jnp.maximum(upper - shift, shift - lower),
        rounding=rounding / leaks.least + final,
        scale=scale,
        size=jnp.where(leaks.uniform, high - low, largest),
        noise=noise,
        floor=2 * (rounding + noise),
    )


def within(tol: Array) -> Array:
    """The largest computed bound that is below `tol` despite its own rounding and the cast's."""
    return tol * (1 - 4 * precision(tol.dtype).roundoff)
