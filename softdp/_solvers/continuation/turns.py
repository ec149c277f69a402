"""Where a wide backup is cheap and a round trip is dear, a sweep goes in turns.

Each turn solves one narrow block of nodes, spread over the lanes that are still pending. Then one
backup of every pending lane certifies those that the nodes now predict. So the nodes gather where
V* bends, and no wide block waits for a slow lane.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._backend.blocks import Group, written
from softdp._backend.kernels import take
from softdp._backend.profile import profile
from softdp._core.loops import loop
from softdp._solvers.continuation.directions import Direction
from softdp._solvers.continuation.prediction import (
    NEIGHBOURS,
    NODE_TIGHTENING,
    Fields,
    SolveBlock,
    Sweep,
    is_answer,
)
from softdp._solvers.task import Plan, Result

MOST_TURNS = 64  # a longer sweep gets wider turns, in case no prediction ever holds


def solve(
    group: Group[Fields], directions: Sequence[Direction], plan: Plan, solve_block: SolveBlock
) -> Result:
    """Solve a group that has one direction. Flags here follow its sorted lanes."""
    sweep, size = Sweep(group, directions, plan), group.size
    given = sweep.first[1]
    narrow = min(max(profile().node_lanes or 0, size // MOST_TURNS), group.width)
    cold = 0 if given.warm_start is None else given.warm_start
    one_backup = Plan("value_iteration", ("discounted",))

    def block(done: Result, is_node: Array, places: Array) -> tuple[Array, Fields]:
        lanes, nodes, count = take(sweep.order, places), _listed(is_node), is_node.sum()
        first = take(jnp.cumsum(is_node), places) - NEIGHBOURS // 2
        window = (
            jnp.clip(first, 0, jnp.maximum(count - NEIGHBOURS, 0)) + np.arange(NEIGHBOURS)[:, None]
        )
        around = take(sweep.order, take(nodes, jnp.minimum(window, size - 1)))
        operator, settings = group.block(lanes)
        predicted, warm = sweep.predict(done, lanes, np.zeros(1, np.int32), around, window < count)
        start, spent = jnp.where(warm, predicted, cold), take(done.iterations, lanes)
        return lanes, (operator, settings._replace(warm_start=start, spent=spent))

    def turn(state: tuple[Result, Array, Array]) -> tuple[Result, Array, Array]:
        done, pending, is_node = state
        spread = jnp.round(np.linspace(0, 1, narrow) * (pending.sum() - 1)).astype(np.int32)
        places = take(_listed(pending), spread)
        lanes, (operator, settings) = block(done, is_node, places)
        settings = settings._replace(tightening=jnp.full(1, NODE_TIGHTENING, operator.alpha.dtype))
        done = written(done, lanes, solve_block(plan, group.kernel, (operator, settings)))
        pending, is_node = pending.at[places].set(False), is_node.at[places].set(True)

        # A lane keeps one backup of its `max_iter` for its own turn.
        most = np.inf if given.max_iter is None else given.max_iter
        hopeful = pending & (take(done.iterations, sweep.order) + 1 < most)
        listed, count = _listed(hopeful), jnp.where(pending.sum() > narrow, hopeful.sum(), 0)

        def certify(state: tuple[Array, Result]) -> tuple[Array, Result]:
            start, done = state
            places = take(listed, jnp.minimum(start + np.arange(group.width), count - 1))
            lanes, (operator, settings) = block(done, is_node, places)
            assert settings.spent is not None
            fields = operator, settings._replace(max_iter=settings.spent + 1)
            return start + group.width, written(
                done, lanes, solve_block(one_backup, group.kernel, fields)
            )

        done = loop(lambda state: state[0] < count, certify, (0 * count, done))[1]
        tried = hopeful & (count > 0)
        return done, pending & ~(tried & is_answer(take(done.status, sweep.order))), is_node

    start = group.empty(sweep.shapes), jnp.ones(size, bool), jnp.zeros(size, bool)
    return loop(lambda state: state[1], turn, start)[0]


def _listed(flags: Array) -> Array:
    """The places of the flags that are set, in order, and then the others."""
    return jnp.argsort(~flags, stable=True).astype(np.int32)
