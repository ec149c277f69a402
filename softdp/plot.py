"""These functions draw a sweep. Each returns a matplotlib `Figure`; call its `savefig`."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from softdp.problems import MOVES, ROOMS, grid_cells

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["curves", "grid"]

LEGEND = 10  # the most curves that a legend names
MOST_PANELS = 24
MOST_MARKERS = 20  # more points than this would run together on a curve
LOG_AXIS_RANGE = 20  # uneven temperatures that span a larger factor get a logarithmic axis
LEAST_ARROW = 0.02  # the arrow of a less likely action would be only a speck
LONGEST_ARROW = 0.47  # in cells, so that it stays inside its own
LIGHT_CELL = 0.55  # above this place in the colour map, black shows better than white


def require_matplotlib() -> ModuleType:
    """Import matplotlib on first use, so that `from softdp import *` works without it."""
    try:
        import matplotlib
        import matplotlib.figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install 'softdp[plot]'") from error
    return matplotlib


def curves(result: xr.Dataset, *, states: Sequence[Any] = (), title: str | None = None) -> "Figure":
    """Draw the value and the mean entropy against α.

    Each point of the sweep's other axes gets its own curve. A sweep with `fields=["returns"]` gets
    two more panels, for the return and the discounted entropy that make up the start value.

    Args:
        result: The result of `softdp.sweep`. Lanes that failed, and values of −inf, leave gaps.
        states: The labels of states whose values to draw in place of the start value. With a
            horizon, the values are those of the first step.
        title: A title above the panels.

    Returns:
        A matplotlib `Figure` with two or four panels.

    Raises:
        ValueError: If the sweep has no such state.
        ImportError: If matplotlib is not installed.

    Example:
        >>> import softdp
        >>> result = softdp.sweep(softdp.problems.forest, alpha=[0, 1, 10], fire=[0.1, 0.3])
        >>> figure = softdp.plot.curves(result, title="The forest")
        >>> [panel.get_ylabel() for panel in figure.axes]
        ['start value', 'mean policy entropy (nats)']
        >>> figure.savefig("forest.png")
    """
    result = _with_alpha_axis(result).sortby("alpha")
    if unknown := [state for state in states if state not in result.indexes["state"]]:
        raise ValueError(f"there is no state {unknown[0]!r}")
    value = result["start_value"]
    if len(states):
        value = result["value"].sel(state=list(states)).isel(time=0, missing_dims="ignore")
    unit = f"({result.attrs.get('regulariser', 'nats')})"  # only Shannon's entropy is in nats
    shown = [
        (value, "value" if len(states) else "start value"),
        (result["mean_entropy"], f"mean policy entropy {unit}"),
    ]
    if "start_return" in result:
        shown[:0] = [
            (result["start_return"], "return from the start"),
            (result["start_entropy"], f"discounted entropy {unit}"),
        ]
    rows = len(shown) // 2
    figure = require_matplotlib().figure.Figure(figsize=(9, 3.4 * rows), layout="constrained")
    panels = figure.subplots(rows, 2, sharex=True, gridspec_kw={"wspace": 0.06})
    for panel, (data, label) in zip(panels.ravel(), shown, strict=True):
        _draw_curves(panel, data, label)
        panel.tick_params(labelbottom=True)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _draw_curves(panel: Any, data: xr.DataArray, label: str) -> None:
    data = data.transpose(..., "alpha").compute()
    alpha, points = data["alpha"].values, list(np.ndindex(data.shape[:-1]))
    colours = require_matplotlib().colormaps["viridis"](np.linspace(0.2, 0.85, len(points)))
    marker = "o" if len(alpha) <= MOST_MARKERS else None
    lines = [
        panel.plot(alpha, data.values[point], color=colour, linewidth=2, marker=marker)[0]
        for point, colour in zip(points, colours, strict=True)
    ]
    if data.ndim > 1:
        named = np.unique(np.linspace(0, len(points) - 1, LEGEND).round().astype(int))
        names = [
            ", ".join(f"{dim} = {_text(data[points[i]][dim].item())}" for dim in data.dims[:-1])
            for i in named
        ]
        # The names are set afterwards, since matplotlib may drop a label that starts with "_".
        blanks = [" "] * len(named)
        legend = panel.legend([lines[i] for i in named], blanks, frameon=False, fontsize="small")
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, parse_math=False)
    positive = alpha[alpha > 0]
    if len(positive) > 1 and positive[-1] > LOG_AXIS_RANGE * positive[0] and not _even(alpha):
        if alpha[0] > 0:
            panel.set_xscale("log")
        else:
            panel.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive[0])))
            panel.set_xlim(0, alpha[-1] * 1.5)
    panel.set(xlabel="temperature α", ylabel=label)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def grid(
    result: xr.Dataset,
    layout: str | Sequence[str] = ROOMS,
    *,
    alphas: Sequence[float] | None = None,
    moves: Sequence[str] | None = None,
    terminals: str = "GHX",
    title: str | None = None,
) -> "Figure":
    """Draw a grid world's values in colour and its policy in arrows, at several temperatures.

    An arrow's length grows with the action's probability, and each panel has its own colour scale.
    With a horizon, the first step is drawn.

    Args:
        result: The result of `softdp.sweep` with `fields=["policy"]`, and no axis but `alpha`.
            The state of a cell is row · width + column.
        layout: The map, as for `softdp.problems.gridworld`.
        alphas: Up to 24 temperatures, for each of which the nearest in the sweep is drawn. By
            default, up to four are spread over the sweep.
        moves: "up", "right", "down" or "left" for each action. By default they are the names of
            the actions, or that order if the actions have no names. A FrozenLake map needs
            `["left", "down", "right", "up"]`, and is refused without `moves`.
        terminals: The letters of the cells in which an episode ends.
        title: A title above the panels.

    Returns:
        A matplotlib `Figure` with one panel for each temperature.

    Raises:
        ValueError: If the result has no policy or has further axes, or if the map or the moves do
            not fit the model.
        ImportError: If matplotlib is not installed.

    Example:
        >>> import softdp
        >>> layout = ["S..#", "...G"]
        >>> world = softdp.problems.gridworld(layout)
        >>> result = softdp.sweep(world, alpha=[0, 0.3, 1], fields=["policy"])
        >>> figure = softdp.plot.grid(result, layout, alphas=[0, 1])
        >>> figure.axes[0].get_title()
        'α = 0'
    """
    if "policy" not in result:
        raise ValueError("the arrows need the policy: sweep with fields=['policy']")
    result = _with_alpha_axis(result).isel(time=0, missing_dims="ignore")
    if others := [dim for dim in result["status"].dims if dim != "alpha"]:
        raise ValueError(f"select one {others[0]} first, with result.sel({others[0]}=...)")
    cells = grid_cells(layout)
    if cells.size != result.sizes["state"]:
        raise ValueError(
            f"the map has {cells.size} cells, the model {result.sizes['state']} states"
        )
    if moves is None:
        names = result["action"].values
        if names.dtype.kind == "i" and (cells == "F").any():
            raise ValueError(
                "the actions have no names, and the map looks like FrozenLake's, whose actions are "
                "in another order: pass moves, which there is ['left', 'down', 'right', 'up']"
            )
        moves = list(MOVES) if names.dtype.kind == "i" else names.tolist()
    if len(moves) != result.sizes["action"] or not set(moves) <= set(MOVES):
        raise ValueError(f"moves must give one of {', '.join(MOVES)} for each action")
    swept = result["alpha"].values
    if alphas is None:
        chosen = np.argsort(swept)[np.unique(np.linspace(0, len(swept) - 1, 4).round().astype(int))]
    else:
        chosen = np.abs(np.subtract.outer(swept, alphas)).argmin(0)
    if not 1 <= len(chosen) <= MOST_PANELS:
        raise ValueError(f"a picture holds 1 to {MOST_PANELS} temperatures, got {len(chosen)}")

    aspect = np.clip(cells.shape[0] / cells.shape[1], 0.3, 2)
    columns = min(len(chosen), 4 if aspect > 0.5 else 2)
    rows, width = -(-len(chosen) // columns), 3.0 if aspect > 0.5 else 5.0
    size = (columns * width, rows * (width * aspect + 1) + 0.3 * bool(title))
    figure = require_matplotlib().figure.Figure(figsize=size, layout="compressed")
    steps = np.array([MOVES[move] for move in moves])
    for place, index in enumerate(chosen, 1):
        panel = figure.add_subplot(rows, columns, place)
        _draw_grid(panel, result.isel(alpha=index), cells, steps, terminals)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _draw_grid(
    panel: Any, lane: xr.Dataset, cells: np.ndarray, steps: np.ndarray, terminals: str
) -> None:
    live = ~np.isin(cells, ["#", *terminals])
    value = np.where(live, lane["value"].values.reshape(cells.shape), np.nan)
    panel.imshow(cells == "#", cmap="Greys", vmin=-0.1, vmax=1.25)
    image = panel.imshow(value, cmap="viridis")
    if np.isfinite(value).any():
        bar = panel.figure.colorbar(image, location="bottom", pad=0.03, shrink=0.9, label="value")
        bar.ax.locator_params(nbins=4)
        policy = lane["policy"].values.reshape(*cells.shape, -1)
        row, column, action = np.nonzero(np.isfinite(value)[..., None] & (policy > LEAST_ARROW))
        down, right = LONGEST_ARROW * np.sqrt(policy[row, column, action]) * steps[action].T
        ink = np.where(image.norm(value[row, column]) > LIGHT_CELL, "black", "white")
        panel.quiver(
            column, row, right, down, color=ink, angles="xy", scale_units="xy", scale=1,
            units="x", width=0.055, headwidth=3.6, headlength=3, headaxislength=2.8,
        )  # fmt: skip
    marks = np.where(value == -np.inf, "−∞", cells)
    for y, x in np.argwhere((~live & (cells != "#")) | (value == -np.inf)):
        size = min(14, 130 / cells.shape[1])
        panel.text(x, y, marks[y, x], ha="center", va="center", size=size, parse_math=False)
    failed = "" if lane["status"] == 0 else " (failed)"
    panel.set(title=f"α = {lane['alpha'].item():.3g}{failed}", xticks=[], yticks=[])


def _with_alpha_axis(result: xr.Dataset) -> xr.Dataset:
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"expected the result of softdp.sweep, got {type(result).__name__}")
    return result if "alpha" in result.dims else result.expand_dims("alpha")


def _even(values: np.ndarray) -> bool:
    return bool(np.allclose(np.diff(values), values[1] - values[0], rtol=1e-3, atol=0))


def _text(label: Any) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)
