"""The one thread that owns a model. MLX arrays belong to the thread that made them."""

import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from mlxgpt.errors import MlxgptError
from mlxgpt.futures import fulfil
from mlxgpt.infer.results import RequestEvent, Token

if TYPE_CHECKING:
    from mlxgpt.infer.engine import Engine
    from mlxgpt.infer.model import Model
    from mlxgpt.infer.prompts import Prompt
    from mlxgpt.infer.request import Request

Result = TypeVar("Result")

MOST_REQUESTS = 1024


class Busy(MlxgptError):
    """Too many requests are already waiting."""


class Worker:
    """Every method may be called from any thread. Only plain values come back.

    `Worker(lambda: load(source))` returns once the model is open, or raises what `load` raised.
    """

    def __init__(
        self, open_model: Callable[[], "Model"], most_requests: int = MOST_REQUESTS
    ) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._most_requests = most_requests
        self._requests: set[Request] = set()
        self._lock = threading.Lock()
        self._closed = False
        opened: Future[Model] = Future()
        self._thread = threading.Thread(target=self._run, args=(open_model, opened), daemon=True)
        self._thread.start()
        self._model = opened.result()
        self.name, self.is_chat = self._model.name, self._model.is_chat
        self.tokenizer, self.architecture = self._model.tokenizer, self._model.architecture
        atexit.register(self.close)  # A thread that is still inside MLX would crash the exit.

    def call(self, function: Callable[["Model"], Result]) -> "Future[Result]":
        """Run `function(model)` between two steps. It must not return MLX arrays."""
        future: Future[Result] = Future()
        with self._lock:
            self._put(partial(fulfil, future, partial(function, self._model)))
        return future

    def submit(
        self, prompt: "Prompt", on_event: Callable[[RequestEvent], None], **options: Any
    ) -> "Request":
        """Start generating, with `Model.request`'s options, and return at once.

        `on_event` runs on the worker's thread, and must be quick.
        """

        def report(event: RequestEvent) -> None:
            if not isinstance(event, Token):
                with self._lock:
                    self._requests.discard(request)
            try:
                on_event(event)
            except Exception:  # A listener that has gone must not fail the rest of its batch.
                request.cancel()

        request = self._model.request(prompt, report, **options)
        with self._lock:
            if len(self._requests) >= self._most_requests:
                raise Busy(f"{self._most_requests} requests are already waiting. Try again soon.")
            self._put(partial(self._start, request))
            self._requests.add(request)
        return request

    def close(self) -> None:
        """Cancel what is running, and wait for the thread to end."""
        with self._lock:
            for request in self._requests:
                request.cancel()
            self._closed = True
            self._jobs.put(None)
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, job: Callable[[], None]) -> None:
        if self._closed:
            raise MlxgptError("The model has been closed.")
        self._jobs.put(job)

    def _start(self, request: "Request") -> None:
        try:
            self._model.engine.submit(request)
        except Exception as error:
            request.on_event(error)

    def _run(self, open_model: Callable[[], "Model"], opened: "Future[Model]") -> None:
        import mlx.core as mx

        fulfil(opened, open_model)
        if not opened.exception():
            self._serve(opened.result().engine)
        mx.synchronize()
        mx.clear_streams()  # MLX leaves this to each thread that has used it.

    def _serve(self, engine: "Engine") -> None:
        closing = False
        while engine.busy or not closing:
            with suppress(queue.Empty):
                while not closing:
                    job = self._jobs.get(block=not engine.busy)
                    closing = job is None
                    if job:
                        job()
            engine.step()
