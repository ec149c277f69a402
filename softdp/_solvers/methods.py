"""The methods: how each moves V, given the residual of a backup.

A step only has to be useful. The loop certifies whatever comes of it with a plain backup.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from softdp._arrays import Array
from softdp._solvers import linear
from softdp._solvers.block import Block
from softdp._solvers.bound import Certificate
from softdp._solvers.linear import Effort, System


class Situation(NamedTuple):
    residual: Array
    proof: Certificate
    goal: Array  # the slack that would end the loop
    best: Array  # the smallest earlier `proof.size`
    backups: Array
    active: Array


class Step(NamedTuple):
    change: Array  # [S, L]
    level: Array  # a constant to add to it, in the lanes that are solved up to one
    exact: Array  # it solved the greedy policy's equations as well as was asked
    plain: Array | None  # how many unchecked backups should follow
    memory: Any


class Method(NamedTuple):
    memory: Callable[[Block], Any]
    step: Callable[[Block, Callable[[], System], Situation, Any], Step]


def _value_iteration(block: Block, system: Callable[[], System], now: Situation, _: None) -> Step:
    plain = jnp.minimum(now.backups // 8, 256)
    return Step(now.residual, now.proof.shift, now.active & False, plain, None)


def _level(block: Block, system: System, now: Situation, change: Array) -> Array:
    """The constant that completes a Newton step.

    The certificate's shift is a rougher estimate of it, which only float32 would notice.
    """
    if block.dtype == np.float64:
        return now.proof.shift
    return (now.residual - (change - system.apply(change))).mean(0) / block.least_leak


def _policy_iteration(
    block: Block, make: Callable[[], System], now: Situation, effort: Effort
) -> Step:
    """Newton's method on V = TV."""
    system = make()
    if block.states <= linear.TINY:  # the loop itself refines the answer
        change = linear.correct(system, now.residual, now.goal, now.active, effort).x
        return Step(change, _level(block, system, now, change), now.active, None, effort)
    change, _, effort = linear.solve_checked(
        system, now.residual, block.least_leak, now.active, effort
    )
    return Step(change, block.zeros(), now.active, None, effort)


class _Memory(NamedTuple):
    effort: Effort
    size: Array  # of the last residual
    predicted: Array  # what the last step would have left, had the policy stayed the same
    exact: Array
    misses: Array  # steps in a row that brought no progress


def _adaptive(block: Block, make: Callable[[], System], now: Situation, last: _Memory) -> Step:
    """Inexact Newton steps, with the effort that the last step's outcome justifies.

    While the policy holds still, evaluating it better pays, and the budget grows. While it churns
    without progress, as when news crosses a maze, plain backups get a growing share of the time.
    The budget never falls below a share of all work so far, so the limit is policy iteration.
    """
    system, proof = make(), now.proof
    steady = proof.size <= 2 * last.predicted + proof.floor
    misses = jnp.where(steady | (proof.size < 0.7 * now.best), 0, last.misses + 1)
    growth = jnp.where(last.exact, 1, jnp.where(steady, 4, 0.5))
    backup_cost = block.kernel.cost(block.lanes) + block.states * block.actions * jnp.where(
        block.soft, 1.2, 0.3
    ).astype(block.dtype)
    budget = jnp.maximum(last.effort.budget * growth, last.effort.spent / 32 + backup_cost)

    closeness = jnp.minimum(proof.slack / proof.scale, (proof.size / last.size) ** 2)
    if block.lanes > 1:  # the whole block waits for a lane that aims too high
        closeness = jnp.maximum(closeness, 1e-3)
    cheap = jnp.minimum(0.1, system.sweep_cost / backup_cost)
    needed = jnp.minimum(0.25 * now.goal / proof.slack, 0.1)
    goal = jnp.maximum(jnp.minimum(closeness, cheap), needed)
    change, ratio, exact, effort = linear.correct(
        system, now.residual, goal, now.active, last.effort._replace(budget=budget)
    )

    cost = effort.spent - last.effort.spent + 3 * backup_cost
    share = jnp.clip((misses - 2) / 4, 0, jnp.where(block.task.alpha > 0, 0.75, 1.5))
    plain = (share * cost / (backup_cost + 500 / block.lanes)).astype(np.int32)
    effort = effort._replace(spent=effort.spent + 3 * backup_cost)
    memory = _Memory(effort, proof.size, ratio * proof.size, exact, misses)
    return Step(change, _level(block, system, now, change), exact, plain, memory)


def _no_effort(block: Block) -> Effort:
    return linear.no_effort(block.kernel, block.states, block.zeros())


def _no_memory(block: Block) -> _Memory:
    zero = block.zeros()
    return _Memory(_no_effort(block), zero, zero + jnp.inf, zero == 0, zero)


METHODS = {
    "auto": Method(_no_memory, _adaptive),
    "value_iteration": Method(lambda block: None, _value_iteration),
    "policy_iteration": Method(_no_effort, _policy_iteration),
}


def method_for(name: str, states: int) -> Method:
    return METHODS["policy_iteration" if name == "auto" and states <= linear.TINY else name]
