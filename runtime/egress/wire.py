"""Moves bytes between two sockets. While the receiver keeps up, they never leave the kernel."""

import contextlib
import fcntl
import math
import os
import socket
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import trio

T = TypeVar("T")

_PIPE_BYTES = 2**20
_HALF_CLOSED_SECONDS = 60


@cache
def _pipe() -> tuple[int, int]:
    """All connections share it. That is safe since it is empty again before anything waits."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return reading, writing


class Wire:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._patience = math.inf
        self._waiting = trio.CancelScope()
        connected.setblocking(False)
        # One that the sandbox had set on its listener would make closing this block.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self) -> bytes:
        return await self._when_readable(lambda: self._socket.recv(2**16))

    async def send(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)

    async def pour_into(self, other: "Wire") -> None:
        """Until this side's end of file, which is passed on."""
        while (rest := await self._when_readable(lambda: self._splice_to(other))) is not None:
            await other.send(rest)
        other.send_end()

    def send_end(self) -> None:
        """A peer that neither answers that nor hangs up is not waited for long."""
        self._patience = _HALF_CLOSED_SECONDS
        self._waiting.deadline = trio.current_time() + self._patience
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _splice_to(self, other: "Wire") -> bytes | None:
        """Return what `other` had no room for, or None at the end of file."""
        reading, writing = _pipe()
        size = left = os.splice(self._socket.fileno(), writing, _PIPE_BYTES)
        try:
            with contextlib.suppress(BlockingIOError):
                left -= os.splice(reading, other._socket.fileno(), size) if size else 0
        finally:
            rest = os.read(reading, left) if left else b""
        return rest if size else None

    async def _when_readable(self, read: Callable[[], T]) -> T:
        while True:
            self._waiting = trio.CancelScope(deadline=trio.current_time() + self._patience)
            with self._waiting:
                await trio.lowlevel.wait_readable(self._socket)
            if self._waiting.cancelled_caught:
                raise TimeoutError
            with contextlib.suppress(BlockingIOError):
                return read()
