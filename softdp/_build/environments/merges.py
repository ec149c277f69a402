"""A check that `identify` leaves out only what does not matter."""

import jax
import numpy as np

from softdp._build.environments.explorer import Explorer
from softdp._build.environments.words import WORD_BYTES

# A search that is this many levels deeper than the model has states is following a counter.
SPARE_LEVELS = 1000


def check_merges(explorer: Explorer, start_draws: int, samples: int, max_states: int) -> None:
    """Refuse an `identify` under which a state acts otherwise than the one standing for it.

    Every state that can be reached is compared with its stand-in, under the same keys: once for a
    certain step, and `samples` times for a random one. If they never run out, nothing is proved,
    and that is refused too.
    """
    search, actions = _Search(explorer), explorer.actions
    for _ in range(0, start_draws, explorer.size):
        search.note(explorer.starts()[0])
    tried, levels, random = 0, 0, list[int]()
    while tried < (found := len(search.rows) * actions):
        levels += 1
        if len(search.rows) > search.known + max_states or levels > search.known + SPARE_LEVELS:
            raise ValueError(
                "identify merges more states than can be checked, and step may read what it "
                f"leaves out. Two of them differ in {search.differences(search.rows[-1])}. If that "
                "is a time limit, take it out of step and pass it as horizon. If it does not "
                "matter, have step set it to a constant."
            )
        pairs, tried = np.arange(tried, found), found
        random.extend(pairs[~search.compare(pairs, 1)].tolist())
        if random and tried == len(search.rows) * actions:  # sampling waits, as it costs the most
            search.compare(np.array(random), samples)
            random.clear()


class _Search:
    """The states that a step can tell apart, whether or not `identify` does.

    Attributes:
        rows: Those found so far. The model's own come first.
        known: How many states the model has.
    """

    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self.known = explorer, len(explorer.rows)
        self.rows = list(explorer.rows)
        self._seen = set(self._names(explorer.rows))

    def _names(self, rows: np.ndarray) -> list[bytes]:
        words = np.ascontiguousarray(rows[:, self._explorer.dynamics.essential_words])
        return words.view(f"V{WORD_BYTES * words.shape[1]}").ravel().tolist()

    def _stand_ins(self, rows: np.ndarray) -> np.ndarray:
        return self._explorer.rows[self._explorer.number(rows)]

    def note(self, rows: np.ndarray) -> None:
        """Keep the new ones among these states, unless the model's draws missed their identity."""
        for name, row in dict(zip(self._names(rows), rows, strict=True)).items():
            if name not in self._seen:
                self._seen.add(name)
                if self._explorer.number(row[None])[0] < self.known:
                    self.rows.append(row.copy())

    def compare(self, pairs: np.ndarray, draws: int) -> np.ndarray:
        """Try each pair s·A + a beside its stand-in, and say whether both steps are certain."""
        explorer, certain = self._explorer, np.ones(len(pairs), bool)
        width = explorer.dynamics.encoding.identity.width
        states, actions = np.divmod(pairs, explorer.actions)
        rows = np.array([self.rows[state] for state in states])
        sides = rows, self._stand_ins(rows)
        for start in range(0, total := len(pairs) * draws, explorer.size):
            job, stream = np.arange(start, min(start + explorer.size, total)), explorer.stream()
            job //= draws
            x, y = (explorer.steps(side[job], actions[job], stream) for side in sides)
            moved = ~x.done & (x.row != y.row)[:, :width].any(1)
            differ = moved | (x.done != y.done) | (x.reward < y.reward) | (x.reward > y.reward)
            if differ.any():
                bad = job[differ.argmax()]
                raise ValueError(
                    f"identify merges two states in which action {actions[bad]} has different "
                    f"outcomes. They differ in {self.differences(rows[bad])}. Keep what matters in "
                    "identify; if that is a time limit, take it out of step and pass it as horizon."
                )
            certain[job] = x.certain & y.certain
            self.note(x.row[~x.done])
        return certain

    def differences(self, row: np.ndarray) -> str:
        """The fields in which a state differs from its stand-in."""
        encoding, held = self._explorer.dynamics.encoding, self._stand_ins(row[None])[0]
        layout = encoding.state
        unequal = (held != row)[-layout.width :]
        values = [jax.tree.leaves(encoding.unpack(x)) for x in (held, row)]
        return ", ".join(
            f"{name} ({x} and {y})" if isinstance(x, np.ndarray) and x.ndim == 0 else name
            for name, part, x, y in zip(layout.names, layout.columns, *values, strict=True)
            if unequal[part].any()
        )
