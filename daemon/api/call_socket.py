"""The WebSocket of `contract.call_socket`. Each message is served as an HTTP request.

So a call has the same checks, limits, resumption and log line as over HTTP.
"""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import structlog
import trio

from daemon.api.connection import WRITE_SECONDS, ClientGone, Message, Receive, Send
from daemon.api.server import Limits
from gateway_client.contract.auth import CALL_ID_HEADER
from gateway_client.contract.call_socket import RequestHead, ResponseHead
from runtime.concurrency.nurseries import background_nursery

Application = Callable[[Message, Receive, Send], Awaitable[None]]

_FIRST_REQUEST_SECONDS = 10
_CALL_ID = CALL_ID_HEADER.lower().encode()


async def serve_calls(
    application: Application, is_stopping: trio.Event, scope: Message, receive: Receive, send: Send
) -> None:
    """Serve calls until the client leaves or idles. It ends by raising ClientGone."""

    async def stop_when_idle() -> None:
        await is_stopping.wait()
        idle.cancel()

    await receive()
    await send({"type": "websocket.accept"})
    idle, has_succeeded = trio.CancelScope(relative_deadline=_FIRST_REQUEST_SECONDS), False
    async with background_nursery() as nursery:
        nursery.start_soon(stop_when_idle)
        while not is_stopping.is_set():
            message: Message = {}
            with idle:
                message = await receive()
            call = _Call(message.get("bytes") or b"", receive, send)
            structlog.contextvars.clear_contextvars()
            await application(call.http_scope(scope), call.receive, call.send)
            # Only a caller who has the secret may keep a socket.
            has_succeeded |= call.status == HTTPStatus.OK
            if not has_succeeded or call.status == HTTPStatus.UNAUTHORIZED or call.is_abandoned:
                break
            idle = trio.CancelScope(relative_deadline=Limits.keep_alive_timeout)
    raise ClientGone


class _Call:
    """One call's ASGI messages. Raises ClientGone for a message that is no tool call."""

    def __init__(self, message: bytes, receive: Receive, send: Send) -> None:
        try:
            self._head, body = RequestHead.split(message)
        except ValueError:
            raise ClientGone from None
        if not self._head.path.startswith("/tools/"):
            raise ClientGone
        self._unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
        self._receive, self._send = receive, send
        self._unsent_head = b""
        self.status = 0
        self.is_abandoned = False

    def http_scope(self, socket: Message) -> Message:
        request = {"type": "http", "method": "POST", "path": self._head.path}
        return socket | request | {"headers": [(_CALL_ID, self._head.call_id.encode())]}

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        # A client that speaks out of turn counts as gone too.
        await self._receive()
        self.is_abandoned = True
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, headers = message["status"], dict(message["headers"])
            length, wait = int(headers[b"content-length"]), int(headers.get(b"retry-after", 0))
            self._unsent_head = ResponseHead(self.status, length, wait).encode()
        elif message["body"]:
            data, self._unsent_head = self._unsent_head + message["body"], b""
            with trio.move_on_after(WRITE_SECONDS):
                return await self._send({"type": "websocket.send", "bytes": data})
            raise ClientGone
        return None
