"""The ways out of RUNNING that do not end an environment: a pause and a rollback.

The bill must stop exactly when user code does, whenever the daemon is killed. So a sandbox is
frozen before its row says PAUSED and thawed after it says RUNNING, and a daemon or a task that
starts completes the pause of a RUNNING row whose sandbox is frozen.
"""

import contextlib
from datetime import datetime
from functools import partial

import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.snapshots import PauseEnvironmentRequest
from runtime.backends.base import Freezes
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.future import Future
from runtime.protocol.snapshots import ExpectFreeze
from supervisor.environments.environment import Environment
from supervisor.environments.mailbox import FreeSandbox, Pause, RollBack, Start
from supervisor.environments.services import Services
from supervisor.environments.task.phase import Phase
from supervisor.environments.tools.calls import outcome_of
from supervisor.environments.tools.dispatch import SandboxTools
from supervisor.model.rows import EnvironmentRow
from supervisor.snapshots.service import Snapshots
from supervisor.snapshots.settings import SnapshotSettings
from supervisor.store import environments, pauses, snapshots
from supervisor.store.database import Transaction


def terms_of(
    request: PauseEnvironmentRequest | None,
    row: EnvironmentRow,
    services: Services,
    settings: SnapshotSettings,
    now: datetime,
) -> dict[str, object]:
    """The changes that a request for a pause makes, also to an environment that is paused."""
    lifetime = request.expires_in_seconds if request else None
    changes: dict[str, object] = {"pause_expires_at": settings.expiry(services.clock(), lifetime)}
    if request and (wanted := request.max_runtime_seconds):
        limit = services.limits.max_runtime_seconds
        changes["max_runtime_seconds"] = row.granted_runtime(wanted, limit, now)
    return changes


async def finish_if_frozen(
    environment: Environment, services: Services, settings: SnapshotSettings
) -> bool:
    """Complete a pause, or undo a resume, that was interrupted. Return whether there was one.

    The row must say RUNNING, and no task may be serving it.
    """
    row = environment.row
    backend = services.fleet[row.backend_id].backend
    since = isinstance(backend, Freezes) and backend.frozen_since(row.environment_id)
    if since:
        changes = {"paused_at": row.billable_end(since), "processes_kept": True}
        changes |= terms_of(None, row, services, settings, since)
        write = services.database.write
        environment.update(await write(environments.transition, row, State.PAUSED, changes))
    return bool(since)


class Pausing(Phase):
    def __init__(
        self, services: Services, environment: Environment, snapshots: Snapshots, sandbox: Sandbox
    ) -> None:
        super().__init__(services, environment)
        self._snapshots, self._sandbox = snapshots, sandbox

    async def receive(self, tools: SandboxTools) -> None:
        """Return once a Pause or a RollBack has succeeded. After one that fails, it still runs."""
        while self._row.state == State.RUNNING:
            message = await self._mailbox.receive(Pause, RollBack)
            if isinstance(message, Pause):
                error = await outcome_of(partial(self._pause, message.request, tools))
            else:
                assert isinstance(message, RollBack)
                error = await outcome_of(partial(self._roll_back, message.snapshot_id))
            self._mailbox.answer(message, error=error)

    async def _pause(self, request: PauseEnvironmentRequest, tools: SandboxTools) -> None:
        backend, row = self._sandbox.backend, self._row
        is_current = ExpectFreeze.op in (await self._sandbox.agent.connect()).capabilities
        # A frozen sandbox would keep its GPUs from everyone else.
        if (
            isinstance(backend, Freezes)
            and backend.can_freeze(row.environment_id)
            and is_current
            and not row.gpus
        ):
            await self._freeze(backend, request)
        elif request.require_freezer:
            raise errors.FreezerUnavailable(
                "require_freezer: only a Podman sandbox with a cgroup of its own and no GPU"
                " can be frozen"
            )
        else:
            async with tools.alone():
                await self._pause_to_disk(request, tools)

    async def _freeze(self, backend: Freezes, request: PauseEnvironmentRequest) -> None:
        environment, sandbox, services = self._environment, self._sandbox, self._services

        def pause(transaction: Transaction, row: EnvironmentRow, now: datetime) -> EnvironmentRow:
            self._require_pausable(transaction)
            # This many are left only if they cannot move to disk as fast as they are paused.
            users, capacity = (
                pauses.users_in_sandboxes(transaction),
                services.fleet[row.backend_id].capacity,
            )
            if users.count(row.user_id) > capacity or len(users) > 2 * capacity:
                raise errors.CapacityExhausted("too many paused environments wait to move to disk")
            changes = self._paused(now, request) | {"processes_kept": True}
            return environments.transition(transaction, row, State.PAUSED, changes)

        # Calls wait, since the agent could not answer them in time.
        calls, environment.calls = environment.calls, None
        try:
            sandbox.is_pausing = True
            await sandbox.agent.call(ExpectFreeze())
            # Only this agent knows the count of commands, and it may never answer again.
            await services.database.write(environments.save_activity, [environment.row])
            with trio.CancelScope(shield=True):
                await backend.freeze(self._row.environment_id)
                environment.update(
                    await services.database.write(pause, environment.row, services.clock())
                )
        finally:
            if self._row.state == State.RUNNING:
                environment.calls = calls
                self._mailbox.wake()
                backend.thaw(self._row.environment_id)
                await self._let_run()

    async def _pause_to_disk(self, request: PauseEnvironmentRequest, tools: SandboxTools) -> None:
        """With no freezer, the bill runs until the files are stored and the processes can go."""
        service, launch = self._snapshots, tools.file_sync.launch

        def pause(transaction: Transaction, row: EnvironmentRow, now: datetime) -> EnvironmentRow:
            self._require_pausable(transaction)
            snapshots.make_ready(transaction, stored)
            changes = self._paused(now, request) | pauses.on_disk(stored.snapshot_id)
            return environments.transition(transaction, row, State.PAUSED, changes)

        room = await service.database.read(self._require_pausable)
        try:
            self._sandbox.is_pausing = True
            async with service.writing("pause", self._row, launch, self._sandbox) as snapshot:
                stored = await service.store_files(snapshot, launch, self._sandbox, room)
                row = await service.database.write(pause, self._environment.row, service.clock())
                self._environment.update(row)
                self._mailbox.post(FreeSandbox())
        finally:
            if self._row.state == State.RUNNING:
                await self._let_run()

    async def _roll_back(self, snapshot_id: str) -> None:
        """It keeps its room. If its new sandbox does not start, it is paused with those files."""

        def roll_back(
            transaction: Transaction, row: EnvironmentRow, now: datetime
        ) -> EnvironmentRow:
            snapshots.usable(transaction, str(row.user_id), snapshot_id, now)
            pauses.require_spare_interval(transaction, row)
            changes = self._paused(now, None) | pauses.on_disk(snapshot_id) | {"gpus": row.gpus}
            return environments.transition(transaction, row, State.RESUMING, changes)

        environment, services = self._environment, self._services
        row = await services.database.write(roll_back, environment.row, services.clock())
        environment.started = Future[None]()
        self._mailbox.post(Start())
        environment.update(row)

    async def _let_run(self) -> None:
        """After a pause that has failed. If it was cancelled, the stop that follows does this."""
        self._sandbox.is_pausing = False
        with contextlib.suppress(errors.ExecServiceError):
            await self._sandbox.reconfigure()

    def _require_pausable(self, transaction: Transaction) -> int:
        """Return the bytes that the user may still store."""
        pauses.require_pausable(transaction, self._row)
        return self._snapshots.room_for(transaction, str(self._row.user_id))

    def _paused(
        self, moment: datetime, request: PauseEnvironmentRequest | None
    ) -> dict[str, object]:
        return {"paused_at": self._row.billable_end(moment)} | terms_of(
            request, self._row, self._services, self._snapshots.settings, moment
        )
