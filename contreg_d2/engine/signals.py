"""The signals that ask a run to save and stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

STOPPED = 130  # the exit status of a run that a signal stopped
_STOP = (signal.SIGINT, signal.SIGTERM)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # what schedulers send ahead of a time limit


@contextmanager
def on_stop_signal(react: Callable[[], None]) -> Iterator[None]:
    """Within the block, Ctrl-C, SIGTERM and a scheduler's warning call `react` and do nothing else.

    A warning that the program handles itself, as submitit does, is left to it.
    """
    numbers = [*_STOP, *(number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_DFL)]
    with _handled(numbers, lambda *_: react()):
        yield


def ignoring_warnings() -> AbstractContextManager[None]:
    """A context whose new processes will ignore a scheduler's warning, and leave it to this one."""
    return _handled(_WARNINGS, signal.SIG_IGN)


def leave_signals_to_the_trainer(worker: int) -> None:
    """Keep a loader's worker alive through a signal to the whole job, since the trainer must live to save."""
    os.setpgrp()
    for number in (signal.SIGINT, *_WARNINGS):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Python ends its workers by SIGTERM too, and would wait forever for one that ignored it.
        def end_at_the_trainers_word(trainer: int) -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
                pass
            os._exit(0)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=end_at_the_trainers_word, args=[os.getppid()], daemon=True).start()


@contextmanager
def _handled(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
