"""A lane is predicted by a polynomial through its solved neighbours along one direction.

The polynomial is in log α, in log(1 − γ), in θ, or else in the lane's index.
"""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.blocks import Group
from softdp._backend.kernels import materialised, take, total
from softdp._core.arrays import AnyArray
from softdp._core.status import CONVERGED, INVALID, PRECISION_LIMIT
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.continuation.directions import Direction
from softdp._solvers.task import Plan, Result, Settings
from softdp._transitions.base import Kernel

NEIGHBOURS = 12  # nodes of a prediction; more would magnify their errors more than they help
NODE_TIGHTENING = 1 / 4  # since those errors are magnified, nodes are solved tighter
MOST_GAIN = 1000  # a polynomial that magnifies them more than this is dropped for one neighbour
SAMPLED_STATES = 16  # enough to tell related lanes from unrelated ones
MOST_ROUGHNESS = 0.1  # of the spread of V over states, by which related neighbours may differ

type Fields = tuple[BellmanOperator, Settings]
type SolveBlock = Callable[[Plan, Kernel, Fields], Result]


class Sweep:
    """A group, laid out as a grid with one sorted axis for each direction."""

    def __init__(self, group: Group[Fields], directions: Sequence[Direction], plan: Plan) -> None:
        self.shape = tuple(direction.size for direction in directions)
        self.by_index = any(direction.field is None for direction in directions)
        axes = [axis for direction in directions for axis in direction.axes]
        unsorted = np.arange(group.size, dtype=np.int32).reshape(group.shape)
        unsorted = unsorted.transpose(np.argsort(np.argsort(axes)).tolist()).reshape(self.shape)
        order, coordinates, dtype = jnp.asarray(unsorted), [], group.fields[0].alpha.dtype
        for number, (_, size, field) in enumerate(directions):
            if field is None:
                index = np.indices(self.shape, dtype)[number].ravel()
                coordinates.append(index[np.argsort(unsorted.ravel())])
                continue
            values = jnp.broadcast_to(attrgetter(field)(group.fields[0]), group.shape).ravel()
            line = np.moveaxis(unsorted, number, 0).reshape(size, -1)[:, 0]
            order = jnp.take(order, jnp.argsort(take(values, line)), number, mode="clip")
            coordinates.append(values if field == "expectation.parameter" else jnp.log(values))
        self.order = order.ravel()  # from places in the grid to lanes
        self.coordinates = materialised(jnp.stack(coordinates))
        self.first = group.block(self.order[:1])
        self.undiscounted = "total" in plan.criteria
        self.shapes = jax.eval_shape(lambda: Result.unsolved(self.first[0], INVALID))
        if self.undiscounted:
            self.shapes = jax.eval_shape(Result.with_resting, self.shapes)

    def predict(
        self, done: Result, lanes: Array, direction: AnyArray, around: Array, solved: Array
    ) -> tuple[Array, Array]:
        """`[S, L]` values from the solved ones of the `[N, L]` lanes around, and who has any."""
        usable = solved & is_answer(take(done.status, around))
        own, nodes = (take(self.coordinates, (direction, x)) for x in (lanes, around))
        weights, nearest = materialised(lagrange(own, nodes, usable))
        # A node without weight may hold NaN, so its neighbour is read in its place.
        nearest = total(around * nearest, 0)
        around, warm = materialised(jnp.where(weights != 0, around, nearest)), usable.any(0)
        terms = (weights[i, :, None] * take(done.value, around[i]) for i in range(len(around)))
        predicted = materialised(functools.reduce(lax.add, terms))
        if self.undiscounted:  # a neighbour may have states that can only lose
            predicted = jnp.where(jnp.isfinite(predicted), predicted, 0)
        if self.by_index:  # between unrelated lanes, a prediction is worse than a cold start
            states = predicted.shape[1]
            some = np.linspace(0, states - 1, min(SAMPLED_STATES, states)).astype(np.int32)
            neighbour = take(done.value, (nearest[:, None], some))
            warm &= (predicted[:, some] - neighbour).std(1) <= MOST_ROUGHNESS * neighbour.std(1)
        return predicted.T, warm


def is_answer(status: Array) -> Array:
    """Whether a lane's values are as good as they can be."""
    return (status == CONVERGED) | (status == PRECISION_LIMIT)


def lagrange(own: Array, nodes: Array, usable: Array) -> tuple[Array, Array]:
    """Weights `[N, L]` that interpolate between the usable, sorted nodes, and the nearest node."""
    index = jnp.arange(len(nodes))[:, None]
    x = jnp.where(nodes == own, 0, nodes - own)  # α = 0 and γ = 1 lie at −inf
    repeated = (nodes == jnp.roll(nodes, 1, 0)) & jnp.roll(usable, 1, 0) & (index > 0)
    used = usable & ~repeated & jnp.isfinite(x)
    others = used[None] & (index != index.T)[..., None]
    weights = jnp.where(used, jnp.where(others, x[None] / (x[None] - x[:, None]), 1).prod(1), 0)
    distance = jnp.where(usable, jnp.fmin(jnp.abs(x), jnp.finfo(x.dtype).max), jnp.inf)
    nearest = usable & (index == distance.argmin(0))
    tame = (jnp.abs(weights).sum(0) < MOST_GAIN) & used.any(0)
    return jnp.where(tame, weights, nearest), nearest
