"""At γ = 1 much depends on which states can end, or go on for ever. These searches find out.

They only ever ask for expectations, so they work with every format. Sets of states are `[S, L]`
flags, and sets of actions `[S, A, L]` flags.
"""

import jax.numpy as jnp
from jax import Array

from softdp._backend.kernels import first_true, largest, materialised
from softdp._core.loops import loop
from softdp._solvers.bellman import BellmanOperator, one_hot


def best_action(scores: Array) -> Array:
    """The first action with the highest score in each state."""
    return one_hot(first_true(scores == largest(scores, 1)[:, None], 1), scores.shape[1])


def _stride(operator: BellmanOperator) -> int:
    """A search takes as many steps as the model is deep, so it overshoots by a smaller share."""
    return 1 if operator.stride == 1 else 4 * operator.stride


def _chance_of(operator: BellmanOperator, states: Array) -> Array:
    inside = states.astype(operator.alpha.dtype)
    return operator.continuation * operator.kernel.expected_next_value(inside)


def resting_places(operator: BellmanOperator, slack: Array) -> tuple[Array, Array]:
    """The states that can go on for ever and lose at most `slack` a step, and actions that do."""

    def shrink(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside = state[0]
        rewards = jnp.where(_chance_of(operator, ~inside) > 0, -jnp.inf, operator.rewards)
        kept = inside & (operator.maximum(rewards) >= -slack)
        return kept, best_action(rewards), (kept != inside).any(0)

    start = operator.zeros(1) == 0, operator.zeros(2) > 0, operator.zeros() == 0
    return loop(lambda state: state[2], shrink, start, _stride(operator))[:2]


def attractor(
    operator: BellmanOperator, usable: Array, targets: Array, last_resort: Array | bool = False
) -> tuple[Array, Array]:
    """The states from which usable actions can reach an exit or a target, and actions that do.

    A state of `last_resort` becomes a target if it has no way to any other.
    """

    def grow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, policy, _ = state
        chance = materialised(jnp.where(usable, operator.leak + _chance_of(operator, reached), 0))
        new = ~reached & (largest(chance, 1) > 0)
        policy = jnp.where(new[:, None], best_action(chance), policy)
        new |= last_resort & ~reached & ~new.any(0)
        return reached | new, policy, new.any(0)

    start = targets, operator.zeros(2) > 0, operator.zeros() == 0
    return loop(lambda state: state[2], grow, start, _stride(operator))[:2]


def lasting_actions(
    operator: BellmanOperator, advantage: Array, slack: Array, targets: Array
) -> Array:
    """The actions of policies that lose at most `slack` a step, and meet targets for ever."""

    def shrink(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside = state[0]
        scores = jnp.where(operator.leak + _chance_of(operator, ~inside) > 0, -jnp.inf, advantage)
        holds = inside & (operator.maximum(scores) >= -slack)
        usable = holds[:, None] & (
            scores > jnp.where(operator.pair_temperature > 0, -jnp.inf, -slack)
        )
        kept = attractor(operator, usable, holds & targets)[0]
        return kept, usable, (kept != inside).any(0)

    wanted = targets.any(0)
    return loop(lambda state: state[2], shrink, (wanted | targets, operator.zeros(2) > 0, wanted))[
        1
    ]
