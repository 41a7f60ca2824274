"""Keeps the warm pools filled, and says how they are doing."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from importlib.metadata import version
from typing import Protocol

import structlog
import trio
from prometheus_client import Counter

from gateway_client.contract.admin.probes import WarmPoolCheck
from gateway_client.contract.environments import State
from gateway_client.contract.errors import BackendUnavailable, Conflict, NotFound
from supervisor.model import states
from supervisor.model.audit import AuditEvent
from supervisor.model.clock import Clock
from supervisor.model.rows import EnvironmentRow, Launch
from supervisor.model.settings import Requirements
from supervisor.placement import pool_plan
from supervisor.placement.fleet import BackendSlot, Fleet
from supervisor.placement.pool import Pool, pools_for
from supervisor.placement.scheduler import Load
from supervisor.placement.settings import PoolSettings, WarmPoolSettings
from supervisor.store import environments, pools
from supervisor.store.database import Database, Transaction

_VERSION = version("k8s-exec-service-mcp")
_STARTING = (State.CREATING, State.WARM_BINDING)
_BURST = timedelta(seconds=5)
_REFILLS = Counter("exec_service_warm_pool_refill", "Warm sandboxes started.", ["status"])

log = structlog.get_logger()


class Environments(Protocol):
    """What the pools need from the registry, which runs each warm sandbox's task."""

    def rows(self) -> list[EnvironmentRow]: ...
    def add(self, row: EnvironmentRow) -> None: ...
    def reassign(self, row: EnvironmentRow) -> None: ...


@dataclass(eq=False)
class WarmPools:
    """Every pool. `note_change` must get each environment's changes of state."""

    by_key: dict[str, Pool]
    settings: WarmPoolSettings
    database: Database
    fleet: Fleet
    registry: Environments
    clock: Clock
    _reconciling: trio.Lock = field(default_factory=trio.Lock)
    _has_work: trio.Event = field(default_factory=trio.Event)

    def __iter__(self) -> Iterator[Pool]:
        return iter(list(self.by_key.values()))

    def __getitem__(self, key: str) -> Pool:
        if key not in self.by_key:
            raise NotFound("pool_key: there is no such pool; see /admin/warm-pools")
        return self.by_key[key]

    async def load(self) -> None:
        """Register the pools. One that was drained before a restart stays drained."""
        for pool in self:
            await self._register(pool)

    async def set_registered(self, wanted: Mapping[Requirements, int]) -> None:
        """Keep these pools for registered images, each with its `min_idle`, and drop any other."""
        sizes = {each: PoolSettings(min_idle=count) for each, count in wanted.items()}
        new = pools_for(sizes, self.settings, self.fleet)
        async with self._reconciling:
            for pool in self:
                image_id = pool.requirements.image.image_id
                if image_id and pool.requirements not in wanted:
                    del self.by_key[pool.key]
                    self._has_work.set()
            for key in new.keys() - self.by_key.keys():
                await self._register(new[key])
                self.by_key[key] = new[key]
                self._has_work.set()

    def shortfall(self, image_id: str) -> str | None:
        """Why a registered image may have fewer warm sandboxes than it asks for."""
        own = [pool for pool in self if pool.requirements.image.image_id == image_id]
        if not own:
            is_on = self.settings.enabled
            return "no backend can keep it warm" if is_on else "warm_pools.enabled is off"
        open_pools = [pool for pool in self if not self.closure(pool)]
        limits = [(open_pools, self.settings.max_warm_envs_global, "max_warm_envs_global")]
        for pool in own:
            beside = [each for each in open_pools if each.slot is pool.slot]
            share = pool_plan.warm_share(pool, self.settings)
            limits.append((beside, share, "warm_pool_reserved_capacity_ratio"))
        for sharing, allowed, setting in sorted(limits, key=lambda limit: limit[1]):
            if (asked := sum(pool.min_idle for pool in sharing)) > allowed:
                return (
                    f"the pools ask for {asked} warm sandboxes in all, but warm_pools.{setting}"
                    f" allows {allowed}"
                )
        return next(filter(None, map(self.problem, own)), None)

    async def reconcile(self) -> None:
        """Insert and retire rows as the plan says. Each sandbox's own task does the rest."""
        async with self._reconciling:
            self._has_work = trio.Event()
            for pool in self:
                if not self.closure(pool):
                    await self._check_generation(pool)
            await self._rebalance()

    async def wait_for_work(self) -> None:
        """Return when `reconcile` should run again."""
        now = self.clock()
        pauses = [(pool.paused_until - now).total_seconds() for pool in self if pool.paused_until]
        seconds = [self.settings.refill_interval_seconds, *(each for each in pauses if each > 0)]
        with trio.move_on_after(min(seconds)):
            await self._has_work.wait()

    async def refill(self, pool: Pool) -> None:
        """Fill a pool now, even during its backoff. Raises Conflict if it is closed."""
        if closure := self.closure(pool):
            raise Conflict(f"the pool may not fill: {closure}")
        pool.paused_until = None
        await self.reconcile()

    async def set_enabled(self, pool: Pool, enabled: bool, event: AuditEvent) -> None:
        """Drain a pool or enable it again."""
        await self.database.write(pools.set_enabled, pool.key, enabled, event)
        pool.enabled = enabled
        await self.reconcile()

    async def resize(self, pool: Pool, min_idle: int | None, event: AuditEvent) -> None:
        """Set a pool's size, or with None return it to the configured one."""
        await self.database.write(pools.resize, pool.key, min_idle, event)
        pool.resized_min_idle = min_idle
        await self.reconcile()

    async def empty(self) -> None:
        """Remove every warm sandbox, and start none until the daemon restarts."""
        for pool in self:
            pool.enabled = False
        await self.reconcile()

    def load_of(self, slot: BackendSlot) -> Load:
        """What holds a backend's capacity, as admission counts it."""
        rows = (row for row in self.registry.rows() if row.user_id != environments.UNKNOWN_USER)
        return Load.of(slot, rows)

    def closure(self, pool: Pool) -> str | None:
        """Why the pool must stay empty, if it must."""
        if self.fleet.in_maintenance:
            return "the service is under maintenance"
        if pool.slot.is_drained:
            return "its backend is draining"
        return None if pool.enabled else "it is drained"

    def count(self, pool: Pool, state: State) -> int:
        """How many of the pool's sandboxes are in this state."""
        return sum(
            (row.warm_pool_key, row.state) == (pool.key, state) for row in self.registry.rows()
        )

    def problem(self, pool: Pool) -> str | None:
        """What keeps it below its minimum. Refilling after a claim is no problem."""
        if self.count(pool, State.WARM_IDLE) >= pool.min_idle or self.closure(pool):
            return None
        return pool.shortage or pool.last_error or pool.slot.fault

    def check(self) -> WarmPoolCheck:
        """The pools' part of /ready."""
        problems = [f"{pool.key}: {text}" for pool in self if (text := self.problem(pool))]
        required = [p for p in self if p.is_required and p.min_idle and not self.closure(p)]
        if not required:
            problems.append("no open pool keeps a warm sandbox of small on the default image")
        is_served = any(not self.problem(pool) for pool in required)
        return WarmPoolCheck(
            required_default_pool="ok" if is_served else "degraded",
            idle=sum(self.count(pool, State.WARM_IDLE) for pool in self),
            warming=sum(self.count(pool, State.WARMING) for pool in self),
            problems=problems,
        )

    async def _register(self, pool: Pool) -> None:
        stored = await self.database.write(pools.register, _row(pool))
        pool.enabled, pool.generation, pool.resized_min_idle = stored

    async def _check_generation(self, pool: Pool) -> None:
        starts = pool.requirements.launch_on(pool.slot.backend)
        try:
            sandbox = await pool.slot.backend.fingerprint(starts["image"])
        except BackendUnavailable as error:
            pool.is_generation_current, pool.last_error = False, error.message
            return
        wanted, is_direct = pool.requirements, pool.slot.egress.is_direct
        recipe = repr((_VERSION, sandbox, starts, wanted.resources, wanted.gpus, is_direct))
        fingerprint = hashlib.sha256(recipe.encode()).hexdigest()
        generation = await self.database.write(pools.generation_of, pool.key, fingerprint)
        if generation != pool.generation or not pool.is_generation_current:
            pool.paused_until = pool.last_error = None
        pool.generation, pool.is_generation_current = generation, True

    async def _rebalance(self) -> None:
        plan, retired = await self.database.write(self._apply_plan, self.clock())
        for row in retired:
            self.registry.reassign(row)
        for _, row in plan.start:
            self.registry.add(row)
        for pool in self:
            shortage = plan.shortages.get(pool)
            if shortage and shortage != pool.shortage:
                log.warning(
                    "a pool cannot fill", operation="refill", pool_key=pool.key, error=shortage
                )
            pool.shortage = shortage

    def _apply_plan(
        self, transaction: Transaction, now: datetime
    ) -> tuple[pool_plan.Plan, list[EnvironmentRow]]:
        """Counting and reserving are one transaction, as in admission."""
        open_pools = [pool for pool in self if not self.closure(pool)]
        plan = pool_plan.plan(open_pools, environments.allocations(transaction), self.settings, now)
        retired = [environments.retire(transaction, e.environment_id, now) for e in plan.retire]
        for pool, row in plan.start:
            starts = pool.requirements.launch_on(pool.slot.backend)
            launch = Launch(
                resources=pool.requirements.resources, egress=pool.slot.egress, **starts
            )
            environments.insert(transaction, row, launch, None)
        pools.save_counts(transaction)
        return plan, retired

    def note_change(self, before: EnvironmentRow, after: EnvironmentRow) -> None:
        """Update the pool's statistics, and wake `wait_for_work` if there may be work."""
        if before.state in states.WARM or after.state in states.FINISHED:
            self._has_work.set()
        if before.state in _STARTING and _could_claim(before):
            self._note_start(before)
        pool = self.by_key.get(after.warm_pool_key or "")
        if pool is None or before.state not in states.WARM:
            return
        now = self.clock()
        if after.state == State.WARM_IDLE:
            _REFILLS.labels("success").inc()
            pool.last_created_at, pool.last_error = now, None
        elif after.state == State.WARM_BINDING:
            pool.last_bound_at, pool.failures = now, 0
        else:
            pool.last_destroyed_at = now
            if after.error:
                pool.note_failure(after.error, now)
            if after.error and before.state == State.WARMING:
                _REFILLS.labels("error").inc()

    def _note_start(self, started: EnvironmentRow) -> None:
        """Creates that start side by side are a burst, which the pool should meet next time."""
        if not (pool := self.by_key.get(_pool_key_of(started))):
            return
        now, since = self.clock(), started.created_at - _BURST
        pool.starts = {name: at for name, at in pool.starts.items() if at[0] >= since}
        if any(running_at > started.created_at for _, running_at in pool.starts.values()):
            held = sum(row.environment_id in pool.starts for row in self.registry.rows())
            pool.note_burst(held + 1, now)
        pool.starts[started.environment_id] = (started.created_at, now)
        if pool.wanted(now) > pool.min_idle:
            self._has_work.set()


def _could_claim(row: EnvironmentRow) -> bool:
    return bool(row.user_id) and not (row.workdir_id or row.snapshot_id)


def _pool_key_of(row: EnvironmentRow) -> str:
    return f"{row.backend_type}/{row.backend_id}/{row.resource_class}/{row.image}"


def _row(pool: Pool) -> dict[str, object]:
    return {
        "pool_key": pool.key,
        **pool.requirements.columns_on(pool.slot.backend),
        "min_idle": pool.configured_min_idle,
        "max_idle": pool.max_idle,
        "warm_ttl_seconds": pool.ttl.total_seconds(),
        "idle_timeout_seconds": pool.idle_timeout.total_seconds(),
    }
