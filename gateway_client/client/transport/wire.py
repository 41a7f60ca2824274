"""One request and its answer on an open connection: httpcore's stream, read by llhttp."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import httpcore
import httptools

from gateway_client.client.transport.io import Io

Sink = Callable[[bytes], None]

_READ_BYTES = 2**18
_IDLE_SECONDS = 30


class Answer:
    """With a `sink`, the body of a 200 goes there, and is not kept."""

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self._llhttp = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """By their names in lower case."""
        self.is_whole = self.keeps_alive = False

    @property
    def content(self) -> bytes:
        return b"".join(self._parts)

    def feed(self, received: bytes) -> None:
        if not received:
            is_framed = self.headers.keys() & {b"content-length", b"transfer-encoding"}
            if is_framed or not self.status:
                raise httpcore.RemoteProtocolError("the connection ended before the answer did")
            self.is_whole = True
            return
        try:
            self._llhttp.feed_data(received)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpcore.RemoteProtocolError(f"the answer is not HTTP: {error}") from None
        while self._sink and self.status == 200 and self._parts:
            self._sink(self._parts.pop(0))

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._llhttp.get_status_code()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        # Those below 200 only announce the real one.
        self.is_whole = self.status >= 200
        self.keeps_alive = self._llhttp.should_keep_alive()


class Wire:
    def __init__(self, io: Io, stream: Any) -> None:
        self._io = io
        self._stream = stream
        self._used_at = time.monotonic()

    @property
    def is_usable(self) -> bool:
        """An idle connection is readable only if the other side has closed it."""
        is_recent = time.monotonic() < self._used_at + _IDLE_SECONDS
        return is_recent and not self._stream.get_extra_info("is_readable")

    async def exchange(self, parts: Iterable[bytes], wait: float, sink: Sink | None) -> Answer:
        io, answer, is_sent = self._io, Answer(sink), False
        # The service may have answered early and hung up, and its answer says why.
        with contextlib.suppress(httpcore.WriteError):
            for part in parts:
                await io.result(self._stream.write(part, wait))
            is_sent = True
        while not answer.is_whole:
            answer.feed(await io.result(self._stream.read(_READ_BYTES, wait)))
        answer.keeps_alive &= is_sent
        self._used_at = time.monotonic()
        return answer

    async def close(self) -> None:
        with self._io.shielded():
            await self._io.hang_up(self._stream)
