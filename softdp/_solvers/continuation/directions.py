"""The shapes of a batch show along which axes its lanes may be predicted from one another."""

import math
from typing import NamedTuple

from softdp._backend.batching import batch_of
from softdp._backend.blocks import block_width, side_by_side
from softdp._backend.profile import profile
from softdp._core.arrays import Shape
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.task import Plan, Settings

FEWEST_LANES = 48  # below this, continuation has nothing to gain
FEWEST_UNRELATED_BLOCKS = 4  # lanes that may be unrelated are never cut into narrower blocks


class Direction(NamedTuple):
    """Batch axes that count as one line of lanes."""

    axes: Shape
    size: int
    field: str | None  # a path in the operator, by which the line is sorted; None keeps its order


def directions_of(plan: Plan, operator: BellmanOperator, settings: Settings) -> list[Direction]:
    """The directions that are worth continuing along, the longest last."""
    rank, device = operator.alpha.ndim, profile()
    batch = batch_of((operator, settings), rank)

    def varying(*fields: object) -> set[int]:
        return {axis for axis, size in enumerate(batch_of(fields, rank)) if size > 1}

    def along(axes: set[int], field: str | None = None) -> Direction:
        return Direction(tuple(sorted(axes)), math.prod(batch[axis] for axis in axes), field)

    def lanes(directions: list[Direction]) -> int:
        return math.prod(direction.size for direction in directions)

    started = varying(settings.warm_start)  # a lane's own start is better than a prediction
    kernels = varying(operator.kernel) - started
    models = varying(operator.rewards, operator.exit_prob, operator.log_weights) - started
    models |= varying(operator.expectation) - varying(operator.expectation.parameter) - started
    alphas, discounts = varying(operator.alpha), varying(operator.discount)
    risks = varying(operator.expectation.parameter)
    others = (models | (alphas & discounts) | (risks & (alphas | discounts))) - kernels - started
    taken = started | kernels | others
    ordered = [along(alphas - taken, "alpha"), along(discounts - taken, "one_minus_discount")]
    ordered.append(along(risks - taken, "expectation.parameter"))
    shared = ordered + [along({axis}) for axis in sorted(others)]
    everything = shared + [along({axis}) for axis in sorted(kernels)]
    one, lane_bytes = operator.one_kernel(), operator.lane_bytes()

    if "discounted" not in plan.criteria:
        chosen = []
    elif device.node_lanes is not None:  # turns follow one line, and would be lost on a rough one
        line = max(ordered, key=lambda direction: direction.size)
        pairs = line.size * math.prod(operator.rewards.shape[-2:])
        chosen = [line] if line.size >= FEWEST_LANES and pairs >= device.continuation_pairs else []
    elif lanes(ordered) >= FEWEST_LANES:
        chosen = shared
    elif lanes(shared) >= FEWEST_LANES:
        width = block_width(one, lanes(shared), lane_bytes)
        chosen = shared if lanes(shared) >= FEWEST_UNRELATED_BLOCKS * width else []
    else:  # each lane then runs alone, which must not be much slower than its block was
        alone = block_width(one, lanes(shared), lane_bytes) == 1 and not plan.solvers.eliminates
        alone &= one.cost(1) >= device.least_continued_backup
        alone &= side_by_side(one, lanes(everything), lane_bytes) == 1
        chosen = everything if alone and lanes(everything) >= FEWEST_LANES else []
    return sorted((x for x in chosen if x.size > 1), key=lambda direction: direction.size)
