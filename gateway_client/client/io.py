"""The few ways in which the client waits, for an event loop and for blocking code.

BlockingIo's coroutines never suspend. So a coroutine built on them runs to its end in one step,
with no loop and no thread, and the blocking client is the async one's own code.
"""

import contextlib
import ssl
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import anyio
import anyio.to_thread
import httpx

T = TypeVar("T")

# A long command holds its connection, so their number has no cap.
_POOL = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=30)


class Io(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run_blocking(self, work: Callable[[], T]) -> T: ...

    def shielded(self) -> AbstractContextManager[object]: ...

    async def close(self) -> None: ...


class AsyncIo:
    def __init__(self, verify: ssl.SSLContext | bool) -> None:
        self._http = httpx.AsyncClient(verify=verify, limits=_POOL)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)

    def shielded(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    async def close(self) -> None:
        await self._http.aclose()


class BlockingIo:
    def __init__(self, verify: ssl.SSLContext | bool) -> None:
        self._http = httpx.Client(verify=verify, limits=_POOL)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return work()

    def shielded(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    async def close(self) -> None:
        self._http.close()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through BlockingIo."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    coroutine.close()
    raise RuntimeError("a call of the blocking client tried to suspend")
