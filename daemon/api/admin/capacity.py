"""The routes for maintenance, backends and warm pools."""

from gateway_client.contract.admin import capacity as models
from gateway_client.contract.admin import routes
from gateway_client.contract.admin.base import AdminRequest
from gateway_client.contract.environments import State
from supervisor.model.calls import Call, Handlers
from supervisor.model.settings import Catalogue
from supervisor.placement.fleet import BackendSlot
from supervisor.placement.pool import Pool
from supervisor.placement.warm_pools import WarmPools
from supervisor.store import audit
from supervisor.tree.control_plane import ControlPlane

handlers = Handlers[ControlPlane]()


@handlers.add(routes.MAINTENANCE)
async def maintenance(
    plane: ControlPlane, call: Call, request: models.MaintenanceRequest
) -> models.Maintenance:
    await plane.services.fleet.set_maintenance(request.enabled, call.audit_event)
    await plane.pools.reconcile()
    return models.Maintenance(enabled=request.enabled)


@handlers.add(routes.RESOURCE_CLASSES)
async def resource_classes(
    plane: ControlPlane, _: Call, __: AdminRequest
) -> models.ResourceClassList:
    catalogue, fleet = plane.services.catalogue, plane.services.fleet
    described = []
    for name, each in catalogue.resource_classes.items():
        pod = each.kubernetes.over(catalogue.pods).model_dump(by_alias=True, exclude_none=True)
        detail = models.ResourceClassDetail(
            name=name,
            cpu=each.cpu,
            memory_bytes=each.memory,
            processes=each.processes,
            disk_bytes=each.disk,
            gpus=each.gpus,
            plans=None if each.plans is None else sorted(each.plans),
            runtime=each.runtime,
            backends=[slot.backend_id for slot in fleet if _runs(catalogue, slot, name)],
            node_selector=pod["node_selector"],
            tolerations=pod["tolerations"],
        )
        described.append(detail)
    images = {name: name for name in plane.images.ready_names} | catalogue.images_by_name
    return models.ResourceClassList(resource_classes=described, images=images)


@handlers.add(routes.BACKENDS)
async def backends(plane: ControlPlane, _: Call, __: AdminRequest) -> models.BackendList:
    return models.BackendList(backends=[_backend(plane, slot) for slot in plane.services.fleet])


@handlers.add(routes.DRAIN_BACKEND)
@handlers.add(routes.RESUME_BACKEND)
async def set_drained(
    plane: ControlPlane, call: Call, request: models.OneBackend
) -> models.ChangedBackend:
    fleet = plane.services.fleet
    slot = fleet[request.backend_id]
    await fleet.set_drained(slot, call.tool is routes.DRAIN_BACKEND, call.audit_event)
    await plane.pools.reconcile()
    return models.ChangedBackend(**dict(_backend(plane, slot)))


@handlers.add(routes.WARM_POOLS)
async def warm_pools(
    plane: ControlPlane, _: Call, query: models.WarmPoolQuery
) -> models.WarmPoolList:
    wanted = query.model_dump(exclude_none=True, exclude={"image"})
    details = (_pool(plane.pools, each) for each in plane.pools)
    matching = (pool for pool in details if wanted.items() <= dict(pool).items())
    found = [pool for pool in matching if query.image in (None, pool.image, pool.image_ref)]
    return models.WarmPoolList(pools=found)


@handlers.add(routes.REFILL_POOL)
async def refill_pool(
    plane: ControlPlane, call: Call, request: models.OneWarmPool
) -> models.ChangedWarmPool:
    pool = plane.pools[request.pool_key]
    await plane.pools.refill(pool)
    await plane.services.database.write(audit.record, call.audit_event)
    return models.ChangedWarmPool(**dict(_pool(plane.pools, pool)))


@handlers.add(routes.DRAIN_POOL)
@handlers.add(routes.RESUME_POOL)
async def set_enabled(
    plane: ControlPlane, call: Call, request: models.OneWarmPool
) -> models.ChangedWarmPool:
    pool = plane.pools[request.pool_key]
    await plane.pools.set_enabled(pool, call.tool is routes.RESUME_POOL, call.audit_event)
    return models.ChangedWarmPool(**dict(_pool(plane.pools, pool)))


@handlers.add(routes.RESIZE_POOL)
async def resize_pool(
    plane: ControlPlane, call: Call, request: models.ResizePoolRequest
) -> models.ChangedWarmPool:
    pool = plane.pools[request.pool_key]
    await plane.pools.resize(pool, request.min_idle, call.audit_event)
    return models.ChangedWarmPool(**dict(_pool(plane.pools, pool)))


def _runs(catalogue: Catalogue, slot: BackendSlot, class_name: str) -> bool:
    images = catalogue.images_by_name
    return any(slot.can_run(catalogue.requirements(class_name, image, "auto")) for image in images)


def _backend(plane: ControlPlane, slot: BackendSlot) -> models.BackendDetail:
    load, faults = plane.pools.load_of(slot), slot.backend.faults
    catalogue = plane.services.catalogue
    classes = [name for name in catalogue.resource_classes if _runs(catalogue, slot, name)]
    here = (row for row in plane.registry.rows() if row.backend_id == slot.backend_id)
    paused = [row for row in here if row.state == State.PAUSED]
    dormant = plane.registry.dormant_counts.items()
    return models.BackendDetail(
        backend_id=slot.backend_id,
        backend_type=slot.backend.backend_type,
        enabled=True,
        healthy=slot.fault is None,
        drain=slot.is_drained,
        maintenance=plane.services.fleet.in_maintenance,
        active_envs=len(load.users),
        warm_envs=len(load.warm),
        paused_envs=len(paused)
        + sum(n for kind, n in dormant if kind.backend_id == slot.backend_id),
        frozen_envs=sum(not row.is_on_disk for row in paused),
        removals_pending=plane.reaper.backlog(slot.backend),
        capacity=slot.capacity,
        gpus=len(slot.gpus),
        resource_classes=classes,
        error_count=faults.count,
        last_error=slot.fault or (faults.latest.message if faults.latest else None),
        facts=slot.facts,
    )


def _pool(pools: WarmPools, pool: Pool) -> models.WarmPoolDetail:
    return models.WarmPoolDetail(
        pool_key=pool.key,
        **pool.requirements.columns_on(pool.slot.backend),
        image_ref=pool.requirements.image.name,
        uses_image=pool.slot.images is not None,
        min_idle=pool.min_idle,
        configured_min_idle=None if pool.resized_min_idle is None else pool.configured_min_idle,
        max_idle=pool.max_idle,
        current_idle=pools.count(pool, State.WARM_IDLE),
        current_warming=pools.count(pool, State.WARMING),
        enabled=pool.enabled,
        generation=pool.generation,
        warm_ttl_seconds=pool.ttl.total_seconds(),
        idle_timeout_seconds=pool.idle_timeout.total_seconds(),
        last_created_at=pool.last_created_at,
        last_bound_at=pool.last_bound_at,
        last_destroyed_at=pool.last_destroyed_at,
        last_error=pools.problem(pool) or pool.last_error,
    )
