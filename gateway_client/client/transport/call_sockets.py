"""The client's end of `contract.call_socket`: WebSockets that carry one tool call at a time.

httpx opens each connection, and wsproto frames the messages. No task or thread reads an idle
socket, so a call costs one write and one read.
"""

import base64
import contextlib
import os
import time
from collections import deque
from typing import Any

import httpx
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping

from gateway_client.client.transport.io import Io, Upgraded
from gateway_client.contract.call_socket import ResponseHead

_MAX_IDLE = 20
# Shorter than the service's limit, so that the client is the one to close it.
_IDLE_SECONDS = 30
_HANDSHAKE_SECONDS = 5
_RETRY_REFUSED_SECONDS = 60
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}


class CallSockets:
    """The sockets of one process. Threads may share it."""

    def __init__(self, io: Io, pool: Any, url: str, headers: dict[str, str]) -> None:
        self._io, self._pool, self._url, self._headers = io, pool, url, headers
        self._idle: deque[_Socket] = deque()
        self._refused_until = 0.0

    async def call(self, request: bytes, wait: float) -> httpx.Response | None:
        """Return the response, or None if no socket can be had, and so nothing was sent.

        Raises httpx's TransportError.
        """
        if not (socket := await self._reuse() or await self._open()):
            return None
        try:
            response = await socket.call(request, wait)
        except BaseException as error:
            # A proxy may accept the upgrade, and then not pass messages on.
            if isinstance(error, httpx.TransportError) and not socket.has_succeeded:
                self._refused_until = time.monotonic() + _RETRY_REFUSED_SECONDS
            await socket.stream.close()
            raise
        socket.has_succeeded |= response.is_success
        is_kept_open = socket.has_succeeded and response.status_code != httpx.codes.UNAUTHORIZED
        if is_kept_open and len(self._idle) < _MAX_IDLE:
            self._idle.append(socket)
        else:
            await socket.stream.close()
        return response

    async def close(self) -> None:
        """Close the idle sockets."""
        with contextlib.suppress(IndexError):
            while True:
                await self._idle.pop().stream.close()

    async def _reuse(self) -> "_Socket | None":
        with contextlib.suppress(IndexError):
            while True:
                socket, is_usable = self._idle.pop(), False
                try:
                    if is_usable := await socket.is_usable():
                        return socket
                finally:
                    if not is_usable:
                        await socket.stream.close()
        return None

    async def _open(self) -> "_Socket | None":
        if time.monotonic() < self._refused_until:
            return None
        key = {"Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode()}
        request = httpx.Request(
            "GET",
            self._url,
            headers=self._headers | _UPGRADE | key,
            extensions={"timeout": httpx.Timeout(_HANDSHAKE_SECONDS).as_dict()},
        )
        # A proxy may refuse by its answer, by silence or by closing the connection.
        with contextlib.suppress(httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError):
            if stream := await self._io.upgrade(self._pool, request):
                return _Socket(stream)
        self._refused_until = time.monotonic() + _RETRY_REFUSED_SECONDS
        return None


class _Socket:
    def __init__(self, stream: Upgraded) -> None:
        self.stream = stream
        self._frames = Connection(ConnectionType.CLIENT)
        self._used_at = time.monotonic()
        self._pong = b""
        self._is_open = True
        self.has_succeeded = False
        """Until a call has, the service closes the socket after a refusal."""

    async def call(self, request: bytes, wait: float) -> httpx.Response:
        # Pings must not extend the wait.
        deadline, pong, self._pong = time.monotonic() + wait, self._pong, b""
        await self.stream.write(pong + self._frames.send(BytesMessage(request)), wait)
        received = b""
        while b"\n" not in received:
            received += await self._read(deadline - time.monotonic())
        try:
            head, start = ResponseHead.split(received)
        except ValueError:
            raise httpx.RemoteProtocolError("what came is not a response") from None
        body = bytearray(start)
        while len(body) < head.length:
            body += await self._read(wait)
        self._used_at = time.monotonic()
        headers = {"retry-after": str(head.retry_after)} if head.retry_after else None
        return httpx.Response(head.status, headers=headers, content=bytes(body))

    async def is_usable(self) -> bool:
        """It takes in whatever came while it was idle: pings, or the end."""
        if time.monotonic() > self._used_at + _IDLE_SECONDS:
            return False
        with contextlib.suppress(httpx.TransportError):
            while self.stream.is_readable:
                if await self._read(_HANDSHAKE_SECONDS):
                    return False
            return self._is_open
        return False

    async def _read(self, wait: float) -> bytes:
        """Return the data that one read brings, which may be none."""
        if wait <= 0:
            raise httpx.ReadTimeout("timed out")
        if not (data := self._is_open and await self.stream.read(wait)):
            raise httpx.RemoteProtocolError("Server disconnected without sending a response.")
        self._frames.receive_data(data)
        parts = []
        for event in self._frames.events():
            if isinstance(event, BytesMessage):
                parts.append(event.data)
            elif isinstance(event, Ping):
                # Only the latest needs an answer, which goes with the next request.
                self._pong = self._frames.send(event.response())
            elif isinstance(event, CloseConnection):
                self._is_open = False
        return b"".join(parts)
