"""Tool calls over a WebSocket that stays open, which costs less than an HTTP request for each.

The socket proves nothing: each call is signed as over HTTP. Calls take turns. A request is one
binary message, and a response is one or more. Each begins with a head of one line.
"""

from typing import NamedTuple, Self

PATH = "/sockets/calls"
MAX_REQUEST_BYTES = 2**16
"""With its head. A larger request goes by HTTP."""


class RequestHead(NamedTuple):
    """What comes before a request's JSON."""

    path: str
    call_id: str
    """As the header X-Call-Id."""

    def encode(self) -> bytes:
        """Return the line."""
        return f"{self.path} {self.call_id}\n".encode()

    @classmethod
    def split(cls, message: bytes) -> tuple[Self, bytes]:
        """Return a message's head and its body. Raises ValueError."""
        line, body = message.split(b"\n", 1)
        path, call_id = line.decode("ascii").split(" ")
        return cls(path, call_id), body


class ResponseHead(NamedTuple):
    """What comes before a response's JSON."""

    status: int
    """As in HTTP."""
    length: int
    """The bytes of the JSON, in this message and the following ones."""
    retry_after: int
    """As the header Retry-After, or 0."""

    def encode(self) -> bytes:
        """Return the line."""
        return b"%d %d %d\n" % self

    @classmethod
    def split(cls, message: bytes) -> tuple[Self, bytes]:
        """Return a first message's head and the start of the body. Raises ValueError."""
        line, body = message.split(b"\n", 1)
        status, length, retry_after = map(int, line.split(b" "))
        return cls(status, length, retry_after), body
