"""Forwards the signals of this process to a worker, as one byte each."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from toolrun_worker.protocol.commands import FORWARDED_SIGNALS


@contextmanager
def forward_signals(socket_fd: int) -> Iterator[set[int]]:
    """Forward signals in this block, and yield the set of those received. Afterwards they have their default actions.

    A signal that this process inherited as ignored, as under `nohup`, stays ignored.
    """
    received_signals: set[int] = set()

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.add(signal_number)
        if signal_number == signal.SIGTSTP:
            _stop_until_continued()

    # The C handler writes the number, without waiting for the main thread.
    previous_fd = signal.set_wakeup_fd(socket_fd, warn_on_full_buffer=False)
    signal_numbers = [
        signal_number for signal_number in FORWARDED_SIGNALS if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, handle_signal)
        yield received_signals
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        signal.set_wakeup_fd(previous_fd)


def _stop_until_continued() -> None:
    """Take the default action of SIGTSTP, so that the shell sees a stopped job. Then forward one SIGCONT.

    In an orphaned process group, the kernel discards SIGTSTP, and no SIGCONT would arrive.
    """
    handlers = {
        signal_number: signal.signal(signal_number, signal.SIG_DFL)
        for signal_number in (signal.SIGCONT, signal.SIGTSTP)
    }
    signal.raise_signal(signal.SIGTSTP)
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)
    signal.raise_signal(signal.SIGCONT)
