"""This module learns rewards by maximum causal entropy inverse reinforcement learning.

It maximises Σ count(s, a) log π(a|s), where π is the soft-optimal policy for the rewards. At α = 1
that is also the nested fixed point estimator of a dynamic discrete choice model.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import xlogy
from numpy.typing import ArrayLike

from softdp._api.simulate import Trajectory
from softdp._api.solve import solve
from softdp._core.arrays import AnyArray, as_array, concrete, lenient, namespace, widen
from softdp._core.checks import Checks, count
from softdp._core.derivatives import refuse_derivative
from softdp._core.integers import wide_integers
from softdp._core.markers import unmarked
from softdp._core.records import record
from softdp._core.status import ConvergenceError, Status
from softdp._model.mdp import MDP, arrays_of
from softdp._model.results import Solution

__all__ = ["Fit", "counts", "fit", "log_likelihood"]

type Episodes = (
    Trajectory | Iterable[Sequence[ArrayLike]]
)  # or the (states, actions) of each episode

# The default for `Fit.gradient_norm` is near the square root of the rounding, below which a line
# search can no longer see the likelihood rise.
DEFAULT_TOL = {"float32": 1e-4, "float64": 1e-8}
# In float32, that is also the slope of a long valley between correlated parameters. So by default a
# run goes on for this many steps after it meets the tolerance, to see whether it still gains.
PATIENCE = {"float32": 10, "float64": 0}
REAL_GAIN = 1e-6  # nats for each choice; about ten roundings of a float32 log-likelihood
MOST_COUNT = 1e30  # leaves room to sum the counts in float32
PROBES = 8  # random directions, which size a parameter's effect to within about a quarter
NUDGE = 1e-4  # wakes a weight of 0, and its square and cube are still far from underflow
BENT = 1e-3  # a relative change in a parameter's effect that rounding cannot explain
# A network goes on fitting noise along its flat directions, so its gradient never vanishes. Such a
# run is judged by its last steps instead; see `_has_levelled_off`.
LAST_STEPS = 100  # enough for L-BFGS to renew its memory ten times
INSIGNIFICANT = 2.0  # nats; a likelihood-ratio test at 5% cannot tell such a gain from none
STALLED = 0.1  # nats; at this pace, an insignificant gain takes twice the default `max_steps`
STEEPEST = 0.05  # a larger `gradient_norm` is a slope, however few the choices are
FRACTIONAL_CHOICES = 1e5  # counts that are not whole tell no sample size, and stand for this one
_LBFGS = optax.lbfgs()
NO_DERIVATIVE = (
    "irl.fit is not differentiable. Differentiate irl.log_likelihood of a solve at the fitted "
    "params instead, or pass the arguments through jax.lax.stop_gradient."
)


@record
class Fit:
    """The result of `fit`.

    Attributes:
        params: The estimate, with the structure of the starting point.
        log_likelihood: Σ count · log π at the estimate.
        converged: Whether `gradient_norm` fell to the tolerance. By default, a nonlinear reward
            has also converged if its likelihood has levelled off as far as the data can tell.
        gradient_norm: The largest entry of the mean log-likelihood's gradient. Each parameter is
            measured by its effect on rewards/α, so that its unit does not matter.
        steps: The number of the optimiser's steps that led to the estimate.
        solution: The `softdp.Solution` of the model with the fitted rewards.
        optimizer_state: The optimiser's state, with which `fit` can carry on.

    Example:
        >>> import jax.numpy as jnp, softdp
        >>> mdp = softdp.problems.forest()
        >>> seen = jnp.array([[30, 10], [30, 10], [30, 10]])
        >>> fit = softdp.irl.fit(mdp, jnp.asarray, jnp.zeros((3, 2)), seen)  # one reward per pair
        >>> print(fit.converged, fit.solution.policy[0].round(2))
        True [0.75 0.25]
    """

    params: Any
    log_likelihood: Array
    converged: Array
    gradient_norm: Array
    steps: Array
    solution: Solution
    optimizer_state: Any


@lenient
def counts(mdp: MDP, trajectories: Episodes) -> Array:
    """Count how often each action was taken in each state.

    Args:
        mdp: The model, which gives the numbers of states and actions, and any horizon.
        trajectories: A `softdp.Trajectory`, or a list with the `(states, actions)` of each
            episode. Those are two sequences of integers, and episodes may differ in length.

    Returns:
        Floating-point counts of shape `[S, A]`, or `[T, S, A]` with a horizon.

    Raises:
        ValueError: If a state, an action or a time is out of range, or there are no episodes.

    Example:
        >>> import softdp
        >>> episodes = [([0, 1, 2], [0, 0, 1]), ([0], [0])]
        >>> print(softdp.irl.counts(softdp.problems.forest(), episodes).tolist())
        [[2.0, 0.0], [1.0, 0.0], [0.0, 1.0]]
    """
    arrays_of(mdp)
    episodes: list[tuple[ArrayLike, ArrayLike, Array | bool]]
    if isinstance(trajectories, Trajectory):
        episodes = [(trajectories.states, trajectories.actions, trajectories.alive)]
    else:
        episodes = [(states, actions, True) for states, actions in trajectories]
    checks, columns = Checks(), []
    for number, (states, actions, alive) in enumerate(episodes):
        states = wide_integers(as_array("states", states))
        actions = wide_integers(as_array("actions", actions))
        integers = states.size == 0 or {states.dtype.kind, actions.dtype.kind} <= set("iu")
        if states.shape != actions.shape or states.ndim == 0 or not integers:
            raise ValueError(f"trajectory {number} needs integer states and actions of one length")
        time = np.arange(states.shape[-1]) * (mdp.horizon is not None)
        xp = namespace(states, actions, alive)
        *index, alive = xp.broadcast_arrays(time, states, actions, alive)
        sizes = {"time": mdp.horizon or 1, "states": mdp.num_states, "actions": mdp.num_actions}
        for (name, size), x in zip(sizes.items(), index, strict=True):
            bad = alive & ((x < 0) | (x >= size))
            checks.refuse(
                f"trajectory {number}: {name}", bad, x, f"is {{}}, outside [0, {size})", x.ndim
            )
        columns.append(xp.stack([*index, alive]).reshape(4, -1).astype(np.int32))
    if not columns:
        raise ValueError("there are no trajectories")
    *index, alive = namespace(*columns).concatenate(columns, 1)
    table = jnp.zeros(tuple(sizes.values()), np.int32).at[tuple(index)].add(alive)
    table = jnp.where(checks.valid, table.astype(mdp.dtype), jnp.nan)
    return table[0] if mdp.horizon is None else table


def log_likelihood(solution: Solution, counts: Array) -> Array:
    """Compute Σ count · log π, the log-likelihood of observed choices under a solution's policy.

    It is differentiable through the solve, so it can serve as a loss of your own.

    Args:
        solution: The result of `softdp.solve`, which may be a batch.
        counts: Counts of shape `[S, A]`, or `[T, S, A]` with a horizon.

    Returns:
        The `[...]` log-likelihoods, one for each lane.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.forest()
        >>> seen = softdp.irl.counts(mdp, [([0, 1, 2], [0, 0, 1])])
        >>> print(f"{softdp.irl.log_likelihood(softdp.solve(mdp, 1.0), seen):.1f}")
        -7.9
    """
    terms = counts * jnp.where(counts == 0, 0, solution.log_policy)
    return terms.sum(range(solution.status.ndim, terms.ndim))


@lenient
def fit(
    mdp: MDP,
    reward_fn: Callable[[Any], Array],
    params: Any,
    data: AnyArray | Episodes,
    *,
    alpha: ArrayLike = 1.0,
    optimizer: optax.GradientTransformation = _LBFGS,
    max_steps: int = 1000,
    tol: float | None = None,
    init: ArrayLike | None = None,
    optimizer_state: Any = None,
) -> Fit:
    """Find the parameters of a reward under which the observed choices are likeliest.

    It does not raise an error when the optimiser stops short, so check `converged` in the result.
    It works under `jit` and `vmap`, and is not differentiable.

    Args:
        mdp: One model. Its rewards are replaced, but what it forbids stays forbidden.
        reward_fn: A differentiable function from the parameters to `[S, A]` rewards.
        params: The starting point, which is any pytree of floats.
        data: Counts of shape `[S, A]`, or `[T, S, A]` with a horizon, or any episodes that
            `counts` takes. Choices in terminal states are ignored.
        alpha: The scalar temperature > 0 at which the choices were made.
        optimizer: Any optax optimiser. The default is L-BFGS.
        max_steps: The most steps of the optimiser.
        tol: Stop once `gradient_norm` is this small; nothing else then counts as convergence. The
            default is 1e-8 in float64. In float32 it is 1e-4, and the fit goes on for as long as
            the likelihood still rises.
        init: Values for the first solve to start from, shaped as `solution.value`.
        optimizer_state: The `optimizer_state` of an earlier `Fit`, to carry on from it.

    Returns:
        A `Fit`, with the estimate in `params` and the solved model in `solution`.

    Raises:
        ValueError: If the data are empty or hold a forbidden action, or a shape is wrong.
        ConvergenceError: If the model cannot be solved at the start, or where the optimiser leads.
            Under `jit`, the fit has not converged and its likelihood is NaN instead.

    Example:
        >>> import softdp
        >>> mdp = softdp.problems.forest()
        >>> seen = 1000 * softdp.solve(mdp, 1.0).policy  # the expected counts
        >>> fit = softdp.irl.fit(mdp, lambda scale: scale * mdp.rewards, 0.2, seen)
        >>> print(fit.converged, f"{fit.params:.2f}")
        True 1.00
    """
    arrays_of(mdp)
    checks = Checks()
    alpha = checks.alpha(alpha, mdp.dtype).astype(mdp.dtype)
    if mdp.batch_shape or alpha.ndim:
        raise ValueError("fit takes one model and one alpha; use jax.vmap for a batch")
    checks.refuse("alpha", alpha == 0, alpha, "is 0, but a likelihood needs a soft policy")
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive, got {tol}")
    observed = _observed(checks, mdp, data)
    params = jax.tree.map(lambda x: jnp.asarray(x, mdp.dtype), params)
    if (shape := jnp.shape(rewards := reward_fn(params))) != observed.shape[-2:]:
        raise ValueError(f"reward_fn must return shape {observed.shape[-2:]}, got {shape}")
    mdp.replace(rewards=rewards)  # raises if the starting rewards are invalid
    optimizer_state = optimizer.init(params) if optimizer_state is None else optimizer_state
    value = jnp.zeros(observed.shape[:-1], mdp.dtype) + (
        0 if init is None else as_array("init", init)
    )
    limits = count("max_steps", max_steps, 0), tol or DEFAULT_TOL[mdp.dtype.name]
    alpha = namespace(alpha, checks.valid).where(checks.valid, alpha, np.nan).astype(mdp.dtype)
    start = params, optimizer_state, value
    mdp, alpha, observed, start, rewards = refuse_derivative(
        (mdp, alpha, observed, start, rewards), NO_DERIVATIVE
    )
    result = _fit(reward_fn, optimizer, mdp, alpha, observed, start, *limits, tol is None)
    status = concrete(result.solution.status)
    if status is not None and status not in (Status.CONVERGED, Status.PRECISION_LIMIT):
        _explain_failure(mdp, reward_fn, alpha, result)
    return result


def _explain_failure(mdp: MDP, reward_fn: Callable[[Any], Array], alpha: Array, fit: Fit) -> None:
    """Raise the error of a failed solve. It is repeated, since the fit holds only NaN from it."""
    where = f"the params after {fit.steps} steps" if fit.steps else "the starting params"
    cause, solution = f"its status is {Status(int(fit.solution.status)).name}", fit.solution
    try:
        solve(mdp.replace(rewards=reward_fn(fit.params)), alpha)
    except (ConvergenceError, ValueError) as error:
        cause, solution = str(error), getattr(error, "solution", solution)
    raise ConvergenceError(f"fit cannot solve the model at {where}: {cause}", solution)


def _observed(checks: Checks, mdp: MDP, data: AnyArray | Episodes) -> AnyArray:
    """Checked counts. Choices in terminal states are no choices, and are dropped."""
    if not hasattr(data, "shape"):  # any library's array is a table of counts already
        data = counts(mdp, data)
    observed = as_array("data", cast(ArrayLike, data))
    shape = (mdp.horizon, mdp.num_states, mdp.num_actions)[mdp.horizon is None :]
    if observed.shape != shape:
        raise ValueError(f"data, as counts, must have shape {shape}, got {observed.shape}")
    observed = checks.within(
        "data", widen(observed, mdp.dtype), 0, MOST_COUNT, "a count", len(shape)
    )
    observed = observed * ~as_array("terminal", mdp.terminal)[:, None]
    forbidden = (observed > 0) & ~as_array("action_mask", unmarked(mdp.action_mask)[0])
    checks.refuse("data", forbidden, observed, "is {}, but that action is forbidden", len(shape))
    checks.refuse("data", observed.sum() == 0, observed.sum(), "holds no choices")
    return observed.astype(mdp.dtype)


class _State(NamedTuple):
    params: Any
    optimizer: Any
    solution: Solution
    slope: Array  # [S, A], the gradient of the loss in the rewards
    earlier: Array  # the loss `LAST_STEPS` before `max_steps`, or inf
    gradient_norm: Array
    steps: Array
    running: Array
    loss: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit(
    reward_fn: Callable[[Any], Array],
    optimizer: optax.GradientTransformation,
    mdp: MDP,
    alpha: Array,
    observed: Array,
    start: tuple,
    max_steps: Array,
    tol: Array,
    by_default: Array,
) -> Fit:
    @jax.jit
    def loss(rewards: Array, value: Array) -> tuple[Array, Solution]:
        solution = solve(mdp.replace(rewards=rewards), alpha, init=value)
        return -log_likelihood(solution, observed) / observed.sum(), solution

    patience = jnp.where(by_default, PATIENCE[mdp.dtype.name], 0)

    def step(carry: tuple[_State, _State]) -> tuple[_State, _State]:
        """One step, and the point that met the tolerance unless a later one was really better."""
        state, kept = carry
        params, value = state.params, state.solution.value
        rewards, pull_back = jax.vjp(reward_fn, params)
        (level, solution), slope = jax.value_and_grad(loss, has_aux=True)(rewards, value)
        (grad,) = pull_back(slope)
        size = (_scaled(grad, _units(reward_fn, params)).max(initial=0) * alpha).astype(alpha.dtype)
        earlier = jnp.where(state.steps == max_steps - LAST_STEPS, level, state.earlier)
        here = _State(
            params,
            state.optimizer,
            solution,
            slope,
            earlier,
            size,
            state.steps,
            state.running,
            level,
        )
        stands = (kept.gradient_norm <= tol) & ~(level < kept.loss - REAL_GAIN)
        kept = jax.tree.map(functools.partial(jnp.where, stands), kept, here)
        waiting = (kept.gradient_norm > tol) | (state.steps - kept.steps < patience)
        running = waiting & ~jnp.isnan(size) & (state.steps < max_steps)

        def move() -> tuple[Any, Any]:
            updates, after = optax.with_extra_args_support(optimizer).update(
                grad,
                state.optimizer,
                params,
                value=level,
                grad=grad,
                value_fn=lambda trial: loss(reward_fn(trial), solution.value)[0],
            )
            return optax.apply_updates(params, updates), after

        moved, memory = lax.cond(running, move, lambda: (params, state.optimizer))
        steps = state.steps + 1
        return here._replace(params=moved, optimizer=memory, steps=steps, running=running), kept

    params, optimizer_state, value = start
    slope = jnp.zeros_like(jax.eval_shape(reward_fn, params))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(loss, slope, value)[1])
    blank = Solution(**{**vars(blank), "value": value})
    never = jnp.full_like(alpha, jnp.inf)
    first = _State(
        params, optimizer_state, blank, slope, never, never, jnp.int32(0), jnp.array(True), never
    )
    last = lax.while_loop(lambda carry: carry[0].running, step, (first, first))[1]

    units = _units(reward_fn, last.params)
    hidden = (_hidden_norm(reward_fn, last.params, units, last.slope) * alpha).astype(alpha.dtype)
    last = last._replace(gradient_norm=jnp.maximum(last.gradient_norm, hidden))
    # Linear rewards have no curved valleys to creep along, so the gradient is their only test.
    bent = (jnp.abs(units - _units(reward_fn, params)) > BENT * units).any()
    levelled = by_default & bent & _has_levelled_off(last, observed, optimizer is _LBFGS)
    return Fit(
        params=last.params,
        log_likelihood=log_likelihood(last.solution, observed),
        converged=(last.gradient_norm <= tol) | levelled,
        gradient_norm=last.gradient_norm,
        steps=last.steps,
        solution=last.solution,
        optimizer_state=last.optimizer,
    )


def _units(reward_fn: Callable[[Any], Array], params: Any) -> Array:
    """The root mean square of ∂rewards/∂parameter, for all parameters in one vector."""
    rewards, pull_back = jax.vjp(reward_fn, params)
    probes = jax.random.normal(jax.random.key(0), (PROBES, *rewards.shape), rewards.dtype)
    effects = jax.vmap(lambda probe: ravel_pytree(pull_back(probe))[0])(
        jnp.where(jnp.isfinite(rewards), probes, 0)
    )
    return jnp.sqrt(jnp.mean(effects**2, 0) / rewards.size)


def _scaled(grad: Any, units: Array) -> Array:
    """|gradient| in these units."""
    return jnp.abs(ravel_pytree(grad)[0]) / jnp.where(units > 0, units, 1)


def _hidden_norm(
    reward_fn: Callable[[Any], Array], params: Any, units: Array, slope: Array
) -> Array:
    """The largest scaled gradient, just beside `params`, of those that are 0 and have no effect.

    A network whose weights are all 0 has no gradient, although it has fitted nothing.
    """
    flat, unravel = ravel_pytree(params)
    asleep = (flat == 0) & (units == 0)
    nudge = NUDGE * jax.random.normal(jax.random.key(1), flat.shape, flat.dtype)
    beside = unravel(jnp.where(asleep, nudge, flat))
    scaled = _scaled(jax.vjp(reward_fn, beside)[1](slope), _units(reward_fn, beside))
    return scaled.max(initial=0, where=asleep & ~jnp.isnan(scaled))


def _has_levelled_off(last: _State, observed: Array, searches_lines: bool) -> Array:
    """Whether what a run may still gain is too little for these data to tell from noise.

    No policy is likelier than the observed frequencies. The true one falls short of them by half
    a χ² variable, with a degree of freedom for each further action in a visited state. A fit that
    comes as close, and has slowed down, is done. One that does not may be the best that its
    rewards can do, but a stall shows that only if the optimiser chooses its own step lengths.
    """
    visits, total = observed.sum(-1, keepdims=True), observed.sum()
    sampled = (observed == jnp.round(observed)).all()
    choices = jnp.where(sampled, total, FRACTIONAL_CHOICES)
    loss = -log_likelihood(last.solution, observed) / total
    least = -xlogy(observed, observed / jnp.where(visits > 0, visits, 1)).sum() / total
    shortfall, gain = choices * (loss - least), choices * jnp.abs(last.earlier - loss)

    others = (last.solution.log_policy > -jnp.inf).sum(-1, keepdims=True) - 1
    expected = jnp.where(sampled & (visits > 0), others, 0).sum() / 2
    deviation = jnp.sqrt(expected)
    explains = shortfall <= INSIGNIFICANT + expected + 2 * deviation
    slowed, stalled = gain <= INSIGNIFICANT + deviation, (gain <= STALLED) & searches_lines
    # A step in one parameter gains about half the square of its gradient for each choice.
    level = last.gradient_norm <= jnp.minimum(jnp.sqrt(2 * INSIGNIFICANT / choices), STEEPEST)
    return level & ((explains & slowed) | stalled)
