"""The RUNNING phase: it serves calls until the environment stops, is paused or is rolled back."""

import contextlib

import structlog
import trio

from gateway_client.contract.environments import DestroyOptions, State
from gateway_client.contract.errors import ExecServiceError
from runtime.backends.base import OutOfReach, SandboxGone
from runtime.backends.connection import SandboxLost
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import background_nursery, cancel_when
from supervisor.environments.environment import Environment, not_running
from supervisor.environments.mailbox import (
    AgentLost,
    Evicted,
    Extend,
    Idle,
    Message,
    Pause,
    Preempted,
    RollBack,
    SkillsChanged,
    Stop,
)
from supervisor.environments.services import Services
from supervisor.environments.task.deadline import Deadline
from supervisor.environments.task.pausing import Pausing, finish_if_frozen
from supervisor.environments.task.phase import Phase
from supervisor.environments.tools import activity, endings
from supervisor.environments.tools.calls import CallInterrupted, Calls
from supervisor.environments.tools.dispatch import SandboxTools
from supervisor.environments.transfer.file_sync import FileSync
from supervisor.model.rows import StopOptions, StopReason
from supervisor.skills.projection import Projection
from supervisor.snapshots.service import Snapshots

_SKILLS_RETRY_SECONDS = 5
_REASONS: dict[type[Message], StopReason] = {
    Stop: "destroyed",
    Idle: "idle",
    Preempted: "preempted",
    AgentLost: "lost",
    Evicted: "evicted",
}

log = structlog.get_logger()


class Running(Phase):
    def __init__(
        self,
        services: Services,
        environment: Environment,
        snapshots: Snapshots,
        sandbox: Sandbox,
        skills: Projection,
    ) -> None:
        super().__init__(services, environment)
        self._sandbox, self._skills = sandbox, skills
        self._snapshot_settings = snapshots.settings
        self._pausing = Pausing(services, environment, snapshots, sandbox)

    async def adopt(self) -> None:
        """Attach to a sandbox that was running before this task began."""
        if await finish_if_frozen(self._environment, self._services, self._snapshot_settings):
            return
        # The grants may have changed while no daemon was running.
        self._mailbox.post(SkillsChanged())
        self._sandbox.deadline = self._deadline()
        try:
            await self._sandbox.agent.attach()
        except SandboxGone as error:
            await self._become_orphan(error=str(error))
            self._mailbox.answer(
                *self._mailbox.pending(Pause, RollBack), error=not_running(self._row)
            )
        except OutOfReach:
            return  # `serve` goes on trying to reach it.

    async def serve(self, file_sync: FileSync) -> StopOptions:
        """Return once the bill has ended and user code has stopped, with the options of a stop."""
        environment, mailbox, sandbox = self._environment, self._mailbox, self._sandbox
        deadline, stop = Deadline(self._services, environment, sandbox), StopOptions()
        tools = SandboxTools(
            sandbox,
            self._services.limits,
            environment.events,
            file_sync,
            Deadline.handlers.bind(deadline),
        )
        environment.tools = tools
        async with trio.open_nursery() as nursery:
            calls = environment.calls = Calls(tools, nursery)
            # Time in which no call could have been served is not idleness.
            environment.excuse_since(self._row.last_seen_at)
            mailbox.wake()
            nursery.start_soon(self._run_helpers, tools, deadline)
            with deadline.scope:
                async with cancel_when(lambda: mailbox.receive(*_REASONS)):
                    await self._pausing.receive(tools)
            environment.calls = None
            if is_stop := self._row.state == State.RUNNING:
                ending = None if deadline.scope.cancelled_caught else mailbox.pending(*_REASONS)[0]
                stop = await self._stop(_REASONS[type(ending)] if ending else "deadline")
            mailbox.answer(*mailbox.pending(Extend, RollBack), error=not_running(self._row))
            if is_stop:
                mailbox.answer(*mailbox.pending(Pause), error=not_running(self._row))
                calls.drain(not_running(self._row))
            else:
                # What was true of the running sandbox is no reason to stop a paused one.
                mailbox.answer(*mailbox.pending(Idle, AgentLost, Evicted))
                row = self._row
                message = not_running(row).message
                calls.drain(
                    CallInterrupted(message, environment_id=row.environment_id, state=row.state), 0
                )
        if self._row.is_on_disk or self._row.state == State.RESUMING:
            with contextlib.suppress(ExecServiceError):
                await sandbox.agent.kill("its files are in a snapshot")
        return stop

    async def _stop(self, reason: StopReason) -> StopOptions:
        """Store the end of the bill, and then stop user code."""
        mailbox = self._mailbox
        stop = next((each.options for each in mailbox.pending(Stop)), StopOptions())
        evicted = next(iter(mailbox.pending(Evicted)), None)
        if evicted and not mailbox.pending(Stop):
            # The workspace cannot be kept, so a file past a limit must not hold up the others.
            stop = StopOptions(options=DestroyOptions(allow_partial=True))
        if reason == "lost":
            await self._become_orphan(stop_order_json=stop, error=self._sandbox.agent.loss)
        else:
            end = self._row.deadline if reason == "deadline" else self._services.clock()
            await self._become(
                State.STOPPING,
                stop_reason=reason,
                stopped_at=self._row.billable_end(end),
                stop_order_json=stop,
                **({"error": evicted.cause} if evicted else {}),
            )
        with trio.CancelScope(shield=True):
            halted = await self._sandbox.halt("timeout" if reason == "deadline" else "stopped")
        events, limits = self._environment.events, self._sandbox.spec.resources
        if halted and halted.totals:
            events.note_resources(
                **vars(halted.totals),
                memory_limit_bytes=limits.memory_bytes,
                disk_limit_bytes=limits.disk_bytes,
            )
        await endings.ask(self._sandbox, events)
        return stop

    async def _run_helpers(self, tools: SandboxTools, deadline: Deadline) -> None:
        """Whatever may take long in this phase runs here, so that it delays no stop."""
        events = self._environment.events
        async with background_nursery() as nursery:
            nursery.start_soon(self._watch_agent)
            nursery.start_soon(self._watch_eviction)
            nursery.start_soon(deadline.receive_extensions)
            nursery.start_soon(self._receive_skill_changes)
            nursery.start_soon(
                activity.watch, self._sandbox, self._environment.touch, events.note_activity
            )
            nursery.start_soon(endings.follow, self._sandbox, events)
            nursery.start_soon(tools.file_sync.sync_at_intervals)
            await self._environment.until(lambda: self._row.state != State.RUNNING)

    async def _watch_agent(self) -> None:
        with contextlib.suppress(SandboxLost):
            await self._sandbox.agent.keep_connected()
        self._mailbox.post(AgentLost())

    async def _watch_eviction(self) -> None:
        cause = await self._sandbox.backend.until_evicted(self._row.environment_id)
        self._mailbox.post(Evicted(cause))

    async def _receive_skill_changes(self) -> None:
        while True:
            await self._mailbox.receive(SkillsChanged)
            changes = self._mailbox.pending(SkillsChanged)
            try:
                await self._skills.refresh()
                self._mailbox.answer(*changes)
            except ExecServiceError as error:
                log.warning("skills are not current", operation="skills", error=error.message)
                await trio.sleep(_SKILLS_RETRY_SECONDS)

    async def _become_orphan(self, **changes: object) -> None:
        await self._become(State.ORPHAN, **self._environment.row.loss_columns(), **changes)
