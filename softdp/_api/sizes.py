"""A solve that cannot fit in memory is refused before it is compiled."""

import math

from softdp._core.arrays import Shape
from softdp._core.memory import require_memory
from softdp._model.mdp import MDP


def require_room(mdp: MDP, batch: Shape, traced: bool, risky: bool) -> None:
    """Refuse a batch of lanes that is too large. It may be `traced`, or solved under risk."""
    # Under the caller's `jit`, a Q that is never read is never stored.
    entries = math.prod(batch) * (mdp.horizon or 1) * mdp.num_states
    require_memory(
        entries * (1 if traced else 1 + mdp.num_actions) * mdp.dtype.itemsize,
        f"the result, for {math.prod(batch):,} lanes of {mdp.num_states:,} states,",
        "softdp.sweep runs a large grid in chunks.",
    )
