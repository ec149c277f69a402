"""A lane is predicted by a polynomial in log α through its solved neighbours."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.blocks import Group
from softdp._backend.kernels import materialised, take, total
from softdp._core.status import CONVERGED, INVALID, PRECISION_LIMIT
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Kernel

NEIGHBOURS = 12  # nodes of a prediction; more would magnify their errors more than they help
NODE_TIGHTENING = 1 / 4  # since those errors are magnified, nodes are solved tighter
MOST_GAIN = 1000  # a polynomial that magnifies them more than this is dropped for one neighbour

Fields = tuple[BellmanOperator, Settings]
SolveBlock = Callable[[Plan, Kernel, Fields], Result]


class Sweep:
    """A group whose lanes differ only in α."""

    def __init__(self, group: Group[Fields]) -> None:
        self.alphas = jnp.broadcast_to(group.fields[0].alpha, group.shape).ravel()
        self.order = jnp.argsort(self.alphas).astype(np.int32)  # from places in α to lanes
        self.first = group.block(np.zeros(1, np.int32))
        self.shapes = jax.eval_shape(lambda: Result.unsolved(self.first[0], INVALID))

    def predict(
        self, done: Result, alpha: Array, around: Array, solved: Array
    ) -> tuple[Array, Array]:
        """`[S, L]` values from the solved ones of the `[N, L]` lanes around, and who has any."""
        usable = solved & is_answer(take(done.status, around))
        weights = lagrange(alpha, take(self.alphas, around), usable)[..., None]
        values = jnp.where(weights != 0, weights * take(done.value, around), 0)
        return materialised(total(values, 0)).T, usable.any(0)


def is_answer(status: Array) -> Array:
    """Whether a lane's values are as good as they can be."""
    return (status == CONVERGED) | (status == PRECISION_LIMIT)


def lagrange(alpha: Array, nodes: Array, usable: Array) -> Array:
    """Weights `[N, L]` that interpolate in log α between the usable, sorted `[N, L]` nodes."""
    index = jnp.arange(len(nodes))[:, None]
    x = jnp.log(nodes / alpha)
    x = jnp.where(nodes == alpha, 0, x)
    repeated = (nodes == jnp.roll(nodes, 1, 0)) & jnp.roll(usable, 1, 0) & (index > 0)
    used = usable & ~repeated & jnp.isfinite(x)
    others = used[None] & (index != index.T)[..., None]
    weights = jnp.where(used, jnp.where(others, x[None] / (x[None] - x[:, None]), 1).prod(1), 0)
    distance = jnp.where(usable, jnp.abs(nodes - alpha), jnp.inf)
    nearest = usable & (index == distance.argmin(0))
    tame = (jnp.abs(weights).sum(0) < MOST_GAIN) & used.any(0)
    return jnp.where(tame, weights, nearest)
