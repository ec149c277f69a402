"""The benchmark models as NumPy tables, and an independent check of any answer to them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

import softdp
from softdp import problems


class Table(NamedTuple):
    """K successors for each state and action. A row of zeros ends the episode."""

    next_states: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray
    discount: float

    @staticmethod
    def of(mdp: softdp.MDP) -> "Table":
        arrays = mdp.transitions.next_states, mdp.transitions.probs, mdp.rewards
        return Table(*map(np.array, arrays), float(mdp.discount))

    def matrix(self) -> sparse.csr_array:
        """One row for each s·A + a."""
        states, actions, width = self.probs.shape
        starts = np.arange(states * actions + 1) * width
        entries = self.probs.flatten(), self.next_states.flatten(), starts
        matrix = sparse.csr_array(entries, shape=(states * actions, states))
        matrix.sum_duplicates()
        return matrix

    def dense(self) -> np.ndarray:
        return self.matrix().toarray().reshape(*self.rewards.shape, -1)

    def mdp(self, dense: bool = False) -> softdp.MDP:
        transitions = self.dense() if dense else softdp.Sparse(self.next_states, self.probs)
        ends = self.ends()
        exits = ends.astype(float) if ends.any() else None
        return softdp.MDP(transitions, self.rewards, self.discount, exit_prob=exits)

    def ends(self) -> np.ndarray:
        return np.einsum("sak->sa", self.probs) == 0

    def endless(self) -> "Table":
        """The same values at α = 0, for peers that need full rows: an exit becomes a free loop."""
        ends, successors, probs = self.ends(), self.next_states.copy(), self.probs.copy()
        successors[ends, 0], probs[ends, 0] = np.nonzero(ends)[0], 1
        return self._replace(next_states=successors, probs=probs)

    def improve(self, value: np.ndarray, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """TV − V and the greedy policy."""
        steps = value[self.next_states] - value[:, None, None]
        drift = np.einsum("sak,sak->sa", self.probs, steps) - self.ends() * value[:, None]
        advantage = self.rewards + self.discount * drift - (1 - self.discount) * value[:, None]
        if alpha == 0:
            return advantage.max(1), np.arange(advantage.shape[1]) == advantage.argmax(1)[:, None]
        scaled = advantage / alpha
        return alpha * special.logsumexp(scaled, 1), special.softmax(scaled, 1)

    def newton_system(self, policy: np.ndarray) -> sparse.csc_array:
        """I − γP_π."""
        weights = (self.probs * policy[..., None]).ravel()
        used = np.flatnonzero(weights)
        places = used // self.probs[0].size, self.next_states.ravel()[used]
        chain = sparse.csc_array((weights[used], places), shape=(len(policy),) * 2)
        return sparse.eye_array(len(policy), format="csc") - self.discount * chain

    def error(self, value: np.ndarray, alpha: float = 0.0) -> float:
        """A bound on max|value − V*| from the contraction alone, which trusts no solver."""
        residual = self.improve(np.asarray(value, float), float(alpha))[0]
        return float(np.abs(residual).max() / (1 - self.discount))


def garnet(states: int, actions: int, branching: int, discount: float, seed: int = 0) -> Table:
    """Random successors: it mixes fast, so memory traffic sets the time."""
    random, shape = np.random.default_rng(seed), (states, actions, branching)
    weights = random.exponential(size=shape)
    successors = random.integers(states, size=shape, dtype=np.int32)
    rewards = random.random(shape[:2])
    return Table(successors, weights / weights.sum(2, keepdims=True), rewards, discount)


def _walk(cells: np.ndarray, discount: float, slip: float, costs: np.ndarray) -> Table:
    """A gridworld whose last cell, and any wall, ends the episode and pays nothing."""
    cells[-1, -1] = "G"
    mdp = problems.gridworld(["".join(row) for row in cells], discount, slip=slip)
    table, ended = Table.of(mdp), np.asarray(mdp.terminal)
    table.rewards[~ended] = -np.broadcast_to(costs, (len(ended), 1))[~ended]
    return table


def grid(side: int, discount: float, seed: int = 0) -> Table:
    """A slippery walk over rough ground to the far corner: news travels slowly."""
    costs = np.random.default_rng(seed).uniform(0.5, 1.5, (side**2, 1))
    return _walk(np.full((side, side), "."), discount, 0.2, costs)


def maze(rooms: int, discount: float, seed: int = 0) -> Table:
    """A perfect maze, dug depth first."""
    random, side = np.random.default_rng(seed), 2 * rooms - 1
    cells, path = np.full((side, side), "#"), [np.zeros(2, int)]
    cells[0, 0] = "."
    while path:
        ahead = [path[-1] + 2 * np.array(move) for move in problems.MOVES.values()]
        fresh = [x for x in ahead if x.min() >= 0 and x.max() < side and cells[*x] == "#"]
        if fresh:
            path.append(fresh[random.integers(len(fresh))])
            cells[*path[-1]] = cells[*((path[-1] + path[-2]) // 2)] = "."
        else:
            path.pop()
    return _walk(cells, discount, 0.0, np.ones(1))


def savings(assets: int, incomes: int, discount: float) -> Table:
    return Table.of(problems.savings(assets, incomes, discount))


def replacement(states: int, discount: float) -> Table:
    return Table.of(problems.replacement(states, discount))


def queue(states: int, discount: float) -> Table:
    """Choose a service rate for a queue that is nearly critical."""
    length, rates = np.arange(states)[:, None], np.array([0.25, 0.33, 0.5])
    successors = np.tile((length + np.array([1, -1, 0])).clip(0, states - 1)[:, None], (1, 3, 1))
    probs = np.tile(np.stack([np.full(3, 0.3), rates, 0.7 - rates], 1), (states, 1, 1))
    return Table(successors, probs, -length / 100 - 5 * rates**2, discount)


def cycle(states: int, discount: float, seed: int = 0) -> Table:
    """Step one or two places around a ring."""
    successors = (np.arange(states)[:, None, None] + np.array([[1], [2]])) % states
    rewards = np.random.default_rng(seed).random((states, 2))
    return Table(successors, np.ones(successors.shape), rewards, discount)


def full(states: int, actions: int, discount: float, seed: int = 0) -> Table:
    """Every state can follow every other."""
    table = garnet(states, actions, states, discount, seed)
    return table._replace(next_states=np.broadcast_to(np.arange(states), table.probs.shape))


def tandem(side: int, discount: float, seed: int = 0) -> Table:
    """Two queues in a row share one server, who may work at either of them, or rest."""
    random, (first, second) = np.random.default_rng(seed), np.divmod(np.arange(side**2), side)

    def state(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first.clip(0, side - 1) * side + second.clip(0, side - 1)

    here, arrived = state(first, second), state(first + 1, second)
    served = [state(first - 1, second + (first > 0)), state(first, second - 1), here]
    successors = np.stack([np.stack([arrived, after, here], 1) for after in served], 1)
    arrival = random.uniform(0.15, 0.25)
    probs = np.broadcast_to([arrival, 0.6, 0.4 - arrival], successors.shape)
    costs = (first + 2 * second)[:, None] / side + np.array([1.5, 1.4, 1.2])
    return Table(successors, probs.copy(), -costs, discount)
