"""A model is brought into the form that entropic risk needs: rows that list every outcome."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array, is_traced, to_device
from softdp._core.checks import Checks
from softdp._model.arrays import ModelArrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._model.validation import require_discount
from softdp._transitions.dense import Dense
from softdp._transitions.operator import Operator
from softdp._transitions.sharded import Sharded
from softdp._transitions.sparse import Sparse
from softdp._transitions.tilted import OWN_ROUNDINGS, SPAN_FACTOR


def checked_risk(checks: Checks, mdp: MDP, risk: ArrayLike) -> AnyArray | None:
    """θ, or None if it is the plain number 0."""
    model, risk = arrays_of(mdp), as_array("risk", risk)
    if isinstance(risk, np.ndarray) and risk.shape == () and risk == 0:
        return None
    risk = checks.finite("risk", risk, mdp.dtype, 0).astype(mdp.dtype)
    if isinstance(model.kernel, Operator | Sharded):
        kind = "an Operator" if isinstance(model.kernel, Operator) else "a sharded table"
        raise ValueError(f"risk needs the entries of each row, which {kind} does not give")
    if model.state_discount is not None:
        raise ValueError("risk cannot be combined with a PerState discount")
    require_discount(checks, model, "risk")
    return risk


def with_plain_table(mdp: MDP) -> MDP:
    """The model with a dense or `Sparse` table, in place of one that a converter compressed."""
    model = arrays_of(mdp)
    if isinstance(model.kernel, Dense | Sparse):
        return mdp
    if is_traced(model.kernel) or model.discount.ndim:
        raise ValueError(
            "risk needs a dense or Sparse table, and this compressed one is traced or batched. "
            "Solve one such model outside jit, or build it from softdp.Sparse."
        )
    with jax.ensure_compile_time_eval():
        table = jax.tree.map(to_device, model.kernel.tabulated())
    return from_model_arrays(dataclasses.replace(model, kernel=table), mdp._names)


def with_outcomes(model: ModelArrays) -> ModelArrays:
    """The model in which an ending is an outcome too: a move to one more, terminal state."""
    table, (states, actions) = model.kernel, model.rewards.shape[-2:]
    assert isinstance(table, Dense | Sparse)
    roundings = SPAN_FACTOR * model.roundings + OWN_ROUNDINGS
    model = dataclasses.replace(model, roundings=roundings, criteria=("discounted",))
    if (exits := model.exit_prob) is None:
        return model
    onward = table.probs * (1 - exits[..., None])
    probs = jnp.concatenate(
        [onward, jnp.broadcast_to(exits[..., None], (*onward.shape[:-1], 1))], -1
    )
    # 1 − exit_prob has fewer digits than `exit_prob`, and a tilt may put all weight on it.
    lost_digits = 1 / lax.stop_gradient(jnp.where(exits < 1, 1 - exits, 1)).min((-2, -1))
    probs = grown(probs, -3, 0.0)
    if isinstance(table, Dense):
        table = Dense(probs)
    else:
        table = Sparse(grown(grown(table.next_states, -1, states), -3, 0), probs)
    first = np.arange(actions) == 0
    rewards = grown(model.rewards, -2, 0.0).at[..., -1, :].set(np.where(first, 0, -np.inf))
    terminal = jnp.zeros((1,) * model.discount.ndim + (states,), bool)
    return dataclasses.replace(
        model,
        kernel=table,
        rewards=rewards,
        roundings=roundings + SPAN_FACTOR * lost_digits,
        exit_prob=grown((exits == 1).astype(exits.dtype), -2, 1.0),
        terminal=grown(terminal if model.terminal is None else model.terminal, -1, True),
        log_weights=grown(model.log_weights, -2, 0.0),
        initial=None,
        final_value=grown(model.final_value, -1, 0.0),
        terminal_value=grown(model.terminal_value, -1, 0.0),
    )


def grown[T](x: T, axis: int, fill: float) -> T:
    """An array with one more entry on an axis, or None."""

    def pad(x: Array) -> Array:
        widths = [(0, int(i == axis % x.ndim)) for i in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=np.asarray(fill, x.dtype))

    return jax.tree.map(pad, x)
