"""One environment's task. It owns the sandbox, and after admission only it changes the state.

Each state has one phase, which needs only the stored row and reads its messages from the mailbox.
So after a crash of this task or of the whole daemon, recovery is running the task again.
Cancelling the task detaches from the sandbox and leaves it running.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.errors import ExecServiceError
from runtime.backends.base import SandboxSpec
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import background_nursery
from runtime.egress.policy import Egress
from runtime.egress.secrets import EgressWithSecrets
from supervisor.environments import mailbox
from supervisor.environments.environment import Environment
from supervisor.environments.fork_barrier import interrupted
from supervisor.environments.services import Services
from supervisor.environments.task import warm
from supervisor.environments.task.breaker import StoreBreaker
from supervisor.environments.task.paused import Paused
from supervisor.environments.task.phase import Phase
from supervisor.environments.task.running import Running
from supervisor.environments.task.starting import Starting
from supervisor.environments.task.stopping import Stopping
from supervisor.environments.tools import endings
from supervisor.environments.transfer.baseline import Baseline
from supervisor.environments.transfer.file_sync import FileSync
from supervisor.model import states
from supervisor.model.rows import Launch, StopOptions
from supervisor.skills.projection import Projection
from supervisor.snapshots.service import Snapshots
from supervisor.store import environments

# These are not kept for a restarted task. It starts from the row, and senders can try again.
_ANSWERED_AT_EXIT = (
    *(mailbox.Start, mailbox.Claimed, mailbox.Stop, mailbox.Extend, mailbox.Idle),
    *(mailbox.Pause, mailbox.Resume, mailbox.RollBack, mailbox.AgentLost, mailbox.Evicted),
)


class Lifecycle(Phase):
    """Runs the phases in order. The supervisor calls `run` again if it fails."""

    def __init__(self, services: Services, snapshots: Snapshots, environment: Environment) -> None:
        self._breaker = StoreBreaker(services, environment.mailbox)
        super().__init__(replace(services, objects=self._breaker.store), environment)
        self._snapshots = snapshots
        self._baseline: Baseline | None = None

    async def run(self, is_store_down: Callable[[], object]) -> None:
        """Return when the environment needs no task. `is_store_down` is the latest health check."""
        error: ExecServiceError | None = errors.ComputeUnavailable(
            "the service could not finish this; send the call again"
        )
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._breaker.run, is_store_down)
                while self._environment.needs_task:
                    await self._run_next()
                nursery.cancel_scope.cancel()
            error = None
        finally:
            self._environment.calls = None
            # A message that has just come for one on disk is for its next task.
            if error or not self._row.is_on_disk:
                self._answer_all(error)

    def _answer_all(self, error: ExecServiceError | None) -> None:
        self._environment.started.settle(error)
        for start in self._mailbox.pending(mailbox.Start):
            if start.fork:
                start.fork.fail(interrupted())
        self._mailbox.answer(*self._mailbox.pending(*_ANSWERED_AT_EXIT), error=error)

    async def _run_next(self) -> None:
        """An environment has a new sandbox after each rollback, and each pause on disk."""
        launch, stop = await self._load()
        if launch is None:
            return
        if self._row.is_on_disk:
            await Paused(self._services, self._environment, self._snapshots).on_disk()
            return
        if self._row.state == State.RESUMING:
            await self._prepare_to_resume(launch)
        async with background_nursery() as nursery:
            await self._run_sandbox(self._sandbox_for(launch, nursery), launch, stop)
        if self._row.is_on_disk:
            self._environment.sandbox = self._environment.tools = None

    async def _prepare_to_resume(self, launch: Launch) -> None:
        """The new sandbox has the old one's id. If that cannot be removed, its start fails."""
        slot = self._services.fleet[self._row.backend_id]
        with contextlib.suppress(errors.ComputeUnavailable):
            await slot.backend.remove(self._row.environment_id)
        launch.egress, launch.base_id = launch.egress.under(slot.egress), None
        launch.workdir = launch.workdir and replace(launch.workdir, used_bytes=None)

    def _sandbox_for(self, launch: Launch, nursery: trio.Nursery) -> Sandbox:
        row, slot = self._row, self._services.fleet[self._row.backend_id]
        spec = SandboxSpec(
            row.environment_id,
            launch.image or row.image,
            launch.resources,
            row.gpus,
            row.resource_class,
            launch.egress.is_direct,
            launch.workdir,
            launch.is_root,
            launch.oci_runtime,
            launch.base_id,
        )
        sandbox = Sandbox(
            slot.backend, spec, launch.variables, nursery, self._environment.events.note_refusal
        )
        sandbox.commands_started = self._environment.row.command_count
        self._environment.sandbox = sandbox
        return sandbox

    def _egress_for(self, launch: Launch) -> Egress:
        if not launch.secrets:
            return launch.egress
        policy, allowlist = launch.egress.policy, launch.egress.allowlist
        authority = self._services.authority
        return EgressWithSecrets(policy, allowlist, secrets=launch.secrets, authority=authority)

    async def _run_sandbox(self, sandbox: Sandbox, loaded: Launch, stop: StopOptions) -> None:
        """Return when the environment has finished, or has left this sandbox."""
        services, environment, snapshots = self._services, self._environment, self._snapshots
        launch: Launch | None = loaded
        if self._row.state in states.WARM:
            await warm.stand_by(services, environment, sandbox)
            launch, stop = await self._load()
        if launch is None:
            return
        sandbox.egress, sandbox.owner = self._egress_for(launch), self._row.user_id
        skills = Projection(services.database, services.skills, sandbox, self._row, launch)
        running = Running(services, environment, snapshots, sandbox, skills)
        if self._row.state in (State.RUNNING, State.PAUSED):
            await endings.adopt(services.database, environment.events)
        if self._row.state in (State.CREATING, State.WARM_BINDING, State.RESUMING):
            self._baseline = await Starting(services, environment, snapshots, sandbox, launch).run(
                skills
            )
            if self._row.state in states.FINISHED:
                return
        elif self._row.state == State.RUNNING:
            await running.adopt()
        elif stop.options.force_destroy and self._row.state != State.PAUSED:
            self._mailbox.post(mailbox.Stop(stop))  # The force-destroy that a crash interrupted.
        file_sync = FileSync(services, sandbox, self._row, launch, self._baseline)
        while self._row.state in (State.RUNNING, State.PAUSED) and not self._row.is_on_disk:
            if self._row.state == State.RUNNING:
                stop = await running.serve(file_sync)
            else:
                stop = await Paused(services, environment, snapshots).in_sandbox(
                    sandbox, launch, skills
                )
        if self._row.state in (State.PAUSED, State.RESUMING):
            self._baseline = None
            return
        await Stopping(services, environment, snapshots, sandbox, file_sync).run(stop)

    async def _load(self) -> tuple[Launch | None, StopOptions]:
        # Not `read`: its snapshot could be older than a claim that has already updated the row.
        row, self._environment.launch, stop = await self._services.database.write(
            environments.load, self._row.environment_id
        )
        self._environment.update(row)
        return self._environment.launch, stop
