"""The metrics that describe the present. They are worked out for each scrape.

Every label's values come from the config or from a fixed list, never from a user.
"""

import contextlib
import math
from collections import Counter

import trio
from prometheus_client import Gauge

from gateway_client.contract.environments import State
from gateway_client.contract.errors import DatabaseUnavailable
from supervisor import states
from supervisor.control_plane import ControlPlane
from supervisor.store import usage

_BACKEND = ["backend_type", "backend_id"]
_POOL = [*_BACKEND, "resource_class", "image_ref"]


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"exec_service_{name}", meaning, labels)


_ACTIVE = _gauge(
    "active_environments", "Unfinished environments.", "state", "backend_type", "resource_class"
)
_ON_BACKEND = _gauge("backend_active_environments", "The same, by backend.", *_BACKEND, "state")
_HEALTH = _gauge("backend_health", "1 if the latest health check passed.", *_BACKEND)
_PENDING = _gauge("pending_usage_total", "Usage records that are not settled.")
_SIZE = _gauge("storage_size_bytes", "The database with its log.")
_IDLE = _gauge("warm_pool_idle_total", "Spares that are ready.", *_POOL)
_WARMING = _gauge("warm_pool_warming_total", "Spares that are starting.", *_POOL)
_DEGRADED = _gauge("warm_pool_degraded", "1 if the pool cannot reach its minimum.", *_POOL)
_STUCK = _gauge("stopping_failed_current", "Environments in STOPPING_FAILED.")
_TASKS = _gauge("tasks", "The event loop's tasks.")
_READY = _gauge("ready", "1 if /ready says so.")


async def refresh(plane: ControlPlane) -> None:
    database, pending = plane.services.database, math.nan
    with contextlib.suppress(DatabaseUnavailable):
        pending = await database.read(usage.count_pending)
    _PENDING.set(pending)
    _TASKS.set(trio.lowlevel.current_statistics().tasks_living)
    _SIZE.set(database.size_bytes)
    _READY.set(plane.readiness.latest().ready)

    rows = plane.registry.rows()
    _STUCK.set(sum(row.state == State.STOPPING_FAILED for row in rows))
    by_class = Counter((row.state, row.backend_type, row.resource_class) for row in rows)
    by_backend = Counter((row.backend_id, row.state) for row in rows)
    _ACTIVE.clear()
    for site in plane.services.fleet:
        backend = (site.backend.backend_type, site.backend_id)
        _HEALTH.labels(*backend).set(site.fault is None)
        for state in states.UNFINISHED:
            _ON_BACKEND.labels(*backend, state).set(by_backend[site.backend_id, state])
        for name in plane.catalogue.resource_classes:
            _ACTIVE.labels(State.RUNNING, backend[0], name).set(0)
    for labels, number in by_class.items():
        _ACTIVE.labels(*labels).set(number)

    for pool in plane.pools:
        need, site = pool.need, pool.site
        named = (site.backend.backend_type, site.backend_id, need.class_name, need.image_ref)
        _IDLE.labels(*named).set(plane.pools.count(pool, State.WARM_IDLE))
        _WARMING.labels(*named).set(plane.pools.count(pool, State.WARMING))
        _DEGRADED.labels(*named).set(plane.pools.problem(pool) is not None)
