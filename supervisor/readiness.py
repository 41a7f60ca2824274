"""Probes what a new environment needs, and keeps the latest findings."""

import trio

from gateway_client.contract.admin import ObjectStorageCheck, Readiness, ReadinessChecks
from gateway_client.contract.errors import ComputeUnavailable, ObjectStorageUnavailable
from runtime.backend import Backend, Limit
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.store import ObjectStore, probe
from supervisor.store.database import Database


class ReadinessMonitor:
    def __init__(
        self,
        database: Database,
        objects: ObjectStore,
        storage: ObjectStorageSettings,
        backend: Backend,
        enforced_limits: frozenset[Limit],
    ) -> None:
        self._database = database
        self._objects = objects
        self._storage = storage
        self._backend = backend
        self._enforced_limits = enforced_limits
        self._probing = trio.Lock()
        self._probed_at = float("-inf")
        self._latest: Readiness | None = None

    async def latest(self) -> Readiness:
        return self._latest or await self.refresh()

    async def refresh(self) -> Readiness:
        """Callers that arrive during a probe share the next one."""
        asked_at = trio.current_time()
        async with self._probing:
            if self._latest is None or self._probed_at <= asked_at:
                started = trio.current_time()
                self._latest = await self._probe()
                self._probed_at = started
        return self._latest

    async def require_object_storage(self) -> None:
        """An environment whose results have nowhere to go is not worth starting."""
        check = (await self.latest()).checks.object_storage
        if check.error:
            check = (await self.refresh()).checks.object_storage
        if check.error:
            raise ObjectStorageUnavailable(check.error)

    async def _probe(self) -> Readiness:
        database_fault = backend_fault = None
        try:
            await self._database.probe()
        except ComputeUnavailable as error:
            database_fault = error.message
        try:
            await self._backend.check()
        except ComputeUnavailable as error:
            backend_fault = error.message
        storage = await self._probe_object_storage()
        faults = {
            "sqlite_unavailable": database_fault,
            "object_storage_unreachable": storage.error,
            "no_backend_available": backend_fault,
        }
        reason = next((code for code, fault in faults.items() if fault), "ok")
        backend_id = self._backend.backend_id
        checks = ReadinessChecks(
            sqlite=database_fault or "ok",
            object_storage=storage,
            backends={backend_id: backend_fault or "healthy"},
            enforced_limits={backend_id: sorted(self._enforced_limits)},
        )
        return Readiness(ready=reason == "ok", degraded=False, reason_code=reason, checks=checks)

    async def _probe_object_storage(self) -> ObjectStorageCheck:
        started, fault = trio.current_time(), None
        try:
            await probe(self._objects, self._storage.artifact_prefix)
        except ObjectStorageUnavailable as error:
            fault = error.message
        return ObjectStorageCheck(
            status="unreachable" if fault else "ok",
            bucket=self._storage.bucket,
            endpoint=self._storage.location,
            probe_duration_ms=round((trio.current_time() - started) * 1000),
            error=fault,
        )
