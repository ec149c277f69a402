"""The Bellman operator backs values up, in the form that loses least to rounding.

Its methods see one block: L lanes that share a kernel, with the lane as the last axis of every
array. Outside the solvers, its leaves lead with the batch axes instead, and `by_lane` applies them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import broadcast_map, nbytes
from softdp._backend.kernels import first_true, largest, materialised, total
from softdp._backend.profile import profile
from softdp._core.arrays import pad_rank
from softdp._core.derivatives import is_moving, tangent_of
from softdp._core.loops import anywhere, when
from softdp._core.precision import precision
from softdp._expectations.mean import Expectation
from softdp._model.arrays import ModelArrays
from softdp._regularisers.maximiser import Maximiser
from softdp._solvers.leaks import Leaks, leak_range
from softdp._solvers.values import Backup, Centred
from softdp._transitions.base import Choice, Kernel, common_part

# Roundings in a backup, from the analysis in docs/mathematics.md.
VALUE_ROUNDINGS, RESIDUAL_ROUNDINGS, UNDERFLOWS = 6, 10, 16
TYPICAL_ROUNDINGS = 4  # what they add up to in practice
CONVERTED_ROUNDOFF = 2  # turning a state's discount into a chance of ending doubles those of a leak


class BellmanOperator(NamedTuple):
    """TV = max over π of Σ π (r + γPV) + α H(π). The shapes leave out the batch or lane axes."""

    kernel: Kernel
    regulariser: Maximiser
    rewards: Array  # [S, A]; −inf where the action is forbidden
    discount: Array
    one_minus_discount: Array
    exit_prob: Array | None  # [S, A]
    terminal: Array | None  # [S]
    log_weights: Array | None  # [S, A]
    alpha: Array  # if each state has its own, the largest
    leaks: Leaks
    largest_bonus: Array  # bounds |H|
    roundoff: Array  # of the model's numbers
    value_roundings: Array  # the residual is off by this many roundings of max|rest|,
    fixed_error: Array  # and by this much more
    held: Array | None = None  # [S]: states in which the episode ends too; see `refinement`
    state_alpha: Array | None = None  # [S or 1]
    prior_error: Array | None = (
        None  # [S]: of a given policy's reward, what a prior's rounding adds
    )
    expectation: Expectation = Expectation()  # unless it is linear, `exit_prob` is 0 or 1
    later: "BellmanOperator | None" = (
        None  # the leaves that change with time, which is their first axis
    )

    @staticmethod
    def of(
        model: ModelArrays, alpha: Array, regulariser: Maximiser, state_alpha: Array | None = None
    ) -> "BellmanOperator":
        """The operator of a batch of models, with as many batch axes as `alpha` has."""
        weight = (
            0.0
            if model.log_weights is None
            else jnp.abs(lax.stop_gradient(model.log_weights)).max((-2, -1))
        )
        bonus, roundings = regulariser.bounds(model.rewards.shape[-1], weight)
        discount, rewards, exits, roundoff = (
            model.discount,
            model.rewards,
            model.exit_prob,
            model.roundoff,
        )
        one_minus_discount = _complement(discount, model.one_minus_discount)
        if model.state_discount is not None:  # a lower discount is a chance of ending
            discount, one_minus_discount = lax.stop_gradient((discount, model.one_minus_discount))
            discount = jnp.where(discount > 0, discount, 1 / 2)  # any will do, if all are 0
            least = one_minus_discount = jnp.where(model.discount > 0, one_minus_discount, 1 / 2)
            assert model.state_one_minus_discount is not None
            own = _complement(model.state_discount, model.state_one_minus_discount)
            lower = ((own - least[..., None]) / (1 - least[..., None]))[..., None]
            exits = (
                lower + np.zeros(rewards.shape[-1], lower.dtype)
                if exits is None
                else exits + (1 - exits) * lower
            )
            roundoff = CONVERTED_ROUNDOFF * roundoff
        if model.terminal_value is not None:
            rewards = rewards + model.terminal_value[..., None]
        underflow = UNDERFLOWS * jnp.finfo(alpha.dtype).tiny
        return BellmanOperator(
            model.kernel, regulariser, rewards, discount, one_minus_discount,
            exits, model.terminal, model.log_weights, alpha,
            leak_range(one_minus_discount, exits, rewards),
            pad_rank(jnp.asarray(bonus, alpha.dtype), alpha.ndim), roundoff,
            model.roundings + VALUE_ROUNDINGS, roundoff * alpha * roundings + underflow,
            state_alpha=state_alpha,
        )  # fmt: skip

    def over_time(self) -> "BellmanOperator":
        """If the last batch axis is time: the first step's operator, with the others `later`."""
        axis = self.alpha.ndim - 1
        first = jax.tree.map(lambda x: lax.index_in_dim(x, 0, axis, keepdims=False), self)
        return first._replace(later=jax.tree.map(lambda x: x if x.shape[axis] > 1 else None, self))

    def later_in_block(self) -> "BellmanOperator | None":
        """`later`, to scan over. A block has one kernel, which needs no axis for the lanes."""
        if self.later is None:
            return None
        return self.later._replace(kernel=jax.tree.map(lambda x: x[..., 0], self.later.kernel))

    def at(self, now: "BellmanOperator | None") -> "BellmanOperator":
        """The operator of one step, given that step's slice of `later`."""
        if now is None:
            return self
        chosen = lambda new, old: old if new is None else new  # noqa: E731
        return jax.tree.map(chosen, now, self._replace(later=None), is_leaf=lambda x: x is None)

    def by_lane[T](self, function: Callable[..., T], *arrays: Array | None) -> T:
        """Apply a function of one block to a batch, as if each lane were a block."""

        def one(kernel: Kernel, fields: tuple) -> T:
            operator, *own = jax.tree.map(lambda x: x[..., None], fields)
            result = function(operator._replace(kernel=kernel), *own)
            return jax.tree.map(lambda x: x[..., 0], result)

        return broadcast_map(one, self.alpha.ndim, self.kernel, (self.without_kernel(), *arrays))

    def without_kernel(self) -> "BellmanOperator":
        return self._replace(kernel=None)  # type: ignore[arg-type]

    def one_kernel(self) -> Kernel:
        """The shapes of one lane's kernel, in a batch."""
        rank = self.alpha.ndim
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), self.kernel)

    def lane_bytes(self) -> int:
        """The size of one lane's Q in a batch, or that of the rows that it has of its own."""
        return nbytes(self.rewards if self.expectation.is_linear else self.kernel, self.alpha.ndim)

    def zeros(self, axes: int = 0) -> Array:
        """`[L]`, `[S, L]` or `[S, A, L]` zeros. In a block, `alpha` has all L lanes."""
        xp = jnp if axes else np  # what is derived from NumPy's zeros never enters the program
        return xp.zeros(self.rewards.shape[:axes] + self.alpha.shape, self.alpha.dtype)

    @property
    def temperature(self) -> Array:
        """α in a block, as it broadcasts against `[S, L]`."""
        return self.alpha if self.state_alpha is None else self.state_alpha

    @property
    def pair_temperature(self) -> Array:
        """The same against `[S, A, L]`."""
        return self.alpha if self.state_alpha is None else self.state_alpha[:, None]

    def batch_temperature(self) -> Array:
        """α in a batch, as it broadcasts against `[..., S, A]`."""
        return (self.alpha[..., None] if self.state_alpha is None else self.state_alpha)[..., None]

    @property
    def terminal_value(self) -> Array:
        """`[S, L]`: what a state is worth if it is terminal, which its one action pays."""
        return self.rewards[:, 0]

    @property
    def allowed(self) -> Array:
        return self.rewards > -jnp.inf

    @property
    def leak(self) -> Array:
        """The share of the future that one step loses, to discounting and to the episode's end."""
        leak = self.one_minus_discount
        leak = leak if self.exit_prob is None else leak + (1 - leak) * self.exit_prob
        return leak if self.held is None else jnp.where(self.held[:, None], 1.0, leak)

    @property
    def continuation(self) -> Array:
        """1 − `leak`, with all its digits where it is small."""
        kept = self.discount if self.exit_prob is None else self.discount * (1 - self.exit_prob)
        return kept if self.held is None else jnp.where(self.held[:, None], 0.0, kept)

    @property
    def backup_cost(self) -> float:
        """Roughly the cost of a soft backup, for each lane."""
        pairs = math.prod(self.rewards.shape[:2])
        return self.kernel.cost(len(self.alpha)) + pairs * profile().costs.soft_pair

    @property
    def stride(self) -> int:
        """How many backups of this block to run between two round trips to the host."""
        lanes, device = len(self.alpha), profile()
        return max(device.stride(self.backup_cost * lanes), device.block_stride if lanes > 1 else 1)

    def largest_step(self) -> Array:
        """The most reward and bonus that one step can gain or lose."""
        sizes = materialised(jnp.where(self.allowed, jnp.abs(self.rewards), 0))
        return sizes.max((0, 1)) + self.alpha * self.largest_bonus

    def largest_greedy_step(self) -> Array:
        """The same for each state's best reward alone. Over the least leak, it bounds |V*|."""
        return (
            jnp.abs(materialised(largest(self.rewards, 1))).max(0) + self.alpha * self.largest_bonus
        )

    def least_steps(self) -> Array:
        """`[S, L]`: the least |reward| that a step from each state collects."""
        return -largest(-jnp.abs(self.rewards), 1)

    def smallest_reward(self) -> Array:
        """The least |reward| that is not 0, or α if there is none."""
        sizes = jnp.abs(self.rewards)
        smallest = materialised(jnp.where(sizes > 0, sizes, jnp.inf)).min((0, 1))
        return jnp.where(smallest < jnp.inf, smallest, self.alpha)

    def last_states(self) -> Array:
        """`[S, L]`: the states from which every action ends the episode."""
        if self.exit_prob is None:
            return jnp.zeros((len(self.rewards), 1), bool)
        return largest(jnp.where(self.allowed, 1 - self.exit_prob, 0), 1) == 0

    def prepared(self) -> "BellmanOperator":
        """The same operator, with the rewards of single outcomes taken into those of the pairs."""
        paid, expectation = self.expectation.prepared(self.kernel, self.discount)
        rewards = self.rewards if paid is None else self.rewards + paid
        return self._replace(rewards=rewards, expectation=expectation)

    def centred(self, offset: Array, rest: Array, exact: Array | bool = True) -> Centred:
        """`Centred.of`. Within refinement, the offset may not blur the smallest value."""
        return Centred.of(offset, rest, exact, by_state=self.held is not None)

    def maximum(self, q: Array) -> Array:
        """The regularised maximum over actions: `[S, A, L]` to `[S, L]`."""
        return self.regulariser.value(q, self.pair_temperature, self.log_weights, 1)

    def with_maximum(self, use: Callable[[Callable[[Array], Array]], Array]) -> Array:
        """`use(maximum)`, or the same with a plain maximum if every α is 0."""
        if self.stride > 1:
            return use(self.maximum)
        hard = lambda: use(lambda q: largest(q, 1))  # noqa: E731
        return lax.cond(anywhere(self.alpha > 0), lambda: use(self.maximum), hard)

    def next_value(self, value: Array) -> Array:
        """`[S, A, L]`: what each action's successor is worth."""
        return self.expectation.next_value(self.kernel, value)

    def advantage(self, value: Centred, may_be_constant: bool = False) -> Array:
        """Q − V, as `[S, A, L]`. γ itself is never rounded."""
        if self.expectation.takes_differences:
            leaked = self.leak * (value.offset + value.rest)[:, None]
            change = self.kernel.expected_change(value.rest)
            return self.continuation * change + (self.rewards - leaked)
        lanes, expect = len(self.alpha), self.next_value
        dear = self.kernel.cost(lanes) > profile().skipped_pair * self.rewards[..., 0].size
        if (
            may_be_constant
            and dear
            and len(self.rewards) >= profile().sparse_from
            and self.stride == 1
        ):
            # A cold start has nothing to average.
            rows = lambda: expect(value.rest).reshape(-1, lanes)  # noqa: E731
            flat = lax.cond(
                anywhere(value.radius != 0), rows, lambda: self.zeros(2).reshape(-1, lanes)
            )
            return _advantage(
                self.without_kernel(), value, flat.reshape(len(self.rewards), -1, lanes)
            )
        return _advantage(self.without_kernel(), value, expect(value.rest))

    def backup(self, value: Centred) -> Backup:
        """TV − V, which is the maximum of the advantages."""
        chex.assert_shape(value.rest, (len(self.rewards), len(self.alpha)))
        flat = self.advantage(value, may_be_constant=True).reshape(-1, len(self.alpha))
        backup = Backup(value, flat, value.rest)
        return backup._replace(
            residual=self.with_maximum(lambda maximum: maximum(backup.advantage))
        )

    def linearise(self, backup: Backup, tie: Array) -> Choice:
        """The weights γ(1 − exit_prob)π of the policy that attains a backup, to within `tie`."""

        def action() -> tuple[Array, Array]:
            advantage = backup.advantage
            best = first_true(advantage >= (backup.residual - tie)[:, None], 1)
            kept = jnp.broadcast_to(1 - self.leak, advantage.shape)
            if self.exit_prob is None:
                return best, kept[:, 0]
            return best, total(jnp.where(one_hot(best, kept.shape[1]), kept, 0), 1)

        def weights() -> Array:
            # XLA may compute an advantage twice and round it differently. Where α is too small to
            # hide that, the best ones are cut to one level, or no action might equal the maximum.
            level = backup.residual - jnp.where(self.temperature > tie, -jnp.inf, tie)
            advantage = jnp.minimum(backup.advantage, level[:, None])
            return self.regulariser.policy(
                advantage, self.pair_temperature, self.log_weights, 1
            ) * (1 - self.leak)

        return Choice(len(self.alpha), ~anywhere(self.alpha > 0), action, weights)

    def rounding(self, radius: Array, residual: Array) -> Array:
        """A bound on the error of a computed residual of size `residual`.

        It covers the casts of the model's numbers too. It leaves out errors that are proportional
        to the leak, which add only a few roundings of V to the answer.
        """
        roundings = self.value_roundings * radius + RESIDUAL_ROUNDINGS * residual
        return self.roundoff * roundings + self.fixed_error

    def noise(self, value: Centred, residual: Array) -> Array:
        """The differences between advantages that rounding alone typically makes."""
        size = value.radius + residual + self.leaks.most * value.magnitude()
        return TYPICAL_ROUNDINGS * precision(size.dtype).roundoff * size

    def action_values(self, value: Array) -> Array:
        """Q for `[S, L]` values, none of which costs another state any accuracy."""
        if self.terminal is not None:
            value = jnp.where(self.terminal, self.terminal_value, value)
        lost, own = value == -jnp.inf, self.prepared()
        value = own.expectation.without_lost(value, lost)
        common = common_part(value)
        expected = own.next_value(value - common) + common
        q = own.rewards + own.continuation * expected + own.through_empty_rows(value)
        return own.forbid_reaching(lost, q)

    def through_empty_rows(self, value: Array) -> Array | float:
        """0, with the derivative of Q in the entries of the rows that are all 0.

        Such a row ends the episode for certain. Both its entries and the chance of going on are 0,
        so their product would have no derivative in either.
        """
        if self.exit_prob is None or not self.expectation.is_linear:
            return 0.0
        like = jax.eval_shape(lambda: self.kernel.expected_next_value(value))
        return _empty_rows(jnp.zeros(like.shape, like.dtype), self.kernel, self.discount * value)

    def forbid_reaching(self, states: Array, q: Array) -> Array:
        """`q`, with −inf for the actions that are worth it because these `[S, L]` states are."""

        def reaches(_: Array) -> Array:
            loses = self.expectation.loses(self.kernel, states.astype(q.dtype))
            return jnp.broadcast_to(loses & (self.continuation > 0), q.shape)

        none = jnp.zeros(q.shape, bool)
        return jnp.where(
            reaches(none) if self.stride > 1 else when(states, reaches, none), -jnp.inf, q
        )

    def finish(self, value: Array, advantage: Array, tie: Array) -> tuple[Array, Array]:
        """Make the ties at α = 0 exact, and the values of terminal states too."""
        tied = (self.pair_temperature == 0) & (advantage > -tie)
        advantage = jnp.where(tied, advantage - lax.stop_gradient(advantage), advantage)
        advantage = jnp.where(advantage < jnp.inf, advantage, 0.0)  # if the lane overflowed
        if self.terminal is None:
            return value, advantage
        value = jnp.where(self.terminal, self.terminal_value, value)
        return value, jnp.where(self.terminal[:, None], 0, advantage)


@jax.jit
def _advantage(operator: BellmanOperator, value: Centred, expected: Array) -> Array:
    if operator.held is not None:  # what follows a certain ending must not even round its value
        expected = jnp.where(operator.leak < 1, expected, 0)
    lost = operator.leak * (expected + value.offset)
    return (expected - value.rest[:, None]) + (operator.rewards - lost)


@jax.custom_jvp
def _empty_rows(zeros: Array, kernel: Kernel, value: Array) -> Array:
    return zeros


def _empty_rows_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    zeros, kernel, value = primals
    if not any(map(is_moving, jax.tree.leaves(tangents[1]))):
        return zeros, zeros
    empty = kernel.expected_next_value(jnp.ones_like(value[:, :1])) == 0
    moved = tangent_of(lambda own: own.expected_next_value(value), kernel, tangents[1])
    return zeros, jnp.where(empty, moved, 0)


_empty_rows.defjvp(_empty_rows_jvp, symbolic_zeros=True)


def _complement(discount: Array, one_minus_discount: Array) -> Array:
    """1 − γ, whose value comes from the exact one, and whose derivative comes from γ."""
    return lax.stop_gradient(one_minus_discount) - (discount - lax.stop_gradient(discount))


def one_hot(action: Array, actions: int) -> Array:
    """`[S, L]` actions as `[S, A, L]` flags."""
    return action[:, None] == jnp.arange(actions, dtype=action.dtype)[:, None]
