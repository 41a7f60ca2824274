"""Pauses and resumes a kept environment, and keeps its hold as large as its deadline."""

import math
from dataclasses import dataclass

from gateway_client.billing.service import SHORTEST_TURN_SECONDS
from gateway_client.client.handles import EnvironmentRef
from gateway_client.contract import errors
from gateway_client.database.columns import utc_now
from gateway_client.gateway.turns.hold_leases import HoldLeases
from gateway_client.gateway.turns.thread_leases import Kept


@dataclass(frozen=True)
class Pauses:
    """Each method updates its `kept` after every step, so that it is right even after an error."""

    leases: HoldLeases

    async def pause(self, environment: EnvironmentRef, kept: Kept, require_freezer: bool) -> None:
        """Pause it until `kept.until`, and release the part of its hold that it has not used."""
        paused = await self.leases.settler.compute.pause_environment(
            environment,
            expires_in_seconds=max((kept.until - utc_now()).total_seconds(), 1),
            require_freezer=require_freezer,
            # The service raises this to the time used, so nobody can resume it beyond its hold.
            max_runtime_seconds=1,
        )
        # The operator's limit may be lower.
        kept.until, kept.is_paused = min(kept.until, paused.expires_at), True
        kept.paused_after_seconds = paused.runtime_seconds
        used = {"effective_max_runtime_seconds": math.ceil(paused.runtime_seconds)}
        kept.budget = kept.budget.model_copy(update=used)
        await self.leases.shrink(kept.budget.hold_id, paused.runtime_seconds)
        kept.is_pause_due = False

    async def resume(
        self, environment: EnvironmentRef, kept: Kept, used: int, seconds: int, wait: float | None
    ) -> bool:
        """Let it run for up to `seconds` more, and return whether it still has its processes.

        Raises:
            ComputeQuotaExceeded: The plan and the balance do not cover another minute.
        """
        kept.is_pause_due = True
        kept.budget = await self.leases.cover(environment.user_id, kept.budget, used, seconds)
        if kept.budget.effective_max_runtime_seconds - used < SHORTEST_TURN_SECONDS:
            raise errors.ComputeQuotaExceeded("the balance does not cover another minute")
        resumed = await self.leases.settler.compute.resume_environment(
            environment,
            max_runtime_seconds=kept.budget.effective_max_runtime_seconds,
            budget_snapshot=kept.budget.model_dump(mode="json"),
            wait_seconds=wait,
        )
        kept.budget.effective_max_runtime_seconds = resumed.max_runtime_seconds
        return resumed.processes_kept
