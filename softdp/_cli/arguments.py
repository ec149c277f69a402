"""This module declares the commands' options, and parses their values."""

import argparse
import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from softdp._cli.models import DISCOUNT, PROBLEMS
from softdp._core.version import __version__
from softdp._regularisers.shannon import Shannon
from softdp._regularisers.tsallis import Tsallis

REGULARISERS = {"shannon": Shannon(), "tsallis": Tsallis()}
MOST_POINTS = 10**7  # in one range
MODEL = (
    f"a Gymnasium id (Taxi-v4), a built-in problem ({', '.join(PROBLEMS)}), an .npz file, a .map "
    "of a grid world, or a .csv table with the columns state, action, next_state, probability and "
    "reward, and optionally done, discount and initial"
)
EXAMPLES = """examples:
  softdp solve FrozenLake-v1 --set map_name=8x8 --alpha 0.01 --out values.csv
  softdp sweep Taxi-v4 --alpha 0.001:10:4096
  softdp sweep forest --discount 0.9,0.99 --vary fire=0:0.3:4 --out fires.zarr
  softdp plot fires.zarr --out fires.svg
  softdp plot gridworld --alpha 0,0.3,0.7

exit status: 0 success, 1 a solve failed, 2 bad input or a file error, 130 interrupted"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


class Once(argparse.Action):
    """Store an option's value, and refuse a second one, which would silently replace it."""

    def __call__(self, parser: Any, args: Any, value: Any, option: str | None = None) -> None:
        given = vars(args).setdefault("given", set())
        if self.dest in given and not np.array_equal(getattr(args, self.dest), value):
            raise argparse.ArgumentError(self, "given twice, with different values")
        given.add(self.dest)
        setattr(args, self.dest, value)


class Named(argparse.Action):
    """Collect `NAME=VALUE` options in a dictionary, and refuse a second value for a name."""

    def __call__(self, parser: Any, args: Any, pair: Any, option: str | None = None) -> None:
        (name, value), known = pair, getattr(args, self.dest)
        if repr(known.get(name, value)) != repr(value):
            raise argparse.ArgumentError(self, f"{name} is given twice, with different values")
        setattr(args, self.dest, known | {name: value})


def parser() -> Parser:
    style: dict[str, Any] = {
        "epilog": EXAMPLES,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    top = Parser(
        "softdp", description="Solve Markov decision processes, with a bound on the error.", **style
    )
    top.add_argument("--version", action="version", version=f"softdp {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, model: str = MODEL) -> Any:
        options = commands.add_parser(name, help=summary, description=summary, **style)
        options.register("action", None, Once)
        options.add_argument("model", help=model)
        return options.add_argument

    def shared(add: Any) -> None:
        add(
            "--regulariser",
            choices=REGULARISERS,
            help="the bonus that α multiplies (default: shannon)",
        )
        pair = {"action": Named, "default": {}, "type": _setting, "metavar": "NAME=VALUE"}
        add("--set", **pair, help="an argument of the problem or environment; may be repeated")
        add("--tol", type=float, help="the error bound to reach (default: relative to each value)")
        add("--max-iter", type=int, metavar="N", help="the most Bellman backups for one problem")
        bits = "the floating-point type (default: float64 on a CPU, float32 elsewhere)"
        add("--precision", choices=["float32", "float64"], help=bits)
        add("--json", action="store_true", help="print one JSON object instead of the summary")
        add("--overwrite", action="store_true", help="replace a table or picture that exists")
        shown = "show progress (default: on a terminal, once the work has taken a second)"
        add("--progress", action=argparse.BooleanOptionalAction, help=shown)

    own = f"default: the model's own, or {DISCOUNT}"
    add = command("solve", "Solve one model at one temperature.")
    add("--alpha", type=float, default=0.0, help="the temperature (default: 0, the hard maximum)")
    add("--discount", type=float, help=f"the discount γ ({own})")
    attitude = "the attitude to risk θ: averse above 0, and seeking below (default: 0)"
    add("--risk", type=float, default=0.0, help=attitude)
    add("-o", "--out", type=Path, metavar="CSV", help="write each state's value, action and policy")
    shared(add)

    add = command("sweep", "Solve a grid of temperatures into a store that resumes, and plot it.")
    spec = "A,B,... or LOW:HIGH:COUNT"
    logs = f"{spec}, evenly spaced in log α"
    temperatures = f"the temperatures: {logs} (default: %(default)s)"
    add("--alpha", type=_alphas, default="0.001:10:4096", help=temperatures)
    add("--discount", type=_discounts, help=f"the discounts: {spec} ({own})")
    attitudes = f"the attitudes to risk θ: {spec}; write --risk=-1,1 if the first is below 0"
    add("--risk", type=_discounts, help=attitudes)
    varied = f"an argument of the problem or environment, over {spec}; may be repeated"
    add("--vary", action=Named, default={}, type=_axis, metavar="NAME=VALUES", help=varied)
    kept = "also store the action values or the policy: q, policy or q,policy"
    add("--fields", action="extend", type=lambda text: text.split(","), default=[], help=kept)
    skipped = "do not split the start value into return and entropy"
    add("--no-returns", action="store_true", help=skipped)
    folder = "the folder of the store (default: MODEL.zarr)"
    add("-o", "--out", "--store", type=Path, metavar="ZARR", help=folder)
    add("--csv", type=Path, help="also write a table with one row for each point of the grid")
    add("--no-plot", action="store_true", help="do not draw a .png beside the store")
    add("--chunk", type=int, metavar="N", help="the most points to solve between two writes")
    shared(add)

    summary = "Draw the curves of a stored sweep, or the values and policy of a grid world."
    add = command(
        "plot", summary, "a sweep's store, or gridworld, a .map file, FrozenLake or CliffWalking"
    )
    add("-o", "--out", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: MODEL.png)")
    add("--state", action="append", default=[], help="a store's state to draw; may be repeated")
    add("--alpha", type=_alphas, help=f"a grid world's temperatures: {logs}")
    add("--discount", type=float, help=f"a grid world's discount ({own})")
    shared(add)
    return top


def _literal(text: str) -> Any:
    """A Python value if the text spells one, otherwise the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name.replace("-", "_"), value


def _setting(text: str) -> tuple[str, Any]:
    name, value = _pair(text)
    return name, _literal(value)


def _axis(text: str) -> tuple[str, list | np.ndarray]:
    name, values = _pair(text)
    if ":" not in values:
        return name, [_literal(value.strip()) for value in values.split(",")]
    points = _numbers(values, np.linspace)
    return name, points.astype(int) if "." not in values and not (points % 1).any() else points


def _alphas(text: str) -> np.ndarray:
    return _numbers(text, np.geomspace)


def _discounts(text: str) -> np.ndarray:
    return _numbers(text, np.linspace).squeeze()


def _numbers(text: str, spacing: Callable[..., np.ndarray]) -> np.ndarray:
    try:
        if ":" not in text:
            return np.array([float(x) for x in text.split(",")])
        first, last, count = text.split(":")
        ends, size = np.array([float(first), float(last)]), int(count)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected A,B,... or LOW:HIGH:COUNT, got {text!r}"
        ) from None
    if not 1 <= size <= MOST_POINTS:
        raise argparse.ArgumentTypeError(f"COUNT must be from 1 to {MOST_POINTS:,}, got {size}")
    if not np.isfinite(ends).all() or (spacing is np.geomspace and ends.min() <= 0):
        raise argparse.ArgumentTypeError(f"the ends must be finite, and above 0 for α: {text!r}")
    if size == 1 and ends[0] != ends[1]:
        raise argparse.ArgumentTypeError(f"COUNT must be at least 2 to hold both ends: {text!r}")
    return spacing(*ends, size)
