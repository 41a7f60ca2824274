"""Probes what a new environment needs, and keeps the latest findings."""

from dataclasses import dataclass

import trio

from gateway_client.contract.admin.probes import ObjectStorageCheck, Readiness, ReadinessChecks
from gateway_client.contract.errors import ComputeUnavailable
from supervisor.health.store_monitor import StoreMonitor
from supervisor.placement.fleet import BackendSlot
from supervisor.placement.warm_pools import WarmPools
from supervisor.store import backends
from supervisor.store.database import Database

_BACKEND_SECONDS = 10


@dataclass(eq=False)
class ReadinessMonitor:
    """The source of /ready."""

    database: Database
    store_monitor: StoreMonitor
    pools: WarmPools

    def __post_init__(self) -> None:
        self._probing = trio.Lock()
        self._probed_at = float("-inf")
        self._database_fault: str | None = None

    @property
    def object_storage(self) -> ObjectStorageCheck:
        return self.store_monitor.latest

    def latest(self) -> Readiness:
        """Readiness by the latest probes, and by the drains and maintenance in force now."""
        fleet, pools = self.pools.fleet, self.pools.check()
        faults = {
            "sqlite_unavailable": self._database_fault,
            "object_storage_unreachable": self.object_storage.error,
            "maintenance": fleet.in_maintenance,
            "no_backend_available": all(slot.obstacle for slot in fleet),
        }
        fault = next((code for code, applies in faults.items() if applies), None)
        working = [slot for slot in fleet if not slot.obstacle]
        has_room = any(len(self.pools.load_of(slot).users) < slot.capacity for slot in working)
        checks = ReadinessChecks(
            sqlite=self._database_fault or "ok",
            object_storage=self.object_storage,
            backends={slot.backend_id: slot.obstacle or "healthy" for slot in fleet},
            enforced_limits={slot.backend_id: sorted(slot.enforced_limits or ()) for slot in fleet},
            warm_pools=pools,
            maintenance=fleet.in_maintenance,
            is_full=bool(working) and not has_room,
        )
        return Readiness(
            ready=fault is None,
            degraded=fault is None and bool(pools.problems),
            reason_code=fault or ("warm_pool_degraded" if pools.problems else "ok"),
            checks=checks,
        )

    async def refresh(self) -> Readiness:
        """Probe everything now, the object store with a write."""
        self.store_monitor.request_write()
        return await self.check()

    async def check(self) -> Readiness:
        """The routine check. Callers that arrive during one share the next."""
        asked_at = trio.current_time()
        async with self._probing:
            if self._probed_at <= asked_at:
                started = trio.current_time()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._probe_database)
                    nursery.start_soon(self.store_monitor.check)
                    for slot in self.pools.fleet:
                        nursery.start_soon(_probe_backend, slot)
                self._probed_at = started
        return self.latest()

    async def object_storage_outage(self) -> str | None:
        """Why the store is down, if it is. An old failure is probed again, in case it is over."""
        if self.object_storage.error or all(slot.fault for slot in self.pools.fleet):
            await self.check()
        return self.object_storage.error

    async def _probe_database(self) -> None:
        """Saving the backends' health is also the test that the database can be written."""
        faults = {slot.backend_id: slot.fault for slot in self.pools.fleet}
        try:
            await self.database.write(backends.save_health, faults)
        except ComputeUnavailable as error:
            self._database_fault = error.message
        else:
            self._database_fault = None


async def _probe_backend(slot: BackendSlot) -> None:
    try:
        with trio.fail_after(_BACKEND_SECONDS):
            await slot.check()
        slot.fault = None
    except trio.TooSlowError:
        slot.fault = f"its runtime did not answer, or finish a probe, within {_BACKEND_SECONDS} s"
    except ComputeUnavailable as error:
        slot.fault = error.message
