"""This module builds the model that a name on the command line stands for."""

__lazy_modules__ = ["softdp._io"]  # pandas is slow to import, and --help does not need it

import inspect
from pathlib import Path
from typing import Any

import jax

import softdp.problems as problems
from softdp._build.gymnasium import from_gymnasium
from softdp._core.checks import count
from softdp._io import load_with_default
from softdp._model.mdp import MDP

DISCOUNT = 0.99  # for Gymnasium, and for tables that have none of their own
PROBLEMS = problems.__all__
NO_TIME_LIMIT = -1  # as `gymnasium.make` spells it


def stem(name: str) -> str:
    """What to call the outputs of a model."""
    return Path(name).stem


def build(name: str, discount: float | None, /, **settings: Any) -> MDP:
    """The model of a built-in problem, a file or a Gymnasium id, looked for in that order."""
    path = Path(name).expanduser()
    if name in PROBLEMS:
        return _problem(name, discount, settings)
    if path.suffix.lower() == ".map":
        return _problem("gridworld", discount, _with_map(path, settings))
    if not (path.suffix or path.is_file()):
        or_default = DISCOUNT if discount is None else discount
        limited = settings.get("max_episode_steps") not in (None, NO_TIME_LIMIT)
        return from_gymnasium(_environment(name, settings), or_default, time_limit=limited)
    if settings:
        raise ValueError(f"a file takes no arguments, got {', '.join(settings)}")
    return load_with_default(path, discount, DISCOUNT)


def picture(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `plot.grid` for a model that is a grid world."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".map":
        name, settings = "gridworld", _with_map(path, settings)
    if name == "gridworld":
        return {key: settings[key] for key in ("layout", "terminals") if key in settings}
    if not path.suffix and name.startswith("FrozenLake"):
        rows = [b"".join(row).decode() for row in _environment(name, settings).unwrapped.desc]
        return {"layout": rows, "moves": ("left", "down", "right", "up")}
    if not path.suffix and name.startswith("CliffWalking"):
        return {"layout": ["." * 12] * 3 + ["S" + "X" * 10 + "G"]}
    raise ValueError(f"{name} is neither the store of a sweep nor a grid world")


def _with_map(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if "layout" in settings:
        raise ValueError(f"{path} is the layout, so layout cannot be set as well")
    return settings | {"layout": path.read_text(encoding="utf-8-sig")}


def _problem(name: str, discount: float | None, settings: dict[str, Any]) -> MDP:
    function = getattr(problems, name)
    names = ["seed" if key == "key" else key for key in inspect.signature(function).parameters]
    if unknown := set(settings) - set(names):
        raise ValueError(f"{name} has no argument {min(unknown)!r}; it takes {', '.join(names)}")
    if discount is not None and "discount" in settings:
        raise ValueError("the discount is given twice, by --discount and by --set")
    arguments = settings | ({} if discount is None else {"discount": discount})
    try:
        if "seed" in names:
            arguments["key"] = jax.random.key(arguments.pop("seed", 0))
        return function(**arguments)
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"{name} cannot take {settings}: {error}") from error


def _environment(name: str, settings: dict[str, Any]) -> Any:
    unknown = f"{name} is not a file or a built-in problem ({', '.join(PROBLEMS)})"
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError(f"{unknown}. For Gymnasium: pip install 'softdp[gymnasium]'") from error
    try:
        return gymnasium.make(name, **_with_lake(name, settings))
    except gymnasium.error.Error as error:
        raise ValueError(f"{unknown}, and Gymnasium says: {error}") from error
    except (TypeError, KeyError, AssertionError) as error:
        raise ValueError(f"{name} cannot take {settings}: {error}") from error


def _with_lake(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Draw FrozenLake's random map from a seed, where Gymnasium would draw a new one each time.

    The picture, every point of a sweep and a repeated command then have the same lake.
    """
    if not name.startswith("FrozenLake"):
        return settings
    if settings.get("desc") is not None:
        if settings.get("map_name") is not None:
            raise ValueError("desc and map_name both choose the lake; drop one")
        return settings
    if settings.get("map_name", "default") is not None:
        return settings
    from gymnasium.envs.toy_text.frozen_lake import generate_random_map

    settings = dict(settings)
    settings["desc"] = generate_random_map(seed=count("seed", settings.pop("seed", 0), 0))
    return settings
