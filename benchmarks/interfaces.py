"""softdp against itself: `auto` against fixed methods, and one way of calling against another."""

import subprocess
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models
from benchmarks.harness import Row, measure, once
from softdp import problems

FIRST_CALL = """
import time, jax, numpy as np, softdp
from benchmarks import textbook
jax.numpy.zeros(1).block_until_ready()
random = np.random.default_rng(0)
P, rewards = random.dirichlet(np.ones(16), (16, 4)), random.random((16, 4))
start = time.perf_counter()
value = jax.block_until_ready({})
print(time.perf_counter() - start, float(value[0]))
"""


def methods(name: str, table: models.Table, alpha: float, dense: bool = False) -> Row:
    """`auto` should be within 2× of the better fixed method."""
    built, mdp = once(lambda: table.mdp(dense))

    def run(method: str) -> softdp.Solution:
        cap = None if method == "auto" else 30_000
        return softdp.solve(mdp, alpha, tol=1e-5, method=method, max_iter=cap, strict=False)

    timed = {
        method: measure(lambda method=method: run(method), patience=1)
        for method in ("auto", "value_iteration", "policy_iteration")
    }
    auto = timed.pop("auto")
    seconds, best = min((t.best, method) for method, t in timed.items() if t.result.converged)
    error = np.abs(auto.result.value - timed[best].result.value).max()
    with jax.enable_x64(False):
        narrow = table.mdp(dense)
        float32 = measure(lambda: softdp.solve(narrow, alpha), patience=1)
    gradient = jax.jit(jax.grad(lambda a, mdp: softdp.solve(mdp, a, tol=1e-5).value.mean()))
    notes = {
        "build ms": built * 1e3,
        "float32 ms": float32.best * 1e3,
        "jit(grad) ms": measure(lambda: gradient(alpha, mdp), patience=1).best * 1e3,
    }
    return Row(f"{name}, α={alpha:g}", auto.best, error, 2e-5, best, seconds, 0.5, notes)


def vmapped(count: int, states: int) -> Row:
    batch = jax.vmap(lambda key: problems.garnet(key, states))(
        jax.random.split(jax.random.key(0), count)
    )
    mapped = jax.jit(jax.vmap(lambda mdp: softdp.solve(mdp, 0.1, tol=1e-6).value))
    ours = measure(lambda: mapped(batch))
    broadcast = measure(lambda: softdp.solve(batch, 0.1, tol=1e-6).value)
    error = jnp.abs(ours.result - broadcast.result).max()
    work = f"vmap(solve), {count:,} models of {states:,} states"
    return Row(work, ours.best, float(error), 2e-6, "broadcasting", broadcast.best, 0.5)


def latency(repeats: int) -> Iterator[Row]:
    def first(call: str) -> list[float]:
        command = [sys.executable, "-c", FIRST_CALL.format(call)]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(repeats)]
        return min([float(number) for number in run] for run in runs)

    ours = first("softdp.solve(softdp.MDP(P, rewards, 0.9), 0.1).value")
    plain = first("jax.jit(textbook.solve)(P, rewards, 0.9, 0.1, 1e-4)")
    work = "build, compile and solve 16 states, float32"
    yield Row(work, ours[0], abs(ours[1] - plain[1]), 1e-3, "textbook", plain[0], 0.2)

    lake = ["SFFF", "FHFH", "FFFH", "HFFG"]
    mdp = problems.gridworld(lake, slip=2 / 3, step_reward=0, rewards={"G": 1})
    warm = measure(lambda: softdp.solve(mdp), repeats=200)
    error = abs(float(warm.result.value[0]) - 0.5420259320)
    yield Row("warm eager FrozenLake", warm.best, error, 1e-9, notes={"target": "1 ms"})


def programs(states: int) -> Iterator[Row]:
    """The size of a program whose model is an argument, and the time to compile it."""
    table = models.garnet(states, 4, 3, 0.99)
    mdp, alphas = table.mdp(), np.geomspace(0.1, 10, 256)

    def value(mdp: softdp.MDP, alpha: jax.Array) -> jax.Array:
        return softdp.solve(mdp, alpha).value

    slope = jax.value_and_grad(lambda mdp, alpha: value(mdp, alpha).sum(), 1, allow_int=True)
    for name, function, alpha in [
        ("solve", value, 0.1),
        ("grad", slope, 0.1),
        ("256 temperatures", value, alphas),
    ]:
        jax.clear_caches()
        seconds, _ = once(lambda f=function, alpha=alpha: jax.jit(f)(mdp, alpha))
        text = jax.jit(function).lower(mdp, alpha).as_text()
        notes = {"lines": text.count("\n"), "loops": text.count("stablehlo.while")}
        error = table.error(np.asarray(value(mdp, 0.1)), 0.1)
        yield Row(f"first call of {name}, {states} states", seconds, error, 1e-6, notes=notes)


def suite(scale: str) -> Iterator[Row]:
    if scale == "tiny":
        yield methods("queue(8,.9)", models.queue(8, 0.9), 0.1)
        yield vmapped(3, 5)
        yield from latency(1)
        yield from programs(5)
        return
    yield from latency(3)
    yield from programs(40)
    yield from programs(400)
    for name, table, alpha in [
        ("queue(2000,.999)", models.queue(2000, 0.999), 0.0),
        ("queue(20000,.999)", models.queue(20_000, 0.999), 0.1),
        ("maze(40,.999)", models.maze(40, 0.999), 0.0),
        ("maze(40,.999)", models.maze(40, 0.999), 0.1),
        ("cycle(5000,.999)", models.cycle(5000, 0.999), 0.0),
        ("garnet(300,1000,3,.99)", models.garnet(300, 1000, 3, 0.99), 0.0),
        ("garnet(20000,4,5,.5)", models.garnet(20_000, 4, 5, 0.5), 0.1),
        ("grid(60,.99999)", models.grid(60, 0.99999), 0.0),
    ]:
        yield methods(name, table, alpha)
    yield methods("dense 1000×8, γ=.99", models.full(1000, 8, 0.99), 0.1, dense=True)
    yield vmapped(1024, 100)
    yield vmapped(16, 10_000)
