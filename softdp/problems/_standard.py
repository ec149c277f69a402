"""These standard models are each short enough to be written as one table."""

import textwrap
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._build.outcomes import with_entry_rewards
from softdp._build.structured import with_exogenous
from softdp._core.arrays import as_array, namespace
from softdp._core.checks import count
from softdp._core.memory import require_memory
from softdp._model.mdp import MDP
from softdp._transitions.sparse import Sparse
from softdp.problems._arguments import number

ROOMS = """
S....#.....
.....#.....
...........
.....#.....
.....#.XXX.
#.####.....
.....###.##
.....#.....
..X..#.....
...........
.....#....G
"""
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
TRAP_REWARD = -100.0  # as for the cliff in Sutton and Barto's grid world
ENTRY_BYTES = 32.0  # a 64-bit successor and probability, and their checked copies
LEAST_WEIGHT = 1e-30  # keeps the sum of a random row above 0

# These set the savings problem, whose docstring states them.
MOST_ASSETS = 12
MOST_LOG_INCOME = 0.6
TWICE_SHOCK_VARIANCE = 0.02


def _room_for(*shape: int) -> None:
    size = ENTRY_BYTES * np.prod(shape, dtype=float)
    require_memory(size, f"a Sparse table of shape {shape}", "Try from_events or an Operator.")


def garnet(
    key: Array, states: int = 100, actions: int = 4, branching: int = 3, discount: ArrayLike = 0.99
) -> MDP:
    """Draw a random model, of the kind that is known as a Garnet problem.

    Each pair of a state and an action has `branching` successors, drawn uniformly and with
    replacement. Their probabilities are uniform on the simplex, and rewards are uniform on [0, 1).

    Args:
        key: A PRNG key. Use `jax.vmap` over keys for a batch of models.
        states: The number of states.
        actions: The number of actions.
        branching: The number of successors of each pair.
        discount: `[...]`, in [0, 1].

    Returns:
        An `MDP` with `Sparse` transitions.

    Example:
        >>> import jax, softdp
        >>> mdp = softdp.problems.garnet(jax.random.key(0), states=3, actions=2, branching=2)
        >>> mdp.transitions.next_states.shape
        (3, 2, 2)
    """
    shape = count("states", states), count("actions", actions), count("branching", branching)
    _room_for(*shape)
    keys = jax.random.split(key, 3)
    probs = jax.random.exponential(keys[0], shape) + LEAST_WEIGHT
    successors = jax.random.randint(keys[1], shape, 0, shape[0], np.int32)
    transitions = Sparse(successors, probs / probs.sum(-1, keepdims=True))
    return MDP(transitions, jax.random.uniform(keys[2], shape[:2]), discount)


def gridworld(
    layout: str | Sequence[str] = ROOMS,
    discount: ArrayLike = 0.99,
    *,
    slip: ArrayLike = 0.0,
    step_reward: ArrayLike = -1.0,
    rewards: Mapping[str, ArrayLike] | None = None,
    terminals: str = "GHX",
) -> MDP:
    """Build a walk on a map that is given as text.

    The state is row · width + column, and the actions are up, right, down and left. On the map,
    `#` is a wall and `S` is a start, while `.`, `F` and a space are floor. A move into a wall or
    off the map stays put. Walls are terminal states that cannot be reached.

    Args:
        layout: The rows of the map, as a list or as lines of one string. Blank lines and common
            indentation are dropped. The default is an 11 × 11 map of four rooms with some traps.
        discount: `[...]`, in [0, 1].
        slip: The chance of going sideways instead, split evenly between the two sides.
        step_reward: The reward for every move.
        rewards: What entering a cell pays in addition, by the cell's character. By default, the
            goal `G` and the hole `H` pay 0, and the trap `X` pays −100.
        terminals: The characters of the cells that end the episode.

    Returns:
        An `MDP` that starts in one of the `S` cells, or in any non-terminal cell if there is none.

    Raises:
        ValueError: If the rows differ in length, or the map has a character without a meaning.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.gridworld(["S.G", ".X."], rewards={"G": 10})
        >>> dict(zip(mdp.action_names, mdp.rewards[1].tolist()))
        {'up': -1.0, 'right': 9.0, 'down': -101.0, 'left': -1.0}
    """
    cells = grid_cells(layout)
    paid = {"X": TRAP_REWARD, **(rewards or {})}
    if unused := [key for key in paid if not isinstance(key, str) or len(key) != 1 or key == "#"]:
        raise ValueError(
            f"rewards has the key {unused[0]!r}; a key must be the character of a cell that can "
            "be entered"
        )
    if unknown := set(cells.ravel().tolist()) - set("#S.F GH" + terminals) - set(paid):
        raise ValueError(
            f"the map holds {sorted(unknown)}; give them a reward or make them terminal"
        )
    (height, width), flat = cells.shape, cells.ravel()
    state = np.arange(flat.size)[:, None]
    down, right = np.array(list(MOVES.values())).T
    target = (state // width + down).clip(0, height - 1) * width
    target += (state % width + right).clip(0, width - 1)
    target = np.where(flat[target] == "#", state, target)
    successors = target[:, [[a, (a + 1) % 4, a - 1] for a in range(4)]]
    slip, step_reward = as_array("slip", slip), number("step_reward", step_reward)
    chances = namespace(slip).stack([1 - slip, slip / 2, slip / 2])
    amounts = [number("rewards", x) for x in (0.0, *paid.values())]
    bonus = namespace(*amounts).stack(amounts)
    kind = {cell: i for i, cell in enumerate(paid, 1)}
    entered = np.array([kind.get(cell, 0) for cell in flat])[successors]
    entered = np.where(successors == state[..., None], 0, entered)
    bonus = bonus[entered]
    starts = flat == "S"
    mdp = MDP(
        Sparse(successors, chances * np.ones(successors.shape)),
        step_reward + (chances * bonus).sum(-1),
        discount,
        terminal=np.isin(flat, ["#", *terminals]),
        initial=starts / starts.sum() if starts.any() else None,
        action_names=MOVES,
    )
    # The map alone decides this, so that other numbers give the same pytree structure.
    if (entered == entered[..., :1]).all():
        return mdp
    return with_entry_rewards(mdp, step_reward[..., None] + bonus)


def grid_cells(layout: str | Sequence[str] = ROOMS) -> np.ndarray:
    """A text map as a `[height, width]` array of characters."""
    text = layout if isinstance(layout, str) else "\n".join(layout)
    lines = textwrap.dedent("\n".join(text.splitlines())).splitlines()
    rows = [line.rstrip() for line in lines if line.strip()]
    if not rows:
        raise ValueError("the map is empty")
    for i, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {i} of the map has {len(row)} cells, row 0 {len(rows[0])}")
    return np.array([list(row) for row in rows])


def forest(
    states: int = 3,
    discount: ArrayLike = 0.9,
    *,
    fire: ArrayLike = 0.1,
    mature: ArrayLike = 4.0,
    timber: ArrayLike = 2.0,
) -> MDP:
    """Build pymdptoolbox's example of a forest that may burn down.

    The state is the forest's age. Action 0 waits, so that the forest grows older unless a fire
    sends it back to age 0. Action 1 cuts it, which also leads to age 0. Cutting pays nothing at
    age 0, `timber` at the greatest age, and 1 in between.

    Args:
        states: The number of ages, at least 2.
        discount: `[...]`, in [0, 1].
        fire: The chance of a fire in one step.
        mature: The reward for waiting at the greatest age. At other ages, waiting pays nothing.
        timber: The reward for cutting at the greatest age.

    Returns:
        An `MDP` with the actions "wait" and "cut".

    Example:
        >>> import softdp
        >>> for fire in (0.1, 0.8):
        ...     print(softdp.solve(softdp.problems.forest(fire=fire)).action)
        [0 0 0]
        [0 1 0]
    """
    states = count("states", states, 2)
    _room_for(states, 2, 2)
    fire = number("fire", fire)
    mature, timber = number("mature", mature), number("timber", timber)
    age = np.arange(states)[:, None]
    successors = np.minimum(age + 1, states - 1)[..., None] * np.array([[1, 0], [0, 0]])
    probs = np.array([[1, 0], [1, 0]]) + fire * np.array([[-1, 1], [0, 0]])
    oldest = mature * np.array([1, 0]) + timber * np.array([0, 1])
    rewards = (age == states - 1) * oldest + (age % (states - 1) > 0) * np.array([0.0, 1.0])
    transitions = Sparse(successors, probs * np.ones(successors.shape))
    return MDP(transitions, rewards, discount, action_names=("wait", "cut"))


def replacement(
    states: int = 90,
    discount: ArrayLike = 0.9999,
    *,
    cost: ArrayLike = 10.0,
    wear: ArrayLike = 0.2,
    increments: ArrayLike = (0.39, 0.6, 0.01),
) -> MDP:
    """Build the problem of when to replace a machine that wears out.

    The state is the machine's age. Action 0 keeps it, and action 1 replaces it with one of age 0.
    After either, the age grows by a random amount, up to the last state. At α = 1 this is Rust's
    model of bus engines.

    Args:
        states: The number of ages.
        discount: `[...]`, in [0, 1].
        cost: What a replacement costs.
        wear: Keeping the machine for one step costs `wear * age / states`.
        increments: `[J]`, the chances that the age grows by 0, 1, 2 and so on.

    Returns:
        An `MDP` with the actions "keep" and "replace".

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.replacement(3, 0.9, cost=4, wear=6, increments=[0.5, 0.5])
        >>> [mdp.action_names[action] for action in softdp.solve(mdp).action]
        ['keep', 'keep', 'replace']
    """
    states, increments = count("states", states), as_array("increments", increments)
    _room_for(states, 2, len(increments))
    cost, wear = number("cost", cost), number("wear", wear)
    kept = np.arange(states)[:, None] * np.array([1, 0])
    successors = np.minimum(kept[..., None] + np.arange(len(increments)), states - 1)
    rewards = -(wear * kept) / states - cost * np.array([0, 1])
    transitions = Sparse(successors, increments * np.ones(successors.shape))
    return MDP(transitions, rewards, discount, action_names=("keep", "replace"))


def savings(
    assets: int = 100,
    incomes: int = 7,
    discount: ArrayLike = 0.98,
    *,
    persistence: ArrayLike = 0.95,
    interest: ArrayLike = 0.01,
    structured: bool = False,
) -> MDP:
    """Build the problem of a household that saves out of a persistent income.

    The household has log utility, and its action picks its next assets from an even grid between
    0 and 12. A choice that leaves nothing to consume is forbidden. Log income lies on an even grid
    between −0.6 and 0.6, and has shocks with a standard deviation of 0.1. With the i-th level of
    assets and the j-th of income, the state is `i * incomes + j`.

    Args:
        assets: The number of levels of assets, which is also the number of actions.
        incomes: The number of levels of income.
        discount: `[...]`, in [0, 1].
        persistence: The share of log income that carries over to the next step.
        interest: The rate of interest on assets.
        structured: If True, the transitions come from `with_exogenous`, which is smaller and
            faster than a `Sparse` table, but cannot be saved or sharded.

    Returns:
        An `MDP` with `assets * incomes` states.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.savings(assets=25, incomes=3, structured=True)
        >>> print(mdp.num_states, mdp.action_mask[:3].sum(1))  # the choices without any assets
        75 [2 2 4]
    """
    assets, incomes = count("assets", assets), count("incomes", incomes)
    shape = (assets, incomes, assets)
    _room_for(*shape, 1 if structured else incomes)
    persistence, interest = number("persistence", persistence), number("interest", interest)
    level = np.linspace(-MOST_LOG_INCOME, MOST_LOG_INCOME, incomes)
    grid = np.linspace(0, MOST_ASSETS, assets)
    shock = (persistence * level)[:, None] - level
    chain = namespace(shock).exp(-(shock**2) / TWICE_SHOCK_VARIANCE)
    chain /= chain.sum(1, keepdims=True)
    eaten = (((1 + interest) * grid)[:, None] + np.exp(level)).reshape(-1, 1) - grid
    xp = namespace(eaten)
    rewards = xp.where(eaten > 0, xp.log(xp.where(eaten > 0, eaten, 1)), -np.inf)
    moves = np.broadcast_to(np.arange(assets, dtype=np.int32), shape)
    if structured:
        return MDP(with_exogenous(moves, chain), rewards, discount)
    successors = moves[..., None] * incomes + np.arange(incomes, dtype=np.int32)
    probs = namespace(chain).broadcast_to(chain[:, None], successors.shape)
    table = (x.reshape(-1, assets, incomes) for x in (successors, probs))
    return MDP(Sparse(*table), rewards, discount)


def gambler(goal: int = 100, discount: ArrayLike = 1.0, *, win: ArrayLike = 0.4) -> MDP:
    """Build the problem of a gambler who bets on coin flips until ruin or a goal.

    The state is the capital. Action a stakes a + 1, which may be neither more than the capital nor
    more than is needed to reach the goal. Reaching it pays 1, so without discounting, a state's
    value is the chance of getting there.

    Args:
        goal: The capital at which the gambler stops, at least 2.
        discount: `[...]`, in [0, 1].
        win: The chance of winning a flip.

    Returns:
        An `MDP` with `goal + 1` states, of which 0 and `goal` are terminal.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.gambler(goal=4, win=0.25)
        >>> mdp.rewards[1:4].tolist()  # for a capital of 1 to 3, and a stake of 1 or 2
        [[0.0, -inf], [0.0, 0.25], [0.25, -inf]]
    """
    goal, win = count("goal", goal, 2), number("win", win)
    _room_for(goal + 1, goal // 2, 2)
    capital, stake = np.arange(goal + 1)[:, None], np.arange(1, goal // 2 + 1)
    successors = (capital[..., None] + stake[:, None] * np.array([1, -1])).clip(0, goal)
    probs = np.array([0, 1]) + win * np.array([1, -1])
    reached = (capital + stake == goal) * 1.0
    mdp = MDP(
        Sparse(successors, probs * np.ones(successors.shape)),
        win * reached,
        discount,
        action_mask=stake <= np.minimum(capital, goal - capital),
        terminal=capital[:, 0] % goal == 0,
    )
    return with_entry_rewards(mdp, reached[..., None] * np.array([1, 0]))
