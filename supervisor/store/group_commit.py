"""Group commit: the writes that queue up during one commit all share the next.

There is no writer task. The first caller in the queue commits for everyone behind it, and then
the callers resume one at a time, in the order in which their writes ran.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from runtime.concurrency.semaphores import acquire
from supervisor.store.transaction import Transaction


@dataclass(eq=False)
class Write:
    """A queued write. The commit sets its result or its error."""

    work: Callable[[Transaction], Any]
    waiting: trio.CancelScope
    result: Any = None
    error: Exception | None = None


class GroupCommit:
    """`commit` blocks, and runs in a thread. What it raises fails every write of its group."""

    def __init__(self, commit: Callable[[Sequence[Write]], None], queue_seconds: float) -> None:
        self._commit = commit
        self._queue_seconds = queue_seconds
        self._queue: list[Write] = []
        self._turn = trio.StrictFIFOLock()

    async def submit(self, work: Callable[[Transaction], Any]) -> Any:
        """Return what `work` returns, or raise TooSlowError if it never left the queue."""
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.fail_after(self._queue_seconds, shield=True) as waiting:
            self._queue.append(write := Write(work, waiting))
            try:
                await acquire(self._turn)
                try:
                    if write in self._queue:
                        await self._commit_queue(write)
                finally:
                    self._turn.release()
            finally:
                if write in self._queue:
                    self._queue.remove(write)
        if write.error:
            raise write.error
        return write.result

    async def _commit_queue(self, own: Write) -> None:
        group = [each for each in self._queue if not each.waiting.cancel_called]
        if own not in group:
            raise trio.TooSlowError
        self._queue.clear()
        for each in group:
            each.waiting.deadline = math.inf
        try:
            await _in_thread(partial(self._commit, group))
        except Exception as error:  # noqa: BLE001 - each caller raises it
            for each in group:
                each.error = error


async def _in_thread(work: Callable[[], None]) -> None:
    """Every call waits for a commit, so it takes no turn at a limiter. It cannot be cancelled."""
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    trio.lowlevel.start_thread_soon(
        work, lambda outcome: token.run_sync_soon(trio.lowlevel.reschedule, task, outcome)
    )
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
