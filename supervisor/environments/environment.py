"""The handle of one unfinished environment: its row, its mailbox, and the way to call its tools.

Callers post messages and wait. Only the environment's task, in `task.lifecycle`, acts on them.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta
from typing import TypeVar

import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from runtime.backends.connection import SandboxLost
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.future import Future
from runtime.concurrency.nurseries import cancel_when
from supervisor.environments.mailbox import (
    FreeSandbox,
    Idle,
    Mailbox,
    Message,
    Pause,
    Resume,
    RetryUpload,
    Stop,
)
from supervisor.environments.tools.calls import Calls
from supervisor.environments.tools.dispatch import SandboxTools
from supervisor.environments.tools.event_log import EventLog
from supervisor.model import states
from supervisor.model.clock import Clock
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions

T = TypeVar("T")
Observer = Callable[[EnvironmentRow, EnvironmentRow], None]
"""Gets the row before and after each change of state."""

_ADOPTION_SECONDS = 35
_LOSS_SECONDS = 5


def not_running(row: EnvironmentRow) -> errors.EnvironmentNotRunning:
    """The error for a call that needs a running environment. It says why this one is not."""
    if row.state in (State.PAUSED, State.RESUMING):
        return errors.EnvironmentPaused(
            "the environment is paused; call resume_environment"
            if row.state == State.PAUSED
            else "the environment is getting a new sandbox, and this call's processes are gone",
            environment_id=row.environment_id,
            state=row.state,
        )
    causes = {
        "deadline": f"it reached its max_runtime_seconds of {row.max_runtime_seconds}",
        "idle": "it was idle for too long",
        "preempted": "it was idle, and gave way to its owner's new work",
        "expired": row.error or "it was paused for too long",
        "evicted": f"it was evicted: {row.error}",
        "lost": "its sandbox was lost" + (f": {row.error}" if row.error else ""),
        "destroyed": "it was destroyed",
    }
    cause = causes[row.stop_reason] if row.stop_reason else row.error or "it is not ready yet"
    return errors.EnvironmentNotRunning(
        f"the environment is {row.state}: {cause}",
        environment_id=row.environment_id,
        state=row.state,
    )


class Environment:
    """It lasts until the environment has finished, across restarts of its task."""

    def __init__(self, row: EnvironmentRow, clock: Clock, observer: Observer) -> None:
        self.stored_row = row
        self._clock = clock
        self._observer = observer
        self._last_active_at = row.last_active_at
        self._calls_in_flight = 0
        self.mailbox = Mailbox()
        self.events = EventLog(row.environment_id, clock)
        self.started = Future[None]()
        self.launch: Launch | None = None
        """As its task last loaded it."""
        self.sandbox: Sandbox | None = None
        self.tools: SandboxTools | None = None
        self.calls: Calls | None = None
        """Set while the task accepts calls."""

    @property
    def state(self) -> State:
        """The state as stored."""
        return self.stored_row.state

    @property
    def row(self) -> EnvironmentRow:
        """The stored row, with the activity that has not been saved yet."""
        now = self._clock()
        live: dict[str, object] = {"last_active_at": now if self._is_busy else self._last_active_at}
        if self.sandbox:
            live["command_count"] = self.sandbox.commands_started
        if self.sandbox and self.sandbox.agent.resource_ref:
            live["resource_ref"] = self.sandbox.agent.resource_ref
        if self.sandbox and (silence := self.sandbox.agent.seconds_since_contact) is not None:
            live["last_seen_at"] = now - timedelta(seconds=silence)
        return self.stored_row.model_copy(update=live)

    @property
    def _is_busy(self) -> bool:
        background_count = self.sandbox.background_count if self.calls and self.sandbox else 0
        return self._calls_in_flight + background_count > 0

    async def call(
        self, work: Callable[[SandboxTools], Awaitable[T]], *, is_activity: bool = True
    ) -> T:
        """Run `work` under the environment's task. It goes on if the caller is cancelled.

        Raises what `work` raises, InternalError if that is unexpected, or EnvironmentNotRunning.
        """
        calls = await self._accepting_calls()
        self._calls_in_flight += is_activity
        try:
            return await calls.start(work).wait()
        except SandboxLost:
            # A retry could not help, so wait for the state that follows, and report that.
            with trio.move_on_after(_LOSS_SECONDS):
                await self.until(lambda: self.state != State.RUNNING)
                raise not_running(self.stored_row) from None
            raise
        finally:
            if is_activity:
                self._calls_in_flight -= 1
                self.touch()

    @contextlib.asynccontextmanager
    async def while_running(self) -> AsyncIterator[SandboxTools]:
        """For a connection, which runs in its caller's task and ends with the caller.

        A stop, a pause or a rollback cancels the block, and raises EnvironmentNotRunning or, if the
        environment already runs again, ComputeUnavailable. The block is not activity: use `touch`.
        """
        calls = await self._accepting_calls()
        async with cancel_when(lambda: self.until(lambda: self.calls is not calls)):
            try:
                yield calls.tools
                return
            except errors.BackendUnavailable:
                # The channel may drop before the cancellation has reached the block.
                if self.calls is calls:
                    raise
        await self._accepting_calls()
        raise errors.ComputeUnavailable("the environment was interrupted; connect again")

    async def _accepting_calls(self) -> Calls:
        if self.calls is None:
            await self.until_attached()
        if self.state != State.RUNNING:
            raise not_running(self.stored_row)
        if self.calls is None:
            raise errors.ComputeUnavailable("the service is not attached to the environment yet")
        return self.calls

    async def destroy(self, options: StopOptions) -> None:
        """Return when the environment has finished, or raise why this attempt failed."""
        if self.state not in states.FINISHED:
            await self.mailbox.post(Stop(options)).wait()

    async def until_attached(self) -> None:
        """Wait while its task is about to serve calls."""
        await self.until(lambda: self.state != State.RESUMING)
        await self.settled_state()

    async def settled_state(self) -> State:
        """The state by which to decide on a resume.

        A RUNNING row that accepts no calls may be about to say PAUSED: its task is freezing the
        sandbox, or has restarted and will find it frozen.
        """
        with trio.move_on_after(_ADOPTION_SECONDS):
            await self.until(lambda: self.calls or self.state != State.RUNNING)
        return self.state

    async def ask(self, message: Message, *accepted: State) -> None:
        """Post a message and wait for its answer, or raise if the state is not an accepted one."""
        await self.until(lambda: self.state != State.RESUMING)
        if self.state not in accepted:
            raise not_running(self.stored_row)
        await self.mailbox.post(message).wait()

    @property
    def is_kept(self) -> bool:
        """Whether it is exempt from the idle timeout, as every sandbox of E2B's API is."""
        is_of_e2b = self.stored_row.labels != self.stored_row.callers_labels
        return is_of_e2b or bool(self.tools and self.tools.file_sync.keep_when_idle)

    @property
    def needs_task(self) -> bool:
        """False once it has finished, and while it is paused on disk with nothing to do."""
        row = self.stored_row
        if not row.is_on_disk:
            return row.state not in states.FINISHED
        assert row.pause_expires_at
        has_expired = row.pause_expires_at <= self._clock()
        return has_expired or bool(self.mailbox.pending(FreeSandbox, Pause, Resume, Stop))

    def is_idle_since(self, cutoff: datetime) -> bool:
        """Whether it accepts calls, and has had no work since `cutoff`."""
        return bool(self.calls) and not self._is_busy and self._last_active_at <= cutoff

    def stop_as_idle(self, message: type[Idle] = Idle) -> None:
        """Call this with no await after `is_idle_since`, so that no call can come in between."""
        self.calls = None
        self.mailbox.post(message())

    @property
    def awaits_store(self) -> bool:
        """Whether its last stop failed in a way that a retry can fix."""
        return self.state == State.STOPPING_FAILED and self.stored_row.stop_failure == "upload"

    def retry_upload(self) -> None:
        """Have the task retry a failed upload now, without waiting for the result."""
        if self.awaits_store and not self.mailbox.pending(RetryUpload):
            self.mailbox.post(RetryUpload())

    async def until_at_rest(self) -> None:
        """Wait until no stop and no cleanup is under way. A stop that has failed is over."""
        await self.until(
            lambda: (
                self.state in (State.STOPPING_FAILED, *states.FINISHED)
                or not (self.mailbox.pending(Idle) or self.stored_row.is_fenced)
            )
        )

    def touch(self) -> None:
        """Restart the idle timeout."""
        self._last_active_at = self._clock()

    def excuse_since(self, moment: datetime | None) -> None:
        """Do not count the time from `moment` until now as idleness."""
        now = self._clock()
        self._last_active_at = min(self._last_active_at + (now - (moment or now)), now)

    def update(self, row: EnvironmentRow) -> None:
        """Take a newer row. Call this with no await after its `write`, to keep rows in order."""
        before, self.stored_row = self.stored_row, row
        if before.state != row.state:
            self._observer(before, row)
        self.mailbox.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the row, the mailbox or `calls`."""
        await self.mailbox.until(condition)
