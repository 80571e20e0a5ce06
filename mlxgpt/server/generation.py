"""Carries a request's answers from the model's thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from mlxgpt.infer.request import Request
from mlxgpt.infer.results import Completion, RequestEvent, Token
from mlxgpt.infer.worker import Worker
from mlxgpt.server.errors import ApiError

_SECONDS_BETWEEN_WRITES = 1 / 60  # Tokens that come faster than a screen shows them share a write.


@dataclass(frozen=True)
class Choice:
    """One answer to make."""

    prompt: list[int]
    options: dict[str, Any]  # For `Worker.submit`.


class Generations:
    """Leaving the `with` block cancels whatever is unfinished."""

    def __init__(self, worker: Worker, *, streaming: bool) -> None:
        self._worker, self._streaming = worker, streaming
        self._loop = asyncio.get_running_loop()
        self._requests: list[Request] = []
        self._events: deque[tuple[int, RequestEvent]] = deque()
        self._arrived = asyncio.Event()
        self._next_wake = 0.0
        self.completions: dict[int, Completion] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._requests:  # Each refers back to this object, so none may stay listed.
            self._requests.pop().cancel()

    def start(self, choices: Sequence[Choice]) -> None:
        for index, choice in enumerate(choices):
            listener = partial(self._deliver, index)
            self._requests.append(self._worker.submit(choice.prompt, listener, **choice.options))

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self._requests)

    async def take(self) -> list[tuple[int, Token | Completion]]:
        """All that has come since the last call, by choice, so that it can go out in one write."""
        while not self._events:
            await self._arrived.wait()
            self._arrived.clear()
        taken: list[tuple[int, Token | Completion]] = []
        for _ in range(len(self._events)):
            index, event = self._events.popleft()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Completion):
                if event.finish_reason == "cancelled":
                    raise ApiError(503, "The server is shutting down.")
                self.completions[index] = event
            taken.append((index, event))
        return taken

    def _deliver(self, index: int, event: RequestEvent) -> None:
        """On the model's thread, which loses time whenever it wakes the loop."""
        self._events.append((index, event))
        now = time.monotonic()
        if not isinstance(event, Token) or (self._streaming and now >= self._next_wake):
            self._next_wake = now + _SECONDS_BETWEEN_WRITES
            self._loop.call_soon_threadsafe(self._arrived.set)
