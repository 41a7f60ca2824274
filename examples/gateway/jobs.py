"""Runs each turn in a task of the server's, so that it outlives the request that began it.

A thread runs one job at a time. Running jobs are in this process's memory, so with several
processes, send all of a thread's requests to the same one.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Unpack

import anyio
from anyio.abc import TaskGroup

import history
from context import USER, gateway
from gateway_client import ExecServiceError, errors
from gateway_client.gateway import Turn, TurnOptions
from records import TurnRecord

log = logging.getLogger(__name__)

INTERRUPTED = "The Gateway was stopped during this turn, which ended it."


@dataclass
class Job:
    record: TurnRecord
    turn: Turn | None = None
    interrupt: Callable[[], Awaitable[object]] | None = None
    """Ends the user's code but not the job, which still gets the last output."""
    was_stopped: bool = False
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)

    @contextlib.asynccontextmanager
    async def open_turn(self, **options: Unpack[TurnOptions]) -> AsyncIterator[Turn]:
        """`gateway.turn`, with its result recorded however the block exits."""
        try:
            async with gateway.turn(USER, self.record.thread_id, **options) as self.turn:
                try:
                    yield self.turn
                finally:
                    self.record.state, self.record.can_stop = "saving", False
                    self.record.preview_url = None
        finally:
            if self.turn:
                self.record.add_result(self.turn.result)

    async def take_snapshot(self, turn: Turn) -> None:
        """Saved at once, so that the turn can be rolled back even if this process is killed."""
        self.record.snapshot_id = (await turn.snapshot()).snapshot_id
        await history.save(self.record)

    async def stop(self) -> None:
        self.was_stopped = True
        if self.interrupt:
            await self.interrupt()
        else:
            self.record.outcome = "You stopped it as it was starting."
            self.scope.cancel()


Work = Callable[[Job], Awaitable[None]]

running: dict[str, Job] = {}
_reserved: set[str] = set()
_tasks: TaskGroup


@contextlib.asynccontextmanager
async def lifespan() -> AsyncIterator[None]:
    """At the exit, running turns are ended, and their files are stored."""
    global _tasks
    async with anyio.create_task_group() as _tasks:
        yield
        _tasks.cancel_scope.cancel()


def require_idle(thread_id: str) -> None:
    if thread_id in running:
        raise errors.ScopeBusy("A turn is running in this thread. Wait for it, or stop it.")
    require_unreserved(thread_id)


def require_unreserved(thread_id: str) -> None:
    if thread_id in _reserved:
        raise errors.ScopeBusy("This thread is being forked or deleted. Try again in a moment.")


@contextlib.contextmanager
def reserve(thread_id: str) -> Iterator[None]:
    """No turn begins in the thread during the block."""
    require_idle(thread_id)
    _reserved.add(thread_id)
    try:
        yield
    finally:
        _reserved.remove(thread_id)


async def start(thread_id: str, title: str, work: Work) -> Job:
    """Return once the job is in the thread's history."""
    require_idle(thread_id)
    job = running[thread_id] = Job(TurnRecord(thread_id=thread_id, title=title))
    try:
        await history.add_thread(thread_id)
        await history.save(job.record)
    except BaseException:
        del running[thread_id]
        raise
    _tasks.start_soon(_run, job, work)
    return job


async def _run(job: Job, work: Work) -> None:
    record = job.record
    try:
        with job.scope:
            await work(job)
    except errors.ComputeQuotaExceeded as error:
        record.outcome = f"It was not run: {error.message}. Add cash to go on."
    except ExecServiceError as error:
        record.outcome = f"It failed: {error.message}"
    except Exception:
        log.exception("the turn %s failed", record.turn_id)
        record.outcome = "It failed because of a fault in the Gateway, whose log has the details."
    finally:
        record.outcome, record.can_stop = record.outcome or INTERRUPTED, False
        with anyio.CancelScope(shield=True):
            await _store(record.model_copy(update={"state": "ended"}))
        # Only now, so that a page which sees the end can begin the next turn.
        record.state = "ended"
        del running[record.thread_id]
        job.ended.set()


async def _store(record: TurnRecord) -> None:
    """An error here must not end the other jobs."""
    try:
        await history.save(record)
        await history.delete_old_turns(record.thread_id)
    except Exception:
        log.exception("the history of %r is not up to date", record.thread_id)
