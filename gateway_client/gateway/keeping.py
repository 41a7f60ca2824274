"""Hands a thread's environment from one turn to the next. It has one hold and one bill in all."""

import math
from dataclasses import dataclass
from datetime import timedelta

from gateway_client.billing.service import SHORTEST_TURN_SECONDS
from gateway_client.client.handles import EnvironmentRef, Run
from gateway_client.contract.environments import State
from gateway_client.contract.errors import (
    ArtifactLimitExceeded,
    ArtifactUploadFailed,
    EnvironmentNotRunning,
    ExecServiceError,
    ScopeCleanupPending,
)
from gateway_client.database.columns import utc_now
from gateway_client.database.engine import Database
from gateway_client.gateway import options as turn_options
from gateway_client.gateway import seats
from gateway_client.gateway.closing import Closer
from gateway_client.gateway.deadlines import Deadlines
from gateway_client.gateway.leases import Leases, reference_to
from gateway_client.gateway.options import TurnOptions
from gateway_client.gateway.seats import Abandoned, Kept
from gateway_client.gateway.turn import Turn
from gateway_client.storage.places import Scope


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
            try:
                if resumed := await self._make_time(scope, found, options):
                    return resumed
            except ExecServiceError:
                await self.database.transact(seats.leave, hold_id, found, now)
                raise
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
                    result.problems.append("Some results are not stored yet.")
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

    async def _make_time(self, scope: Scope, kept: Kept, options: TurnOptions) -> Resumed | None:
        assert scope.thread_id
        environment = EnvironmentRef(kept.environment_id, scope.owner, scope.thread_id)
        status = await self.closer.compute.get_environment_status(environment)
        if status.state != State.RUNNING or kept.recipe != turn_options.recipe(options):
            return None
        used = math.ceil(status.runtime_seconds)
        wanted = options.get("max_runtime_seconds") or kept.budget.plan_hard_max_runtime_seconds
        try:
            kept.budget = await self.deadlines.move_if_allowed(
                environment, kept.budget, used, wanted
            )
        except EnvironmentNotRunning:
            return None
        has_time = kept.budget.effective_max_runtime_seconds - used >= SHORTEST_TURN_SECONDS
        return Resumed(kept, used) if has_time else None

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
