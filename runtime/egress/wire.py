"""Moves bytes between two sockets, at a cost of one copy in and one out."""

import contextlib
import math
import socket

import trio

# All connections share it, which is safe because nothing waits between filling and emptying it.
_BUFFER = memoryview(bytearray(2**20))
_HALF_CLOSED_SECONDS = 60


class Wire:
    """Every call says not to block, whatever mode the socket is in."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._patience = math.inf
        self._waiting = trio.CancelScope()
        # One that the sandbox had set on its listener would make closing this block.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self) -> bytes:
        return bytes(await self._fill(2**16))

    async def send(self, data: bytes | memoryview) -> None:
        if rest := self._try_send(data):
            unsent = memoryview(bytes(rest))
            while unsent:
                await trio.lowlevel.wait_writable(self._socket)
                unsent = self._try_send(unsent)

    async def pour_into(self, other: "Wire") -> None:
        """Until this side's end of file, which is passed on."""
        while received := await self._fill(len(_BUFFER)):
            await other.send(received)
        other.send_end()

    def send_end(self) -> None:
        """A peer that neither answers that nor hangs up is not waited for long."""
        self._patience = _HALF_CLOSED_SECONDS
        self._waiting.deadline = trio.current_time() + self._patience
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def _fill(self, size: int) -> memoryview:
        while True:
            self._waiting = trio.CancelScope(deadline=trio.current_time() + self._patience)
            with self._waiting:
                await trio.lowlevel.wait_readable(self._socket)
            if self._waiting.cancelled_caught:
                raise TimeoutError
            with contextlib.suppress(BlockingIOError):
                return _BUFFER[: self._socket.recv_into(_BUFFER, size, socket.MSG_DONTWAIT)]

    def _try_send(self, data: bytes | memoryview) -> memoryview:
        try:
            return memoryview(data)[self._socket.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            return memoryview(data)
