"""Hypercorn's connection, with what a reverse proxy needs and ASGI lacks.

- A WebSocket reaches the application as a GET with `is_upgrade` in its scope. After a 101, the two
  bodies are the connection's raw bytes. So no message is buffered, whatever its size, and close
  codes, pings and compression pass from end to end.
- A response that is cut short ends in a TCP reset. To an HTTP/1.0 client, which nginx is by
  default, a plain close would mark it as complete.
- It speaks no HTTP/2, on which one stalled upload would hold up the visitor's other requests.
"""

import contextlib
import socket
import struct
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import h11
import trio
from hypercorn.protocol import events

from daemon.api.connection import ClientGone, Connection, Message, Receive, Send


class IdleConnections:
    """The connections with no admitted request, by their cancel scopes.

    Anyone can open one. So past the limit the oldest is closed: refusing the newest would let a
    stranger keep every visitor out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._oldest_first: OrderedDict[trio.CancelScope, None] = OrderedDict()

    def add(self, connection: trio.CancelScope) -> None:
        self._oldest_first[connection] = None
        if len(self._oldest_first) > self._limit:
            self._oldest_first.popitem(last=False)[0].cancel()

    def discard(self, connection: trio.CancelScope) -> None:
        self._oldest_first.pop(connection, None)


class ProxyConnection(Connection):
    """Its config must be a PreviewListener."""

    def __init__(self, app: Any, *hypercorns_own: Any) -> None:
        super().__init__(partial(self._adapt, app), *hypercorns_own)
        self._socket = getattr(self.stream, "transport_stream", self.stream).socket
        self._idle: IdleConnections = cast(Any, self.config).idle_connections

    async def run(self) -> None:
        self._idle.add(self._scope)
        try:
            await super().run()
        finally:
            self._idle.discard(self._scope)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._idle.discard(self._scope)
        try:
            yield
        finally:
            self._idle.add(self._scope)

    async def _check_head(self, upgrade: Send, head: h11.Request) -> None:
        async def stay_on_http1(_: h11.Request) -> None:
            pass

        await super()._check_head(stay_on_http1, head)

    def _limit_websocket(self, stream: Any, path: str) -> None:
        """Its messages are not parsed here."""

    async def _adapt(
        self, app: Any, scope: Message, receive: Receive, send: Any, *rest: Any
    ) -> None:
        async def send_or_reset(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._reset_on_close(True)
            elif not message["more_body"]:
                self._reset_on_close(False)
            await send(message)

        scope |= {"is_upgrade": scope["type"] == "websocket", "in_use": self._in_use}
        if scope["is_upgrade"]:
            send = _Tunnel(send.__self__).send
            scope |= {"type": "http", "method": "GET"}
            await receive()
        await app(scope, receive, send_or_reset, *rest)

    def _reset_on_close(self, is_on: bool) -> None:
        """It is set ahead of time, so it also holds if the daemon is killed."""
        with contextlib.suppress(OSError):
            linger = struct.pack("ii", is_on, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


class _Tunnel:
    """Takes over Hypercorn's WebSocket stream, before its handshake is answered."""

    def __init__(self, stream: Any) -> None:
        if stream.closed:
            raise ClientGone
        self._stream = stream
        self._has_switched = False
        self._handle_others, stream.handle = stream.handle, self._handle

    async def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.Data):
            message = {"type": "http.request", "body": event.data, "more_body": True}
            await self._stream.app_put(message)
        else:
            await self._handle_others(event)

    async def send(self, message: Message) -> None:
        """The last message raises ClientGone, since the connection has no further use."""
        send, stream_id = self._stream.send, self._stream.stream_id
        if message["type"] == "http.response.start":
            self._has_switched = message["status"] == 101
            await send(events.Response(stream_id, message["headers"], message["status"]))
            return
        if body := message["body"]:
            await send((events.Data if self._has_switched else events.Body)(stream_id, body))
        if not message["more_body"]:
            if not self._has_switched:
                await send(events.EndBody(stream_id))
            raise ClientGone
