"""Keeping signals out of a step that must not stop halfway."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run Python's signal handlers, such as that of Ctrl-C, when the block has ended. Blocks may nest.

    Handlers run only in the main thread, so any other thread has nothing to defer.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    pending: dict[int, FrameType | None] = {}
    is_deferring = True

    def receive(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending[number] = frame
        else:  # a handler that was put back has raised, before this one could be
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, receive)
        yield
    finally:
        is_deferring = False
        with contextlib.ExitStack() as each:  # runs them all, last to first, even if one raises
            for arrived, frame in reversed(pending.items()):
                each.callback(handlers[arrived], arrived, frame)
            for handled, original in handlers.items():
                if signal.getsignal(handled) is receive:
                    each.callback(signal.signal, handled, original)
