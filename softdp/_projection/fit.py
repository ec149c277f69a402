"""The fit maximises the objective on fixed points, by L-BFGS in its own coordinates.

Each round measures steps against the distribution that it starts from. Neither the units of the
action nor the size of α can then affect a step length or a tolerance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from softdp._core.loops import loop, select, when
from softdp._projection.distributions import Distribution
from softdp._projection.target import Target

STEPS = 25  # in a round
FLAT = 3e-3  # a gradient this small leaves about FLAT²/2 of KL to gain
FLAT_AT_KINK = 0.2  # the gradient does not vanish at a kink, so a stalled fit may keep this much
MEMORY = 8  # steps that L-BFGS remembers; a round is too short to use many more
STALLED = 2e-4  # a round that gains less KL than this has met a kink, or rounding
# A start's width may be off by a factor of 2 on each axis, so a fit gains up to this many nats per
# axis. A start that trails the best fit by more cannot win.
CATCH_UP = 1.25


class Fit(NamedTuple):
    distribution: Distribution
    steps: Array
    settled: Array
    active: Array
    objective: Array


class _Round(NamedTuple):
    step: Array
    loss: Array
    gradient: Array
    move: Array  # to be tried next
    reach: Array
    memory: optax.OptState
    first_loss: Array
    trials: Array
    active: Array


def best_fit(
    options: Distribution, scores: Array, target: Target, wanted: Array, max_steps: int
) -> Fit:
    """Fit from the best of the stacked `options`, then from any that might overtake it."""

    def option(index: Array | int) -> Distribution:
        return jax.tree.map(lambda x: x[index], options)

    def body(state: tuple) -> tuple:
        active, first, left, best = state
        index = jnp.argmax(left)
        new = _fit(option(index), target, active & wanted, max_steps)
        best = select(active & (first | (new.objective > best.objective + STALLED)), new, best)
        left = jnp.where(np.arange(len(left)) == index, -jnp.inf, left)
        return active & wanted & (left.max() + margin > best.objective), first & False, left, best

    margin, yes = CATCH_UP * option(0).mean.size, jnp.asarray(True)
    state = yes, yes, scores, _unfitted(option(0), target, wanted)
    return loop(lambda state: state[0], body, state)[3]


def _unfitted(start: Distribution, target: Target, wanted: Array) -> Fit:
    return Fit(start, jnp.int32(0), wanted & False, wanted, jnp.full_like(target.alpha, -jnp.inf))


def _fit(start: Distribution, target: Target, wanted: Array, max_steps: int) -> Fit:
    """Improve `start` until its gradient vanishes, if `wanted`."""

    def body(old: Fit) -> Fit:
        blur = jnp.maximum(*old.distribution.blur())
        end = _descend(old.distribution, target, old.active, blur, max_steps - old.steps)
        slope, gain = _norm(end.gradient), end.first_loss - end.loss
        stalled = (gain < STALLED) & (end.trials >= STEPS)
        settled = (_norm(end.step) < 1) & (slope < jnp.where(stalled, FLAT_AT_KINK, FLAT) + blur)
        steps = old.steps + end.trials
        stuck = ~jnp.isfinite(end.loss + slope) | (end.step == 0).all()
        active = ~settled & ~stuck & (steps < max_steps)
        objective = jnp.where(jnp.isnan(end.loss), -jnp.inf, -end.loss)
        new = Fit(old.distribution.moved(end.step), steps, settled, active, objective)
        return select(old.active, new, old)

    return loop(lambda state: state.active, body, _unfitted(start, target, wanted))


def _norm(x: Array) -> Array:
    return jnp.sqrt((x * x).sum())


def _descend(
    base: Distribution, target: Target, wanted: Array, blur: Array, budget: Array
) -> _Round:
    optimiser, standard = optax.scale_by_lbfgs(memory_size=MEMORY), base.standard()

    @jax.value_and_grad
    def loss_at(step: Array) -> Array:
        return -base.moved(step).objective(target, standard)

    def propose(now: _Round) -> _Round:
        move, memory = optimiser.update(now.gradient, now.memory, now.step)
        # Where the loss is concave, L-BFGS may point uphill.
        move = jnp.where(
            (move * now.gradient).sum() > 0, move, now.reach * now.gradient / _norm(now.gradient)
        )
        move *= -jnp.minimum(1, now.reach / _norm(move))
        return now._replace(move=move, memory=memory)

    def body(old: _Round) -> _Round:
        step, first = old.step + old.move, old.trials == 0
        loss, gradient = loss_at(step)
        slack = target.noise(old.loss) + blur / 8
        better = first | (loss <= old.loss + slack) & jnp.isfinite(loss + _norm(gradient))
        new = old._replace(
            step=step,
            loss=loss,
            gradient=gradient,
            reach=jnp.maximum(old.reach, 2 * _norm(old.move)),
            first_loss=jnp.where(first, loss, old.first_loss),
        )
        steep = _norm(jnp.where(better, gradient, old.gradient)) >= FLAT + blur
        new = when(old.active & better & steep, propose, new)
        new = select(better, new, old._replace(move=old.move / 4, reach=_norm(old.move) / 2))
        active = steep & jnp.isfinite(new.loss) & (old.trials + 1 < jnp.minimum(STEPS, budget))
        return select(old.active, new._replace(trials=old.trials + 1, active=active), old)

    zero = base.origin()
    one = jnp.ones((), zero.dtype)
    memory = jax.tree.map(
        lambda x: x.astype(zero.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        optimiser.init(zero),
    )
    state = _Round(zero, one, zero, zero, one, memory, one, jnp.int32(0), wanted)
    return loop(lambda state: state.active, body, state)
