"""Validation takes the arguments of `MDP` to the form in which a model is kept."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._core.arrays import AnyArray, concrete, is_traced, namespace, where, widen
from softdp._core.checks import Checks, row_tolerance, rows_with
from softdp._core.derivatives import repair
from softdp._core.precision import precision
from softdp._model.arrays import ModelArrays, criteria_for
from softdp._transitions.base import Format
from softdp._transitions.rows import Rows, underflows


def checked_discounts(
    checks: Checks, arrays: dict[str, AnyArray], dtype: np.dtype
) -> dict[str, AnyArray | None]:
    """The fields that hold the discount, from `discount` or `state_discount`."""
    by_state = "state_discount" in arrays
    discount = arrays["state_discount" if by_state else "discount"]
    wide = discount.dtype if discount.dtype == np.float64 else dtype
    discount = checks.within("discount", widen(discount, wide), 0, 1, "in [0, 1]", by_state)
    largest = discount.max(-1) if by_state else discount
    return {
        "discount": largest,
        "one_minus_discount": 1 - largest,
        "state_discount": discount if by_state else None,
        "state_one_minus_discount": 1 - discount if by_state else None,
    }


def require_discount(checks: Checks, model: ModelArrays, subject: str) -> None:
    """Refuse the lanes whose episodes may go on for ever undiscounted."""
    if model.horizon is None and "total" in model.criteria:
        leak: AnyArray = model.one_minus_discount
        leak = leak if (known := concrete(leak)) is None else known
        problem = f"is {{}}, but {subject} needs a discount below 1, or a horizon"
        checks.refuse("discount", leak == 0, 1 - leak, problem)


def _refuse_lost_prizes(checks: Checks, rewards: AnyArray, terminal: AnyArray) -> None:
    """Rewards that belong to states, and differ between terminal ones, were meant as prizes."""
    if is_traced(rewards, terminal):
        return
    xp = namespace(rewards, terminal)
    finite = xp.isfinite(rewards)
    high, low = (
        xp.where(finite, rewards, -np.inf).max(-1),
        xp.where(finite, rewards, np.inf).min(-1),
    )
    by_state = (high <= low).all(-1, keepdims=True)
    least = xp.where(terminal, low, np.inf).min(-1, keepdims=True)
    problem = (
        "is {}, which differs from that of another terminal state, but a terminal state earns no "
        "reward. Pass such prizes as terminal_value, or terminal_value=0 * terminal to drop them"
    )
    checks.refuse("rewards", by_state & terminal & (high > least), high, problem, 1)


def checked_rewards(
    checks: Checks, rewards: AnyArray, allowed: AnyArray, terminal: AnyArray | None, dtype: np.dtype
) -> AnyArray:
    """Stored rewards, given which actions the other arguments allow."""
    rewards = widen(rewards, dtype)
    allowed = allowed & (rewards != -np.inf)
    if terminal is not None:
        allowed = allowed & ~terminal[..., None]
    bad = allowed & ~(abs(rewards) <= np.finfo(dtype).max)
    problem = f"is {{}}; a reward must be finite in {dtype}, or -inf to forbid the action"
    checks.refuse("rewards", bad, rewards, problem, 2)
    stuck = ~namespace(allowed).any(allowed, -1)
    problem = "has no allowed action (see action_mask, action_weights, rewards) and is not terminal"
    checks.refuse("state", stuck if terminal is None else stuck & ~terminal, stuck, problem, 1)
    stand_in = stuck[..., None] & (np.arange(rewards.shape[-1]) == 0)
    return where(allowed, repair(rewards, bad, 0.0), where(stand_in, 0.0, -np.inf))


def _exits(
    checks: Checks, rows: Rows, given: AnyArray | None, live: AnyArray, conditional: bool
) -> AnyArray | None:
    """Check the rows that are in use, and give the chance of ending in each."""
    for name, bad, values, problem in rows.faults:
        broken = rows_with(bad) & live
        if (known := concrete(broken)) is None:
            checks.refuse(name, broken, values, problem, 2)
        elif known.any():
            checks.refuse(name, bad & live[..., None], values, problem, 3)
    slack: Any = row_tolerance(rows.terms)[..., None, None]
    target, exits = "1", None
    if given is not None:
        bad = live & ~((given >= -slack) & (given <= 1 + slack))
        checks.refuse("exit_prob", bad, given, "is {}; it must be in [0, 1]", 2)
        target, exits = "1 - exit_prob", where(given >= 0, where(given > 1, 1.0, given), 0.0)
    bad = live & ~(abs(rows.mass - 1 + (0 if exits is None else exits)) <= slack)
    if conditional:  # a row may be that of the successor, given that the episode goes on
        bad = bad & ~(abs(rows.mass - 1) <= slack)
    checks.refuse("transitions", bad, rows.mass, f"sums to {{}}, not {target}", 2)
    return None if exits is None else where(rows.mass > 0, exits, 1.0)


def validated(
    transitions: Format,
    arrays: dict[str, AnyArray],
    dtype: np.dtype,
    horizon: int | None,
    conditional: bool,
    timed: bool,
) -> ModelArrays:
    """A model whose arrays are still on the host, and have only their own batch axes."""
    checks = Checks()
    discounts = checked_discounts(checks, arrays, dtype)
    terminal = log_weights = initial = final_value = terminal_value = None
    allowed: AnyArray = np.array(True)
    if "action_mask" in arrays:
        allowed = checks.flags("action_mask", arrays["action_mask"], 2)
    if "terminal" in arrays:
        terminal = checks.flags("terminal", arrays["terminal"], 1)
        allowed = allowed & ~terminal[..., None]
        if "terminal_value" in arrays:
            prizes = where(terminal, arrays["terminal_value"], 0)
            terminal_value = checks.finite("terminal_value", prizes, dtype, 1)
        else:
            _refuse_lost_prizes(checks, arrays["rewards"], terminal)
    if "action_weights" in arrays:
        weights = widen(arrays["action_weights"], dtype)
        bad = allowed & ~((weights >= 0) & (weights < np.inf))
        checks.refuse("action_weights", bad, weights, "is {}; it must be finite and >= 0", 2)
        weights = repair(weights, bad, 1.0)
        allowed = allowed & (weights > 0)
        usable = allowed.any(-3, keepdims=True) if timed and allowed.ndim > 2 else allowed
        log_weights = namespace(weights, usable).log(where(usable, weights, 1.0))
    rewards = checked_rewards(checks, arrays["rewards"], allowed, terminal, dtype)

    kernel, rows = transitions.normalised(rewards.shape[-2], rewards.shape[-1], dtype)
    exits = widen(arrays["exit_prob"], dtype) if "exit_prob" in arrays else None
    underflow = rows.underflow
    if exits is not None:
        underflow = underflow | underflows(arrays["exit_prob"], dtype, 2)
    exits = _exits(checks, rows, exits, allowed & (arrays["rewards"] != -np.inf), conditional)
    if terminal is not None:
        exits = where(
            terminal[..., None], 1.0, np.zeros(rewards.shape[-1]) if exits is None else exits
        )
    if "initial" in arrays:
        initial = checks.distribution("initial", arrays["initial"], dtype, 1)
    if "final_value" in arrays:
        final_value = arrays["final_value"]
        final_value = final_value if terminal is None else where(terminal, 0, final_value)
        final_value = widen(final_value, dtype)
        bad = ~(abs(final_value) <= np.finfo(dtype).max) & (final_value != -np.inf)
        problem = f"is {{}}; it must be finite in {dtype}, or -inf to forbid ending there"
        checks.refuse("final_value", bad, final_value, problem, 1)
        final_value = repair(final_value, bad, 0.0)

    leaves = discounts | {
        "kernel": kernel, "rewards": rewards, "roundings": rows.roundings * 1.0,
        "roundoff": np.array(precision(dtype).roundoff), "valid": checks.valid, "exit_prob": exits,
        "terminal": terminal, "log_weights": log_weights, "initial": initial,
        "final_value": final_value, "terminal_value": terminal_value, "underflow": underflow,
    }  # fmt: skip
    criteria = criteria_for(discounts["one_minus_discount"], horizon)  # type: ignore[arg-type]
    cast = jax.tree.map(lambda x: _cast(x, dtype), leaves)
    return ModelArrays(**cast, horizon=horizon, criteria=criteria)


def _cast(x: AnyArray, dtype: np.dtype) -> AnyArray:
    return x.astype(dtype, copy=False) if jnp.issubdtype(x.dtype, jnp.floating) else x
