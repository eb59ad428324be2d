"""Calls a user's function, plain or async, and stops it when it takes too long."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .heartbeat import beat

_SECONDS_BETWEEN_SIGNALS = 0.25


class TimedOut(BaseException):
    """No `Exception`, which the function itself might catch."""


def call_in_time(seconds: float, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """In this thread, since libraries such as math-verify work only in the main one. Elsewhere there is no limit."""
    can_signal = hasattr(signal, "SIGVTALRM") and threading.current_thread() is threading.main_thread()
    with _limit(seconds if can_signal else None):
        result = function(*args, **options)
        result = _loop().run_until_complete(result) if inspect.isawaitable(result) else result
    beat()
    return result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls: an async client belongs to the loop in which it was first used."""
    return asyncio.new_event_loop()


@contextmanager
def _limit(seconds: float | None) -> Iterator[None]:
    """A thread interrupts a function that waits. A CPU timer interrupts one that never lets a thread run.

    The usual alarm signal is left to the function, which may set its own.
    """
    if seconds is None:
        yield
        return
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if time.monotonic() >= deadline and not done.is_set():
            raise TimedOut

    def watch() -> None:
        while not done.wait(max(deadline - time.monotonic(), _SECONDS_BETWEEN_SIGNALS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    # The handler stays, since by default a signal that comes late would end the process.
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_SIGNALS, _SECONDS_BETWEEN_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if time.monotonic() >= deadline:
        raise TimedOut  # it caught the signal's exception and went on
