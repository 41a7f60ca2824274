"""Decides which warm sandboxes to remove and which to start. It does no I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gateway_client.contract.environments import State
from supervisor.model.rows import Allocation, EnvironmentRow, new_environment_id
from supervisor.placement.pool import Pool
from supervisor.placement.scheduler import free_gpus, has_room
from supervisor.placement.settings import WarmPoolSettings

# Few start at once, so that the runtime and most of the CPU stay free for users' cold starts.
_WARMING_AT_ONCE = 2


@dataclass
class Plan:
    """`shortages` names the limit that keeps each pool below its minimum."""

    retire: list[Allocation] = field(default_factory=list)
    start: list[tuple[Pool, EnvironmentRow]] = field(default_factory=list)
    shortages: dict[Pool, str] = field(default_factory=dict)


def plan(
    open_pools: Sequence[Pool],
    allocations: Sequence[Allocation],
    settings: WarmPoolSettings,
    now: datetime,
) -> Plan:
    """Pools take places in turn, so under a shared limit each gets one before any gets two."""
    result = Plan()
    held = [each for each in allocations if each.user_id]
    usable = {pool: _usable_sandboxes(pool, allocations, now) for pool in open_pools}
    warming = sum(each.state == State.WARMING for each in allocations)
    turns = [
        (place, pool)
        for pool, sandboxes in usable.items()
        for place in range(min(max(pool.wanted(now), len(sandboxes)), pool.slot.capacity + 1))
    ]
    # A place beyond a pool's minimum comes after every other pool's minimum.
    for place, pool in sorted(turns, key=lambda turn: (turn[0] >= turn[1].min_idle, turn[0])):
        here = [each for each in held if each.backend_id == pool.slot.backend_id]
        if limit := _limit_reached(pool, here, held, settings):
            if place < pool.min_idle:
                result.shortages[pool] = limit
        elif place < len(usable[pool]):
            held.append(usable[pool][place])
        elif place >= pool.min_idle and any(each.state == State.CREATING for each in here):
            continue  # Growing would take CPU from the very burst that asks for it.
        elif warming < _WARMING_AT_ONCE and _may_start(pool, now):
            kept = [warm for sandboxes in usable.values() for warm in sandboxes]
            gpus = free_gpus(pool.slot, here + kept)[: pool.requirements.gpus]
            if len(gpus) == pool.requirements.gpus:
                row = _warming_row(pool, gpus, now)
                result.start.append((pool, row))
                held.append(Allocation.model_validate(dict(row)))
                warming += 1
    staying = {each.environment_id for each in held}
    result.retire = [each for each in allocations if each.environment_id not in staying]
    return result


def warm_share(pool: Pool, settings: WarmPoolSettings) -> int:
    """How many warm sandboxes the pool's backend may hold."""
    return math.ceil(round(pool.slot.capacity * settings.warm_pool_reserved_capacity_ratio, 6))


def _usable_sandboxes(
    pool: Pool, allocations: Sequence[Allocation], now: datetime
) -> list[Allocation]:
    """The ready ones first, and of those the youngest."""
    own = [each for each in allocations if each.warm_pool_key == pool.key and not each.user_id]
    fresh = [warm for warm in own if not pool.is_outdated(warm, now)]
    fresh.sort(key=lambda warm: (warm.state == State.WARM_IDLE, warm.created_at), reverse=True)
    return [
        warm
        for place, warm in enumerate(fresh[: pool.max_idle])
        if place < pool.wanted(now) or now - warm.created_at < pool.idle_timeout
    ]


def _limit_reached(
    pool: Pool, here: Sequence[Allocation], held: Sequence[Allocation], settings: WarmPoolSettings
) -> str | None:
    if sum(not each.user_id for each in held) >= settings.max_warm_envs_global:
        return "warm_pools.max_warm_envs_global is reached"
    if sum(not each.user_id for each in here) >= warm_share(pool, settings):
        return "warm_pools.warm_pool_reserved_capacity_ratio is reached"
    return None if has_room(pool.slot, here, pool.requirements) else "the backend is full"


def _may_start(pool: Pool, now: datetime) -> bool:
    is_paused = pool.paused_until is not None and now < pool.paused_until
    return pool.is_generation_current and not pool.slot.fault and not is_paused


def _warming_row(pool: Pool, gpus: tuple[str, ...], now: datetime) -> EnvironmentRow:
    return EnvironmentRow(
        environment_id=new_environment_id(now),
        state=State.WARMING,
        **pool.requirements.columns_on(pool.slot.backend),
        gpus=gpus,
        created_at=now,
        last_active_at=now,
        warm_pool_key=pool.key,
        warm_created_at=now,
        warm_generation=pool.generation,
    )
