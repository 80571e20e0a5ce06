"""One POST from start to end: admitted, read within limits, answered, and dropped if abandoned."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from mlxgpt import limits
from mlxgpt.infer.worker import Busy
from mlxgpt.server.errors import ApiError
from mlxgpt.terminal import format_bytes


@dataclass(frozen=True)
class Exchange:
    answer: Callable[[bytes, Scope, Receive, Send], Awaitable[None]]
    places: asyncio.Semaphore  # Shared by all routes.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self.places.locked():
                raise Busy("Too many requests are already waiting. Try again soon.")
            async with self.places:
                with suppress(ClientDisconnect):
                    content = await _read_body(Request(scope, receive))
                    await _unless_gone(self.answer(content, scope, receive, send), receive)
        except Exception as error:
            response = ApiError.of(error).response()
            traceback.clear_frames(error.__traceback__)  # They hold the request, in a cycle.
            await response(scope, receive, send)


async def _read_body(request: Request) -> bytes:
    _require_small(int(request.headers.get("content-length", 0)))
    content = bytearray()
    try:
        async with asyncio.timeout(limits.MAX_REQUEST_UPLOAD_SECONDS):
            async for chunk in request.stream():
                content += chunk
                _require_small(len(content))
    except TimeoutError:
        raise ApiError(408, "The request's body took too long to arrive.") from None
    return bytes(content)


def _require_small(size: int) -> None:
    if size > limits.MAX_REQUEST_BYTES:
        message = f"The request is over the limit of {format_bytes(limits.MAX_REQUEST_BYTES)}."
        raise ApiError(413, message, code="request_too_large")


async def _unless_gone(work: Awaitable[None], receive: Receive) -> None:
    """Once the body has been read, the only thing left to receive is the disconnect."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        working.cancel()
    with suppress(asyncio.CancelledError):
        await working
