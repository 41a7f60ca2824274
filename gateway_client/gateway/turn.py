"""What an application holds while a turn is under way."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from gateway_client.billing import BudgetSnapshot
from gateway_client.billing.service import check_runtime
from gateway_client.client.compute import ComputeClient
from gateway_client.client.handles import EnvironmentRef
from gateway_client.client.lazy import LazyEnvironment
from gateway_client.client.threads import in_own_thread
from gateway_client.contract import paths as sandbox_paths
from gateway_client.contract.commands import ExecuteCommandResponse
from gateway_client.contract.environments import DestroyEnvironmentResponse, InputObject
from gateway_client.contract.errors import ComputeUnavailable
from gateway_client.gateway.closing import Closed, Closer
from gateway_client.gateway.leases import Leases
from gateway_client.storage import FileRecord
from gateway_client.storage.places import Scope


@dataclass
class TurnResult(Closed):
    environment_id: str | None = None
    """None if the turn needed no environment."""
    ended: DestroyEnvironmentResponse | None = None
    """The service's account of usage, deletions and skipped files."""


@dataclass
class Turn:
    budget: BudgetSnapshot
    inputs: list[InputObject]
    sandbox: LazyEnvironment
    """For ContainerSandboxBackend, and for other code in threads."""
    compute: ComputeClient
    _scope: Scope
    _closer: Closer
    _leases: Leases
    _changing: anyio.Lock = field(default_factory=anyio.Lock)
    result: TurnResult = field(default_factory=TurnResult)
    """Filled in when the block ends."""

    async def environment(self) -> EnvironmentRef:
        """For the methods of `compute`. The first call makes it."""
        with self._counting_outages():
            return await in_own_thread(self.sandbox.get)

    async def execute(self, command: str, **options: Any) -> ExecuteCommandResponse:
        environment = await self.environment()
        with self._counting_outages():
            return await self.compute.execute_command(environment, command, **options)

    async def extend(self, max_runtime_seconds: int) -> int:
        """Raise or lower the deadline, counted from the start. Return what was granted.

        The hold grows before the deadline does and shrinks after it, so it always covers the bill.
        """
        seconds, environment = check_runtime(max_runtime_seconds), await self.environment()
        async with self._changing:
            budget = self.budget.model_copy(update={"effective_max_runtime_seconds": seconds})
            if seconds > self.budget.effective_max_runtime_seconds:
                billing = self._closer.billing
                budget = await billing.extend_hold(self._scope.owner, self.budget, seconds)
            granted = await self.compute.extend_environment(
                environment,
                budget.effective_max_runtime_seconds,
                budget_snapshot=budget.model_dump(mode="json"),
            )
            budget.effective_max_runtime_seconds = granted.max_runtime_seconds
            self.budget = budget
            await self._leases.shrink(budget.hold_id, granted.max_runtime_seconds)
        return granted.max_runtime_seconds

    async def sync(self) -> list[FileRecord]:
        """Make the results so far the user's files, and go on running."""
        environment = await self.environment()
        async with self._changing:
            synced = await self.compute.sync_outputs(environment)
            # A file that took a folder's place, or the reverse, waits for the turn's deletions.
            given = {each.mount_path for each in self.inputs}
            folders = {folder for path in given for folder in sandbox_paths.ancestors(path)}
            fitting = [
                each
                for each in synced.artifacts
                if each.logical_path not in folders
                and given.isdisjoint(sandbox_paths.ancestors(each.logical_path))
            ]
            return await self._closer.storage.register_artifacts(
                *(environment.user_id, environment.thread_id, fitting),
                withdrawn_artifact_ids=synced.withdrawn_artifact_ids,
                project_id=self._scope.project_id,
            )

    async def add_inputs(
        self, paths: Sequence[str] = sandbox_paths.OUTPUT_ROOTS, *, overwrite: bool = False
    ) -> list[str]:
        """Bring in the files that the user has added or replaced since. Return their paths."""
        environment = await self.environment()
        async with self._changing:
            stored = await self._closer.storage.build_input_manifest(
                environment.user_id, environment.thread_id, paths
            )
            given = {(each.mount_path, each.file_id) for each in self.inputs}
            added = [
                each
                for each in stored
                if (each.mount_path, each.file_id) not in given
                # What this turn has synced came from the sandbox, which may have moved on.
                and f"/{self.budget.hold_id}/" not in each.object_key
            ]
            answer = await self.compute.add_inputs(environment, added, overwrite=overwrite)
            self.inputs = [*self.inputs, *added]
        return answer.added_paths

    @contextlib.contextmanager
    def _counting_outages(self) -> Iterator[None]:
        try:
            yield
        except ComputeUnavailable:
            self.sandbox.outages += 1
            raise
