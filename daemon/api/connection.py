"""Hypercorn's Trio connection, changed where its settings cannot bound what one client does.

- An exception in one connection would end all of them.
- Its writes are shielded and have no timeout, so a client that stops reading would keep its
  response, and delay a shutdown, for ever.
- Its idle timer keeps a socket open after the client has closed it. One deadline, which runs
  whenever no request does, replaces the timer.
- Over HTTP/2 it would buffer a whole download for a client that grants no window.
- It would inflate a WebSocket's messages to any size, and go on buffering one that is too long.

These are internals of Hypercorn, so pyproject.toml pins its minor version.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import h11
import structlog
import trio
from h2.exceptions import ProtocolError
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.ws_stream import FrameTooLargeError
from hypercorn.trio.tcp_server import TCPServer

from gateway_client.contract import call_socket
from runtime.concurrency.semaphores import acquire

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

MAX_HEAD_BYTES = 2**16
WRITE_SECONDS = 120
_REFUSAL = b"HTTP/1.1 %d \r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
# The stream is busy only while Hypercorn closes it, which it does without the lock.
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError, trio.BusyResourceError)

log = structlog.get_logger()


class ClientGone(Exception):
    """The connection cannot be used any more. An application raises it to have it closed."""


class Connection(TCPServer):
    """Serves one accepted stream. A client's disconnect does not cancel its request."""

    def __init__(self, app: Any, *hypercorns_own: Any) -> None:
        super().__init__(cast(Any, self._serve_request), *hypercorns_own)
        self._application = app
        self._requests = 0
        self._write_seconds: float = WRITE_SECONDS
        self._idle_seconds = self.config.keep_alive_timeout
        self._scope = trio.CancelScope(relative_deadline=self._idle_seconds)

    async def run(self) -> None:
        """Serve until the connection ends."""
        try:
            with self._scope:
                await super().run()
        except Exception as error:  # noqa: BLE001
            log.warning("a connection failed", operation="http", error=repr(error))
        finally:
            await trio.aclose_forcefully(self.stream)

    async def protocol_send(self, event: Event) -> None:
        """Raises ClientGone if the client has left, or takes nothing for too long."""
        if isinstance(event, Closed):
            await super().protocol_send(event)
        elif isinstance(event, RawData) and event.data:
            with trio.move_on_after(self._write_seconds), contextlib.suppress(*_GONE):
                await acquire(self.send_lock)
                try:
                    return await self.stream.send_all(event.data)
                finally:
                    self.send_lock.release()
            raise ClientGone
        return None

    async def _read_data(self) -> None:
        protocol: Any = self.protocol.protocol
        if upgrade := getattr(protocol, "_check_protocol", None):
            protocol._check_protocol = partial(self._check_head, upgrade)
        with contextlib.suppress(ClientGone):
            await super()._read_data()
        self._close_when_idle()

    async def _idle_timeout(self) -> None:
        await self.context.terminated.wait()
        self._close_when_idle()

    def _close_when_idle(self) -> None:
        self._idle_seconds = 0
        if not self._requests:
            self._scope.cancel()

    async def _check_head(self, upgrade: Send, head: h11.Request) -> None:
        """h11 limits only an incomplete head, and accepts a body that is framed in two ways.

        HTTP/2 is for clients that begin with it. A mere offer to upgrade is ignored, since a
        request that waits to read its body holds up the others on its connection.
        """
        if head.method == b"PRI":
            await upgrade(head)
        headers = dict(head.headers)
        size = len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
        is_ambiguous = b"content-length" in headers and b"transfer-encoding" in headers
        if size > MAX_HEAD_BYTES or is_ambiguous or head.http_version >= b"2":
            await self.protocol_send(RawData(_REFUSAL % (431 if size > MAX_HEAD_BYTES else 400)))
            raise ClientGone

    def _limit_websocket(self, stream: Any, path: str) -> None:
        """Its reader may pause for any time, so the application limits their number instead."""

        def extend(event: Any) -> None:
            try:
                extend_buffer(event)
            except FrameTooLargeError:
                self._scope.cancel()
                raise

        extend_buffer, stream.buffer.extend = stream.buffer.extend, extend
        if path == call_socket.PATH:
            stream.buffer.max_length = call_socket.MAX_REQUEST_BYTES
        stream.handshake.extensions = None
        self._write_seconds = math.inf

    async def _serve_request(self, scope: Any, receive: Receive, send: Any, *rest: Any) -> None:
        http2: Any = scope["http_version"] == "2" and self.protocol.protocol
        stream_id = send.__self__.stream_id
        if scope["type"] == "websocket":
            self._limit_websocket(send.__self__, scope["path"])

        async def send_within_window(message: Message) -> None:
            with trio.move_on_after(WRITE_SECONDS):
                await send(message)
                if message.get("body") and (buffer := http2.stream_buffers.get(stream_id)):
                    await buffer.drain()
                return
            raise ClientGone

        self._requests += 1
        self._scope.deadline = math.inf
        try:
            await self._application(scope, receive, send_within_window if http2 else send, *rest)
        except ClientGone:
            if not http2:
                self._scope.cancel()
                return
            with contextlib.suppress(ProtocolError, ClientGone):
                http2.connection.reset_stream(stream_id)
                await http2._flush()
        finally:
            self._requests -= 1
            if not self._requests:
                self._scope.relative_deadline = self._idle_seconds
