"""One environment's task. It alone changes the environment's row and owns its sandbox.

Each state has one phase, and a phase needs only the row. So after any crash, of this task or of
the whole daemon, running the task again is the recovery. Cancelling it only detaches.
"""

import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import structlog
import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.errors import ExecServiceError
from runtime.backend import Backend, SandboxGone, SandboxSpec
from runtime.sandbox import Sandbox, SandboxLost
from supervisor import states
from supervisor.clock import Clock
from supervisor.environments.calls import Calls
from supervisor.environments.collection import Collection
from supervisor.environments.inputs import place_inputs
from supervisor.environments.promise import Promise
from supervisor.environments.settings import LimitSettings
from supervisor.environments.tools import SandboxTools
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.store import ObjectStore
from supervisor.store import environments
from supervisor.store.database import Database
from supervisor.store.rows import EnvironmentRow, Launch, StopOrder, StopReason

T = TypeVar("T")

_ADOPTION_SECONDS = 35

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    database: Database
    objects: ObjectStore
    backend: Backend
    clock: Clock
    limits: LimitSettings
    storage: ObjectStorageSettings


@dataclass(frozen=True)
class _Request:
    order: StopOrder
    stopped: Promise[None] = field(default_factory=Promise)


def retry_delay(failures: int) -> timedelta:
    return timedelta(seconds=min(300, 10 * 2 ** min(failures - 1, 5)))


def not_running(row: EnvironmentRow) -> errors.EnvironmentNotRunning:
    causes = {
        "deadline": f"it reached its max_runtime_seconds of {row.max_runtime_seconds}",
        "lost": "its sandbox was lost",
        "destroyed": "it was destroyed",
    }
    cause = causes[row.stop_reason] if row.stop_reason else row.error or "it is not ready yet"
    return errors.EnvironmentNotRunning(
        f"the environment is {row.state}: {cause}",
        environment_id=row.environment_id,
        state=row.state,
    )


class Environment:
    def __init__(self, services: Services, row: EnvironmentRow, *, is_new: bool) -> None:
        self._services = services
        self._row = row
        self._is_new = is_new
        self._last_active_at = row.last_active_at
        self._requests: deque[_Request] = deque()
        self._request_in_hand: _Request | None = None
        self._retry_now = False
        self._changes = trio.lowlevel.ParkingLot()
        self._calls: Calls | None = None
        self._tools: SandboxTools | None = None
        self._sandbox: Sandbox | None = None
        self.started = Promise[None]()
        if row.state != State.CREATING:
            self.started.settle(None)

    @property
    def row(self) -> EnvironmentRow:
        """The stored row, with the activity that has not been saved yet."""
        live: dict[str, object] = {"last_active_at": self._last_active_at}
        if self._tools:
            live["command_count"] = self._tools.command_count
        if self._sandbox and self._sandbox.resource_ref:
            live["resource_ref"] = self._sandbox.resource_ref
        if self._sandbox and (silence := self._sandbox.seconds_since_contact) is not None:
            live["last_seen_at"] = self._services.clock() - timedelta(seconds=silence)
        return self._row.model_copy(update=live)

    @property
    def stored_row(self) -> EnvironmentRow:
        return self._row

    async def call(self, work: Callable[[SandboxTools], Awaitable[T]]) -> T:
        if self._calls is None:
            with trio.move_on_after(_ADOPTION_SECONDS):
                await self._until(lambda: self._calls or self._row.state != State.RUNNING)
        if self._row.state != State.RUNNING:
            raise not_running(self._row)
        if self._calls is None:
            raise errors.ComputeUnavailable("the service is not attached to the environment yet")
        self._last_active_at = self._services.clock()
        try:
            return await self._calls.start(work).wait()
        finally:
            self._last_active_at = self._services.clock()

    async def destroy(self, order: StopOrder) -> None:
        """Return when the environment has finished, or raise why this order did not finish it."""
        if self._row.state not in states.FINISHED:
            request = _Request(order)
            self._requests.append(request)
            self._changes.unpark_all()
            await request.stopped.wait()

    def retry_upload(self) -> None:
        if self._row.state == State.STOPPING_FAILED:
            self._retry_now = True
            self._changes.unpark_all()

    async def run(self) -> None:
        outcome: ExecServiceError | None = errors.ComputeUnavailable(
            "the service could not finish this; send the call again"
        )
        try:
            await self._run_phases()
            outcome = None
        finally:
            self._calls = None
            self.started.settle(outcome)
            self._answer_request(outcome)
            while self._requests:
                self._requests.popleft().stopped.settle(outcome)

    async def _run_phases(self) -> None:
        services, environment_id = self._services, self._row.environment_id
        is_new, self._is_new = self._is_new, False
        self._row, launch, order = await services.database.transact(
            environments.load, environment_id
        )
        if launch is None:
            return
        spec = SandboxSpec(environment_id, self._row.image, launch.resources)
        async with trio.open_nursery() as nursery:
            sandbox = self._sandbox = Sandbox(services.backend, spec, launch.variables, nursery)
            if self._row.state == State.CREATING:
                await self._create(sandbox, launch, is_new)
            elif self._row.state == State.RUNNING:
                await self._adopt(sandbox)
            if self._row.state == State.RUNNING:
                order = await self._serve(sandbox)
            while self._row.state not in states.FINISHED:
                if self._row.state == State.STOPPING_FAILED:
                    order = await self._await_retry(order)
                await self._stop(sandbox, launch, order)
            nursery.cancel_scope.cancel()

    async def _create(self, sandbox: Sandbox, launch: Launch, is_new: bool) -> None:
        assert self._row.max_runtime_seconds
        try:
            if not is_new:
                raise errors.ComputeUnavailable("the service was interrupted while starting it")
            await sandbox.start()
            await place_inputs(sandbox, self._services.objects, launch.inputs)
            now = self._last_active_at = self._services.clock()
            sandbox.deadline = trio.current_time() + self._row.max_runtime_seconds
            await sandbox.reconfigure()
        except ExecServiceError as error:
            # The key is freed, so that the same request can be tried again.
            await self._become(State.FAILED, error=error.message, idempotency_key=None)
            self.started.settle(error)
        else:
            await self._become(State.RUNNING, started_at=now, last_seen_at=now)
            self.started.settle(None)

    async def _adopt(self, sandbox: Sandbox) -> None:
        time_left = self._row.deadline - self._services.clock()
        sandbox.deadline = trio.current_time() + time_left.total_seconds()
        try:
            await sandbox.attach()
        except SandboxGone:
            await self._become_orphan()

    async def _serve(self, sandbox: Sandbox) -> StopOrder:
        """The RUNNING phase. It ends with the bill's end stored and user code stopped."""
        count = max(self.row.command_count, sandbox.commands_started)
        self._tools = SandboxTools(sandbox, self._services.limits, count)
        async with trio.open_nursery() as nursery:
            calls = self._calls = Calls(self._tools, nursery)
            self._changes.unpark_all()
            reason: StopReason = "deadline"
            with trio.move_on_at(sandbox.deadline):
                reason = await self._await_end(sandbox)
            self._calls = None
            order = self._take_request() or StopOrder()
            if reason == "lost":
                await self._become_orphan(stop_order_json=order)
            else:
                end = self._row.deadline if reason == "deadline" else self._services.clock()
                end = self._row.billable_end(end)
                await self._become(
                    State.STOPPING, stop_reason=reason, stopped_at=end, stop_order_json=order
                )
            with trio.CancelScope(shield=True):
                await sandbox.halt("timeout" if reason == "deadline" else "stopped")
            calls.drain(not_running(self._row))
        return order

    async def _await_end(self, sandbox: Sandbox) -> StopReason:
        async def watch_sandbox() -> None:
            with contextlib.suppress(SandboxLost):
                await sandbox.keep_connected()
            nursery.cancel_scope.cancel()

        reason: StopReason = "lost"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_sandbox)
            await self._until(lambda: self._requests)
            reason = "destroyed"
            nursery.cancel_scope.cancel()
        return reason

    async def _stop(self, sandbox: Sandbox, launch: Launch, order: StopOrder) -> None:
        """One attempt at saving the outputs. It ends in STOPPED or STOPPING_FAILED."""
        services = self._services
        assert self._row.artifact_prefix
        await sandbox.halt("stopped")
        collection = Collection(
            sandbox, services.objects, services.storage, launch, self._row.artifact_prefix
        )
        try:
            loss = await collection.run(order.options)
        except ExecServiceError as error:
            await self._postpone(error)
        else:
            self._row = await services.database.transact(
                environments.finish, self.row, order, collection.manifest, loss, services.clock()
            )
            self._announce(error=loss)

    async def _postpone(self, cause: ExecServiceError) -> None:
        failures = self._row.artifact_retry_count + 1
        is_past_limit = isinstance(cause, errors.ArtifactLimitExceeded)
        will_retry = not is_past_limit and failures < self._services.storage.max_upload_attempts
        await self._become(
            State.STOPPING_FAILED,
            artifact_upload_error=cause.message,
            artifact_retry_count=failures,
            next_retry_at=self._services.clock() + retry_delay(failures) if will_retry else None,
        )
        if not is_past_limit:
            cause = errors.ArtifactUploadFailed(
                f"the outputs were not stored, and the workspace is kept: {cause.message}"
            )
        cause.environment_id, cause.state = self._row.environment_id, self._row.state
        self._answer_request(cause)

    async def _await_retry(self, order: StopOrder) -> StopOrder:
        due = self._row.next_retry_at
        wait = max((due - self._services.clock()).total_seconds(), 0) if due else math.inf
        with trio.move_on_after(wait):
            await self._until(lambda: self._requests or self._retry_now)
        self._retry_now = False
        order = self._take_request() or order
        await self._become(State.STOPPING, stop_order_json=order, next_retry_at=None)
        return order

    async def _become_orphan(self, **changes: object) -> None:
        row = self.row
        await self._become(
            State.ORPHAN,
            stop_reason="lost",
            estimate_reason="sandbox_lost",
            stopped_at=row.billable_end(row.last_seen_at or row.last_active_at),
            **changes,
        )

    async def _become(self, state: State, **changes: object) -> None:
        self._row = await self._services.database.transact(
            environments.transition, self.row, state, changes
        )
        self._announce(error=changes.get("error") or changes.get("artifact_upload_error"))

    def _announce(self, error: object) -> None:
        self._changes.unpark_all()
        write = log.error if error else log.info
        fields = self._row.log_fields()
        write(
            "state changed", operation="transition", status=self._row.state, error=error, **fields
        )

    def _take_request(self) -> StopOrder | None:
        self._request_in_hand = self._requests.popleft() if self._requests else None
        return self._request_in_hand.order if self._request_in_hand else None

    def _answer_request(self, outcome: ExecServiceError | None) -> None:
        if self._request_in_hand:
            self._request_in_hand.stopped.settle(outcome)
            self._request_in_hand = None

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changes.park()
