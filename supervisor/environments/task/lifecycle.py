"""One environment's task. It owns the sandbox, and from admission on it alone changes its state.

Each state has one phase, and a phase needs only the row. So after any crash, of this task or of
the whole daemon, running the task again is the recovery. Cancelling it only detaches.
"""

import contextlib
import math
from datetime import timedelta

import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.errors import ExecServiceError
from runtime.backend import OutOfReach, SandboxGone, SandboxSpec
from runtime.parallel import in_background, unless
from runtime.sandbox import Sandbox, SandboxLost
from supervisor import states
from supervisor.environments.environment import Environment, not_running
from supervisor.environments.services import Services
from supervisor.environments.task import spares
from supervisor.environments.task.deadline import Deadline
from supervisor.environments.tools.calls import Calls
from supervisor.environments.tools.dispatch import SandboxTools
from supervisor.environments.transfer.collection import LastCollection
from supervisor.environments.transfer.inputs import place_inputs
from supervisor.environments.transfer.shipping import Shipping
from supervisor.skills.projection import Projection
from supervisor.store import environments
from supervisor.store.rows import EnvironmentRow, Launch, StopOrder, StopReason
from supervisor.workdirs.folder import require_present


def retry_delay(failures: int) -> timedelta:
    return timedelta(seconds=min(300, 10 * 2 ** min(failures - 1, 5)))


def _ended_at_last_contact(row: EnvironmentRow) -> EnvironmentRow:
    """For a sandbox that was out of reach when it was stopped, and may have been gone by then."""
    if not (row.last_seen_at and row.stopped_at and row.last_seen_at < row.stopped_at):
        return row
    ended = {"stop_reason": "lost", "stopped_at": row.billable_end(row.last_seen_at)}
    return row.model_copy(update=ended)


class Lifecycle:
    def __init__(self, services: Services, environment: Environment) -> None:
        self._services = services
        self._environment = environment

    @property
    def _row(self) -> EnvironmentRow:
        return self._environment.stored_row

    async def run(self) -> None:
        outcome: ExecServiceError | None = errors.ComputeUnavailable(
            "the service could not finish this; send the call again"
        )
        try:
            async with trio.open_nursery() as nursery:
                await self._run_phases(nursery)
                nursery.cancel_scope.cancel()
            outcome = None
        finally:
            self._environment.release(outcome)

    async def _run_phases(self, nursery: trio.Nursery) -> None:
        services, environment = self._services, self._environment
        launch, order = await self._load()
        if launch is None:
            return
        row = self._row
        spec = SandboxSpec(
            row.environment_id,
            row.image,
            launch.resources,
            row.gpus,
            row.resource_class,
            launch.egress.is_direct,
            launch.workdir,
        )
        backend = services.fleet[row.backend_id].backend
        sandbox = environment.sandbox = Sandbox(backend, spec, launch.variables, nursery)
        if row.state in states.SPARE:
            await spares.stand_by(environment, sandbox, services.database, services.clock)
            launch, order = await self._load()
            if launch is None:
                return
        sandbox.egress = launch.egress
        skills = Projection(services, environment, sandbox, launch)
        if self._row.state in (State.CREATING, State.WARM_BINDING):
            await self._start(sandbox, launch, skills)
        elif self._row.state == State.RUNNING:
            await self._adopt(sandbox)
        shipping = Shipping(services, sandbox, self._row, launch)
        if self._row.state == State.RUNNING:
            order = await self._serve(sandbox, shipping, skills)
        while self._row.state not in states.FINISHED:
            if self._row.state == State.STOPPING_FAILED:
                order = await self._await_retry(order)
            await self._stop(sandbox, shipping, order)

    async def _load(self) -> tuple[Launch | None, StopOrder]:
        row, launch, order = await self._services.database.transact_lightly(
            environments.load, self._row.environment_id
        )
        self._environment.update(row)
        return launch, order

    async def _start(self, sandbox: Sandbox, launch: Launch, skills: Projection) -> None:
        environment, clock = self._environment, self._services.clock
        assert self._row.max_runtime_seconds
        sandbox.variables = launch.variables
        try:
            if not environment.may_start:
                raise errors.ComputeUnavailable("the service was interrupted while starting it")
            if launch.workdir:
                await trio.to_thread.run_sync(require_present, launch.workdir)
            # A spare that gets no file can be checked by the call that starts its clock.
            is_spare = self._row.state == State.WARM_BINDING
            is_checked_last = is_spare and not launch.inputs and await skills.has_nothing_to_do()
            if not is_spare:
                await sandbox.start()
            elif not is_checked_last:
                await spares.require_pristine(sandbox)
            if not is_checked_last:
                await place_inputs(sandbox, self._services.objects, launch.inputs)
                await skills.refresh()
            now = clock()
            sandbox.deadline = trio.current_time() + self._row.max_runtime_seconds
            if is_checked_last:
                await spares.require_pristine(sandbox, and_reconfigure=True)
            else:
                await sandbox.reconfigure()
        except ExecServiceError as error:
            # The key is freed, so that the same request can be tried again.
            await self._become(
                State.FAILED,
                error=error.message,
                idempotency_key=None,
                finished_at=clock(),
                is_free=self._row.is_free or isinstance(error, spares.SpareUnfit),
            )
            environment.started.settle(error)
        else:
            environment.touch()
            database, started = self._services.database, {"started_at": now, "last_seen_at": now}
            # Nothing else writes the row now, so it may be told once it is flushed.
            row = await database.transact_lightly(
                environments.transition, environment.row, State.RUNNING, started
            )
            await database.flush().wait()
            environment.update(row)
            environment.started.settle(None)

    async def _adopt(self, sandbox: Sandbox) -> None:
        time_left = self._row.deadline - self._services.clock()
        sandbox.deadline = trio.current_time() + time_left.total_seconds()
        try:
            await sandbox.attach()
        except SandboxGone as error:
            await self._become_orphan(error=str(error))
        except OutOfReach:
            return  # Serving keeps trying.

    async def _serve(self, sandbox: Sandbox, shipping: Shipping, skills: Projection) -> StopOrder:
        """The RUNNING phase. It ends with the bill's end stored and user code stopped."""
        environment = self._environment
        count = max(environment.row.command_count, sandbox.commands_started)
        deadline = Deadline(self._services, environment, sandbox)
        tools = SandboxTools(sandbox, self._services.limits, count, shipping, deadline)
        environment.tools = tools
        async with trio.open_nursery() as nursery:
            calls = environment.calls = Calls(tools, nursery)
            # Time in which no call could have been served is not idleness.
            environment.excuse_since(self._row.last_seen_at)
            environment.wake()
            reason: StopReason = "deadline"
            nursery.start_soon(self._do_chores, tools, skills)
            with deadline.scope:
                reason = await self._await_end(sandbox)
            environment.calls = None
            order = environment.take_request() or StopOrder()
            if reason == "lost":
                await self._become_orphan(stop_order_json=order, error=sandbox.loss)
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

    async def _do_chores(self, tools: SandboxTools, skills: Projection) -> None:
        environment = self._environment
        async with in_background() as nursery:
            nursery.start_soon(tools.background.watch, environment.touch)
            nursery.start_soon(tools.shipping.sync_at_intervals)
            nursery.start_soon(skills.keep_current)
            await environment.until(lambda: environment.state != State.RUNNING)

    async def _await_end(self, sandbox: Sandbox) -> StopReason:
        environment = self._environment

        async def sandbox_is_lost() -> None:
            with contextlib.suppress(SandboxLost):
                await sandbox.keep_connected()

        async with unless(sandbox_is_lost):
            await environment.until(lambda: environment.requests or environment.is_found_idle)
            return "idle" if environment.is_found_idle else "destroyed"
        return "lost"

    async def _stop(self, sandbox: Sandbox, shipping: Shipping, order: StopOrder) -> None:
        """One attempt at saving the outputs. It ends in STOPPED or STOPPING_FAILED."""
        services, environment, row = self._services, self._environment, self._row
        await sandbox.halt("stopped")
        collection = shipping.last_collection()
        try:
            # Neither a scope nor a workdir is free while user code may still be running.
            if (row.runtime_scope_id or row.workdir_id) and not order.options.force_destroy:
                await sandbox.confirm_halt()
            loss = None if row.workdir_id else await self._collect(collection, order)
            manifest = collection.manifest(with_deletions=True)
            await shipping.conclude(collection)
        except ExecServiceError as error:
            await self._postpone(error)
            return None
        row = environment.row
        if collection.files_are_gone and row.estimate_reason is None:
            row = row.model_copy(update={"estimate_reason": "resource_lost_during_stopping"})
        was_out_of_reach = row.artifact_retry_count if row.workdir_id else collection.files_are_gone
        if was_out_of_reach and sandbox.backend.is_remote:
            row = _ended_at_last_contact(row)
        outcome = (row, order, manifest, loss)
        while True:
            try:
                return environment.update(
                    await services.database.transact(
                        environments.finish, *outcome, services.clock()
                    )
                )
            except errors.DatabaseUnavailable as error:
                # Running the task again would upload everything again.
                environment.release(error)
                await trio.sleep(1)

    async def _collect(self, collection: LastCollection, order: StopOrder) -> str | None:
        """Return why results are lost, if any are."""
        environment = self._environment
        if order.abandons:
            were_wanted = order.is_imposed or self._row.artifact_retry_count
            return "force_destroy gave up the outputs" if were_wanted else None

        async def is_abandoned() -> None:
            await environment.until(lambda: any(r.order.abandons for r in environment.requests))

        async with unless(is_abandoned):
            return await collection.run(order)
        raise errors.ArtifactUploadFailed("a force_destroy cut the upload short")

    async def _postpone(self, cause: ExecServiceError) -> None:
        failures = self._row.artifact_retry_count + 1
        is_past_limit = isinstance(cause, errors.ArtifactLimitExceeded)
        will_retry = not is_past_limit and failures < self._services.storage.max_upload_attempts
        await self._become(
            State.STOPPING_FAILED,
            stop_failure="limit" if is_past_limit else "upload",
            artifact_upload_error=cause.message,
            artifact_retry_count=failures,
            next_retry_at=self._services.clock() + retry_delay(failures) if will_retry else None,
        )
        if not (is_past_limit or self._row.workdir_id):
            cause = errors.ArtifactUploadFailed(
                f"the outputs were not stored, and the workspace is kept: {cause.message}"
            )
        cause.environment_id, cause.state = self._row.environment_id, self._row.state
        self._environment.answer_request(cause)

    async def _await_retry(self, order: StopOrder) -> StopOrder:
        environment, due = self._environment, self._row.next_retry_at
        wait = max((due - self._services.clock()).total_seconds(), 0) if due else math.inf
        with trio.move_on_after(wait):
            await environment.until(lambda: environment.requests or environment.is_retry_due)
        environment.is_retry_due = False
        order = environment.take_request() or order
        await self._become(State.STOPPING, stop_order_json=order, next_retry_at=None)
        return order

    async def _become_orphan(self, **changes: object) -> None:
        row = self._environment.row
        await self._become(
            State.ORPHAN,
            stop_reason="lost",
            estimate_reason="sandbox_lost",
            stopped_at=row.billable_end(row.last_seen_at or row.last_active_at),
            **changes,
        )

    async def _become(self, state: State, **changes: object) -> None:
        environment, database = self._environment, self._services.database
        environment.update(
            await database.transact(environments.transition, environment.row, state, changes)
        )
