"""What an input of a traced function can influence, read from its program without running it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

type Use = tuple[str, int]  # a primitive, and a position among its operands

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
SIGNS = {"add": (1, 1), "sub": (1, -1), "convert_element_type": (1,), "stop_gradient": (1,)}
COMPARISONS = {"eq", "ne", "ge", "gt", "le", "lt"}
# These can give results for 0.0 and −0.0 that differ by more than the sign of a zero.
SIGN_READERS = {
    ("atan2", 0), ("atan2", 1), ("bitcast_convert_type", 0), ("div", 1), ("integer_pow", 0),
    ("le_to", 0), ("le_to", 1), ("lt_to", 0), ("lt_to", 1), ("pow", 0), ("rsqrt", 0),
}  # fmt: skip


class Reach(NamedTuple):
    """Everything that some inputs may influence. It errs on the side of too much."""

    outputs: list[bool]
    uses: set[Use]


def callee(equation: Any) -> Any:
    """The program that a plain call runs, or None for any other equation."""
    if equation.primitive.name not in CALLS:
        return None
    return equation.params.get("call_jaxpr", equation.params.get("jaxpr"))


def bare(program: Any) -> Any:
    """A program without its constants."""
    return getattr(program, "jaxpr", program)


def all_uses(program: Any) -> Iterator[Use]:
    """Every operand of a program, and of the programs inside it."""
    for equation in bare(program).eqns:
        yield from _uses_within(equation)


def _uses_within(equation: Any) -> Iterator[Use]:
    yield from ((equation.primitive.name, i) for i in range(max(len(equation.invars), 1)))
    for inner in jaxprs_in_params(equation.params):
        yield from all_uses(inner)


def thresholds(program: Any, place: int) -> Iterator[tuple[Any, float]]:
    """The variables that compare a scalar input with a constant, and the input at which they tie.

    Constants may be added on either side. The programs inside this one are not searched.
    """
    # Each known variable is slope · input + offset, and is held as these two numbers.
    known = {bare(program).invars[place]: np.array([1.0, 0.0])}
    for var, x in zip(bare(program).constvars, program.consts, strict=True):
        if np.ndim(x) == 0 and jnp.issubdtype(var.aval.dtype, jnp.number):
            known[var] = np.array([0.0, x])
    for equation in bare(program).eqns:
        name = equation.primitive.name
        if name not in (*SIGNS, *COMPARISONS):
            continue
        terms: list[Any] = [
            np.array([0.0, x.val]) if isinstance(x, Literal) else known.get(x)
            for x in equation.invars
        ]
        if any(x is None for x in terms):
            continue
        total = np.dot(SIGNS.get(name, SIGNS["sub"]), terms)
        if name in SIGNS:
            known[equation.outvars[0]] = total
        elif total[0]:
            yield equation.outvars[0], -total[1] / total[0]


def reach(program: Any, inputs: Sequence[bool], stops: Collection[Any] = ()) -> Reach:
    """Follow the marked inputs through a program, but not into its variables in `stops`."""
    program, uses = bare(program), set[Use]()
    marked = {var for var, flag in zip(program.invars, inputs, strict=True) if flag}

    def flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in marked for atom in atoms]

    for equation in program.eqns:
        if not any(operands := flags(equation.invars)):
            continue
        name, results = equation.primitive.name, [True] * len(equation.outvars)
        if (inner := callee(equation)) is not None:
            results, found = reach(inner, operands)
        elif name == "cond":
            branches = [reach(branch, operands[1:]) for branch in equation.params["branches"]]
            found = set().union(*(branch.uses for branch in branches))
            if not operands[0]:
                results = list(map(any, zip(*(b.outputs for b in branches), strict=True)))
        elif list(jaxprs_in_params(equation.params)):
            found = set(_uses_within(equation))
        else:
            found = {(name, i) for i, flag in enumerate(operands) if flag}
        uses |= found
        reached = zip(equation.outvars, results, strict=True)
        marked.update(var for var, flag in reached if flag and var not in stops)
    return Reach(flags(program.outvars), uses)
