"""The target is the density to be fitted, and its bounds keep the actions in a box."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import materialised, total
from softdp._core.arrays import AnyArray
from softdp._core.records import record

LOG_ROOT_TAU = math.log(2 * math.pi) / 2


@record
class Bounds:
    """A box, reached from all of space through the normal distribution function.

    A standard normal thus maps to the uniform distribution, which a tanh cannot represent.
    """

    low: AnyArray  # [D]; like α, it stays on the host until the fit is called
    high: AnyArray  # [D]

    def place(self, unit: Array) -> Array:
        """From [−1, 1] to the box."""
        u = (self.low + self.high) / 2 + (self.high - self.low) / 2 * unit
        return u + lax.stop_gradient(jnp.clip(u, self.low, self.high) - u)

    def squash(self, z: Array) -> Array:
        return self.place(lax.erf(z * 0.5**0.5))

    def unsquash(self, u: Array) -> Array:
        unit = (2 * u - (self.low + self.high)) / (self.high - self.low)
        edge = 1 - jnp.finfo(unit.dtype).epsneg
        return lax.erf_inv(jnp.clip(unit, -edge, edge)) * 2**0.5

    def angle(self, z: jax.Array) -> jax.Array:
        """The angle whose sine `place` takes to the same action as `squash` takes `z`."""
        return jnp.arcsin(lax.erf(z * 0.5**0.5))

    def log_stretch(self, z: Array) -> Array:
        """log |du/dz| for `z[..., D]`."""
        return total(jnp.log(self.high - self.low) - LOG_ROOT_TAU - z * z / 2, z.ndim - 1)


@record
class Target:
    """exp((Q − level)/α). Its free coordinates z are the action, before any squashing."""

    q_fn: Callable[[Array], Array]
    alpha: AnyArray
    bounds: Bounds | None
    level: AnyArray  # Q at the best mode, taken off so that sums keep their digits

    def at_action(self, u: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return (jnp.asarray(self.q_fn(u), u.dtype).reshape(()) - self.level) / self.alpha

    def at(self, z: Array) -> Array:
        """The log-density of the free coordinates."""
        if self.bounds is None:
            return self.at_action(z)
        return self.at_action(self.bounds.squash(z)) + self.bounds.log_stretch(z)

    def over(self, points: Array, free: bool = True) -> Array:
        """`at`, or `at_action`, from `[..., D, N]` to `[..., N]`."""
        function = jax.vmap(self.at if free else self.at_action, 1)
        for _ in points.shape[:-2]:
            function = jax.vmap(function)
        return materialised(function(materialised(points)))

    def noise(self, height: Array | float = 0.0) -> Array:
        """The rounding error of a log-density of this size."""
        size = jnp.abs(self.level) / self.alpha + jnp.abs(height)
        return 2 * jnp.finfo(self.alpha.dtype).eps * (size + 1)
