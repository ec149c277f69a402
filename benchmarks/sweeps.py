"""Thousands of lanes of one model, against the better of two baselines in each stretch of them.

The baselines are `textbook.expert` and Newton's method in SciPy, started from the lane before.
Each is timed on a run of lanes in the middle of every stretch, and scaled up.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

import softdp
from benchmarks import models, peers, textbook
from benchmarks.harness import Row, Setting, measure, once

TOL = 1e-6
STRETCHES = 8
EXPERT_LANES, NEWTON_LANES = 32, 4  # in a stretch; the expert is fastest in blocks like this
CHECKED = 64  # lanes whose error is found without any solver

expert = jax.jit(textbook.expert)


class Lanes(NamedTuple):
    """What differs between lanes. The leading axes broadcast."""

    alpha: np.ndarray
    discount: np.ndarray
    rewards: np.ndarray

    def at(self, lanes: np.ndarray) -> "Lanes":
        """The lanes with these numbers, along one axis."""
        batch = np.broadcast_shapes(self.alpha.shape, self.discount.shape, self.rewards.shape[:-2])
        index = np.unravel_index(lanes, batch)
        cores = (), (), self.rewards.shape[-2:]
        pairs = zip(self, cores, strict=True)
        return Lanes(*(np.broadcast_to(x, batch + core)[index] for x, core in pairs))

    def tables(self, table: models.Table) -> Iterator[tuple[models.Table, float]]:
        for alpha, discount, rewards in zip(*self, strict=True):
            yield table._replace(discount=discount, rewards=rewards), alpha


def axes(table: models.Table, count: int, seed: int) -> dict[str, Lanes]:
    plain, side = Lanes(np.array(0.1), np.array(table.discount), table.rewards), round(count**0.5)
    costs = np.random.default_rng(seed).random(table.rewards.shape)
    weighted = table.rewards - np.linspace(0, 1, count)[:, None, None] * costs
    return {
        "α": plain._replace(alpha=np.geomspace(1e-3, 10, count)),
        "γ": plain._replace(discount=np.linspace(0.9, 0.995, count)),
        "reward weights": plain._replace(rewards=weighted),
        "α by γ": plain._replace(
            alpha=np.geomspace(0.01, 1, side)[:, None], discount=np.linspace(0.9, 0.995, side)
        ),
    }


def baseline(table: models.Table, lanes: Lanes, values: np.ndarray) -> float:
    """The seconds for all lanes. The answers must agree with `values`."""
    seconds, stretch, arrays = 0.0, len(values) // STRETCHES, jax.device_put(table[:2])
    for number in range(STRETCHES):
        # The offset moves the run to another part of a grid's fast axis in each stretch.
        start = number * stretch + (stretch - EXPERT_LANES) // 2 + (number - 4) * NEWTON_LANES * 2
        run = np.clip(start + np.arange(EXPERT_LANES), 0, len(values) - 1)
        alpha, discount, rewards = own = lanes.at(run)
        rewards = np.moveaxis(rewards, 0, -1) if lanes.rewards.ndim > 2 else table.rewards
        call = functools.partial(expert, arrays, *jax.device_put((rewards, discount, alpha, TOL)))
        if number == 0:
            once(call)  # it compiles
        plain, result = once(call)
        assert np.abs(result - values[run]).max() <= 2 * TOL
        value, newton = values[run[0]], []
        for lane, temperature in list(own.tables(table))[1 : NEWTON_LANES + 1]:
            took, value = once(functools.partial(peers.newton, lane, temperature, TOL, value))
            newton.append(took)
            if sum(newton) / NEWTON_LANES > plain / EXPERT_LANES:  # it has lost already
                break
        assert np.abs(value - values[run[len(newton)]]).max() <= 2 * TOL
        seconds += stretch * min(plain / EXPERT_LANES, sum(newton) / NEWTON_LANES)
    return seconds


def row(work: str, table: models.Table, lanes: Lanes, target: float) -> Row:
    mdp = table.mdp().replace(discount=lanes.discount, rewards=lanes.rewards)
    solve = jax.jit(lambda mdp, alpha: softdp.solve(mdp, alpha, tol=TOL).value)
    ours = measure(lambda: solve(mdp, lanes.alpha))
    values = np.asarray(ours.result).reshape(-1, len(table.rewards))
    some = np.linspace(0, len(values) - 1, CHECKED).astype(int)
    cases = zip(lanes.at(some).tables(table), values[some], strict=True)
    error = max(own.error(value, alpha) for (own, alpha), value in cases)
    notes = {"compile s": ours.first - ours.best}
    seconds = baseline(table, lanes, values)
    return Row(work, ours.best, error, 2 * TOL, "the better baseline", seconds, target, notes)


def suite(scale: str, setting: Setting) -> Iterator[Row]:
    seed = setting.seed
    if scale == "tiny":
        table = models.grid(5, 0.99)
        yield row("grid(5), α by γ", table, axes(table, 256, seed)["α by γ"], 40)
        return
    side, rooms = setting.sized(50, 2), setting.sized(20, 2)
    states, length = setting.sized(1000), setting.sized(2000)
    for name, table, target in [
        (f"grid({side})", models.grid(side, 0.99, seed), 100),
        (f"maze({rooms})", models.maze(rooms, 0.99, seed), 100),
        (f"garnet({states},4,3)", models.garnet(states, 4, 3, 0.99, seed), 60),
        (f"queue({length})", models.queue(length, 0.99), 60),
    ]:
        for axis, lanes in axes(table, 4096, seed).items():
            yield row(f"{name}, 4,096 of {axis}", table, lanes, target if axis == "α" else 40)
