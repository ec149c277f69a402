"""At γ = 1, a model's graph decides which states may rest, and which can only lose.

A *free loop* is an end component in which no step pays or costs anything. Staying in one for ever
is called *resting*, and counts as ending with 0. A state is *lost* if every policy risks that it
neither ends nor rests.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from softdp._core.loops import loop, when
from softdp._core.precision import precision
from softdp._solvers.bellman import BellmanOperator
from softdp._solvers.graph import Graph, by_component

FREE_ROUNDINGS = 8  # of α, by which the soft value of a free step may miss 0


class Structure(NamedTuple):
    """What the graph says about a block."""

    internal: Array  # [S, A, L]: the actions that stay within a free loop
    labels: Array  # [S, L]: the states of one free loop share theirs
    lost: Array  # [S, L]
    usable: Array  # [S, A, L]: allowed, and unless the state is lost already, never leading to one
    policy: Array  # [S, A, L]: it ends or rests; a state without an action rests, or is lost
    unbounded: Array  # [S, L]: a free loop earns entropy here without limit


def analyse(operator: BellmanOperator, graph: Graph, wanted: Array) -> Structure:
    """The structure in the wanted lanes."""
    allowed, rewards, alpha = operator.allowed & wanted, operator.rewards, operator.temperature
    slack = FREE_ROUNDINGS * precision(alpha.dtype).roundoff * alpha
    alone = (
        rewards
        if operator.log_weights is None
        else rewards + operator.pair_temperature * operator.log_weights
    )
    together = (alpha > 0) & (jnp.abs(operator.maximum(rewards + operator.zeros())) <= slack)
    free = allowed & (operator.leak == 0) & ((alone == 0) | together[:, None])
    own = jnp.broadcast_to(jnp.arange(len(free), dtype=np.int32)[:, None], together.shape)
    internal, labels = when(free, lambda _: graph.end_components(free), (free, own))
    # A soft state's actions may be free only together, so a loop that has lost some of them is not.
    gain = operator.maximum(jnp.where(internal, rewards, -jnp.inf))
    restful = ~by_component(labels, gain < -slack)
    internal, labels = internal & restful[:, None], jnp.where(restful, labels, own)

    def search(state: tuple) -> tuple:
        """Look for exits first, then for free loops, and then give up the states that are left."""
        usable, reached, policy, rests, _ = state
        targets = reached | (rests & restful)
        found, actions = graph.attractor(usable, targets)
        policy = jnp.where(targets[:, None], policy, actions)
        missed = ~found & usable.any(1)
        again = rests & missed.any()
        usable = when(again, lambda old: graph.avoiding(old, missed), usable)
        return usable, found & ~again, policy & ~again, ~rests, missed.any(0)

    nowhere = jnp.zeros_like(restful)
    start = allowed, nowhere, jnp.zeros_like(allowed), jnp.array(False), wanted
    usable, reached, policy, *_ = loop(lambda state: state[-1], search, start)
    lost = ~reached & wanted
    usable = jnp.where((lost | ~wanted)[:, None], operator.allowed, usable)
    leaves = (usable & ~internal).any(1)
    unbounded = restful & (alpha > 0) & (leaves | (gain > slack))
    return Structure(internal, labels, lost, usable, policy, unbounded)
