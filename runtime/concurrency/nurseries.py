"""Concurrent work whose first refusal comes out as itself, and not in an exception group."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from gateway_client.contract.errors import ExecServiceError

T = TypeVar("T")


@asynccontextmanager
async def fail_fast_nursery() -> AsyncIterator[trio.Nursery]:
    """For parts of one job, which the block waits for. Of several refusals, the first is raised."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        failures = list(_failures(group))
        if failures and all(isinstance(each, ExecServiceError) for each in failures):
            raise failures[0] from None
        raise


@asynccontextmanager
async def background_nursery() -> AsyncIterator[trio.Nursery]:
    """For helpers, which are cancelled when the block ends. A lone error comes out as itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(failures := list(_failures(group))) == 1:
            raise failures[0] from failures[0].__cause__
        raise


def _failures(error: BaseException) -> Iterator[BaseException]:
    """Without cancellations, which are raised again at the next checkpoint."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _failures(each)
    elif not isinstance(error, trio.Cancelled):
        yield error


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], width: int) -> None:
    remaining = iter(items)

    async def worker(first: T) -> None:
        for item in itertools.chain([first], remaining):
            await work(item)

    async with fail_fast_nursery() as nursery:
        for first in itertools.islice(remaining, width):
            nursery.start_soon(worker, first)


@asynccontextmanager
async def cancel_when(interruption: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """The block is cancelled, and left quietly, if `interruption` returns first."""

    async def interrupt() -> None:
        await interruption()
        nursery.cancel_scope.cancel()

    async with fail_fast_nursery() as nursery:
        nursery.start_soon(interrupt)
        yield
        nursery.cancel_scope.cancel()
