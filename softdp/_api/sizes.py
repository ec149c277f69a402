"""A solve that cannot fit in memory is refused before it is compiled."""

import math

from softdp._backend.blocks import bytes_per_device
from softdp._backend.profile import profile
from softdp._core.arrays import Shape
from softdp._core.memory import require_indices, require_memory, room_beside
from softdp._model.mdp import MDP, arrays_of
from softdp._transitions.dense import Dense
from softdp._transitions.outcomes import Outcomes

DENSE_TILTED_TABLES = 3  # that XLA plans for a lane under risk, on any device


def require_room(mdp: MDP, batch: Shape, traced: bool, risky: bool, one_step: bool = False) -> None:
    """Refuse a batch of lanes that is too large. It may be `traced`, or solved under risk.

    A call may take only `one_step`, so each method checks the room for its own work later.
    """
    model, lanes, states = arrays_of(mdp), math.prod(batch), mdp.num_states

    def room() -> float:
        return room_beside(bytes_per_device(model))

    # Under the caller's `jit`, a Q that is never read is never stored. A horizon's values are
    # stored twice, before and after their status is known.
    steps = 1 if one_step else mdp.horizon or 1
    copies = 1 + (0 if traced else mdp.num_actions) + (steps > 1)
    result = copies * lanes * steps * states * mdp.dtype.itemsize
    what = f"the result, for {lanes:,} lanes of {states:,} states,"
    require_memory(result, what, "softdp.sweep runs a large grid in chunks.", room)
    require_indices(lanes, "lanes")
    if risky:
        rows = [model.outcomes.probs] if isinstance(model.outcomes, Outcomes) else []
        width = max(x.shape[-1] for x in rows or model.kernel.floats())
        tables = DENSE_TILTED_TABLES if isinstance(model.kernel, Dense) else profile().tilted_tables
        tilted = tables * states * mdp.num_actions * width * mdp.dtype.itemsize
        advice = "Use fewer states, actions or successors."
        require_memory(result + tilted, "solving under risk", advice, room)
