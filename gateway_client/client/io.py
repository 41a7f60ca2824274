"""The few ways in which the client waits, for an event loop and for blocking code.

BlockingIo's coroutines never suspend. So a coroutine built on them runs to its end in one step,
with no loop and no thread, and the blocking client is the async one's own code.
"""

import contextlib
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import anyio
import httpcore

from gateway_client.client.threads import in_own_thread

T = TypeVar("T")
Receiver = Callable[[httpcore.Response], None]
"""Reads the body of a 200 itself, which is then not kept."""


class Io(Protocol):
    @property
    def connection_class(self) -> Callable[..., Any]: ...

    async def exchange(
        self, connection: Any, request: httpcore.Request, receive: Receiver | None
    ) -> httpcore.Response:
        """The response, read whole. If this fails, the connection has been closed."""

    async def hang_up(self, connection: Any) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run_blocking(self, work: Callable[[], T]) -> T: ...

    def shielded(self) -> AbstractContextManager[object]: ...


class AsyncIo:
    connection_class = httpcore.AsyncHTTPConnection

    async def exchange(
        self,
        connection: httpcore.AsyncHTTPConnection,
        request: httpcore.Request,
        receive: Receiver | None,
    ) -> httpcore.Response:
        assert receive is None
        response = await connection.handle_async_request(request)
        await response.aread()
        with self.shielded():
            await response.aclose()
        return response

    async def hang_up(self, connection: httpcore.AsyncHTTPConnection) -> None:
        await connection.aclose()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await in_own_thread(work)

    def shielded(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)


class BlockingIo:
    connection_class = httpcore.HTTPConnection

    async def exchange(
        self,
        connection: httpcore.HTTPConnection,
        request: httpcore.Request,
        receive: Receiver | None,
    ) -> httpcore.Response:
        response = connection.handle_request(request)
        with contextlib.closing(response):
            if receive and response.status == 200:
                receive(response)
            else:
                response.read()
        return response

    async def hang_up(self, connection: httpcore.HTTPConnection) -> None:
        connection.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return work()

    def shielded(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through BlockingIo."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    coroutine.close()
    raise RuntimeError("a call of the blocking client tried to suspend")
