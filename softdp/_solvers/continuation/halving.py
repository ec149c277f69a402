"""A coarse subset of the lanes is solved cold, and then its spacing is halved repeatedly.

A block would wait for its slowest lane. So it stops once half of its lanes are done, and the others
wait until they fill a block of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.blocks import Group, written
from softdp._backend.kernels import take
from softdp._core.loops import loop
from softdp._core.status import INVALID, PAUSED, RUNNING
from softdp._solvers.continuation.directions import Direction
from softdp._solvers.continuation.prediction import NODE_TIGHTENING, Fields, SolveBlock, Sweep
from softdp._solvers.continuation.schedule import Schedule, schedule
from softdp._solvers.criteria.discounted import Discounted, default_max_iter
from softdp._solvers.methods.value_iteration import ValueIteration
from softdp._solvers.task import Plan, Result
from softdp._solvers.values import Centred

FEWEST_BLOCKS, NARROWEST = 8, 16  # a block cannot learn from itself, but a narrow one is slow
COLD_BACKUPS = 2000  # the cold start may cost as much as this many backups of a lane in a block
RETRY = 16  # among unrelated lanes, one block in this many still tries a prediction


class Progress(NamedTuple):
    """How far the sweep has come."""

    done: Result
    next: Array  # the number of the next block of the schedule
    waiting: Array  # [2L] places, of which the first `paused` are in use
    paused: Array
    related: Array  # some lane of the last scheduled block had a prediction


def _cold_start(group: Group[Fields], first: Fields, plan: Plan) -> tuple[Array, Array]:
    """`[S, 1]` values for the first level, and the backups that they took.

    With some value iteration at α = 0, news crosses the model once, in one lane and without
    exponentials, instead of in every lane of the first block.
    """
    operator, settings = first
    operator = operator._replace(kernel=group.kernel, alpha=operator.zeros(), state_alpha=None)
    operator = operator.prepared()
    zero, cold, none = operator.zeros(), operator.zeros(1), jnp.zeros(1, np.int32)
    if settings.warm_start is not None or plan.solvers.eliminates or group.width == 1:
        return cold if settings.warm_start is None else settings.warm_start, none
    leak, worthwhile = operator.leaks.least, group.kernel.cost(group.width) / group.kernel.cost(1)
    max_iter = default_max_iter(leak) if settings.max_iter is None else settings.max_iter
    max_iter = jnp.minimum(max_iter // 2, int(COLD_BACKUPS * worthwhile))
    criterion = Discounted(operator, None, max_iter, contracts=True)
    needed = True if settings.head_start is None else jnp.isnan(settings.head_start[0])
    status = jnp.where((leak > 0) & (max_iter > 0) & needed, RUNNING, INVALID)
    state = criterion.run([(ValueIteration(), None)], Centred(zero, cold, zero), none, status)
    value = criterion.result(state).value
    return jnp.where(jnp.isfinite(value), value, 0), state.iterations


def solve(
    group: Group[Fields], directions: Sequence[Direction], plan: Plan, solve_block: SolveBlock
) -> Result:
    """Solve a group whose axes are those of the directions."""
    sweep, width = Sweep(group, directions, plan), group.width
    if any(direction.field for direction in directions):
        width = min(width, max(group.size // FEWEST_BLOCKS, NARROWEST))
    layout = schedule(sweep.shape, width)
    blocks, levels, along, neighbours = Schedule(*map(jnp.asarray, layout))
    opens_level = np.diff(layout.level[layout.blocks[:, 0]], prepend=0, append=-1) != 0
    cold, cold_backups = _cold_start(group, sweep.first, plan)
    given, index = sweep.first[1].warm_start, np.arange(width, dtype=np.int32)

    def step(old: Progress) -> Progress:
        done = old.done
        refill = (old.paused >= width) | ((old.paused > 0) & take(opens_level, old.next))
        waited = take(old.waiting, jnp.clip(old.paused - 1, 0, index))
        places = jnp.where(refill, waited, blocks[old.next])
        lanes, level = take(sweep.order, places), take(levels, places)

        def unpredicted() -> tuple[Array, Array]:
            start = jnp.where(level == 0, cold, 0 if given is None else given)
            return start, level < 0

        def predicted() -> tuple[Array, Array]:
            around = take(sweep.order, take(neighbours, places).T)
            start, warm = sweep.predict(done, lanes, take(along, places), around, level > 0)
            return jnp.where(warm, start, unpredicted()[0]), warm

        def resumed() -> tuple[Array, Array]:
            return take(done.value, lanes).T, jnp.full(width, old.related)

        trying = old.related | (old.next % RETRY == 0) | take(opens_level, old.next)
        start, warm = lax.switch(jnp.where(refill, 2, trying), [unpredicted, predicted, resumed])
        is_node = (warm | (level == 0)) & (level < layout.level.max())
        following = old.next + ~refill
        left = jnp.where(refill, jnp.maximum(old.paused - width, 0), old.paused)
        others = (left > 0) | ~take(opens_level, following)  # that stragglers could join
        operator, settings = group.block(lanes)
        settings = settings._replace(
            warm_start=start,
            spent=jnp.where(refill, take(done.iterations, lanes), (level == 0) * cold_backups),
            tightening=jnp.where(is_node, NODE_TIGHTENING, 1).astype(start.dtype),
            stragglers=(others * (width // 2))[None] if width > 1 else None,
        )
        result = solve_block(plan, group.kernel_of(lanes), (operator, settings))

        joins = (result.status == PAUSED) & ((places != jnp.roll(places, 1)) | (index == 0))
        waiting = jnp.where(refill, jnp.roll(old.waiting, width), old.waiting)
        slots = jnp.where(joins, left + jnp.cumsum(joins) - 1, len(waiting))
        waiting, count = (
            waiting.at[slots].set(places, mode="drop"),
            left + joins.sum(dtype=np.int32),
        )
        return Progress(written(done, lanes, result), following, waiting, count, warm.any())

    zero, waiting = jnp.zeros((), np.int32), jnp.zeros(2 * width, np.int32)
    start = Progress(group.empty(sweep.shapes), zero, waiting, zero, jnp.array(True))
    return loop(lambda state: (state.next < len(blocks)) | (state.paused > 0), step, start).done
