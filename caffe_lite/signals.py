"""Deferral of SIGINT, SIGTERM and SIGHUP until completed work has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# Windows has no SIGHUP.
_STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


def catch_stop_signals() -> AbstractContextManager[list[int]]:
    """Record the first stop signal instead of delivering it, so that a command can exit cleanly.

    A second signal is delivered at once. An ignored SIGHUP, as under nohup, stays ignored.

    Returns:
        A context manager whose value is a list that receives the signal's number.
    """
    numbers = [
        number
        for number in _STOP_SIGNALS
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    ]
    return _record_first_signal(numbers)


@contextmanager
def delay_stop_signals() -> Iterator[list[int]]:
    """Record the first stop signal that has its default handler, and deliver it after the block.

    This suits library code, since handlers that the caller installed stay in effect.

    Yields:
        A list that receives the signal's number.
    """
    default_handlers = signal.SIG_DFL, signal.default_int_handler
    numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) in default_handlers]
    with _record_first_signal(numbers) as received_signals:
        yield received_signals
    if received_signals:
        signal.raise_signal(received_signals[0])


@contextmanager
def _record_first_signal(numbers: list[signal.Signals]) -> Iterator[list[int]]:
    received_signals: list[int] = []
    can_set_handlers = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in numbers if can_set_handlers}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, frame: object) -> None:
        received_signals.append(number)
        restore_handlers()

    for number in handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()
