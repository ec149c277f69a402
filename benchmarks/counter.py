"""This counts what makes a program slow on an accelerator, by running that program on a CPU.

XLA's GPU runtime copies the predicate of every `while` test and every branch to the host, and waits
for it. Loops of known length need no such round trip, but their steps still follow one another.
The counter evaluates a jaxpr with a tally threaded through its control flow.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


class Tally(NamedTuple):
    round_trips: Any = 0
    steps: Any = 0  # loop bodies entered, at every depth
    gathered: Any = 0.0  # numbers that gathers and matrix products write: the kernels' traffic

    def plus(self, **more: Any) -> "Tally":
        return self._replace(**{name: getattr(self, name) + n for name, n in more.items()})


@contextlib.contextmanager
def as_accelerator() -> Iterator[None]:
    """Trace with the accelerator's profile. `jit` must not reuse a trace from either side."""
    jax.clear_caches()
    try:
        with mock.patch.object(jax, "default_backend", return_value="gpu"):
            yield
    finally:
        jax.clear_caches()


def count(function: Callable, *args: Any) -> tuple[Any, Tally]:
    """`function(*args)` as an accelerator would compute it, and its tally. See `as_accelerator`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    run = jax.jit(lambda leaves, tally: _evaluate(closed, leaves, tally))
    values, tally = run(jax.tree.leaves(args), Tally(jnp.int32(0), jnp.int32(0), jnp.float32(0)))
    return jax.tree.structure(shapes).unflatten(values), Tally(*(x.item() for x in tally))


def _evaluate(program: Any, arguments: Sequence, tally: Tally) -> tuple[list, Tally]:
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def fetch(atoms: Sequence) -> list:
        return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        rule = _RULES.get(equation.primitive.name, _other)
        results, tally = rule(equation, fetch(equation.invars), tally)
        known.update(zip(equation.outvars, results, strict=True))
    return fetch(jaxpr.outvars), tally


def _other(equation: Any, operands: list, tally: Tally) -> tuple[list, Tally]:
    name, params = equation.primitive.name, equation.params
    if "callback" in name:
        raise ValueError("a program for an accelerator must not call back to the host")
    if bodies := [params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params]:
        return _evaluate(bodies[0], operands, tally)
    result = equation.primitive.bind(*operands, **params)
    if name in ("gather", "dot_general"):
        tally = tally.plus(gathered=float(math.prod(result.shape)))
    return result if equation.primitive.multiple_results else [result], tally


def _branch(equation: Any, operands: list, tally: Tally) -> tuple[list, Tally]:
    index, *rest = operands
    branches, platforms = equation.params["branches"], equation.params.get("branches_platforms")
    if platforms:  # this one is resolved when the program is compiled
        serves = [names is None or "cuda" in names for names in platforms]
        return _evaluate(branches[serves.index(True)], rest, tally)
    options = [lambda tally, body=body: _evaluate(body, rest, tally) for body in branches]
    return lax.switch(index, options, tally.plus(round_trips=1))


def _while(equation: Any, operands: list, tally: Tally) -> tuple[list, Tally]:
    params = equation.params
    split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(state: tuple[list, Tally]) -> jax.Array:
        return _evaluate(params["cond_jaxpr"], operands[: split[0]] + state[0], state[1])[0][0]

    def step(state: tuple[list, Tally]) -> tuple[list, Tally]:
        counted = state[1].plus(round_trips=1, steps=1)
        return _evaluate(params["body_jaxpr"], operands[split[0] : split[1]] + state[0], counted)

    # softdp's loops test all their lanes at once, so a test is a scalar even under `vmap`.
    return lax.while_loop(test, step, (operands[split[1] :], tally.plus(round_trips=1)))


def _scan(equation: Any, operands: list, tally: Tally) -> tuple[list, Tally]:
    body = equation.params["jaxpr"]
    inner = getattr(body, "jaxpr", body)

    def unstacked(outside: Sequence, inside: Sequence) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outside, inside, strict=True))

    whole, carried = (
        unstacked(equation.invars, inner.invars),
        unstacked(equation.outvars, inner.outvars),
    )

    def step(state: tuple[list, Tally], rows: list) -> tuple[tuple[list, Tally], list]:
        given = operands[: whole - carried] + state[0] + rows
        results, counted = _evaluate(body, given, state[1].plus(steps=1))
        return (results[:carried], counted), results[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse")}
    first = operands[whole - carried : whole], tally
    (carry, tally), stacked = lax.scan(step, first, operands[whole:], **options)
    return carry + stacked, tally


def _linear_solve(equation: Any, operands: list, tally: Tally) -> tuple[list, Tally]:
    remaining, constants = list(operands), {}
    for name, length in equation.params["const_lengths"]._asdict().items():
        constants[name], remaining = remaining[:length], remaining[length:]
    return _evaluate(equation.params["jaxprs"].solve, constants["solve"] + remaining, tally)


_RULES = {"cond": _branch, "while": _while, "scan": _scan, "custom_linear_solve": _linear_solve}
