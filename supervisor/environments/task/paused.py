"""The PAUSED phase: first frozen in its sandbox, and later on disk, as a snapshot.

A frozen sandbox is never thawed except to resume. To read its files, its processes are killed and
a new agent is started over them.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial

import structlog
import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.snapshots import ResumeEnvironmentRequest
from runtime.backends.base import Freezes
from runtime.backends.connection import FilesLost
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.future import Future
from runtime.concurrency.nurseries import cancel_when
from supervisor.environments.environment import Environment, not_running
from supervisor.environments.mailbox import FreeSandbox, Pause, Resume, SkillsChanged, Start, Stop
from supervisor.environments.services import Services
from supervisor.environments.task.pausing import terms_of
from supervisor.environments.task.phase import Phase
from supervisor.environments.tools.calls import outcome_of
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions, StopReason
from supervisor.objects.store import ping
from supervisor.skills.projection import Projection
from supervisor.snapshots.service import Snapshots
from supervisor.store import environments, pauses, snapshots
from supervisor.store.database import Transaction

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 600

log = structlog.get_logger()


class Paused(Phase):
    def __init__(self, services: Services, environment: Environment, snapshots: Snapshots) -> None:
        super().__init__(services, environment)
        self._snapshots = snapshots
        self._stop_options = StopOptions()

    async def in_sandbox(self, sandbox: Sandbox, launch: Launch, skills: Projection) -> StopOptions:
        """Return once it runs, is stopping or is on disk, with the options of a stop."""
        # An agent that is started meanwhile has no user code to stop.
        sandbox.deadline = math.inf
        while self._row.state == State.PAUSED and not self._row.is_on_disk:
            await self._step(
                partial(self._move_to_disk, sandbox, launch), partial(self._thaw, sandbox, skills)
            )
        if self._row.state == State.STOPPING and _is_frozen(sandbox):
            await sandbox.agent.kill("it has ended while it was frozen")
        return self._stop_options

    async def on_disk(self) -> None:
        """Return once it is RESUMING or STOPPING, or there is nothing to do."""
        while self._row.state == State.PAUSED and self._environment.needs_task:
            await self._step(self._tidy, self._begin_to_resume)

    async def _step(
        self, meanwhile: Callable[[], Awaitable[None]], resume: Callable[[Resume], Awaitable[None]]
    ) -> None:
        """Run `meanwhile` until it returns, the pause expires or a message comes. Act on those."""
        mailbox, was_on_disk = self._mailbox, self._row.is_on_disk
        async with (
            cancel_when(partial(mailbox.receive, Stop, Resume)),
            cancel_when(self._until_expired),
        ):
            await meanwhile()
        if (self._row.state, self._row.is_on_disk) != (State.PAUSED, was_on_disk):
            return
        if stops := mailbox.pending(Stop):
            await self._stop("destroyed", stops[0].options)
        elif not self._seconds_until(self._row.pause_expires_at):
            await self._stop("expired", StopOptions())
        elif resumes := mailbox.pending(Resume):
            mailbox.answer(resumes[0], error=await outcome_of(partial(resume, resumes[0])))
            if self._row.state != State.PAUSED:
                mailbox.answer(*mailbox.pending(Resume, FreeSandbox))

    async def _until_expired(self) -> None:
        """A further Pause moves the expiry, and interrupts no move to disk."""
        services = self._services
        while seconds := self._seconds_until(self._row.pause_expires_at):
            with trio.move_on_after(seconds):
                again = await self._mailbox.receive(Pause)
                terms = terms_of(
                    again.request, self._row, services, self._snapshots.settings, services.clock()
                )
                await self._become(State.PAUSED, **terms)
                self._mailbox.answer(again)

    async def _move_to_disk(self, sandbox: Sandbox, launch: Launch) -> None:
        """Wait until it is due, and then try until it has succeeded."""
        row, pause = self._row, _FIRST_RETRY_SECONDS
        assert row.paused_at
        if _is_frozen(sandbox):
            due = row.paused_at + timedelta(seconds=self._snapshots.settings.freeze_seconds)
            with trio.move_on_after(self._seconds_until(due)):
                await self._mailbox.receive(FreeSandbox)
        while True:
            try:
                return await self._upload_files(sandbox, launch)
            except FilesLost as error:
                return await self._stop("lost", StopOptions(), error=error.message)
            except errors.ExecServiceError as error:
                log.warning("it has not moved to disk yet", operation="pause", error=error.message)
            await trio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    async def _upload_files(self, sandbox: Sandbox, launch: Launch) -> None:
        service = self._snapshots

        def move(transaction: Transaction, row: EnvironmentRow) -> EnvironmentRow:
            snapshots.make_ready(transaction, stored)
            return environments.transition(
                transaction, row, State.PAUSED, pauses.on_disk(stored.snapshot_id)
            )

        if is_frozen := _is_frozen(sandbox):
            # Its processes are given up only if that is likely to be of use.
            await ping(service.store, service.prefix)
        if self._row.processes_kept:
            await self._become(State.PAUSED, processes_kept=False)
        if is_frozen:
            await sandbox.agent.kill("it moves to disk")
        async with service.writing("pause", self._row, launch, sandbox) as snapshot:
            stored = await service.store_files(snapshot, launch, sandbox)
            self._environment.update(await service.database.write(move, self._environment.row))
        self._mailbox.post(FreeSandbox())

    async def _tidy(self) -> None:
        """If the removal fails, the cleanup worker finds the sandbox and asks again."""
        if self._mailbox.pending(FreeSandbox):
            with contextlib.suppress(errors.ComputeUnavailable):
                await self._services.fleet[self._row.backend_id].backend.remove(
                    self._row.environment_id
                )
            self._mailbox.answer(*self._mailbox.pending(FreeSandbox))
        await self._mailbox.until(lambda: not self._mailbox.pending(Pause))

    async def _thaw(self, sandbox: Sandbox, skills: Projection, message: Resume) -> None:
        def resume(transaction: Transaction, _: object) -> EnvironmentRow:
            changes = self._changes_of(message.request) | {"processes_kept": is_frozen}
            return pauses.resume(transaction, row, self._services.clock(), changes)

        if not (is_frozen := _is_frozen(sandbox)):
            try:
                # Before the commit, or after a crash the first command would report it again.
                await sandbox.reconfigure(restart_is_known=True)
            except FilesLost as error:
                return await self._stop("lost", StopOptions(), error=error.message)
        await skills.refresh()
        row = self._environment.row
        self._environment.update(await message.admit(resume))
        self._environment.touch()
        self._mailbox.post(SkillsChanged())
        sandbox.deadline, sandbox.is_pausing = self._deadline(), False
        if isinstance(sandbox.backend, Freezes):
            sandbox.backend.thaw(row.environment_id)
        # An agent that is out of reach gets its deadline when it is attached again.
        with contextlib.suppress(errors.ExecServiceError):
            if not await sandbox.reconfigure(restart_is_known=not is_frozen):
                await sandbox.agent.kill("it had reached its deadline as it was paused")
        return None

    async def _begin_to_resume(self, message: Resume) -> None:
        def begin(transaction: Transaction, gpus: tuple[str, ...]) -> EnvironmentRow:
            changes = self._changes_of(message.request) | {"gpus": gpus, "skills_json": None}
            return environments.transition(transaction, row, State.RESUMING, changes)

        row = self._environment.row
        resuming = await message.admit(begin)
        self._environment.started = Future[None]()
        self._mailbox.post(Start())
        self._environment.update(resuming)

    async def _stop(self, reason: StopReason, stop: StopOptions, **changes: object) -> None:
        self._stop_options = stop
        await self._become(
            State.STOPPING,
            stop_reason=reason,
            stopped_at=self._row.paused_at,
            stop_order_json=stop,
            paused_at=None,
            pause_expires_at=None,
            **changes,
        )
        # They are killed unseen, since a frozen agent cannot be asked.
        for name in list(self._environment.events.running):
            self._environment.events.fail(name, None)
        self._mailbox.answer(*self._mailbox.pending(Pause, Resume), error=not_running(self._row))

    def _changes_of(self, request: ResumeEnvironmentRequest) -> dict[str, object]:
        changes: dict[str, object] = request.model_dump(
            include={"budget_snapshot"}, exclude_none=True
        )
        if wanted := request.max_runtime_seconds:
            limit, now = self._services.limits.max_runtime_seconds, self._services.clock()
            changes["max_runtime_seconds"] = self._row.granted_runtime(wanted, limit, now)
        return changes

    def _seconds_until(self, moment: datetime | None) -> float:
        assert moment
        return max((moment - self._services.clock()).total_seconds(), 0)


def _is_frozen(sandbox: Sandbox) -> bool:
    backend = sandbox.backend
    return (
        isinstance(backend, Freezes) and backend.frozen_since(sandbox.spec.sandbox_id) is not None
    )
