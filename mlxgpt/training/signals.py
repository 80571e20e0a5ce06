"""Turns Ctrl-C, SIGTERM and a closed terminal into a request that the loop can act on."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 0.3  # Launchers pass on a Ctrl-C that the terminal has delivered already.


class StopSignals:
    """A second Ctrl-C does not wait for the save."""

    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPPING:
                # Under nohup a closed terminal is meant to change nothing.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        is_second = time.monotonic() - self._received_at > _ECHO_SECONDS
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif is_second and number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
