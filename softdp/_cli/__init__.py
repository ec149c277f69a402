"""This folder holds the `softdp` command, and `main` runs it."""

__lazy_modules__ = ["softdp._cli"]  # the commands are slow to import, and --help needs none

import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
from tqdm import tqdm

from softdp._cli import commands
from softdp._cli.arguments import parser
from softdp._cli.interrupts import interruptible
from softdp._core.status import ConvergenceError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack α, or a name
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            with interruptible():
                args = parser().parse_args(argv)
                _configure(args.precision)
                return 0 if getattr(commands, args.command)(args) else FAILED
        except ConvergenceError as error:
            _say("error", error)
            return FAILED
        except (ValueError, OSError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
            _say("error", error)
            return BAD_INPUT
        except KeyboardInterrupt:
            _say("interrupted", "the same command resumes a sweep")
            return INTERRUPTED


def _say(kind: str, message: object) -> None:
    text = " ".join([str(message) or repr(message), *getattr(message, "__notes__", ())])
    tqdm.write(f"softdp: {kind}: {' '.join(text.split())}", file=sys.stderr)


def _configure(precision: str | None) -> None:
    """Set the precision and the compilation cache, unless JAX's own variables do."""
    # PostScript pictures always hold a date. A fixed one lets `plot` be repeated.
    os.environ.setdefault("SOURCE_DATE_EPOCH", "0")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "softdp"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if precision is not None:
        jax.config.update("jax_enable_x64", precision == "float64")
    elif "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", jax.default_backend() == "cpu")
