"""Which turns are alive, and what to do about those that are not.

A turn's hold id is also its create's idempotency key. So the service can always say whether a hold
has an environment, even if the turn never heard its answer.
"""

import logging
from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from gateway_client.billing import holds
from gateway_client.client.compute import ComputeClient
from gateway_client.client.handles import EnvironmentRef
from gateway_client.contract.admin import routes
from gateway_client.contract.admin.environments import EnvironmentDetail
from gateway_client.contract.environments import State
from gateway_client.contract.errors import ComputeQuotaExceeded, ExecServiceError
from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.database.engine import Database
from gateway_client.gateway.counters import Counters

log = logging.getLogger(__name__)


class Leases:
    def __init__(
        self, database: Database, compute: ComputeClient, counters: Counters, length: timedelta
    ) -> None:
        self._database = database
        self._compute = compute
        self._counters = counters
        self.length = length
        self.live: set[str] = set()
        """The holds of this process's turns."""

    async def renew(self) -> None:
        if self.live:
            await self._database.transact(holds.renew, list(self.live), utc_now() + self.length)

    def confirm(self, hold_id: str) -> None:
        """Before a create, so that a process that was frozen spends nothing unheld. It blocks."""
        if not self._database.run(holds.renew, [hold_id], utc_now() + self.length):
            raise ComputeQuotaExceeded("this turn's hold has lapsed; begin another turn")

    async def release(self, hold_id: str) -> None:
        await self._database.transact(holds.release, hold_id)

    async def environment_of(self, user_id: str, hold_id: str) -> EnvironmentDetail | None:
        """A start that failed has given its key back, and is not billed."""
        page = await self._compute.admin(
            routes.ENVIRONMENTS, user_id=user_id, idempotency_key=hold_id
        )
        return page.environments[0] if page.environments else None

    async def reconcile(self, hold_prefix: str, live_threads: Collection[str] | None) -> list[str]:
        """Return the environments that were ended."""
        # A hold is older than its environment, so in this order no new turn looks abandoned.
        running = await self._running(hold_prefix)
        now, held = utc_now(), await self._database.rows(sa.select(tables.holds))
        alive = self.live | {row["hold_id"] for row in held if row["lease_until"] > now}
        ended = []
        for each in running:
            is_wanted = live_threads is None or each.thread_id in live_threads
            if (each.idempotency_key not in alive or not is_wanted) and await self._end(each):
                ended.append(each.environment_id)
        for row in held:
            hold_id = row["hold_id"]
            if hold_id not in alive and not await self._is_owed(row["user_uid"], hold_id):
                is_released = await self._database.transact(holds.release, hold_id, now)
                self._counters.holds_released += is_released
        return ended

    async def _running(self, hold_prefix: str) -> list[EnvironmentDetail]:
        found: list[EnvironmentDetail] = []
        before_id = None
        while True:
            page = await self._compute.list_all_environments(
                state=State.RUNNING, limit=1000, before_id=before_id
            )
            found += page.environments
            if (before_id := page.next_before_id) is None:
                return [e for e in found if (e.idempotency_key or "").startswith(hold_prefix)]

    async def _end(self, environment: EnvironmentDetail) -> bool:
        log.warning("ending %s, whose turn is gone", environment.environment_id)
        try:
            await self._compute.destroy_environment(reference_to(environment))
        except ExecServiceError as error:
            log.error("%s did not end: %s", environment.environment_id, error)
            return False
        self._counters.environments_reconciled += 1
        return True

    async def _is_owed(self, user_id: str, hold_id: str) -> bool:
        """An operator may also have marked the record as settled, to waive it."""
        environment = await self.environment_of(user_id, hold_id)
        if environment is None:
            return False
        page = await self._compute.admin(
            routes.PENDING_USAGE, environment_id=environment.environment_id
        )
        return not any(record.settled for record in page.records)


def reference_to(environment: EnvironmentDetail) -> EnvironmentRef:
    assert environment.user_id
    assert environment.thread_id
    return EnvironmentRef(environment.environment_id, environment.user_id, environment.thread_id)
