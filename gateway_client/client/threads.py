"""Runs blocking calls that mostly wait, such as a long command, from async code."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")


async def in_own_thread(work: Callable[[], T]) -> T:
    """Outside the shared pool, which a few dozen such calls would take from the application."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)
