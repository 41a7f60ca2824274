"""The pipes and sockets between the agent and user code. The agent never waits on one."""

from __future__ import annotations

import fcntl
import os
import select
from collections.abc import Callable

from runtime.agent.loop import Loop

_F_GETPIPE_SZ = 1032

Sink = Callable[[bytes], None]


def discard(_: bytes) -> None:
    pass


class Head:
    """Keeps the beginning of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.kept = bytearray()
        self.truncated = False

    def add(self, chunk: bytes) -> None:
        room = self._limit - len(self.kept)
        self.kept += chunk[:room]
        self.truncated |= len(chunk) > room


class Output:
    """One output stream. It is read for as long as anyone holds it, so no writer is left stuck."""

    def __init__(self, loop: Loop, sink: Sink = discard) -> None:
        self._loop = loop
        self.sink = sink
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self.set_flowing(True)

    def set_flowing(self, is_flowing: bool) -> None:
        if is_flowing:
            self._loop.watch(self._read_end, self._read)
        else:
            self._loop.unwatch(self._read_end)

    def cut(self) -> None:
        """Give the sink what was written until now. Later output is dropped."""
        self._read(fcntl.fcntl(self._read_end, _F_GETPIPE_SZ))
        self.sink = discard

    def finish(self) -> None:
        self.cut()
        os.close(self.write_end)
        self.set_flowing(True)

    def _read(self, size: int = 65536) -> None:
        try:
            chunk = os.read(self._read_end, size)
        except BlockingIOError:
            return
        if chunk:
            self.sink(chunk)
        else:
            self._loop.unwatch(self._read_end)
            os.close(self._read_end)


class Input:
    """Holds what its reader has not taken yet. It owns `fd`."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self._loop = loop
        self._fd = fd
        self.backlog = bytearray()
        self.is_open = True
        os.set_blocking(fd, False)

    def send(self, data: bytes, then_close: bool = False) -> None:
        self.backlog += data
        self.is_open &= not then_close
        self._flush()

    def abandon(self) -> None:
        self.is_open = False
        self.backlog.clear()
        if self._fd >= 0:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _flush(self) -> None:
        try:
            while self.backlog:
                del self.backlog[: os.write(self._fd, self.backlog)]
        except BlockingIOError:
            self._loop.watch(self._fd, self._flush, select.POLLOUT)
            return
        except OSError:
            self.is_open = False
        self._loop.unwatch(self._fd)
        if not self.is_open:
            self.abandon()
