"""The agent's end of the channel: dials the daemon, and dials again whenever it goes away."""

from __future__ import annotations

import os
import select
import socket
from collections import deque
from collections.abc import Awaitable, Callable

from runtime.agent import places
from runtime.agent.frames import Decoder, Frame
from runtime.agent.loop import Loop

_FIRST_REDIAL_SECONDS = 0.002
_LAST_REDIAL_SECONDS = 0.25
# With this much unsent, no further request is taken up.
_MAX_UNSENT_BYTES = 4 * 2**20

Answer = Callable[[Frame], Awaitable[Frame]]


def dial(loop: Loop, answer: Answer, pause: float = _FIRST_REDIAL_SECONDS) -> None:
    daemon = socket.socket(socket.AF_UNIX)
    daemon.setblocking(False)
    if daemon.connect_ex(places.SOCKET) == 0:
        Connection(loop, daemon, answer)
        return
    daemon.close()
    if not os.path.exists(places.BUNDLE):
        raise SystemExit("the sandbox's folder was deleted")
    loop.call_later(pause, lambda: dial(loop, answer, min(pause * 1.2, _LAST_REDIAL_SECONDS)))


class Connection:
    """Work that it started outlives it. The daemon asks for those results again, by key."""

    def __init__(self, loop: Loop, daemon: socket.socket, answer: Answer) -> None:
        self._loop = loop
        self._socket = daemon
        self._answer = answer
        self._decoder = Decoder()
        self._outbox: deque[memoryview] = deque()
        self._unsent = 0
        self._is_open = True
        self._watch()

    def _watch(self) -> None:
        if self._is_open:
            reading = select.POLLIN if self._unsent < _MAX_UNSENT_BYTES else 0
            writing = select.POLLOUT if self._outbox else 0
            self._loop.watch(self._socket.fileno(), self._on_ready, reading | writing)

    def _on_ready(self) -> None:
        self._flush()
        if self._is_open and self._unsent < _MAX_UNSENT_BYTES:
            self._receive()
        self._take_up_requests()

    def _take_up_requests(self) -> None:
        while self._unsent < _MAX_UNSENT_BYTES and (request := self._decoder.next_frame()):
            self._loop.start(self._serve(request))
        self._watch()

    def _receive(self) -> None:
        try:
            received = self._socket.recv(2**17)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        if received:
            self._decoder.feed(received)
        else:
            self._close()

    async def _serve(self, request: Frame) -> None:
        reply = (await self._answer(request)).encode()
        if self._is_open:
            # Only _on_ready empties a backlog, since it then takes up the requests that waited.
            is_first = not self._outbox
            self._outbox.append(memoryview(reply))
            self._unsent += len(reply)
            if is_first:
                self._flush()
            self._watch()

    def _flush(self) -> None:
        while self._outbox:
            try:
                sent = self._socket.send(self._outbox[0])
            except BlockingIOError:
                return
            except OSError:
                self._close()
                return
            self._unsent -= sent
            if rest := self._outbox.popleft()[sent:]:
                self._outbox.appendleft(rest)

    def _close(self) -> None:
        self._is_open = False
        self._outbox.clear()
        self._decoder = Decoder()
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self._loop.call_later(_FIRST_REDIAL_SECONDS, lambda: dial(self._loop, self._answer))
