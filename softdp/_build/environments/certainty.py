"""A proof, for given arguments, that a function returns the same result for every key.

The function's program is run on intervals, with the key unknown. So `uniform(key) < 0.0` is
certainly False, and `uniform(key) < 1e-30` is not, although no draw is likely to show that.
Whatever has no rule here counts as random.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from softdp._build.environments.dependence import SIGN_READERS, all_uses, bare, callee, reach

ERF_INV_LIMIT = 10.0  # above erf_inv of any float below 1, so that a normal draw is finite
HIDDEN_RANDOMNESS = {"io_callback", "rng_uniform"}  # these can draw without a key
UNSAFE = {"custom_linear_solve", "pure_callback", "scan", "while"}  # may hang or fail on bounds
MOVES = {
    "broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split",
    "squeeze", "stack", "stop_gradient", "transpose", "unstack",
}  # fmt: skip
# These only move data too, given the indices that are in these operands.
INDICES = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
}
COMPARISONS = {"lt", "le", "gt", "ge"}
ENTRYWISE = {"abs", "add", "and", "clamp", "div", "eq", "mul", "ne", "neg", "or", "rem", "sub"}


class Range(NamedTuple):
    """Bounds on each entry over all keys. An entry with an infinite bound may also be NaN.

    Beside these, a plain array is the same for every key, and None can be anything.
    """

    low: Array
    high: Array


def is_certain(function: Callable[..., Any], key: Array, *arguments: Any) -> Array:
    """Whether `function(key, *arguments)` provably does not depend on the key."""
    program, leaves = jax.make_jaxpr(function)(key, *arguments), jax.tree.leaves(arguments)
    if any(name in HIDDEN_RANDOMNESS for name, _ in all_uses(program)):
        return jnp.array(False)
    if not any(reach(program, [True] + [False] * len(leaves)).outputs):
        return jnp.array(True)
    return _all_fixed(_run(program, [None, *leaves]))


def _run(program: Any, arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip(bare(program).constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(bare(program).invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_constant(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in bare(program).eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(bare(program).outvars)


def _constant(literal: Any) -> Array:
    return jnp.asarray(literal.val, literal.aval.dtype)


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    """The results of one equation."""
    name, unknown = equation.primitive.name, [None] * len(equation.outvars)
    inputs, outputs = ([atom.aval for atom in x] for x in (equation.invars, equation.outvars))

    def bind(*arrays: Array) -> list[Array]:
        result = equation.primitive.bind(*arrays, **equation.params)
        return result if equation.primitive.multiple_results else [result]

    if (inner := callee(equation)) is not None:
        return _run(inner, operands)
    if not outputs:  # it only has an effect, such as printing
        return []
    if not any(x is None or isinstance(x, Range) for x in operands):
        return bind(*operands)
    if name == "cond":
        index = _range(operands[0], inputs[0])
        cases = zip(*(_run(b, operands[1:]) for b in equation.params["branches"]), strict=True)
        return [
            _choose(index, [_range(x, aval) for x in case]) if _ordered(aval) else None
            for case, aval in zip(cases, outputs, strict=True)
        ]
    if name in UNSAFE or not all(map(_ordered, inputs + outputs)):
        return unknown
    ranges = [_range(x, aval) for x, aval in zip(operands, inputs, strict=True)]
    lows, highs = zip(*ranges, strict=True)
    if name == "select_n":
        return [_choose(ranges[0], ranges[1:])]
    if name in MOVES or name in INDICES:
        indices = operands[INDICES.get(name, slice(0))]
        if any(x is None for x in indices):
            return unknown
        bounds = zip(bind(*lows), bind(*highs), strict=True)
        return [_where(_all_fixed(indices), Range(*pair)) for pair in bounds]
    if (bounded := _arithmetic(name, ranges, outputs[0], lambda *x: bind(*x)[0])) is not None:
        return [bounded]
    if any(x is None for x in operands):
        return unknown
    fixed = [x.low == x.high for x in ranges]
    for i, x in enumerate(operands):
        if isinstance(x, Range) and (name, i) in SIGN_READERS and _floating(x.low):
            fixed[i] &= x.low != 0  # the sign of a zero may still be random
    known = _both(fixed if name in ENTRYWISE else [x.all() for x in fixed])
    return [_where(known, Range(x, x)) for x in bind(*lows)]


def _arithmetic(name: str, ranges: list[Range], aval: Any, bind: Callable) -> Range | None:
    """Bounds on an entrywise result, or None if there is no rule for it."""
    first, last = ranges[0], ranges[-1]
    source, floats = first.low.dtype, _floating(first.low)
    unsigned = jnp.issubdtype(source, jnp.unsignedinteger)
    valid = _both([_never_nan(x) for x in ranges])
    if name == "erf_inv":
        limit = jnp.full_like(first.low, ERF_INV_LIMIT)
        return _where((first.low > -1) & (first.high < 1), Range(-limit, limit))
    if name == "or" and unsigned:  # max(a, b) ≤ a | b ≤ a + b
        fixed, top = (first.low == first.high) & (last.low == last.high), first.high + last.high
        low = jnp.where(fixed, first.low | last.low, jnp.maximum(first.low, last.low))
        return _where(fixed | (top >= first.high), Range(low, jnp.where(fixed, low, top)))
    if name == "mul" and not floats:
        fixed = (first.low == first.high) & (last.low == last.high)
        zero = ((first.low | first.high) == 0) | ((last.low | last.high) == 0)
        return _where(fixed | zero, Range(*[bind(first.low, last.low)] * 2))
    if name == "bitcast_convert_type" and unsigned and _floating(aval):
        if aval.shape != first.low.shape:
            return None
        valid &= first.high < jnp.array(jnp.inf, aval.dtype).view(source)
    elif name == "convert_element_type":
        if source != jnp.bool_ and not _floating(aval):
            valid &= first.low == first.high
    elif not (
        name in (*COMPARISONS, "max", "min")
        or (floats and name in ("add", "sub", "mul", "neg"))
        or (source == jnp.bool_ and name in ("and", "or", "not"))
        or (unsigned and name == "shift_right_logical")
    ):
        return None
    # What is left is monotone in each operand, so its extremes are at the corners.
    corners = [bind(*corner) for corner in itertools.product(*ranges)]
    return _where(valid, _hull([Range(x, x) for x in corners]))


def _choose(index: Range, cases: list[Range]) -> Range:
    """One of the cases, or any of them where the index is random."""
    result = _where(_both([_never_nan(case) for case in cases]), _hull(cases))
    for i, case in enumerate(cases):
        result = _where((index.low == i) & (index.high == i), case, result)
    return result


def _hull(cases: list[Range]) -> Range:
    lows, highs = zip(*cases, strict=True)
    return Range(functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs))


def _where(condition: Array, then: Range, otherwise: Range | None = None) -> Range:
    low, high = otherwise or _range(None, then.low)
    return Range(jnp.where(condition, then.low, low), jnp.where(condition, then.high, high))


def _range(value: Any, like: Any) -> Range:
    if isinstance(value, Range):
        return value
    if value is not None:
        return Range(jnp.asarray(value), jnp.asarray(value))
    ends: tuple[Any, Any] = (-jnp.inf, jnp.inf) if _floating(like) else (False, True)
    if jnp.issubdtype(like.dtype, jnp.integer):
        ends = jnp.iinfo(like.dtype).min, jnp.iinfo(like.dtype).max
    return Range(*(jnp.full(like.shape, like.dtype.type(end), like.dtype) for end in ends))


def _all_fixed(values: Sequence[Any]) -> Array:
    if any(x is None for x in values):
        return jnp.array(False)
    return _both([(x.low == x.high).all() for x in values if isinstance(x, Range)])


def _never_nan(x: Range) -> Array:
    if not _floating(x.low):
        return jnp.array(True)
    return (x.low == x.high) | (jnp.isfinite(x.low) & jnp.isfinite(x.high))


def _both(flags: list[Array]) -> Array:
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.array(True)


def _floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _ordered(aval: Any) -> bool:
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)
