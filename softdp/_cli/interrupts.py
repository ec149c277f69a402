"""This module turns Ctrl-C into a `KeyboardInterrupt`, wherever it lands."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType

CALLBACK_LOG = "jax._src.callback"  # where JAX prints the traceback of a failed host callback


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turn any error that follows Ctrl-C back into the interrupt.

    A library can hide one: inside a host callback, such as a sparse factorisation, JAX logs the
    `KeyboardInterrupt` with its traceback and then raises an error of its own.
    """
    pressed = False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def worth_logging(record: logging.LogRecord) -> bool:
        nonlocal pressed
        if record.exc_info and record.exc_info[0] is KeyboardInterrupt:
            pressed = True
        return not pressed

    with contextlib.ExitStack() as undo:
        log = logging.getLogger(CALLBACK_LOG)
        log.addFilter(worth_logging)
        undo.callback(log.removeFilter, worth_logging)
        # A job in the background ignores the signal, and must go on ignoring it.
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if usual and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_signal))
        try:
            yield
        except Exception as error:
            if pressed:
                raise KeyboardInterrupt from error
            raise
