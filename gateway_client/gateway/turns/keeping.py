"""Hands a thread's environment from one turn to the next. It has one hold and one bill in all."""

import logging
import math
from dataclasses import dataclass
from datetime import timedelta

from gateway_client.billing.service import SHORTEST_TURN_SECONDS
from gateway_client.client.handles import EnvironmentRef, Run
from gateway_client.contract import paths
from gateway_client.contract.environments import State
from gateway_client.contract.errors import (
    ArtifactLimitExceeded,
    ArtifactUploadFailed,
    ComputeUnavailable,
    EnvironmentNotRunning,
    ExecServiceError,
    ScopeCleanupPending,
)
from gateway_client.database.columns import utc_now
from gateway_client.database.engine import Database
from gateway_client.gateway.closing import Closer
from gateway_client.gateway.turns import options as turn_options
from gateway_client.gateway.turns import seats
from gateway_client.gateway.turns.deadlines import Deadlines
from gateway_client.gateway.turns.files import TurnFiles
from gateway_client.gateway.turns.leases import Leases, reference_to
from gateway_client.gateway.turns.options import TurnOptions
from gateway_client.gateway.turns.seats import Abandoned, Kept
from gateway_client.gateway.turns.turn import Turn
from gateway_client.storage.places import Scope

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    kept: Kept
    used_seconds: int


@dataclass(frozen=True)
class Keeping:
    database: Database
    closer: Closer
    leases: Leases
    deadlines: Deadlines

    async def resume(self, scope: Scope, options: TurnOptions) -> Resumed | None:
        """Take the thread's kept environment, with time for a turn; or else end what is there."""
        now = utc_now()
        found = await self.database.transact(seats.take, scope, now, now + self.leases.length)
        if isinstance(found, Kept):
            hold_id = found.budget.hold_id
            self.leases.begin(hold_id)
            try:
                if resumed := await self._ready(scope, found, options):
                    return resumed
            except ComputeUnavailable:
                await self.database.transact(seats.leave, hold_id, found, now)
                raise
            except ExecServiceError as error:
                log.warning("%s cannot be resumed: %s", found.environment_id, error)
            finally:
                self.leases.end(hold_id)
            await self.database.transact(seats.leave, hold_id, None, now)
            found = Abandoned(hold_id, options.get("allow_partial", False))
        if found:
            await self._end(scope, found, options.get("allow_partial", False))
        return None

    async def keep(self, turn: Turn, run: Run, options: TurnOptions) -> Kept:
        compute, result = self.closer.compute, turn.result
        environment = EnvironmentRef(run.environment_id, run.user_id, run.thread_id)
        if (await compute.end_run(run, keep_environment=True)).ended:
            raise EnvironmentNotRunning("the environment ended during the turn")
        async with turn.changing:
            if turn.workdir is None:
                synced, result.files = await turn.files.sync_whole(environment)
                if synced.artifacts_partial:
                    first = synced.skipped_artifacts[0]
                    result.problems.append(
                        f"{first.logical_path} is not stored yet: {first.reason}"
                    )
            used = math.ceil((await compute.get_environment_status(environment)).runtime_seconds)
            turn.budget = await self.deadlines.move_if_allowed(
                environment, turn.budget, used, options["keep_seconds"]
            )
        now = utc_now()
        return Kept(
            environment_id=run.environment_id,
            budget=turn.budget,
            recipe=turn_options.recipe(options),
            inputs=turn.inputs,
            since=now,
            until=now + timedelta(seconds=turn.budget.effective_max_runtime_seconds - used),
        )

    async def _ready(self, scope: Scope, kept: Kept, options: TurnOptions) -> Resumed | None:
        assert scope.thread_id
        compute, storage = self.closer.compute, self.closer.storage
        environment = EnvironmentRef(kept.environment_id, scope.owner, scope.thread_id)
        status = await compute.get_environment_status(environment)
        plan = (await self.closer.billing.preflight(scope.owner)).plan
        wanted = (State.RUNNING, turn_options.recipe(options), plan)
        if (status.state, kept.recipe, kept.budget.plan) != wanted:
            return None
        used = math.ceil(status.runtime_seconds)
        seconds = options.get("max_runtime_seconds") or kept.budget.plan_hard_max_runtime_seconds
        kept.budget = await self.deadlines.move_if_allowed(environment, kept.budget, used, seconds)
        if kept.budget.effective_max_runtime_seconds - used < SHORTEST_TURN_SECONDS:
            return None
        if status.workdir_id is None:
            await storage.recoveries.retry_now(scope)
            files = TurnFiles(compute, storage, scope.project_id, kept.budget.hold_id, kept.inputs)
            await files.catch_up(environment, options.get("paths", paths.OUTPUT_ROOTS))
            kept.inputs = files.inputs
        return Resumed(kept, used)

    async def _end(self, scope: Scope, seat: Abandoned, allow_partial: bool) -> None:
        """Its results must be the thread's files before another environment is given those."""
        if found := await self.leases.environment_of(scope.owner, seat.hold_id):
            environment, partly = reference_to(found), seat.allow_partial or allow_partial
            try:
                await self.closer.compute.destroy_environment(environment, allow_partial=partly)
            except (ArtifactLimitExceeded, ArtifactUploadFailed) as error:
                raise ScopeCleanupPending(
                    f"the thread's last environment has not ended: {error}",
                    environment_id=found.environment_id,
                ) from None
            await self.closer.close_environment(found.environment_id)
        else:
            await self.leases.release(seat.hold_id)
        await self.database.transact(seats.clear, seat.hold_id)
