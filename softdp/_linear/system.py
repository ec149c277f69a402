"""A system is the matrix I − G of each lane in a block, where G = γP_π, or its transpose."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from softdp._backend.kernels import materialised, max_norm
from softdp._backend.profile import profile
from softdp._transitions.base import Choice, Kernel

# A sparse solver cannot deflate, so it raises the diagonal by this to stay regular as γ nears 1.
DEFLATED_SHIFT = 1e-10


class Prepared(Protocol):
    """A solver whose expensive part was done once, for a whole group of lanes."""

    def suits(self, system: "System") -> Array:
        """Whether it can solve this block."""

    def price(self, system: "System", states: int) -> Array:
        """Its cost for one lane, in the units of `Kernel.cost`."""

    def solve(self, system: "System", rhs: Array, goal: Array, wanted: Array) -> Array:
        """The `[S, L]` solutions, in the wanted lanes. One that misses its goal is NaN."""


class Solvers(NamedTuple):
    """Which linear solvers a program holds."""

    eliminates: bool  # Gaussian elimination alone, which compiles far less than the others
    callbacks: bool  # a sparse factorisation may call back to the host
    prepared: tuple[Prepared, ...] = ()  # the engine adds these for each group


class System:
    """I − G for L lanes, on `[S, L]` vectors.

    Where every row of G has the same sum, a constant vector is the slowest mode, and is known in
    closed form. Such a lane is `deflated`: it is solved on the vectors whose mean is 0.
    """

    def __init__(
        self, kernel: Kernel, choice: Choice, deflated: Array, solvers: Solvers, transposed: bool
    ) -> None:
        self.kernel, self.choice, self.deflated = kernel, choice, deflated
        self.solvers, self.transposed = solvers, transposed
        # One lane of a large model keeps any device busy, and can afford a test after every step.
        device = profile()
        busy = choice.lanes == 1 and device.stride(kernel.cost(1)) == 1
        self.stride = 1 if busy else device.krylov_stride
        # Gathering the chosen rows takes a branch, and pays only over many applications.
        if solvers.eliminates or self.stride > 1 or choice.lanes > 1:
            weights = choice.weights()
            self.choice = choice._replace(weights=lambda: weights)
            self.chain = kernel.weighted_chain(weights, transposed)
        else:
            self.chain = kernel.chain(choice, transposed)

    def project(self, v: Array) -> Array:
        """`v` without its mean, in the deflated lanes."""
        return v - jnp.where(self.deflated, materialised(v).mean(0), 0.0)

    def norm(self, v: Array) -> Array:
        """The norm in which the inverse is at most 1/leak."""
        return materialised(jnp.abs(v)).sum(0) if self.transposed else max_norm(v)

    def apply(self, v: Array) -> Array:
        """(I − G)v."""
        return v - self.chain.using(lambda apply: apply(v))


def system_matrix(kernel: Kernel, weights: Array, deflated: Array) -> Array:
    """The `[S, S]` matrix of one lane, before any transposition.

    Deflation moves the eigenvalue of the constant vector up by 1. The diagonal is raised by a
    rounding, so that no matrix is singular.
    """
    states = len(weights)
    diagonal = (1 + 2 * jnp.finfo(weights.dtype).eps) * jnp.eye(states, dtype=weights.dtype)
    return diagonal - kernel.matrix(weights) + deflated.astype(weights.dtype) / states


def raised_diagonal(deflated: Array, dtype: DTypeLike) -> Array:
    """The diagonal of I for a sparse solver, which keeps its matrix regular."""
    return 1 + jnp.maximum(deflated * DEFLATED_SHIFT, 2 * jnp.finfo(dtype).eps).astype(dtype)


class Request(NamedTuple):
    """The systems to factorise."""

    weights: Array  # [S, A, L]
    rhs: Array  # [S, L]
    deflated: Array  # [L]
    wanted: Array  # [L]
    goal: Array  # [L]: the residual that is small enough; inf if the lanes share one matrix
    allowance: Array  # [L]: decline if the price is higher
