"""The probes, and the routes about the daemon itself."""

import os
import time
from collections import Counter
from pathlib import Path

from daemon.api.edge import answered_by_status
from gateway_client.contract.admin import probes, routes, service
from gateway_client.contract.admin.base import AdminRequest
from gateway_client.contract.environments import State
from supervisor.model.calls import Call, Handlers
from supervisor.store import audit, environments, usage
from supervisor.tree.control_plane import ControlPlane

handlers = Handlers[ControlPlane]()


@handlers.add(routes.HEALTH)
async def health(plane: ControlPlane, _: Call, __: AdminRequest) -> probes.Health:
    active = sum(
        row.user_id is not None and row.state != State.PAUSED for row in plane.registry.rows()
    )
    return probes.Health(status="ok", active_envs=active)


@handlers.add(routes.READY)
async def ready(plane: ControlPlane, _: Call, __: AdminRequest) -> probes.Ready:
    return plane.readiness.latest()


@handlers.add(routes.READINESS)
async def readiness(plane: ControlPlane, _: Call, query: probes.ReadinessQuery) -> probes.Readiness:
    return plane.readiness.latest() if query.cached else await plane.readiness.refresh()


@handlers.add(routes.STATS)
async def stats(plane: ControlPlane, _: Call, __: AdminRequest) -> service.Stats:
    fleet = plane.services.fleet
    reserved = [
        (each.state, each.sandbox.spec.resources)
        for each in plane.registry
        if each.sandbox and each.stored_row.user_id and not each.stored_row.is_on_disk
    ]
    return service.Stats(
        uptime_seconds=time.monotonic() - plane.started_at,
        maintenance=fleet.in_maintenance,
        environments=Counter(row.state for row in plane.registry.rows())
        + Counter({State.PAUSED: plane.registry.dormant_counts.total()}),
        waiting=len(plane.queue),
        reserved_cpu=sum(each.cpus for state, each in reserved if state != State.PAUSED),
        reserved_memory_bytes=sum(each.memory_bytes for _, each in reserved),
        daemon_cpu_seconds=round(time.process_time(), 2),
        daemon_memory_bytes=_rss_bytes(),
        requests=answered_by_status(),
        backend_errors={slot.backend_id: slot.backend.faults.count for slot in fleet},
        restarts=plane.supervisor.restarts,
    )


@handlers.add(routes.SUPERVISION)
async def supervision(plane: ControlPlane, _: Call, __: AdminRequest) -> service.Supervision:
    return service.Supervision(children=list(plane.supervisor.records.values()))


@handlers.add(routes.STORAGE_STATS)
async def storage_stats(plane: ControlPlane, _: Call, __: AdminRequest) -> service.StorageStats:
    return service.StorageStats(
        database_bytes=plane.services.database.size_bytes,
        environments=await plane.services.database.read(environments.count),
        pending_usage=await plane.services.database.read(usage.count_pending),
        last_backup_at=plane.backups.latest_at,
        object_storage=plane.readiness.object_storage,
    )


@handlers.add(routes.BACKUP)
async def backup(plane: ControlPlane, call: Call, _: AdminRequest) -> service.Backup:
    path, size = await plane.backups.make()
    await plane.services.database.write(audit.record, call.audit_event, path=str(path))
    return service.Backup(path=str(path), size_bytes=size)


@handlers.add(routes.AUDIT_LOG)
async def audit_log(plane: ControlPlane, _: Call, query: service.AuditQuery) -> service.AuditPage:
    return await plane.services.database.read(audit.page, query)


def _rss_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
