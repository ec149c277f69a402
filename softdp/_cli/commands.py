"""Each function here carries out one command, and returns whether everything was solved."""

import functools
import inspect
import io
import itertools
import json
import math
import os
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import softdp._sweep as sweeps
import softdp.plot as draw
from softdp._cli import models
from softdp._cli.arguments import REGULARISERS
from softdp._cli.progress import solve_with_progress
from softdp._core.status import Status
from softdp._io.cells import write_table
from softdp._io.output import require_free, write_file
from softdp._model.mdp import MDP, arrays_of
from softdp._regularisers.base import Regulariser
from softdp._sweep import failures, store
from softdp._sweep.grid import RETURNS

DPI = 130  # sharp on a screen, and still a small file
SHOWN = 9  # rows of a summary
GRID_ALPHAS = (0.0, 0.1, 0.3, 1.0)
LANE_COLUMNS = ["start_value", *RETURNS, "mean_entropy", "error_bound", "iterations", "status"]
UNNAMED = ("", "..")  # the `name` of the paths "." and "..", which is not their folder's
SOLVING_OPTIONS = ("alpha", "discount", "tol", "max_iter", "precision", "regulariser")
# Without a date and random ids, the same picture has the same bytes, so a command can be repeated.
UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
FIXED_IDS = {"svg.hashsalt": "softdp"}


def solve(args: Namespace) -> bool:
    start = time.perf_counter()
    if args.out:
        _require_table(args.out)
        require_free(args.out, args.overwrite)
    mdp = _model(args, args.discount)
    if mdp.batch_shape:
        raise ValueError(f"{args.model} holds a batch of models; use softdp sweep")
    solution = solve_with_progress(
        mdp,
        args.alpha,
        args.tol,
        args.max_iter,
        args.progress,
        regulariser=_regulariser(args),
        risk=args.risk,
    )
    value, policy = np.asarray(solution.value), np.asarray(solution.policy)
    states = np.array(mdp.state_names or np.arange(mdp.num_states))
    actions = np.array(mdp.action_names or np.arange(mdp.num_actions))
    action = actions.astype(object)[np.asarray(solution.action)]
    action[..., np.asarray(mdp.terminal)] = None
    facts = _facts(args.model, mdp) | {
        "alpha": args.alpha,
        "start_value": float(solution.start_value),
        "error_bound": float(solution.error_bound),
        "iterations": int(solution.iterations),
        "status": Status(int(solution.status)).name,
        "seconds": time.perf_counter() - start,
        "out": args.out and str(args.out),
    }
    table = pd.DataFrame({"state": np.resize(states, value.size), "value": value.ravel()})
    table["action"] = np.where(pd.isna(action), "", action).ravel()
    if mdp.horizon is not None:
        table.insert(0, "time", table.index // mdp.num_states)
    if args.out:
        chances = pd.DataFrame(policy.reshape(len(table), -1), columns=[f"p({a})" for a in actions])
        _write(args.out, write_table, table.join(chances), args.overwrite)
    if args.json:
        _print_json(facts | {"state": states, "value": value, "action": action})
        return True
    print(f"{_headline(facts)}, α = {args.alpha:g}\n\n{_excerpt(table)}\n")
    print(
        f"start value {facts['start_value']:.10g}, error bound {facts['error_bound']:.2g}, "
        f"{facts['iterations']:,} backups, {facts['seconds']:.1f} s"
    )
    _print_paths(table=args.out)
    return True


def sweep(args: Namespace) -> bool:
    start = time.perf_counter()
    out = args.out or Path(f"{models.stem(args.model)}.zarr")
    if args.csv:
        _require_table(args.csv)
        require_free(args.csv, overwrite=True)  # a repeated run may find its own table there
    axes = args.vary
    if taken := set(axes) & {*inspect.signature(sweeps.sweep).parameters, *args.set}:
        raise ValueError(f"--vary cannot take {min(taken)}, which another option sets")
    discounts = args.discount if np.ndim(args.discount) else None
    discount = args.discount if discounts is None else discounts[0]
    model = functools.partial(_model, args, discount)
    first = model(**{name: np.array(values, object)[0] for name, values in axes.items()})
    result = _swept(
        model if axes else first, args, alpha=args.alpha, discount=discounts,
        fields=_fields(args, out), store=out, chunk=args.chunk, risk=args.risk, **axes,
    )  # fmt: skip
    seconds = time.perf_counter() - start
    table = _lanes(result)
    if args.csv:
        _write(args.csv, write_table, table, args.overwrite)
    picture: Path | None = None
    if not args.no_plot:
        try:
            picture = _draw_beside(out, _curves(result, out), args.overwrite)
        except (ImportError, PermissionError) as error:
            warnings.warn(f"no plot was written: {error}", stacklevel=1)

    converged = table["status"] == Status.CONVERGED.name
    facts = _facts(args.model, first) | {
        **({} if discounts is None else {"discount": discounts}),
        "lanes": len(table),
        "converged": int(converged.sum()),
        "error_bound": table["error_bound"][converged].max(),
        "seconds": seconds,
        "store": str(out),
        "plot": picture and str(picture),
        "csv": args.csv and str(args.csv),
    }
    if args.json:
        _print_json(facts | {"results": {name: x.to_numpy() for name, x in table.items()}})
    else:
        print(f"{_headline(facts)}\n\n{_excerpt(table)}\n")
        print(
            f"{facts['converged']:,} of {len(table):,} lanes converged in {seconds:.1f} s"
            + f"; largest error bound {facts['error_bound']:.2g}" * bool(converged.any())
        )
        _print_paths(store=out, plot=picture, table=args.csv)
    return bool(converged.all())


def plot(args: Namespace) -> bool:
    source = Path(args.model).expanduser()
    unnamed = source.name in UNNAMED
    out = args.out or (_beside(source) if unnamed else Path(f"{models.stem(args.model)}.png"))
    require_free(out, overwrite=True)
    draw.require_matplotlib()
    if source.is_dir() and args.model not in models.PROBLEMS:
        given = [name for name in SOLVING_OPTIONS if getattr(args, name) is not None]
        given += [name for name in ("set", "progress") if getattr(args, name)]
        if given:
            option = given[0].replace("_", "-")
            raise ValueError(f"--{option} is for a grid world, not a store, which is only drawn")
        result = store.read(source)
        if failed := failures(result):
            warnings.warn(failed, stacklevel=1)
        labels = {str(label): label for label in result.indexes["state"]} if args.state else {}
        figure = _curves(result, source, [labels.get(name, name) for name in args.state])
    else:
        if args.state:
            raise ValueError("--state is for the store of a sweep")
        options = models.picture(args.model, args.set)
        alphas = GRID_ALPHAS if args.alpha is None else args.alpha
        if len(alphas) > draw.MOST_PANELS:
            raise ValueError(f"a picture holds at most {draw.MOST_PANELS} temperatures")
        result = _swept(_model(args, args.discount), args, alpha=alphas, fields=["policy"])
        figure = draw.grid(result, alphas=alphas, **options)
    _write(out, Path.write_bytes, _rendered(figure, out), args.overwrite)
    if args.json:
        _print_json({"plot": str(out)})
    else:
        _print_paths(plot=out)
    return not result["status"].any()


def _model(args: Namespace, discount: float | None, /, **varied: Any) -> MDP:
    mdp = models.build(args.model, discount, **args.set, **varied)
    if args.precision == "float64" and mdp.dtype != np.float64:
        raise ValueError(
            f"--precision is float64, but {args.model} holds a {mdp.dtype} model, which keeps its "
            "precision. Drop the option, or save the model's arrays as float64."
        )
    return mdp


def _regulariser(args: Namespace) -> Regulariser:
    return REGULARISERS[args.regulariser or "shannon"]


def _fields(args: Namespace, out: Path) -> list[str]:
    """Returns are added by default, except under risk or to a store that was begun without them."""
    if args.no_returns and "returns" in args.fields:
        raise ValueError("--no-returns contradicts --fields returns")
    return (
        args.fields
        if args.no_returns or args.risk is not None or store.lacks(out, "returns")
        else [*args.fields, "returns"]
    )


def _curves(result: xr.Dataset, folder: Path, states: Sequence[Any] = ()) -> Any:
    """A store without returns gets no title, so that its picture matches one that it may have."""
    title = f"{_beside(folder).stem}: what the soft-optimal policy collects at each temperature"
    return draw.curves(result, states=states, title=title if "start_return" in result else None)


def _beside(folder: Path) -> Path:
    """Where the picture of a store goes. A path such as "." stands for the folder's own name."""
    if folder.name in UNNAMED:
        folder = Path(os.path.abspath(folder))
    return folder.parent / (folder.name.removesuffix(".zarr") + ".png")


def _draw_beside(folder: Path, figure: Any, overwrite: bool) -> Path:
    """Save a store's picture, under a numbered name if its own is taken by another file."""
    own = path = _beside(folder)
    picture = _rendered(figure, own)
    for number in itertools.count(2):
        try:
            _write(path, Path.write_bytes, picture, overwrite)
            break
        except FileExistsError:
            path = own.with_stem(f"{own.stem}-{number}")
    if path != own:
        warnings.warn(f"{own} is another picture, so this sweep's is {path}", stacklevel=1)
    return path


def _swept(model: MDP | Callable[..., MDP], args: Namespace, **grid: Any) -> xr.Dataset:
    return sweeps.sweep(
        model,
        tol=args.tol,
        max_iter=args.max_iter,
        progress=args.progress,
        regulariser=_regulariser(args),
        **grid,
    )


def _lanes(result: xr.Dataset) -> pd.DataFrame:
    """One row for each lane."""
    columns = [name for name in LANE_COLUMNS if name in result]
    table = result[columns].to_dataframe(result["status"].dims).reset_index()
    return table.assign(status=table["status"].map({int(s): s.name for s in Status}))


def _facts(name: str, mdp: MDP) -> dict[str, Any]:
    return {
        "model": name,
        "states": mdp.num_states,
        "actions": mdp.num_actions,
        "discount": 1 - np.asarray(arrays_of(mdp).one_minus_discount, np.float64),
        "precision": mdp.dtype.name,
    }


def _headline(facts: dict[str, Any]) -> str:
    discounts = np.unique(facts["discount"])
    span = " to ".join(f"{x:.7g}" for x in np.unique(discounts[[0, -1]]))
    sizes = f"{facts['states']:,} states, {facts['actions']:,} actions"
    return f"{facts['model']}: {sizes}, discount {span}, {facts['precision']}"


def _excerpt(table: pd.DataFrame) -> str:
    """A short table whole, or evenly spaced rows of a long one."""
    count = len(table) if len(table) <= 3 * SHOWN else SHOWN
    rows = table.iloc[np.linspace(0, len(table) - 1, count).round().astype(int)]
    formats = {"alpha": "{:.4g}", "mean_entropy": "{:.4f}", "error_bound": "{:.1e}"}
    formats |= dict.fromkeys(RETURNS, "{:.6g}")
    text = rows.to_string(
        index=False,
        float_format="{:.8g}".format,
        formatters={name: form.format for name, form in formats.items()},
    )
    return text + f"\n({count} of {len(table):,} rows)" * (count < len(table))


def _print_paths(**paths: Path | None) -> None:
    for kind, path in paths.items():
        if path:
            print(f"{kind}: {path}")


def _print_json(facts: dict[str, Any]) -> None:
    def plain(x: Any) -> Any:
        """Strict JSON has no NaN or infinity, so they become null."""
        x = x.tolist() if isinstance(x, np.ndarray | np.generic) else x
        if isinstance(x, dict):
            return {key: plain(item) for key, item in x.items()}
        if isinstance(x, list):
            return [plain(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    print(json.dumps(plain(facts)))


def _require_table(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise ValueError(f"{path}: the name of a table must end in .csv or .tsv")


def _rendered(figure: Any, path: Path) -> bytes:
    """The picture, in the format that the suffix names."""
    kind, content = path.suffix[1:].lower() or "png", io.BytesIO()
    options = {"metadata": UNDATED[kind]} if kind in UNDATED else {}
    with draw.require_matplotlib().rc_context(FIXED_IDS):
        figure.savefig(content, dpi=DPI, format=kind, **options)
    return content.getvalue()


def _write(path: Path, writer: Any, content: Any, overwrite: bool) -> None:
    """Write a file. One that is already there with the same bytes is no obstacle."""
    write_file(path, lambda draft: writer(draft, content), overwrite, keep_equal=True)
