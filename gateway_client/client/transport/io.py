"""The few ways in which the client waits, for an event loop and for blocking code.

BlockingIo's coroutines never suspend. So a coroutine built on them runs to its end in one step,
with no loop and no thread, and the blocking client is the async one's own code.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import anyio
import httpcore
import httpx

from gateway_client.client.threads import in_own_thread
from gateway_client.contract.sockets import MAX_MESSAGE_BYTES, PING_SECONDS

T = TypeVar("T")
Sink = Callable[[bytes], None]

_READ_BYTES = 2**18
# Pings find a dead connection by failing. Their answers may wait behind data that is not read yet.
_WEBSOCKET: dict[str, Any] = {
    "max_message_size_bytes": MAX_MESSAGE_BYTES,
    "queue_size": 4,
    "keepalive_ping_interval_seconds": PING_SECONDS,
    "keepalive_ping_timeout_seconds": None,
}


class WebSocket(Protocol):
    """A session of httpx-ws. Its messages are wsproto's events."""

    async def send(self, event: Any, /) -> None:
        """Send one message."""

    async def receive(self, wait_seconds: float | None, /) -> Any:
        """Return the next message, or raise TimeoutError."""


class _BlockingWebSocket:
    def __init__(self, session: Any) -> None:
        self._session = session

    async def send(self, event: Any) -> None:
        self._session.send(event)

    async def receive(self, wait_seconds: float | None) -> Any:
        return self._session.receive(wait_seconds)


class Upgraded:
    """A connection that httpx has handed over. Its methods raise httpx's TransportError."""

    def __init__(self, response: httpx.Response) -> None:
        self._response, self._stream = response, response.extensions["network_stream"]

    @property
    def is_readable(self) -> bool:
        """Whether data or the end is waiting."""
        return bool(self._stream.get_extra_info("is_readable"))

    async def read(self, wait: float) -> bytes:
        """Return some data, or nothing at the end."""
        with _as_httpx_error():
            return bytes(await self._stream.read(_READ_BYTES, wait))

    async def write(self, data: bytes, wait: float) -> None:
        """Send all of `data`."""
        with _as_httpx_error():
            await self._stream.write(data, wait)

    async def close(self) -> None:
        """Close it, even in a cancelled scope."""
        with anyio.CancelScope(shield=True):
            await self._response.aclose()


class _BlockingUpgraded(Upgraded):
    async def read(self, wait: float) -> bytes:
        with _as_httpx_error():
            return bytes(self._stream.read(_READ_BYTES, wait))

    async def write(self, data: bytes, wait: float) -> None:
        with _as_httpx_error():
            self._stream.write(data, wait)

    async def close(self) -> None:
        self._response.close()


@contextlib.contextmanager
def _as_httpx_error() -> Iterator[None]:
    try:
        yield
    except httpcore.TimeoutException as error:
        raise httpx.ReadTimeout(str(error) or "timed out") from error
    except httpcore.NetworkError as error:
        raise httpx.NetworkError(str(error) or repr(error)) from error


class AsyncIo:
    """Waits on asyncio or Trio."""

    transport = httpx.AsyncHTTPTransport

    async def send(self, pool: Any, request: httpx.Request, sink: Sink | None) -> httpx.Response:
        """Send `request` and read the response. Only BlockingIo takes a `sink`."""
        async with contextlib.aclosing(response := await self._begin(pool, request)):
            await response.aread()
        return response

    async def upgrade(self, pool: Any, request: httpx.Request) -> Upgraded | None:
        """Send `request`, and return the connection if the server switches protocols."""
        response = await self._begin(pool, request)
        if response.status_code == httpx.codes.SWITCHING_PROTOCOLS:
            return Upgraded(response)
        await response.aclose()
        return None

    async def _begin(self, pool: Any, request: httpx.Request) -> httpx.Response:
        try:
            response: httpx.Response = await pool.handle_async_request(request)
        except anyio.get_cancelled_exc_class():
            # httpcore keeps for ever a connection whose first request is cancelled just after it
            # connects. A request that is about to use one that is closed here gets another.
            with self.shielded():
                for connection in pool._pool.connections:
                    if ", NEW," in connection.info():
                        await connection.aclose()
            raise
        return response

    @contextlib.asynccontextmanager
    async def websocket(self, pool: Any, url: str, **request: Any) -> AsyncIterator[WebSocket]:
        """Open a WebSocket. An exception from the block comes out as itself."""
        from httpx_ws import aconnect_ws

        client = httpx.AsyncClient(transport=pool, trust_env=False)
        try:
            session: WebSocket
            async with aconnect_ws(url, client, **_WEBSOCKET, **request) as session:
                yield session
        except BaseExceptionGroup as group:
            if len(group.exceptions) == 1:
                raise group.exceptions[0] from group.exceptions[0].__cause__
            raise

    async def close(self, pool: Any) -> None:
        """Close the connections of a `transport`."""
        await pool.aclose()

    async def sleep(self, seconds: float) -> None:
        """Pause the calling task."""
        await anyio.sleep(seconds)

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread, which a cancellation abandons."""
        return await in_own_thread(work)

    def shielded(self) -> AbstractContextManager[object]:
        """A block that is not cancelled."""
        return anyio.CancelScope(shield=True)


class BlockingIo:
    """Waits by blocking the calling thread."""

    transport = httpx.HTTPTransport

    async def send(self, pool: Any, request: httpx.Request, sink: Sink | None) -> httpx.Response:
        """Send `request` and read the response, into `sink` if there is one and it is a 200."""
        response: httpx.Response = pool.handle_request(request)
        with contextlib.closing(response):
            if sink and response.status_code == 200:
                for block in response.iter_bytes():
                    sink(block)
            else:
                response.read()
        return response

    async def upgrade(self, pool: Any, request: httpx.Request) -> Upgraded | None:
        """Send `request`, and return the connection if the server switches protocols."""
        response: httpx.Response = pool.handle_request(request)
        if response.status_code == httpx.codes.SWITCHING_PROTOCOLS:
            return _BlockingUpgraded(response)
        response.close()
        return None

    @contextlib.asynccontextmanager
    async def websocket(self, pool: Any, url: str, **request: Any) -> AsyncIterator[WebSocket]:
        """Open a WebSocket."""
        from httpx_ws import connect_ws

        client = httpx.Client(transport=pool, trust_env=False)
        session: Any
        with connect_ws(url, client, **_WEBSOCKET, **request) as session:
            yield _BlockingWebSocket(session)

    async def close(self, pool: Any) -> None:
        """Close the connections of a `transport`."""
        pool.close()

    async def sleep(self, seconds: float) -> None:
        """Pause the calling thread."""
        time.sleep(seconds)  # noqa: ASYNC251

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Run `work` in the calling thread."""
        return work()

    def shielded(self) -> AbstractContextManager[object]:
        """Does nothing, since blocking code is never cancelled."""
        return contextlib.nullcontext()


Io = AsyncIo | BlockingIo


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through BlockingIo."""
    try:
        coroutine.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    coroutine.close()
    raise RuntimeError("a call of the blocking client tried to suspend")
