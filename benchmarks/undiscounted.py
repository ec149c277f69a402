"""Models with γ = 1, against Storm's fastest sound method and against a plain loop.

The case studies are PRISM's, and are read from the `stormpy` package if it is installed.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import softdp
from benchmarks import models, peers
from benchmarks.harness import Row, measure, peak_bytes

TOL = 1e-6
SOUND = ("OPTIMISTIC_VALUE_ITERATION", "INTERVAL_ITERATION", "TOPOLOGICAL")
# The file, its constants, the query, and the target.
STUDIES = [
    ("coin2.nm", "K=16", 'Rmin=? [F "finished"]', 2),
    ("coin2.nm", "K=16", 'Pmax=? [F "finished" & "all_coins_equal_1"]', 2),
    ("firewire.nm", "delay=36,fast=0.5", 'R{"time"}min=? [F "elected"]', 0.5),
    ("wlan0_collide.nm", "COL=6,TRANS_TIME_MAX=130", 'Pmax=? [F "sixCollisions"]', 0.1),
]


def converted(model: Any, query: str) -> tuple[softdp.MDP, int]:
    """A Storm model as an MDP whose values are the query's, times the sign that is also given."""
    import stormpy

    goal_formula = stormpy.parse_property(query.split("[F ")[1][:-1])
    reached = stormpy.model_checking(model, goal_formula)
    goal = np.array([bool(reached[state]) for state in range(model.nr_states)])
    matrix, starts = model.transition_matrix, np.array(model.nondeterministic_choice_indices)
    entries = [(i, x.column, x.value) for i in range(matrix.nr_rows) for x in matrix.get_row(i)]
    rows, columns, probs = map(np.array, zip(*entries, strict=True))
    states = np.repeat(np.arange(len(goal)), np.diff(starts))
    rewards, sign = np.zeros(len(states)), -1 if "min" in query else 1
    if query.startswith("R"):
        paid = model.reward_models[
            query.split('"')[1] if "{" in query else next(iter(model.reward_models))
        ]
        rewards += np.array(paid.state_action_rewards) if paid.has_state_action_rewards else 0
        rewards += np.array(paid.state_rewards)[states] if paid.has_state_rewards else 0
    mdp = softdp.from_arrays(
        sparse.csr_array((probs, (rows, columns)), (len(states), len(goal))),
        sign * rewards,
        1.0,
        layout="pairs",
        states=states,
        actions=np.arange(len(states)) - starts[states],
        terminal=goal,
        terminal_value=sign * goal * query.startswith("P"),
    )
    return mdp, sign


def storm_model(file: str, constants: str, query: str) -> tuple[Any, Any]:
    import stormpy
    from stormpy.examples import files

    program = stormpy.parse_prism_program(str(Path(files.prism_mdp_coin_2_2).with_name(file)))
    program, (formula,) = stormpy.instantiate_constants(
        program, constants, stormpy.parse_properties(query, program)
    )
    return stormpy.build_model(program), formula


def study(file: str, constants: str, query: str, target: float) -> Row:
    import stormpy

    model, formula = storm_model(file, constants, query)
    mdp, sign = converted(model, query)
    ours = measure(lambda: softdp.solve(mdp, tol=TOL).value)
    timed = {}
    for method in SOUND:
        environment = stormpy.environments.sound()
        solver = environment.solver().min_max()
        solver.method, solver.precision = (
            getattr(stormpy.environments.MinMaxMethod, method),
            stormpy.Rational(TOL),
        )
        solver.relative_termination_criterion = False
        check = functools.partial(stormpy.model_checking, model, formula, environment=environment)
        timed[f"Storm, {method.lower()}"] = measure(check, patience=1)
    peer, timing = min(timed.items(), key=lambda entry: entry[1].best)
    error = np.abs(sign * ours.result - np.array(timing.result.get_finite_value_vector())).max()
    notes = {"compile and analysis s": ours.first - ours.best, "peak GB": peak_bytes() / 1e9}
    work = f"{file} {constants}, {mdp.num_states:,} states, {query}"
    return Row(work, ours.best, float(error), 2 * TOL, peer, timing.best, target, notes)


def goals(rooms: int, count: int) -> Row:
    """One maze, with another goal in each lane."""
    table = models.maze(rooms, 1.0)
    walls = table.ends().all(1)
    ends = np.random.default_rng(0).choice(np.flatnonzero(~walls), count)
    terminal = walls | (np.arange(len(walls)) == ends[:, None])
    mdp = table.mdp().replace(terminal=terminal, terminal_value=0 * walls)
    moves = jnp.asarray(table.next_states[..., 0])  # nothing slips

    def plain(terminal: jax.Array) -> jax.Array:
        def sweep(state: tuple) -> tuple:
            new = jnp.where(terminal, 0, state[0][moves].max(1) - 1)
            return new, jnp.abs(new - state[0]).max()

        return jax.lax.while_loop(lambda x: x[1] > TOL, sweep, (jnp.zeros(len(moves)), jnp.inf))[0]

    ours, peer = measure(lambda: softdp.solve(mdp, tol=TOL).value), jax.jit(jax.vmap(plain))
    theirs = measure(lambda: peer(terminal))
    error = float(jnp.abs(ours.result - theirs.result).max())
    work = f"maze({rooms}) with {count} goals"
    return Row(work, ours.best, error, TOL, "vmap of a plain loop", theirs.best, 1)


def suite(scale: str) -> Iterator[Row]:
    yield goals(3, 4) if scale == "tiny" else goals(20, 300)
    if scale != "tiny" and peers.installed("stormpy"):
        yield from (study(*x) for x in STUDIES)
