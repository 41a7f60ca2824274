"""One request, and the way to answer it."""

import contextlib
import re
import secrets
from collections.abc import Callable
from typing import Any

import trio

from daemon.api.bodies import MAX_VALUES, BodyReader
from daemon.api.budget import SMALL_BYTES, Budget, Reservation, Spool
from daemon.api.connection import ClientGone, Message, Receive, Send
from gateway_client.contract.errors import ExecServiceError, Overloaded

_USABLE_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")
_LINGER_SECONDS = 5
_BLOCK_BYTES = 2**17


class Exchange:
    """A route stores its response here and returns, so a slow client holds none of its objects."""

    def __init__(self, scope: Message, receive: Receive, send: Send, budget: Budget) -> None:
        self.scope = scope
        self._request_headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.header("X-Request-Id")
        is_usable = _USABLE_REQUEST_ID.fullmatch(offered)
        self.request_id = offered.decode() if is_usable else f"req_{secrets.token_hex(10)}"
        self.memory = Reservation(budget)
        self.body = BodyReader(receive, self.memory)
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        """Added to the response, whatever it is."""
        self.has_begun = False
        """Whether the response's head has gone out."""
        self.error_form: Callable[[ExecServiceError], tuple[int, dict[str, Any]]] | None = None
        """For a route of another's protocol: the status and the JSON of a refusal."""
        self._send = send
        self._own_headers: list[tuple[bytes, bytes]] = []
        self._response = Spool(self.memory)
        self._is_complete = False

    def header(self, name: str) -> bytes:
        """Return a header of the request, which is empty if it was not sent."""
        return self._request_headers.get(name.lower().encode(), b"")

    async def read_body(
        self, max_bytes: int, max_values: int = MAX_VALUES, is_json: bool = True
    ) -> bytes:
        """Read the whole body of the request, as `BodyReader.read` does."""
        declared = int(self.header("Content-Length") or 0)
        return await self.body.read(declared, max_bytes, max_values, is_json)

    async def reserve(self, user_id: str, response_bytes: int) -> None:
        """Charge the request to its sender, and wait for memory in which to build the response."""
        self.memory.assign(user_id)
        await self.memory.add(response_bytes, f"responses to {user_id}")

    def replaying(self, content: bytes) -> Receive:
        """For an ASGI application. It never hears of a disconnect, on which it would cancel."""
        unread = [{"type": "http.request", "body": content, "more_body": False}]

        async def receive() -> Any:
            return unread.pop() if unread else await trio.sleep_forever()

        return receive

    async def forward(self, message: Any) -> None:
        """Store an ASGI message of the response. A new head replaces what is stored."""
        if message["type"] == "http.response.start":
            self.status, self._own_headers = message["status"], message["headers"]
            self._response.close()
            self._response = Spool(self.memory)
        else:
            await self._response.append(message.get("body", b""))
            self._is_complete = not message.get("more_body")

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Store the response's head."""
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})

    async def respond(self, status: int, content: bytes) -> None:
        """Store a JSON response."""
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(content)),
        ]
        await self.begin(status, headers)
        await self.forward({"type": "http.response.body", "body": content})

    async def send(self, part: bytes, *, is_last: bool = False) -> None:
        """Send a part of the body now, at the client's pace. Raises ClientGone."""
        if not self.has_begun:
            self.has_begun = True
            own = [*self._own_headers, *self.headers, (b"x-request-id", self.request_id.encode())]
            await self._send({"type": "http.response.start", "status": self.status, "headers": own})
        await self._send({"type": "http.response.body", "body": part, "more_body": not is_last})

    async def finish(self) -> None:
        """Send what is stored. Raises ClientGone if the connection must then be closed."""
        if self._is_complete and self.body.is_done and self._response.size <= SMALL_BYTES:
            return await self.send(await self._response.read(0, SMALL_BYTES), is_last=True)
        with contextlib.suppress(Overloaded):
            for offset in range(0, self._response.size or 1, _BLOCK_BYTES):
                block = await self._response.read(offset, _BLOCK_BYTES)
                with self._response.waiting_for_client():
                    await self.send(block)
            self._response.close()
            # Hypercorn hangs if a response ends before its request is read. And closing while
            # the client still sends would reset the connection, and lose the response.
            with trio.move_on_after(_LINGER_SECONDS):
                await self.body.discard()
            if self._is_complete and self.body.is_done:
                return await self.send(b"", is_last=True)
        raise ClientGone

    def close(self) -> None:
        """Delete the stored response."""
        self._response.close()
