"""The loop: back up, certify, and step until the bound is below the tolerance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array
from softdp._loops import loop, select, when
from softdp._solution import Status
from softdp._solvers import opening
from softdp._solvers.block import Block, Iterate, accuracy
from softdp._solvers.bound import Certificate, certify
from softdp._solvers.linear import System
from softdp._solvers.methods import Situation, method_for
from softdp._solvers.task import Plan, Result


def default_cap(leak: Array) -> Array:
    """More backups than value iteration needs in any precision, up to a limit of patience."""
    return (200 / leak).clip(2000, 10**7).astype(np.int32)


class _Search(NamedTuple):
    at: Iterate
    backups: Array
    best: Array  # the smallest size of a residual so far
    best_at: Array  # the backup that gave it
    exact: Array  # the last step was an exact one
    idle: Array  # exact steps in a row that gained nothing, at the level of rounding
    memory: Any


class Outcome(NamedTuple):
    """The last backup of each lane."""

    at: Iterate
    ahead: Array
    residual: Array
    proof: Certificate
    backups: Array
    status: Array


def iterate(block: Block, plan: Plan, at: Iterate, wanted: Array, aim: Array | float) -> Outcome:
    """Solve the wanted lanes, from `at`. They try for `aim` times the tolerance."""
    task, rule = block.task, method_for(plan.method, block.states)
    cap = task.max_iter
    if cap is None:
        cap = default_cap(block.least_leak)

    def body(state: tuple[_Search, Outcome, Array]) -> tuple[_Search, Outcome, Array]:
        search, previous, active = state
        at, backups = search.at, search.backups + active
        ahead = block.ahead(at.rest)
        residual = block.residual(at, ahead)
        proof = certify(block, at, residual)

        noisy = proof.size <= proof.floor
        idle = jnp.where(noisy & (proof.size >= 0.7 * search.best), search.idle + search.exact, 0)
        best_at = jnp.where(proof.size < search.best, backups, search.best_at)
        stalled = idle >= 2
        if plan.method == "value_iteration":  # without rounding, every backup would set a record
            stalled = (backups - best_at - 8) * block.least_leak > 1
        # A lane at the level of rounding gets one more step, unless it started there.
        polished = noisy & ((search.best <= proof.floor) | (backups == 1))
        goal, status = _judge(block, proof, polished, stalled, aim)
        # A start that is good enough as it stands is not polished to meet the aim.
        stalled |= (backups == 1) & (status == np.int32(Status.CONVERGED))
        status = jnp.where(active, status, previous.status)
        wanting = proof.slack > goal
        if sharpen := block.dtype == np.float32 and task.tol is None:
            # Rounding of the residual adds up along paths that do not mix, unseen by the slack.
            blurred = block.roundoff * at.radius > 1e-5 * block.least_leak * proof.scale
            unsure = blurred & (search.best > proof.floor) & (plan.method != "value_iteration")
            wanting, stalled = wanting | unsure, stalled & ~unsure
        active &= wanting & ~stalled & (backups < cap) & jnp.isfinite(proof.bound)

        def system() -> System:
            policy = block.greedy(at, ahead, residual, proof.noise)
            return System(block.kernel, policy, residual, block.even)

        def advance(old: _Search) -> _Search:
            rhs = residual
            if sharpen:
                rough = active & blurred & noisy
                rhs = when(rough, lambda r: jnp.where(rough, block.sharp_residual(at), r), rhs)
            now = Situation(rhs, proof, goal, old.best, backups, active)
            step = rule.step(block, system, now, old.memory)
            offset = at.offset + jnp.where(block.even, step.level, 0)
            rest, plain = at.rest + step.change, jnp.zeros_like(backups)
            if step.plain is not None:
                plain = jnp.where(active, jnp.minimum(step.plain, cap - backups - 1), 0)
                rest = _plain_backups(block, Iterate(offset, rest, at.radius), plain)
            moved = select(active, Iterate.centred(offset, rest, ~block.even), at)
            best = jnp.minimum(old.best, proof.size)
            return _Search(moved, backups + plain, best, best_at, step.exact, idle, step.memory)

        search = when(active, advance, search._replace(backups=backups))
        return search, Outcome(at, ahead, residual, proof, backups, status), active

    zero, count = block.zeros(), block.per_lane(0, np.int32)
    made = count
    if plan.method == "auto" and opening.suits(block, plan.models):
        at, made = opening.run(block, at, wanted, cap)
    search = _Search(at, made, zero + jnp.inf, count, wanted & False, count, rule.memory(block))
    ahead = jnp.empty((block.states * block.actions, block.lanes), block.dtype)
    proof = Certificate(*[zero] * len(Certificate._fields))
    nothing = Outcome(at, ahead, at.rest, proof, count, count + np.int32(Status.INVALID))
    return loop(lambda state: state[2], body, (search, nothing, wanted))[1]


def _judge(
    block: Block, proof: Certificate, polished: Array, stalled: Array, aim: Array | float
) -> tuple[Array, Array]:
    """The slack at which to stop, and the status if the lane stops now."""
    if (tol := block.task.tol) is None:
        # Chasing the last digits through rounding noise costs many steps; settle for fewer.
        relaxed = 5 if block.dtype == np.float64 else 30
        enough = accuracy(block.dtype) * proof.scale * jnp.where(polished, relaxed, 1)
        goal, converged = enough * jnp.where(polished, 1, aim), (proof.slack <= enough) | stalled
    else:
        room = tol * (1 - 4 * block.roundoff) - proof.rounding
        goal, converged = jnp.where(room > 0, room * aim, proof.rounding / 8), proof.slack <= room
        stalled |= proof.slack <= goal
    status = jnp.where(stalled, np.int32(Status.PRECISION_LIMIT), np.int32(Status.MAX_ITER))
    status = jnp.where(converged, np.int32(Status.CONVERGED), status)
    return goal, jnp.where(jnp.isfinite(proof.bound), status, np.int32(Status.DIVERGED))


def _plain_backups(block: Block, at: Iterate, counts: Array) -> Array:
    def repeat(maximum: Callable[[Array], Array]) -> Array:
        def backup(i: Array, rest: Array) -> Array:
            advantage = block.advantage(at._replace(rest=rest), block.ahead(rest))
            return rest + jnp.where(i < counts, maximum(advantage), 0)

        return lax.fori_loop(np.int32(0), counts.max(), backup, at.rest)

    return block.with_maximum(repeat)


def start(block: Block) -> Iterate:
    """V = 0, or `init` clipped to the range that the rewards allow."""
    zero, task = block.zeros(), block.task
    if task.init is None:
        return Iterate(zero, block.zeros(block.states), zero)
    reach = block.step_size() / block.least_leak
    return Iterate.centred(zero, jnp.clip(task.init, -reach, reach) + zero)


def solve(block: Block, plan: Plan, wanted: Array, aim: Array | float = 1.0) -> Result:
    at, ahead, residual, proof, backups, status = iterate(block, plan, start(block), wanted, aim)
    gap = block.advantage(at, ahead) - residual[:, None]
    # Ties also show as differences of the residual's size, when that is at the default accuracy.
    settled = jnp.minimum(proof.size, accuracy(block.dtype) * block.least_leak * proof.scale)
    value = (at.offset + proof.shift) + (at.rest + residual)
    value, gap = block.finish(value, gap, 2 * proof.noise + 4 * settled)
    return Result(
        value, gap, jnp.where(jnp.isfinite(proof.bound), proof.bound, jnp.inf), backups, status
    )
