"""What the targets share: ways to read an input, and a peer that plays one back."""

from collections import deque
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

import trio
import trio.testing

T = TypeVar("T")

STRETCH = b"\xfe"
_MOST_STRETCHES = 4


def split(data: bytes, count: int) -> tuple[bytes, bytes]:
    """The first `count` bytes, which choose the case's settings, and the rest."""
    return data[:count].ljust(count, b"\0"), data[count:]


def stretched(content: bytes, times: int) -> bytes:
    """STRETCH repeats the byte before it, so that a short input can pass a limit."""
    first, *others = content.split(STRETCH, _MOST_STRETCHES)
    for other in others:
        first += first[-1:] * times + other
    return first


def cut_up(content: bytes, seed: int) -> list[bytes]:
    """In pieces, as a socket might deliver it."""
    places = range(1, len(content))
    cuts = sorted(Random(seed).sample(places, min(len(places), 1 + seed % 12)))
    pieces = (content[a:b] for a, b in zip([0, *cuts], [*cuts, len(content)], strict=True))
    return [each for each in pieces if each]


def run(function: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """On a virtual clock, where a hang costs no time and is an error."""

    async def bounded() -> T:
        with trio.fail_after(86_400):
            return await function(*arguments)

    return trio.run(bounded, clock=trio.testing.MockClock(autojump_threshold=0))


class Peer(trio.abc.Stream):
    """It says its pieces and then no more, and keeps all that it hears."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._unsaid = deque(pieces)
        self.said_bytes = 0
        self.heard = b""
        self.is_closed = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        piece = self._unsaid.popleft() if self._unsaid else b""
        if max_bytes and len(piece) > max_bytes:
            self._unsaid.appendleft(piece[max_bytes:])
            piece = piece[:max_bytes]
        self.said_bytes += len(piece)
        return piece

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self.heard += data

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self.is_closed = True
