"""`from_events` builds a model from a function of a state, an action and a random event."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from softdp._build.event_outcomes import outcomes_of
from softdp._build.event_rows import CHUNK, Events, Given, Step
from softdp._build.event_shards import sharded_table
from softdp._build.outcomes import with_outcomes
from softdp._build.placement import around, line_of
from softdp._core.arrays import AnyArray, as_array, concrete, lenient, to_device
from softdp._core.checks import BadValue, count, row_tolerance, shaped
from softdp._core.integers import wide_integers
from softdp._core.memory import INDEX_LIMIT, memory_limit, require_memory
from softdp._model.construction import with_arrays
from softdp._model.mdp import MDP, arrays_of, with_model_arrays
from softdp._transitions.rows import underflows
from softdp._transitions.sharded import Sharded

TABLE_SHARE = 1 / 8  # of the memory; building a table takes several times its size
SHARD_SHARE = 1 / 4  # a shard is merged on the host, and its device only pads and rescales it
PAIR_BYTES = 48  # even without a table, each pair has a reward, a scale and their checked copies


class TupleSpace:
    """A numbering of tuples of small integers, for states that have several parts.

    The order is row-major, so the last part changes fastest. `encode` and `decode` take Python
    integers or arrays, traced ones too, so the `step` of `from_events` can use them.

    Args:
        *sizes: How many values each part takes. Part i runs from 0 to `sizes[i] - 1`.

    Attributes:
        sizes: The sizes, as a tuple.
        size: The number of tuples, which is their product.

    Raises:
        ValueError: If a size is not a positive integer, or there are 2³¹ tuples or more.

    Example:
        >>> import softdp
        >>> shelf = softdp.TupleSpace(3, 4)
        >>> print(shelf.size, shelf.encode(2, 1), shelf.decode(9))
        12 9 (2, 1)
    """

    def __init__(self, *sizes: int) -> None:
        self.sizes = tuple(count("each size", size) for size in sizes)
        self.size = math.prod(self.sizes)
        if not self.sizes or self.size >= INDEX_LIMIT:
            raise ValueError(f"a TupleSpace needs from 1 to 2³¹ − 1 tuples, got sizes {sizes}")

    def encode(self, *parts: int | AnyArray) -> int | AnyArray:
        """Give the number of a tuple.

        Args:
            *parts: One integer, or `[...]` array of integers, for each size.

        Returns:
            `[...]` numbers. A tuple with a part out of range gives −1, which no model accepts as
            a successor.
        """
        number: int | AnyArray = 0
        inside: bool | AnyArray = True
        for part, size in zip(map(wide_integers, parts), self.sizes, strict=True):
            number, inside = number * size + part, inside & (part >= 0) & (part < size)
        return (number + 1) * inside - 1

    def decode[Integers: (int, np.ndarray, Array)](self, number: Integers) -> tuple[Integers, ...]:
        """Give the tuple that has a number.

        Args:
            number: `[...]` integers, from 0 to `size - 1`.

        Returns:
            A tuple with one `[...]` part for each size.
        """
        number = wide_integers(number)
        return tuple(
            number // math.prod(self.sizes[i + 1 :]) % size for i, size in enumerate(self.sizes)
        )


@lenient
def from_events(
    step: Step,
    num_states: int,
    num_actions: int,
    num_events: int,
    discount: ArrayLike,
    *,
    params: Any = None,
    max_table_bytes: float | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> MDP:
    """Build a model from a function of a state, an action and a random event.

    An event is one of a fixed number of things that chance can do in a step, such as a day's
    demand. `step` says how likely each event is, where it leads and what it pays. An event of
    probability 0 is ignored. A reward of −inf forbids the action if its event is possible, or if
    none of the action's events is.

    **Endings.** `step` may return `done` as a fourth item. Where that is true the episode ends:
    the reward counts, and `next_state` is ignored. The probabilities of all events, done or not,
    then sum to 1. Instead of `done`, you may pass `exit_prob`. The probabilities then sum to
    `1 - exit_prob`, and a step that ends the episode pays the mean reward of the events too.
    Where `exit_prob` is 1, they either sum to 1, or are all 0 and agree on one reward. In the
    first case, each event is an ending with its own reward.

    **Risk.** If the events of an action pay different rewards, the model keeps each event for
    `risk`. With more than 2²² of them in all, that takes a `max_table_bytes` with room for 12
    bytes each, or 20 in float64. Otherwise only the mean is kept, and `risk` is refused.

    **Memory.** Expected rewards are computed once. The transitions are kept in a table, with
    repeated successors merged, if that fits in `max_table_bytes`. Otherwise the model holds an
    `Operator`, and every backup calls `step` again, for some of the states at a time. A large
    table whose rows repeat keeps each different row once, although `mdp.transitions` writes it
    out in full. Under `jit` or a derivative, successors cannot be merged, so a table has one
    entry for each event, and without a `mesh` it is limited to 256 MiB.

    Args:
        step: A JAX function `step(params, s, a, e)` that returns the scalars
            `(next_state, reward, prob)` or `(next_state, reward, prob, done)`. The state s, the
            action a and the event e are integer scalars, and `prob` is the chance of e, given s
            and a. `TupleSpace` helps to number states that have several parts.
        num_states: S, the number of states.
        num_actions: A, the number of actions.
        num_events: The number of events.
        discount: `[...]`, in [0, 1].
        params: A pytree of arrays to pass to `step`. Derivatives reach it whether or not the
            model has a table.
        max_table_bytes: The largest table to keep. By default it is an eighth of the device's
            memory. With a `mesh` it is the limit for each device, and by default a quarter.
        mesh: If given, the model comes split over this `jax.sharding.Mesh`, as from `shard`. Each
            device evaluates and checks only its own rows.
        **options: Further arguments of `MDP`, such as `terminal` or `horizon`.

    Returns:
        The `MDP`. If `step` returns `done`, its `exit_prob` is the chance of those events.

    Raises:
        ValueError: If `step` gives an invalid outcome for an allowed action, the probabilities do
            not add up, `exit_prob` is given although `step` returns `done`, or the processes of
            a `mesh` were given different models.
        TooLargeError: If the `[S, A]` arrays do not fit in memory, or if with a `mesh` the table
            exceeds `max_table_bytes`.

    Example:
        A shop holds up to two units, may order one for 1, and sells one for 3 if a customer comes.

        >>> import jax.numpy as jnp, softdp
        >>> def step(chances, stock, order, demand):
        ...     sold = jnp.minimum(stock, demand)
        ...     return jnp.minimum(stock - sold + order, 2), 3 * sold - order, chances[demand]
        >>> shop = softdp.from_events(step, 3, 2, 2, 0.9, params=jnp.array([0.25, 0.75]))
        >>> shop.rewards.tolist()
        [[0.0, -1.0], [2.25, 1.25], [2.25, 1.25]]
    """
    sizes = zip(("states", "actions", "events"), (num_states, num_actions, num_events), strict=True)
    model = Events(step, *(count(f"num_{name}", size) for name, size in sizes))
    pairs = model.states * model.actions
    what = f"a model with {model.states:,} states and {model.actions:,} actions"
    require_memory(
        pairs * PAIR_BYTES if pairs < INDEX_LIMIT else math.inf, what, "Coarsen the states."
    )
    share = TABLE_SHARE if mesh is None else SHARD_SHARE
    room = max_table_bytes
    if room is None:  # one chunk is evaluated in any case, so it needs no look-up of the limit
        room = math.inf if pairs * model.events <= CHUNK else memory_limit() * share
    params = jax.tree.map(lambda x: as_array("params", x), params)

    exit_prob = options.get("exit_prob")
    given = Given(jax.tree.map(to_device, params), _sure_exit(model, exit_prob))
    if mesh is None:
        transitions, totals = model.table(given, room) or model.operator(given)
    else:
        transitions, totals = sharded_table(model, given, line_of(mesh), room)
    if totals.exit_prob is not None:
        options["exit_prob"] = totals.exit_prob
    try:
        mdp = MDP(transitions, totals.rewards, discount, **options)
    except BadValue as error:
        derived = error.argument == "exit_prob" and totals.exit_prob is not None
        if derived or error.argument.startswith(("transitions", "rewards")):
            _blame_an_event(model, given, *error.index[:2])
        raise
    arrays = arrays_of(mdp)
    kept = outcomes_of(model, given, arrays, totals.rewards, exit_prob, max_table_bytes or 0)
    mdp = with_outcomes(_with_underflow(mdp, params), kept)
    return around(mdp, arrays.kernel) if isinstance(arrays.kernel, Sharded) else mdp


def _with_underflow(mdp: MDP, params: Any) -> MDP:
    """Any of the params may be a chance, which `step` would see as 0 if it is too small."""
    known = [x for x in jax.tree.leaves(params) if isinstance(x, np.ndarray)]
    if not any(underflows(x, mdp.dtype, x.ndim) for x in known):
        return mdp
    model = arrays_of(mdp)
    return with_model_arrays(mdp, with_arrays(model, underflow=np.ones(model.underflow.shape)))


def _sure_exit(model: Events, exit_prob: ArrayLike | None) -> jax.Array | None:
    """The `[S, A]` pairs that end the episode for certain, in every lane."""
    if exit_prob is None:
        return None
    exits = shaped("exit_prob", exit_prob, (model.states, model.actions))
    sure = exits >= 1 - row_tolerance(1)
    return to_device(sure.all(tuple(range(sure.ndim - 2))))


def _blame_an_event(model: Events, given: Given, state: int, action: int) -> None:
    """Raise an error that names the call of `step` behind a bad row, if one call is to blame."""
    outcomes = model.outcomes(given.params, np.array(state, np.int32), np.array([action], np.int32))
    successor, reward, prob, done = jax.tree.map(lambda x: np.asarray(concrete(x))[0], outcomes)
    done = np.zeros(model.events, bool) if done is None else done
    ends = given.sure_exit is not None and bool(
        np.asarray(concrete(given.sure_exit))[state, action]
    )
    outside = ((successor < 0) | (successor >= model.states)) & (done == 0) & (not ends)
    for name, values, bad in (
        ("prob", prob, ~((prob >= 0) & (prob < np.inf))),
        ("done", done, (prob > 0) & (done != 0) & (done != 1)),
        ("next_state", successor, (prob > 0) & outside),
        ("reward", reward, (prob > 0) & ~(reward < np.inf)),
    ):
        if bad.any():
            event = int(bad.argmax())
            raise ValueError(
                f"step(params, s={state}, a={action}, e={event}) returned an invalid {name}, "
                f"{values[event]}"
            ) from None
    if outcomes.done is not None and abs(prob.sum() - 1) > row_tolerance(1):
        raise ValueError(
            f"the probabilities of step(params, s={state}, a={action}, e) sum to "
            f"{prob.sum():.10g}, not 1; the events that are done count too"
        ) from None
    if ends and not prob.any():
        raise ValueError(
            f"step(params, s={state}, a={action}, e) ends the episode, but its reward is unclear: "
            f"every event has probability 0, and they pay {np.unique(reward)}. Give them one "
            "finite reward, or probabilities that sum to 1."
        ) from None
