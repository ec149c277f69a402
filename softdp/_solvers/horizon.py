"""A finite horizon is a scan of backups, which JAX differentiates by itself."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._backend.kernels import materialised, max_norm
from softdp._core.precision import precision
from softdp._core.status import (
    CONVERGED,
    DIVERGED,
    INVALID,
    MAX_ITER,
    PRECISION_LIMIT,
    first_that_holds,
)
from softdp._regularisers.maximiser import expectation
from softdp._solvers.bellman import TYPICAL_ROUNDINGS, UNDERFLOWS, VALUE_ROUNDINGS, BellmanOperator
from softdp._solvers.certificate import within
from softdp._solvers.task import Result, Settings
from softdp._solvers.values import Centred
from softdp._transitions.base import common_part

SLOW_LEAK = 0.5  # up to here a step keeps most of the future, so an offset is worth keeping apart


def solve(
    horizon: int, first: BellmanOperator, settings: Settings, policy: Array | None
) -> tuple[Result, Array]:
    """Optimal values, or those of a `[T or 1, S, A, L]` policy, and Q. Time is their first axis."""
    zero, final, later, most_leak = (
        first.zeros(),
        settings.warm_start,
        first.later_in_block(),
        first.leaks.most,
    )
    roundoff, actions = precision(zero.dtype).roundoff, first.rewards.shape[1]
    tiny = jnp.finfo(zero.dtype).tiny
    faintest = tiny / roundoff**2
    if later is not None and later.leaks.most is not None:
        most_leak = later.leaks.most.max(0)

    @jax.custom_jvp
    def maximum(own: BellmanOperator, q: Array) -> Array:
        return own.with_maximum(lambda maximum: maximum(q))

    # Even at α = 0, the derivative in α is that of the regularised maximum.
    maximum.defjvp(lambda primals, tangents: jax.jvp(BellmanOperator.maximum, primals, tangents))

    def centred(offset: Array, rest: Array) -> Centred:
        """The offset is never larger than the smallest value, which it would otherwise blur."""
        common = common_part(offset + rest)
        common = jnp.where((most_leak <= SLOW_LEAK) & (jnp.abs(common) > faintest), common, 0)
        rest -= common - offset
        return Centred(common, rest, lax.stop_gradient(max_norm(rest)))

    def step(state: tuple[Centred, Array, Array], inputs: tuple) -> tuple[tuple, tuple]:
        time, operator = inputs[0], first.at(inputs[1]).prepared()
        leaks = operator.leaks
        after, lost, error = state  # `lost` marks the values of −inf
        lost_any = lost.any(0)
        ahead = after.rest if final is None else operator.expectation.without_lost(after.rest, lost)
        expected = operator.next_value(ahead)
        slow = expected + (operator.rewards - operator.leak * (expected + after.offset))
        fast = operator.rewards + operator.continuation * expected  # the offset is then 0
        # Near underflow, the share that leaks would be lost, and there is no offset to keep.
        faint = (after.offset == 0) & (jnp.abs(expected) < faintest)
        q = jnp.where((operator.leak <= SLOW_LEAK) & ~faint, slow, fast)
        q += operator.through_empty_rows(after.offset + after.rest)
        shown = q = q if final is None else operator.forbid_reaching(lost, q)
        now = None if policy is None else policy[jnp.minimum(time, len(policy) - 1)]
        if final is not None:
            lost = (q == -jnp.inf).all(1) if now is None else ((q == -jnp.inf) & (now > 0)).any(1)
            q = jnp.where(lost[:, None] & operator.allowed, 0, q)
        if now is None:
            rest = maximum(operator, q)
            size = max_norm(rest)
        else:
            rest = operator.regulariser.policy_value(
                now, q, operator.pair_temperature, operator.log_weights, 1
            )
            size = (1 + actions / TYPICAL_ROUNDINGS) * max_norm(expectation(now, jnp.abs(q), 1))

        new = centred(after.offset, jnp.where(lost, 0, rest))
        moved = new.radius + jnp.abs(new.offset - after.offset) + leaks.most * after.magnitude()
        # A row that may reach −inf can be worth less than every finite value.
        radius = after.radius + (0 if operator.expectation.is_linear else size * lost_any)
        error = (1 - leaks.least) * error + operator.rounding(radius, size)
        error = lax.stop_gradient(error + VALUE_ROUNDINGS * operator.roundoff * moved)
        sizes = jnp.abs(operator.rewards) + operator.continuation * jnp.abs(expected)
        tie = 2 * TYPICAL_ROUNDINGS * roundoff * (sizes + operator.leak * jnp.abs(after.offset))
        value = jnp.where(lost, -jnp.inf, new.offset + new.rest)
        advantage = q - rest[:, None]
        # At α = 0, an action that is behind must not come to tie by underflow.
        level = rest - 4 * TYPICAL_ROUNDINGS * roundoff * jnp.abs(rest)
        level = materialised(
            jnp.where(operator.temperature == 0, lax.stop_gradient(level), -jnp.inf)
        )
        behind = (q < level[:, None]) & (advantage > -UNDERFLOWS * tiny)
        advantage = jnp.where(behind, advantage - UNDERFLOWS * tiny, advantage)
        value, advantage = operator.finish(value, advantage, tie)
        bound = error + 2 * operator.roundoff * new.magnitude()
        return (new, lost, error), (value, advantage, after.offset + shown, bound)

    values = first.zeros(1) + (0 if final is None else final)
    last = centred(zero, jnp.where(values == -jnp.inf, 0, values))
    state = last, values == -jnp.inf, lax.stop_gradient(3 * first.roundoff * last.magnitude())
    times = jnp.arange(horizon), later
    value, advantage, q, bounds = lax.scan(jax.checkpoint(step), state, times, reverse=True)[1]
    # The sum of the errors is itself rounded, a few times a step.
    bound = lax.stop_gradient(bounds.max(0)) * (1 + TYPICAL_ROUNDINGS * horizon * roundoff)
    status = first_that_holds(
        (~settings.valid, INVALID),
        (~jnp.isfinite(bound), DIVERGED),
        (zero > 0 if settings.max_iter is None else settings.max_iter < horizon, MAX_ITER),
        (zero > 0 if settings.tol is None else bound > within(settings.tol), PRECISION_LIMIT),
        otherwise=CONVERGED,
    )
    bound = jnp.where(jnp.isfinite(bound), bound, jnp.inf)
    return Result(value, advantage, bound, jnp.full_like(status, horizon), status), q
