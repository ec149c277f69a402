"""`occupancy` says how often a given policy takes each action in each state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._api.evaluate import evaluate
from softdp._api.options import Options, policy_options, task
from softdp._api.steps import blank_terminal
from softdp._backend.batching import batch_of
from softdp._core.arrays import AnyArray, concrete, lenient
from softdp._core.derivatives import spoil
from softdp._core.status import ConvergenceError
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._regularisers.maximiser import expectation
from softdp._solvers.derivative import discounted_next_value, invert, linear_accuracy
from softdp._solvers.task import Plan


@lenient
def occupancy(mdp: MDP, policy: ArrayLike) -> Array:
    """Count the discounted visits that a policy pays to each state and action from `mdp.initial`.

    Args:
        mdp: The model, or a batch of models.
        policy: `[..., S, A]` probabilities, or `[..., S]` integer actions. With a horizon, the axis
            before the states, if there is one, is time.

    Returns:
        Σₜ γᵗ Pr(sₜ = s, aₜ = a), of shape `[..., S, A]`. It is not normalised, so it sums to
        1/(1 − γ) if episodes never end. With a horizon, the terms are given apart, as
        `[..., T, S, A]`.

    Raises:
        ValueError: If the input is bad.
        ConvergenceError: If the sum is not finite, or the precision cannot resolve it. Under `jit`,
            the lane is NaN instead.

    Example:
        >>> import softdp
        >>> visits = softdp.occupancy(softdp.problems.forest(), [0, 0, 1])
        >>> print(visits.sum(1).round(1))
        [3.7 3.3 3. ]
    """
    policy, options = policy_options(mdp, policy, 0.0)
    visits, failed = occupancy_arrays(arrays_of(mdp), mdp.initial, policy, options)
    if (known := concrete(failed)) is not None and known.any():
        raise ConvergenceError(f"the occupancy could not be computed: {_cause(mdp, policy, known)}")
    return visits


def _cause(mdp: MDP, policy: AnyArray, failed: np.ndarray) -> str:
    model, policy = lax.stop_gradient((arrays_of(mdp), policy))
    if not np.all(np.asarray(concrete(model.valid))):
        return "the model has invalid values. Build it outside jit and vmap to see which"
    rewards = jnp.where(model.rewards > -jnp.inf, -1, model.rewards)
    steps = dataclasses.replace(
        model, rewards=blank_terminal(rewards, model.terminal), terminal_value=None
    )
    lengths = evaluate(from_model_arrays(steps, (None, None)), policy, strict=False).start_value
    if (failed & np.isinf(np.asarray(lengths))).any():
        return "this policy may never end the episode, and the discount is 1"
    return f"episodes last too long for {mdp.dtype}" + ". Use float64" * (mdp.dtype == np.float32)


@jax.jit
def occupancy_arrays(
    model: ModelArrays, initial: Array, policy: Array, options: Options
) -> tuple[Array, Array]:
    """`occupancy` for checked arguments, and which lanes have failed."""
    operator, settings = task(model, options)
    rank = operator.alpha.ndim
    batch = batch_of((operator, settings, policy), rank)
    start = jnp.broadcast_to(initial, (*batch, initial.shape[-1]))
    if model.horizon is None:
        # An occupancy is apt to be multiplied by the rewards, and its adjoint by the start.
        sizes = lax.stop_gradient(expectation(policy, jnp.abs(operator.rewards), rank + 1))
        accuracy = linear_accuracy(settings, jnp.ones_like(sizes))
        accuracies = accuracy._replace(uses=lax.stop_gradient(start)), accuracy._replace(uses=sizes)
        plan = Plan("auto", model.criteria)
        states = invert(plan, operator, policy, start, accuracies, transposed=True)
        failed = jnp.isnan(states).any(-1)
        visits = jnp.where(failed[..., None], 0, states)[..., None] * policy
        visits = blank_terminal(visits, operator.terminal)
    else:

        def step(states: Array, inputs: tuple) -> tuple[Array, Array]:
            time, own = inputs[0], operator.at(inputs[1])
            now = policy[..., jnp.minimum(time, policy.shape[-3] - 1), :, :]
            visits = blank_terminal(states[..., None] * now, operator.terminal)
            return jax.vjp(lambda v: discounted_next_value(own, v), start)[1](visits)[0], visits

        later = jax.tree.map(lambda x: jnp.moveaxis(x, rank, 0), operator.later)
        visits = jnp.moveaxis(lax.scan(step, start, (jnp.arange(model.horizon), later))[1], 0, rank)
        failed = jnp.zeros(batch, bool)
    failed |= ~settings.valid
    return spoil(visits, failed), failed
