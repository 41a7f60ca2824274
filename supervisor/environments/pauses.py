"""The tools that pause and resume, and the watch on what paused sandboxes hold of their host."""

import math
from dataclasses import dataclass
from pathlib import Path

from gateway_client.contract import snapshots as contract
from gateway_client.contract import tools
from gateway_client.contract.environments import State
from gateway_client.contract.signing import canonical_json
from supervisor.environments.environment import Environment, not_running
from supervisor.environments.mailbox import FreeSandbox, Pause
from supervisor.environments.manager import ResourceManager
from supervisor.environments.registry import Registry
from supervisor.environments.resumer import Resumer
from supervisor.environments.sizes import require_at_most
from supervisor.environments.task.pausing import finish_if_frozen
from supervisor.model.calls import Call, Handlers
from supervisor.model.rows import EnvironmentRow
from supervisor.placement.scheduler import Load
from supervisor.snapshots.settings import SnapshotSettings


@dataclass(frozen=True)
class Pauses:
    """`note_change` must get each environment's changes of state."""

    handlers = Handlers["Pauses"]()

    settings: SnapshotSettings
    manager: ResourceManager
    resumer: Resumer
    registry: Registry

    @handlers.add(tools.PAUSE_ENVIRONMENT)
    async def pause(
        self, _: Call, request: contract.PauseEnvironmentRequest
    ) -> contract.PauseEnvironmentResponse:
        environment = await self.manager.live(request.environment_id)
        await environment.ask(Pause(request), State.RUNNING, State.PAUSED)
        row = environment.stored_row
        if row.state != State.PAUSED or row.pause_expires_at is None:
            raise not_running(row)
        return contract.PauseEnvironmentResponse(
            state=row.state,
            expires_at=row.pause_expires_at,
            runtime_seconds=row.runtime_seconds(self.manager.services.clock()),
            processes_kept=row.processes_kept,
        )

    @handlers.add(tools.RESUME_ENVIRONMENT)
    async def resume(
        self, call: Call, request: contract.ResumeEnvironmentRequest
    ) -> contract.ResumeEnvironmentResponse:
        size = len(canonical_json(request.budget_snapshot))
        require_at_most("budget_snapshot", size, self.manager.services.limits.max_command_bytes)
        environment = await self.manager.live(request.environment_id)
        await self.resumer.resume(environment, call.principal, request, call.caller)
        return self.as_resumed(environment.stored_row)

    def as_resumed(self, row: EnvironmentRow) -> contract.ResumeEnvironmentResponse:
        """The answer for an environment that runs again."""
        assert row.max_runtime_seconds
        return contract.ResumeEnvironmentResponse(
            state=row.state,
            processes_kept=row.processes_kept,
            max_runtime_seconds=row.max_runtime_seconds,
            runtime_seconds=row.runtime_seconds(self.manager.services.clock()),
            deadline=row.deadline,
        )

    async def recover(self) -> None:
        """Complete the pauses that a crash interrupted, so that no call reads a stale RUNNING."""
        for each in self.registry:
            if each.state == State.RUNNING:
                await finish_if_frozen(each, self.manager.services, self.settings)

    def note_change(self, _: EnvironmentRow, after: EnvironmentRow) -> None:
        """Frozen sandboxes take only the room on their backend that running ones leave."""
        if after.state == State.RUNNING and (frozen := self._frozen(after.backend_id)):
            slot = self.manager.services.fleet[after.backend_id]
            room = slot.capacity - len(Load.of(slot, self.registry.rows()).users)
            _free(frozen[: max(len(frozen) - room, 0)])

    def relieve_memory(self) -> None:
        """If the host is short of memory, move the older half of the frozen ones to disk."""
        frozen = self._frozen("local")
        if frozen and _available_memory_percent() < self.settings.min_free_memory_percent:
            _free(frozen[: math.ceil(len(frozen) / 2)])

    def _frozen(self, backend_id: str) -> list[Environment]:
        """Those that are not on their way to disk, the longest paused first."""
        frozen = [
            each
            for each in self.registry
            if (each.state, each.stored_row.backend_id) == (State.PAUSED, backend_id)
            and each.stored_row.processes_kept
            and not each.mailbox.pending(FreeSandbox)
        ]
        return sorted(frozen, key=lambda each: each.stored_row.paused_at or each.row.created_at)


def _free(environments: list[Environment]) -> None:
    for each in environments:
        each.mailbox.post(FreeSandbox())


def _available_memory_percent() -> float:
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    sizes = {name: int(size) for name, size, *_ in lines}
    return 100 * sizes["MemAvailable:"] / sizes["MemTotal:"]
