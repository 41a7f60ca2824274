"""One turn of one user: a hold, a manifest, an environment if it needs one, files and a charge."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

import anyio
from anyio.abc import TaskGroup

from gateway_client.billing import BudgetSnapshot
from gateway_client.client.blocking import SyncComputeClient
from gateway_client.client.handles import EnvironmentRef
from gateway_client.client.lazy import LazyEnvironment
from gateway_client.client.threads import in_own_thread
from gateway_client.contract import paths
from gateway_client.contract.admin import routes
from gateway_client.contract.egress import EgressPolicy
from gateway_client.contract.environments import (
    BackendPolicy,
)
from gateway_client.contract.errors import (
    ArtifactLimitExceeded,
    ArtifactUploadFailed,
    ExecServiceError,
)
from gateway_client.gateway.closing import Closer
from gateway_client.gateway.leases import Leases, reference_to
from gateway_client.gateway.turn import Turn, TurnResult
from gateway_client.storage.places import Scope, key_segment

log = logging.getLogger(__name__)


class TurnOptions(TypedDict, total=False):
    paths: Sequence[str]
    """What the sandbox is given: /workspace and /__global__, and any /threads/<id>."""
    project_id: str | None
    max_runtime_seconds: int | None
    """Lowered to the plan's limit, and to what the user can afford."""
    resource_class: str
    backend_policy: BackendPolicy
    image_ref: str | None
    env: dict[str, str]
    output_paths: list[str]
    allow_partial: bool
    egress_policy: EgressPolicy | None
    egress_allowlist: list[str] | None
    sync_interval_seconds: float | None
    """What was synced is registered at the end, even if the sandbox is lost."""


@dataclass(frozen=True)
class Turns:
    closer: Closer
    leases: Leases
    blocking: SyncComputeClient

    @contextlib.asynccontextmanager
    async def run(
        self, scope: Scope, tasks: TaskGroup, **options: Unpack[TurnOptions]
    ) -> AsyncIterator[Turn]:
        assert scope.thread_id
        budget = await self.closer.billing.place_hold(
            *(scope.owner, scope.thread_id),
            lease=self.leases.length,
            resource_class=options.get("resource_class", "small"),
            max_runtime_seconds=options.get("max_runtime_seconds"),
        )
        budget.project_id = scope.project_id
        self.leases.live.add(budget.hold_id)
        turn, is_over = None, anyio.Event()
        allow_partial = options.get("allow_partial", False)

        async def end() -> None:
            try:
                with anyio.CancelScope(shield=True):
                    await self._end(scope, budget, turn, allow_partial)
            finally:
                self.leases.live.discard(budget.hold_id)
                is_over.set()

        try:
            if allow_partial:
                await self.leases.allow_partial(budget.hold_id)
            turn = await self._prepare(scope, budget, options)
            yield turn
        finally:
            # In a task of the lifespan's, since asyncio's own cancellation goes through a shield.
            tasks.start_soon(end)
            with anyio.CancelScope(shield=True):
                await is_over.wait()

    async def finish(self, environment: EnvironmentRef, result: TurnResult, **order: Any) -> None:
        compute = self.closer.compute
        result.environment_id = environment.environment_id
        result.ended = ended = await compute.destroy_environment(environment, **order)
        if ended.artifacts_lost or ended.artifacts_partial:
            result.problems.append("Some results were lost, or were left behind.")
        page = await compute.admin(routes.PENDING_USAGE, environment_id=ended.environment_id)
        for record in page.records:
            await self.closer.close(record, result, wants_files=True)

    async def _prepare(self, scope: Scope, budget: BudgetSnapshot, options: TurnOptions) -> Turn:
        assert scope.thread_id
        storage = self.closer.storage
        await storage.recoveries.retry_now(scope)
        inputs = await storage.build_input_manifest(
            scope.owner, scope.thread_id, options.get("paths", paths.OUTPUT_ROOTS)
        )
        sandbox = LazyEnvironment(
            *(self.blocking, scope.owner, scope.thread_id),
            input_objects=inputs,
            idempotency_key=budget.hold_id,
            before_create=partial(self.leases.confirm, budget.hold_id),
            artifact_prefix=f"jobs/{key_segment(scope.thread_id)}/{budget.hold_id}/artifacts/",
            max_runtime_seconds=budget.effective_max_runtime_seconds,
            budget_snapshot=budget.model_dump(mode="json"),
            default_output_paths=options.get("output_paths", []),
            resource_class=options.get("resource_class", "small"),
            backend_policy=options.get("backend_policy", "auto"),
            image_ref=options.get("image_ref"),
            env=options.get("env", {}),
            egress_policy=options.get("egress_policy"),
            egress_allowlist=options.get("egress_allowlist"),
            sync_interval_seconds=options.get("sync_interval_seconds"),
        )
        return Turn(budget, inputs, sandbox, self.closer.compute, scope, self.closer, self.leases)

    async def _end(
        self, scope: Scope, budget: BudgetSnapshot, turn: Turn | None, allow_partial: bool
    ) -> None:
        """What fails here is left to reconciliation and the poll loop, and hides no other error."""
        result = turn.result if turn else TurnResult()
        try:
            if turn and (environment := await self._environment_of(scope, turn)):
                try:
                    await self.finish(environment, result, allow_partial=allow_partial)
                except (ArtifactLimitExceeded, ArtifactUploadFailed):
                    status = await self.closer.compute.get_environment_status(environment)
                    await self.leases.shrink(budget.hold_id, status.runtime_seconds)
                    raise
                result.problems += _unkept_inputs(turn)
            else:
                await self.leases.release(budget.hold_id)
        except ExecServiceError as error:
            log.error("the turn %s is not finished: %s", budget.hold_id, error)
            result.problems.append(f"{error.code}: {error}")
        except Exception:
            log.exception("the turn %s is not finished", budget.hold_id)
            result.problems.append("InternalError: the turn is not finished yet")

    async def _environment_of(self, scope: Scope, turn: Turn) -> EnvironmentRef | None:
        sandbox = turn.sandbox
        made = await in_own_thread(sandbox.close)
        self.closer.counters.compute_unavailable += sandbox.outages
        if made or not sandbox.was_asked_for:
            return made
        found = await self.leases.environment_of(scope.owner, sandbox.key)
        return reference_to(found) if found else None


def _unkept_inputs(turn: Turn) -> list[str]:
    skipped = turn.result.ended.skipped_artifacts if turn.result.ended else []
    given = [each.mount_path for each in turn.inputs if not each.read_only]
    holding = {place for path in given for place in (*paths.ancestors(path), path)}
    return [
        f"No change to {each.logical_path} is kept: {each.reason}"
        for each in skipped
        if each.logical_path in holding
    ]
