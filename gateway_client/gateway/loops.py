"""The Gateway's background work. No failure ends a loop."""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

import anyio

from gateway_client.contract.errors import ExecServiceError

log = logging.getLogger(__name__)

FAILURES_BEFORE_A_REST = 5
REST_INTERVALS = 10


class Loop(NamedTuple):
    """The arguments of `repeat`."""

    name: str
    work: Callable[[], Awaitable[object]]
    seconds: float
    may_rest: bool = False


async def repeat(
    name: str, work: Callable[[], Awaitable[object]], seconds: float, may_rest: bool = False
) -> NoReturn:
    """With `may_rest`, a run of failures is followed by a longer pause."""
    failures = 0
    while True:
        try:
            await work()
            failures = 0
        except Exception as error:
            # No supervisor restarts this, and its error would end the application's lifespan.
            failures += 1
            log.error(
                "%s failed: %s", name, error, exc_info=not isinstance(error, ExecServiceError)
            )
        if may_rest and failures == FAILURES_BEFORE_A_REST:
            failures = 0
            await anyio.sleep(seconds * REST_INTERVALS)
        else:
            await anyio.sleep(seconds)
