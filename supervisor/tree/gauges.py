"""The metrics that describe the present. They are computed for each scrape.

Every label's values come from the operator or from a fixed list, never from a user.
"""

import contextlib
import math
from collections import Counter
from typing import get_args

import trio
from prometheus_client import Gauge

from gateway_client.contract.admin.images import ImageState
from gateway_client.contract.environments import State
from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.images.maintenance import pattern_bytes
from supervisor.model import states
from supervisor.model.rows import EnvironmentRow
from supervisor.store import snapshots, usage
from supervisor.tree.control_plane import ControlPlane

_BACKEND = ["backend_type", "backend_id"]
_POOL = [*_BACKEND, "resource_class", "image_ref"]


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"exec_service_{name}", meaning, labels)


_ACTIVE = _gauge(
    "active_environments", "Unfinished environments.", "state", "backend_type", "resource_class"
)
_ON_BACKEND = _gauge("backend_active_environments", "Unfinished, by backend.", *_BACKEND, "state")
_HEALTH = _gauge("backend_health", "1 if the latest health check passed.", *_BACKEND)
_CAPACITY = _gauge("backend_capacity", "The most environments that it runs at once.", *_BACKEND)
_FREE = _gauge("backend_free_bytes", "Free for sandboxes at its latest passed check.", *_BACKEND)
_PENDING = _gauge("pending_usage_total", "Usage records that are not settled.")
_PENDING_AGE = _gauge("pending_usage_oldest_seconds", "The age of the oldest of them, or 0.")
_DATABASE_PROBE = _gauge("storage_probe_seconds", "For this scrape's read and the latest commit.")
_STORE_PROBE = _gauge("object_storage_probe_seconds", "For the latest probe of the store.")
_SIZE = _gauge("storage_size_bytes", "The database with its log.")
_BACKUP = _gauge("last_backup_timestamp_seconds", "When the newest backup was made, or 0.")
_IDLE = _gauge("warm_pool_idle_total", "Ready warm sandboxes.", *_POOL)
_WARMING = _gauge("warm_pool_warming_total", "Starting warm sandboxes.", *_POOL)
_DEGRADED = _gauge("warm_pool_degraded", "1 if the pool cannot reach its minimum.", *_POOL)
_IMAGES = _gauge("images", "Images that were registered at run time.", "state")
_PATTERN_BYTES = _gauge("image_pattern_bytes", "What counts against images.disk_budget.")
_STUCK = _gauge("stopping_failed_current", "Environments in STOPPING_FAILED.")
_PAUSED = _gauge("paused_environments", "By where they are: frozen, moving or disk.", "kind")
_SNAPSHOTS = _gauge("snapshots", "In the object store: snapshot or pause.", "purpose")
_SNAPSHOT_BYTES = _gauge("snapshot_bytes", "What they take there.", "purpose")
_CACHE_BYTES = _gauge("snapshot_cache_bytes", "Snapshots that are kept unpacked on this host.")
_TASKS = _gauge("tasks", "The event loop's tasks.")
_READY = _gauge("ready", "1 if /ready says so.")
_REASON = _gauge("readiness", "1, for the reason that /ready gives.", "reason_code")


async def refresh(plane: ControlPlane) -> None:
    """Set every gauge to its present value."""
    await _refresh_database(plane)
    backed_up_at = await plane.backups.find_latest_at()
    _BACKUP.set(backed_up_at.timestamp() if backed_up_at else 0)
    readiness = plane.readiness.latest()
    _TASKS.set(trio.lowlevel.current_statistics().tasks_living)
    _READY.set(readiness.ready)
    _REASON.clear()
    _REASON.labels(readiness.reason_code).set(1)
    _STORE_PROBE.set(readiness.checks.object_storage.probe_duration_ms / 1000)

    rows = plane.registry.rows()
    _STUCK.set(sum(row.state == State.STOPPING_FAILED for row in rows))
    by_class = Counter((row.state, row.backend_type, row.resource_class) for row in rows)
    by_backend = Counter((row.backend_id, row.state) for row in rows)
    for dormant, number in (+plane.registry.dormant_counts).items():
        by_class[State.PAUSED, dormant.backend_type, dormant.resource_class] += number
        by_backend[dormant.backend_id, State.PAUSED] += number
    _ACTIVE.clear()
    for slot in plane.services.fleet:
        backend = (slot.backend.backend_type, slot.backend_id)
        _HEALTH.labels(*backend).set(slot.fault is None)
        _CAPACITY.labels(*backend).set(slot.capacity)
        if "free_bytes" in slot.facts:
            _FREE.labels(*backend).set(float(slot.facts["free_bytes"]))
        for state in states.UNFINISHED:
            _ON_BACKEND.labels(*backend, state).set(by_backend[slot.backend_id, state])
        for name in plane.services.catalogue.resource_classes:
            _ACTIVE.labels(State.RUNNING, backend[0], name).set(0)
    for labels, number in by_class.items():
        _ACTIVE.labels(*labels).set(number)

    by_kind = Counter(_kind_of_pause(row) for row in rows if row.state == State.PAUSED)
    by_kind["disk"] += plane.registry.dormant_counts.total()
    for kind in ("frozen", "moving", "disk"):
        _PAUSED.labels(kind).set(by_kind[kind])
    _CACHE_BYTES.set(plane.snapshots.cache.size_bytes)

    by_state = Counter(row.state for row in plane.images.table.rows)
    for image_state in get_args(ImageState):
        _IMAGES.labels(image_state).set(by_state[image_state])
    _PATTERN_BYTES.set(pattern_bytes(plane.images.table.rows))

    for gauge in (_IDLE, _WARMING, _DEGRADED):
        gauge.clear()
    for pool in plane.pools:
        slot, wanted = pool.slot, pool.requirements
        named = (slot.backend.backend_type, slot.backend_id, wanted.class_name, wanted.image.name)
        _IDLE.labels(*named).set(plane.pools.count(pool, State.WARM_IDLE))
        _WARMING.labels(*named).set(plane.pools.count(pool, State.WARMING))
        _DEGRADED.labels(*named).set(plane.pools.problem(pool) is not None)


def _kind_of_pause(row: EnvironmentRow) -> str:
    return "disk" if row.is_on_disk else "frozen" if row.processes_kept else "moving"


async def _refresh_database(plane: ControlPlane) -> None:
    """A read waits for no writer, so a locked database can still be scraped."""
    database, started = plane.services.database, trio.current_time()
    pending = age = math.nan
    with contextlib.suppress(DatabaseUnavailable):
        pending, age = await database.read(usage.backlog, plane.services.clock())
    _DATABASE_PROBE.set(trio.current_time() - started + database.commit_seconds)
    _PENDING.set(pending)
    _PENDING_AGE.set(age)
    _SIZE.set(database.size_bytes)
    with contextlib.suppress(DatabaseUnavailable):
        stored = await database.read(snapshots.stored, None, plane.services.clock())
        for purpose, (count, size_bytes) in stored.items():
            _SNAPSHOTS.labels(purpose).set(count)
            _SNAPSHOT_BYTES.labels(purpose).set(size_bytes)
