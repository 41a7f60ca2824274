"""Kept-alive connections to one service.

They are httpx's own, from httpcore, without the layers above them. httpx's pool looks at every
connection on every request, and its client adds cookies, redirects and proxies from the
environment. None of that is wanted here, and it is a noticeable part of a short call.
"""

import contextlib
import ssl
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import httpcore
import httpx

from gateway_client.client.io import Io, Receiver
from gateway_client.contract.errors import ComputeUnavailable

CONNECT_SECONDS = 5
# A long command holds its connection, so only the idle ones have a cap.
_MAX_IDLE = 100
_IDLE_SECONDS = 30
_FAULTS = (httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError, ssl.SSLError)


class Connections:
    """Threads may share it: a connection has one user, from `pop` until `append`."""

    def __init__(self, io: Io, url: str, verify: ssl.SSLContext | bool) -> None:
        self.url = url.rstrip("/")
        try:
            self._base = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ValueError(f"the service's URL {url!r} is wrong: {error}") from None
        if self._base.scheme not in ("http", "https"):
            raise ValueError(f"the service's URL must begin with http:// or https://, not {url!r}")
        self._io = io
        self._verify = verify
        self._idle: deque[Any] = deque()

    async def send(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        content: bytes | Iterator[bytes],
        wait: float,
        receive: Receiver | None = None,
    ) -> httpcore.Response:
        """Content in pieces, whose length must be in `headers`, and `receive` need BlockingIo."""
        base = self._base
        url = httpcore.URL(
            scheme=base.raw_scheme,
            host=base.raw_host,
            port=base.port,
            target=base.raw_path.rstrip(b"/") + target.encode(),
        )
        fields = [(b"Host", base.netloc)]
        if isinstance(content, bytes):
            fields.append((b"Content-Length", b"%d" % len(content)))
        fields += [(name.encode(), value.encode()) for name, value in headers.items()]
        timeout = {"connect": CONNECT_SECONDS, "read": wait, "write": wait}
        request = httpcore.Request(
            method, url, headers=fields, content=content, extensions={"timeout": timeout}
        )
        connection = await self._take(url.origin)
        try:
            response = await self._io.exchange(connection, request, receive)
        except _FAULTS as error:
            raise ComputeUnavailable(
                f"no answer from the service at {self.url}: {str(error) or repr(error)}"
            ) from error
        if connection.is_idle() and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            await self._io.hang_up(connection)
        return response

    async def close(self) -> None:
        with self._io.shielded():
            while self._idle:
                await self._io.hang_up(self._idle.pop())

    async def _take(self, origin: httpcore.Origin) -> Any:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).has_expired():
                await self._io.hang_up(connection)
            return connection
        return self._io.connection_class(origin, self._ssl_context, _IDLE_SECONDS)

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext | None:
        return httpx.create_ssl_context(self._verify) if self._base.scheme == "https" else None
