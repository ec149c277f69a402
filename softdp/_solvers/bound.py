"""The error bound that one backup proves (docs/mathematics.md)."""

from typing import NamedTuple

import jax.numpy as jnp

from softdp._arrays import Array
from softdp._solvers.block import Block, Iterate


class Certificate(NamedTuple):
    """max|TV + shift − V*| ≤ slack + rounding. One number per lane in every field."""

    shift: Array
    slack: Array  # what more iterations can remove
    rounding: Array  # what they cannot
    scale: Array  # about max|V*|
    size: Array  # of the residual, leaving out a constant where that is harmless
    noise: Array  # see `Block.noise`
    floor: Array  # a size below this may be nothing but rounding

    @property
    def bound(self) -> Array:
        return self.slack + self.rounding


def tail(block: Block, low: Array, high: Array) -> tuple[Array, Array]:
    """The interval that holds V* − TV, given that TV − V lies in [low, high]."""
    slow, fast = 1 / block.least_leak - 1, 1 / block.most_leak - 1
    return low * jnp.where(low < 0, slow, fast), high * jnp.where(high > 0, slow, fast)


def certify(block: Block, at: Iterate, residual: Array) -> Certificate:
    low, high = residual.min(0), residual.max(0)
    lower, upper = tail(block, low, high)
    # Move to the middle of the interval, unless it holds 0 or only rounding says it does not.
    blur = 2 * block.roundoff * at.radius
    shift = jnp.where((low <= blur) & (high >= -blur), 0, lower / 2 + upper / 2)
    largest = jnp.maximum(high, -low)
    scale = jnp.abs(at.offset + shift) + at.radius + largest
    rounding, noise = block.rounding(at.radius, largest), block.noise(at, largest)
    return Certificate(
        shift=shift,
        slack=jnp.maximum(upper - shift, shift - lower),
        rounding=rounding / block.least_leak + 10 * block.roundoff * (scale + jnp.abs(shift)),
        scale=scale,
        size=jnp.where(block.even, high - low, largest),
        noise=noise,
        floor=2 * (rounding + noise),
    )
