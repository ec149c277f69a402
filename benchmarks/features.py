"""Each feature through each interface: under `jit`, eagerly, in `sweep` and as a command."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import softdp
from benchmarks import models
from benchmarks.harness import Row, measure, once

ALPHA, HORIZON, MANY = 0.05, 50, 256
AGREEMENT = 1e-7  # between interfaces, as a share of the answer


def _compared(work: str, function: Callable[[softdp.MDP], Any], mdp: softdp.MDP) -> Row:
    """A call under `jit`, which is asked for its main result, and the same call made eagerly."""
    compiled = jax.jit(function)
    jitted = measure(lambda: compiled(mdp), patience=2)
    eager = measure(lambda: function(mdp), patience=2)
    error = float(jnp.abs(eager.result - jitted.result).max() / jnp.abs(jitted.result).max())
    notes = {"eager ms": eager.best * 1e3, "first eager s": eager.first}
    return Row(work, jitted.best, error, AGREEMENT, notes=notes)


def _command(mdp: softdp.MDP, *arguments: str) -> tuple[float, float, dict]:
    """The seconds of a first run, and of a second that finds the first one's compiled programs."""
    with tempfile.TemporaryDirectory() as folder:
        softdp.save(Path(folder, "model.npz"), mdp)
        command = [sys.executable, "-m", "softdp", arguments[0], "model.npz", *arguments[1:]]
        root = str(Path(softdp.__file__).parents[1])
        env = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": root}

        def run(store: str) -> dict:
            out = ["--out", store, "--no-plot", "--no-returns"] if arguments[0] == "sweep" else []
            printed = subprocess.check_output([*command, *out, "--json"], cwd=folder, env=env)
            return json.loads(printed)

        return once(lambda: run("first.zarr"))[0], *once(lambda: run("second.zarr"))


def solving(name: str, mdp: softdp.MDP, alpha: Any = ALPHA, **options: Any) -> Row:
    """One kind of solve through all four interfaces."""
    row = _compared(name, lambda mdp: softdp.solve(mdp, alpha, **options).value, mdp)
    swept = measure(lambda: softdp.sweep(mdp, alpha=alpha, progress=False, **options), patience=2)
    words = {"regulariser": "tsallis", "risk": str(options.get("risk"))}
    flags = [word for key in options for word in (f"--{key}", words[key])]
    alphas = ",".join(map(repr, np.ravel(alpha).tolist()))
    first, second, printed = _command(
        mdp, "sweep" if np.ndim(alpha) else "solve", "--alpha", alphas, *flags
    )
    start = printed.get("results", printed)["start_value"]
    np.testing.assert_allclose(start, swept.result["start_value"], rtol=AGREEMENT)
    row.notes.update({"sweep ms": swept.best * 1e3, "command s": first, "again s": second})
    return row


def solves(side: int, dense_states: int) -> Iterator[Row]:
    mdp, dense = models.tandem(side, 0.995, 17).mdp(), models.full(dense_states, 5, 0.97, 17)
    states, alphas = mdp.num_states, np.geomspace(1e-3, 1, MANY)
    growth = np.linspace(1, 2, HORIZON)[:, None, None]
    yield solving("solve", mdp)
    yield solving("solve at α = 0", mdp, 0.0)
    yield solving(f"{MANY} temperatures", mdp, alphas)
    yield solving("Tsallis", mdp, regulariser=softdp.Tsallis())
    yield solving("risk", mdp, risk=0.1)
    yield solving("γ = 1", mdp.replace(discount=1.0, terminal=np.arange(states) == 0))
    timed = mdp.replace(horizon=HORIZON, rewards=softdp.PerStep(growth * mdp.rewards))
    yield solving(f"PerStep, {HORIZON} steps", timed)
    patience = softdp.PerState(np.linspace(0.995, 0.98, states))
    yield solving("PerState", mdp.replace(discount=patience))
    yield solving(f"dense, {dense_states} states", dense.mdp(dense=True))
    yield solving("the same with risk", dense.mdp(dense=True), risk=0.1)


def calls(side: int) -> dict[str, Callable[[softdp.MDP], Any]]:
    """The features that only Python has."""
    random, pairs = np.random.default_rng(17), (side**2, 3)
    policy, other = jnp.asarray(random.dirichlet(np.ones(3), (2, side**2)))
    features, rewards = jnp.asarray(random.random((*pairs, 8))), random.random((64, *pairs))
    work, key = np.broadcast_to([1.0, 1.0, 0.0], (1, *pairs)), jax.random.key(17)

    def value(mdp: softdp.MDP, rewards: jax.Array) -> jax.Array:
        return softdp.solve(mdp.replace(rewards=rewards), ALPHA).value.mean()

    return {
        "grad": lambda mdp: jax.grad(value, 1)(mdp, mdp.rewards),
        "evaluate": lambda mdp: softdp.evaluate(mdp, policy).value,
        "evaluate, 64 rewards": lambda mdp: (
            softdp.evaluate(mdp.replace(rewards=rewards), policy).value
        ),
        "compare": lambda mdp: 1 + softdp.compare(mdp, policy, other),
        "occupancy": lambda mdp: softdp.occupancy(mdp, policy),
        "8 successor features": lambda mdp: softdp.successor_features(mdp, policy, features).value,
        "simulate": lambda mdp: softdp.simulate(key, mdp, policy, 100, episodes=100).rewards,
        "solve_average": lambda mdp: softdp.solve_average(mdp, ALPHA).gain,
        "tune_alpha": lambda mdp: softdp.tune_alpha(mdp, 0.5).alpha,
        "solve_constrained": lambda mdp: softdp.solve_constrained(mdp, work, [100.0]).value,
    }


def suite(scale: str) -> Iterator[Row]:
    if scale == "tiny":
        mdp = models.tandem(2, 0.9).mdp()
        yield solving("solve", mdp)
        yield _compared("occupancy", calls(2)["occupancy"], mdp)
        return
    for side, dense_states in [(5, 25), (130, 700)]:
        print(f"  tandem({side}), {side**2:,} states", flush=True)
        yield from solves(side, dense_states)
        mdp = models.tandem(side, 0.995, 17).mdp()
        for work, function in calls(side).items():
            yield _compared(work, function, mdp)
        jax.clear_caches()
