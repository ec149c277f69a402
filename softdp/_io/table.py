"""This format keeps a model as a table with one row for each outcome, p(s', r, done | s, a)."""

from decimal import Decimal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from softdp._build.assembly import from_outcomes
from softdp._core.checks import row_tolerance
from softdp._core.memory import host_limit, require_memory
from softdp._io import cells, names
from softdp._io.layout import NAMES, NUMBERS, OUTCOME, SETTINGS, read_table
from softdp._io.outcomes import to_save
from softdp._model.mdp import MDP, arrays_of
from softdp._model.outcomes import successors_of
from softdp._transitions.outcomes import Averaged

MEMORY_PER_BYTE = 30  # of the file, once every cell is a Python string
PAIR_BYTES = 100  # the sums over each pair's outcomes, and the model made from them
MOST_PROBABILITY = 1 + 1e-6  # a spreadsheet's formula may round to just above 1
LISTED_ROWS = 8  # in a message


def read(path: Path, discount: ArrayLike | None, default: float | None = None) -> MDP:
    """The model with the discount that is given, or else the table's own, or else the default."""
    require_memory(
        path.stat().st_size * MEMORY_PER_BYTE, "reading this table", "Use an .npz file.", host_limit
    )
    frame, separator, as_saved = read_table(path)
    done = cells.flags(frame["done"]) if "done" in frame else np.zeros(len(frame), bool)
    frame["next_state"] = names.without_placeholders(frame, done)
    for name in NAMES:
        frame[name] = cells.mapped(frame[name], cells.unescape)
        missing = (frame[name] == "") & (~done | (name != "next_state"))
        cells.refuse(frame[name], missing, "every row needs one")
    mark = cells.decimal_mark(
        [frame[name] for name in (*NUMBERS, *SETTINGS) if name in frame], separator
    )
    prob, reward = (
        _shares(frame["probability"], mark).to_numpy(),
        cells.numbers(frame["reward"], mark),
    )
    # A saved model may have names that only look alike, so those of an intact one are exact.
    if not (as_saved and _incomplete(frame, prob).empty and names.dead_ends(frame, done).empty):
        names.unify(frame)
        _check_sums(frame, prob)
        names.check_split_states(frame, _starts(frame, mark))
        names.check_dead_ends(frame, done)
    names.check_spelling("state", frame["state"], frame["next_state"])
    names.check_spelling("action", frame["action"])
    choices = discount, _discount(frame, mark), default
    if (discount := next((x for x in choices if x is not None), None)) is None:
        raise ValueError("it has no discount; pass one, or add a discount column")
    states = names.ordered(frame["state"], frame["next_state"])
    actions = names.ordered(frame["action"])
    what = f"a model of {len(states):,} states and {len(actions):,} actions"
    require_memory(
        len(states) * len(actions) * PAIR_BYTES,
        what,
        "Let the states share action names.",
        host_limit,
    )
    return from_outcomes(
        (len(states), len(actions)),
        states.get_indexer(frame["state"]),
        actions.get_indexer(frame["action"]),
        states.get_indexer(frame["next_state"]),
        prob,
        reward,
        done,
        discount,
        state_names=states,
        action_names=actions,
        initial=_initial(frame, mark, states),
    )


def _shares(column: pd.Series, mark: str) -> pd.Series:
    """The numbers of a column that must lie from 0 to 1."""
    values = pd.Series(cells.numbers(column, mark), column.index)
    cells.refuse(column, (values < 0) | (values > MOST_PROBABILITY), "it must be from 0 to 1")
    return values


def _filled(frame: pd.DataFrame, name: str) -> pd.Series | None:
    """The cells of an optional column that are not empty, if there are any."""
    if name not in frame or not (filled := frame[name] != "").any():
        return None
    return frame[name][filled]


def _discount(frame: pd.DataFrame, mark: str) -> float | None:
    if (column := _filled(frame, "discount")) is None:
        return None
    values = _shares(column, mark)
    problem = f"row {column.index[0]} has {column.iloc[0]!r}, and a table has one discount"
    cells.refuse(column, values != values.iloc[0], problem + ". Use done to end an episode")
    return float(values.iloc[0])


def _starts(frame: pd.DataFrame, mark: str) -> set[str]:
    """The states in which the `initial` column says that an episode may start."""
    if (column := _filled(frame, "initial")) is None:
        return set()
    return set(frame["state"][column.index[_shares(column, mark) > 0]])


def _initial(frame: pd.DataFrame, mark: str, states: pd.Index) -> np.ndarray | None:
    if (column := _filled(frame, "initial")) is None:
        return None
    values = _shares(column, mark)
    by_state = values.groupby(frame["state"][column.index])
    problem = "an earlier row gives this state another chance of being the start"
    cells.refuse(column, values != by_state.transform("first"), problem)
    return by_state.first().reindex(states, fill_value=0.0).to_numpy()


def _incomplete(frame: pd.DataFrame, prob: np.ndarray) -> pd.DataFrame:
    """The state, action and `mass` of the rows whose action's probabilities do not sum to 1."""
    mass = pd.Series(prob, frame.index).groupby([frame["state"], frame["action"]]).transform("sum")
    return frame[["state", "action"]].assign(mass=mass)[abs(mass - 1) > row_tolerance(1)]


def _check_sums(frame: pd.DataFrame, prob: np.ndarray) -> None:
    bad = _incomplete(frame, prob)
    if bad.empty:
        return
    state, action, mass = bad.iloc[0]
    rows = bad.index[(bad["state"] == state) & (bad["action"] == action)]
    listed = ", ".join(map(str, rows[:LISTED_ROWS])) + ", ..." * (len(rows) > LISTED_ROWS)
    raise ValueError(
        f"row{'s' * (len(rows) > 1)} {listed}: the probabilities of action {action!r} in state "
        f"{state!r} sum to {mass:.10g}, not 1{_likely_cause(bad)}"
    )


def _likely_cause(bad: pd.DataFrame) -> str:
    """The end of a message on the first incomplete action, whose rest may have another name."""
    pairs, columns = bad.drop_duplicates(), ["state", "action"]
    first, others = pairs.iloc[0], pairs.iloc[1:]
    keys = pairs[columns].apply(names.folded)
    alike = (keys == keys.iloc[0]).iloc[1:]
    completes = abs(others["mass"] + first["mass"] - 1) <= row_tolerance(1)
    for suspects in (alike.all(axis=1), alike.any(axis=1) & completes):
        if suspects.any():
            row = suspects.idxmax()
            return "".join(
                f"; the {kind}s {names.twins(first[kind], first.name, others[kind][row], row)}"
                for kind in columns
                if first[kind] != others[kind][row]
            )
    return " (fractions such as 1/3 are allowed)"


def write(path: Path, mdp: MDP) -> None:
    model = arrays_of(mdp)
    if mdp.batch_shape or mdp.horizon is not None or model.log_weights is not None:
        raise ValueError("a table cannot hold a batch, a horizon or action weights; use .npz")
    if model.terminal_value is not None or model.state_discount is not None:
        raise ValueError("a table cannot hold terminal values or a PerState discount; use .npz")
    states, actions = (
        np.array(given or [str(i) for i in range(size)], object)
        for given, size in zip((mdp.state_names, mdp.action_names), mdp.rewards.shape, strict=True)
    )
    for name in (*states, *actions):
        if not name or name != name.rstrip() or "\r" in name or "\0" in name:
            raise ValueError(f"a table cannot hold the name {name!r}; use .npz")
    rewards = np.asarray(mdp.rewards, float).ravel()
    frame = _outcomes(mdp, rewards)
    frame = frame[(frame["probability"] > 0) & (rewards[frame["pair"]] > -np.inf)]
    frame = frame.sort_values("pair", kind="stable")
    ends = frame["next_state"] == len(states)
    idle = np.ones(len(states), bool)
    idle[frame["pair"][~ends | (frame["reward"] != 0)] // len(actions)] = False
    if (mistaken := idle & ~np.asarray(mdp.terminal)).any():
        raise ValueError(
            f"a table cannot tell the state {states[mistaken.argmax()]!r}, whose every action ends "
            "the episode without a reward, from a terminal one; mark it as terminal, or use .npz"
        )
    frame = frame.assign(next_state=np.append(states, "")[frame["next_state"]], done=1 * ends)
    if not np.array_equal(names.ordered(pd.Series(actions[frame["pair"] % len(actions)])), actions):
        # Rows for the forbidden actions of the first state put every action in its place.
        forbidden = np.flatnonzero(rewards[: len(actions)] == -np.inf)
        row = {"next_state": "", "probability": 1.0, "reward": -np.inf, "done": 1}
        listed = pd.DataFrame({"pair": forbidden, **row})
        frame = pd.concat([frame, listed]).sort_values("pair", kind="stable")
    frame["probability"] /= frame.groupby("pair")["probability"].transform("sum").to_numpy()
    state, action = np.divmod(frame["pair"].to_numpy(), len(actions))
    frame = frame.assign(state=states[state], action=actions[action])
    frame = frame[list(OUTCOME)].assign(discount=_written_discount(mdp))
    if model.initial is not None:
        frame["initial"] = np.asarray(mdp.initial, float)[state]
    cells.write_table(path, frame)


def _outcomes(mdp: MDP, means: np.ndarray) -> pd.DataFrame:
    """The outcomes of each pair s·A + a, with impossible ones. The next state S is an ending."""
    model = arrays_of(mdp)
    if isinstance(table := to_save(model), Averaged):
        raise ValueError(
            "a table gives the reward of each outcome, but this model has kept only their means. "
            "Use .npz, or save mdp.replace(rewards=mdp.rewards), whose outcomes all pay the mean"
        )
    pairs = np.arange(len(means))
    if table is not None:
        pair, successor = pairs.repeat(table.probs.shape[-1]), successors_of(table).ravel()
        prob, reward = (np.asarray(x, float).ravel() for x in (table.probs, table.rewards))
    else:
        kernel = model.kernel if model.kernel.entries else model.kernel.tabulated()
        pair, successor, prob = jax.tree.map(np.asarray, kernel).entries()
        exits = np.asarray(mdp.exit_prob, float).ravel()
        prob, pair = np.append(prob * (1 - exits[pair]), exits), np.append(pair, pairs)
        successor, reward = np.append(successor, np.full(len(pairs), mdp.num_states)), means[pair]
    return pd.DataFrame(
        {"pair": pair, "next_state": successor, "probability": prob, "reward": reward}
    )


def _written_discount(mdp: MDP) -> float:
    """γ in few digits. Near 1, they come from 1 − γ, which keeps those that a float32 γ loses."""
    model = arrays_of(mdp)
    discount, rest = (str(np.asarray(x)) for x in (model.discount, model.one_minus_discount))
    lost_digits = mdp.dtype == np.float32 and float(rest) < float(discount)
    return float(1 - Decimal(rest) if lost_digits else discount)
