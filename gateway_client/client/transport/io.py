"""The few ways in which the client waits, for an event loop and for blocking code.

BlockingIo's coroutines never suspend. So a coroutine built on them runs to its end in one step,
with no loop and no thread, and the blocking client is the async one's own code.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import anyio
import httpcore

from gateway_client.client.threads import in_own_thread

T = TypeVar("T")


class Io(Protocol):
    @property
    def network(self) -> Any:
        """One of httpcore's network backends."""

    def result(self, called: Any) -> Awaitable[Any]:
        """What a method of that, or of one of its streams, comes to."""

    async def hang_up(self, stream: Any) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run_blocking(self, work: Callable[[], T]) -> T: ...

    def shielded(self) -> AbstractContextManager[object]: ...


class AsyncIo:
    network = httpcore.AnyIOBackend()

    def result(self, called: Awaitable[T]) -> Awaitable[T]:
        return called

    async def hang_up(self, stream: httpcore.AsyncNetworkStream) -> None:
        await stream.aclose()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await in_own_thread(work)

    def shielded(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)


class BlockingIo:
    network = httpcore.SyncBackend()

    async def result(self, called: T) -> T:
        return called

    async def hang_up(self, stream: httpcore.NetworkStream) -> None:
        stream.close()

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
