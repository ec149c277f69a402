"""γ = 1: policy iteration over policies that end, with a verified bound (docs/mathematics.md).

A small residual proves nothing here, because a loop that pays nothing holds any value in place.
So V is always the value of a policy that ends, and an action is replaced only by a better one.
Staying in such a loop for ever counts as ending with 0, which is called resting.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp import _soft
from softdp._arrays import Array, first_true, largest, stored, total
from softdp._formats.base import Policy
from softdp._loops import loop, select
from softdp._solution import Status
from softdp._solvers import linear
from softdp._solvers.block import Block, Iterate
from softdp._solvers.krylov import norm
from softdp._solvers.task import Result

RUNNING = np.int32(-1)


class _Search(NamedTuple):
    value: Array
    policy: Array  # [S, A, L]; a resting state has a row of zeros
    moved: Array  # the size of the last change in the value
    doubts: Array  # steps in a row that were beyond the linear solver or the precision
    effort: linear.Effort
    backups: Array
    status: Array


def _advantage(block: Block, value: Array) -> Array:
    zero = block.zeros()
    advantage = block.advantage(Iterate(zero, value, zero), block.ahead(value))
    return stored(advantage)


def _best(block: Block, scores: Array) -> Array:
    return block.one_hot(first_true(scores == largest(scores, 1)[:, None], 1))


def _resting_places(block: Block) -> tuple[Array, Array]:
    """The states that can go on for ever without loss, and an action that does so."""
    task = block.task

    def shrink(state: tuple) -> tuple:
        inside = state[0]
        leaves = (1 - block.leak) * block.kernel.expected((~inside).astype(block.dtype)) > 0
        rewards = jnp.where(leaves, -jnp.inf, task.rewards)
        worth = block.soft_max(rewards)
        kept = inside & (worth >= -8 * block.roundoff * task.alpha)
        return kept, _best(block, rewards), (kept != inside).any()

    everywhere = block.zeros(block.states) == 0
    state = (everywhere, block.zeros(block.states, block.actions) > 0, True)
    return lax.while_loop(lambda state: state[2], shrink, state)[:2]


def _ways_out(block: Block, usable: Array, restful: Array) -> tuple[Array, Array]:
    """The states that can reach an end by usable actions, and a policy that does.

    A restful state rests only if it has no way to an exit.
    """

    def grow(state: tuple) -> tuple:
        reached, policy, _ = state
        ahead = block.kernel.expected(reached.astype(block.dtype))
        chance = jnp.where(usable, block.leak + (1 - block.leak) * ahead, 0)
        chance = stored(chance)
        new = ~reached & (largest(chance, 1) > 0)
        policy = jnp.where(new[:, None], _best(block, chance), policy)
        new |= restful & ~reached & ~new.any(0)
        return reached | new, policy, new.any()

    state = (block.zeros(block.states) > 0, block.zeros(block.states, block.actions) > 0, True)
    return lax.while_loop(lambda state: state[2], grow, state)[:2]


def _improve(
    block: Block, search: _Search, bonus: Array, restful: Array, callbacks: bool
) -> _Search:
    """Run policy iteration with `bonus` added to every reward."""
    task, eps = block.task, 2 * block.roundoff
    cap = 1000 + 2 * block.states if task.max_iter is None else task.max_iter

    step_size = block.step_size()

    def residual_of(policy: Array, advantage: Array, value: Array) -> Array:
        own = _soft.policy_value(policy, advantage, task.alpha, task.log_weights, 1)
        return jnp.where(total(policy, 1) > 0, own, -value)

    def body(old: _Search) -> _Search:
        value, running = old.value, old.status == RUNNING
        advantage = _advantage(block, value) + bonus
        own = residual_of(old.policy, advantage, value)
        best = block.soft_max(advantage)
        rests = restful & (-value > best)
        gain = jnp.where(rests, -value, best) - own
        scale, error = norm(value) + task.alpha, norm(own)
        margin = 8 * (eps * scale + error)

        soft = _soft.greedy(advantage, task.alpha, task.log_weights, 1)
        greedy = jnp.where(task.alpha > 0, soft, _best(block, advantage))
        resting = total(old.policy, 1) == 0
        # A soft policy follows its values continuously, once they are those of a policy.
        follows = (task.alpha > 0) & ~resting & (error <= eps**0.5 * scale)
        switch = (gain > margin) | follows
        policy = jnp.where(switch[:, None], jnp.where(rests[:, None], 0, greedy), old.policy)
        # A switch that closes a loop proves that the loop gains, unless the gain is rounding.
        # And values so large that their rounding hides a step's reward have already run away.
        ends = _ways_out(block, (policy > 0) & running, total(policy, 1) == 0)[0]
        policy = jnp.where(ends[:, None], policy, old.policy)
        gains = (gain > 64 * margin) | (gain + margin > step_size / 1000)
        gains |= task.alpha > 100 * margin  # a soft policy gives up its exits for nothing less
        diverged = (switch & ~ends & gains).any(0) | ~jnp.isfinite(scale)

        flat = ~(ends & (gain > 4 * margin)).any(0) & (error <= 2 * block.rounding(scale, error))
        calm = old.moved <= scale / 100
        settled = flat & calm & (old.doubts == 0) & ~(ends & (gain > margin)).any(0)
        status = jnp.where(
            (old.backups + 1 >= cap) | (old.doubts >= 3), np.int32(Status.MAX_ITER), RUNNING
        )
        status = jnp.where(settled, np.int32(Status.CONVERGED), status)
        status = jnp.where(diverged, np.int32(Status.DIVERGED), status)

        weights = Policy.of(policy * (1 - block.leak))
        system = linear.System(block.kernel, weights, value, running & False, callbacks=callbacks)
        wanted = running & ((status == RUNNING) | settled)
        change, solved, effort = linear.solve_checked(
            system, residual_of(policy, advantage, value), block.zeros(), wanted, old.effort
        )
        doubts = jnp.where(~solved | (flat & ~calm), old.doubts + 1, 0)
        value = value + jnp.where(wanted, change, 0)
        new = _Search(value, policy, norm(change), doubts, effort, old.backups + 1, status)
        return select(running, new, old)

    return loop(lambda search: search.status == RUNNING, body, search)


def solve(block: Block, wanted: Array, callbacks: bool) -> Result:
    task = block.task
    restful, rest_action = _resting_places(block)
    reached, policy = _ways_out(block, block.allowed & wanted, restful)
    zero, count = block.zeros(), block.per_lane(0, np.int32)
    status = jnp.where(wanted & reached.all(0), RUNNING, np.int32(Status.DIVERGED))
    first = _Search(
        block.zeros(block.states), policy.astype(block.dtype), zero, count,
        linear.no_effort(block.kernel, block.states, zero), count, status,
    )  # fmt: skip

    def run(state: tuple[_Search, Array], sign: Array) -> tuple[tuple[_Search, Array], tuple]:
        """Solve the model (sign 0), then bracket it by adding and removing a tiny reward."""
        answer, bonus = state
        again = (sign != 0) & (answer.status == Status.CONVERGED)
        search = answer._replace(
            status=jnp.where(again, RUNNING, answer.status), backups=count, doubts=count
        )
        search = _improve(block, search, sign * bonus, restful & (sign == 0), callbacks)
        residual = block.soft_max(_advantage(block, search.value))
        scale = norm(search.value)
        rounding = block.rounding(scale, norm(residual))
        bonus = jnp.where(
            sign == 0, 4 * rounding + 128 * block.roundoff * (scale + task.alpha), bonus
        )
        # TU < U makes U an upper bound, and TL > L makes L a lower one.
        proved = (sign * residual).max(0) + rounding < 0
        return (select(sign == 0, search, answer), bonus), (search.value, proved)

    signs = jnp.array([0, 1, -1], block.dtype)
    (answer, _), (values, proved) = lax.scan(run, (first, zero), signs)
    value, status = answer.value, answer.status
    bound = jnp.maximum((values[1] - value).max(0), (value - values[2]).max(0))
    proved = proved[1] & proved[2] & (status == Status.CONVERGED)
    bound = jnp.where(proved, bound + 10 * block.roundoff * norm(value), jnp.inf)
    if task.tol is not None:
        short = proved & (bound > task.tol * (1 - 4 * block.roundoff))
        status = jnp.where(short, np.int32(Status.PRECISION_LIMIT), status)

    advantage = _advantage(block, value)
    gap = advantage - block.soft_max(advantage)[:, None]
    taken = jnp.where((total(answer.policy, 1) == 0)[:, None], rest_action, answer.policy > 0)
    value, gap = block.finish(value, gap, 32 * block.roundoff * norm(value))
    # The action known to end wins its ties, by a margin that `policy` does not notice.
    ranked = jnp.where(taken, 0, jnp.minimum(gap, -2 * jnp.finfo(block.dtype).tiny))
    hard = task.alpha == 0 if task.terminal is None else (task.alpha == 0) & ~task.terminal[:, None]
    return Result(value, jnp.where(hard, ranked, gap), bound, answer.backups, status)
