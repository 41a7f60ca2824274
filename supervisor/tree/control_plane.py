"""Puts the control plane's parts together."""

import time
from dataclasses import dataclass, field, replace
from functools import partial

from supervisor.environments.admission import Admission
from supervisor.environments.cleanup import Cleaner, CleanupSettings
from supervisor.environments.environment import Environment
from supervisor.environments.forks import Forks
from supervisor.environments.manager import ResourceManager
from supervisor.environments.pauses import Pauses
from supervisor.environments.previews import PreviewRules, Previews
from supervisor.environments.queue import AdmissionQueue
from supervisor.environments.reaper import Reaper
from supervisor.environments.registry import Registry
from supervisor.environments.resumer import Resumer
from supervisor.environments.runs import Runs
from supervisor.environments.services import Services
from supervisor.environments.start_requests import StartRequests
from supervisor.environments.task.lifecycle import Lifecycle
from supervisor.health.readiness import ReadinessMonitor
from supervisor.health.store_monitor import StoreMonitor
from supervisor.images.registry import ImageRegistry
from supervisor.placement.pool import pools_for, wanted_pools
from supervisor.placement.settings import Strategy, WarmPoolSettings
from supervisor.placement.warm_pools import WarmPools
from supervisor.skills.grants import Grants
from supervisor.snapshots.cache import BaseCache
from supervisor.snapshots.service import Snapshots
from supervisor.snapshots.settings import SnapshotSettings
from supervisor.store import revocations
from supervisor.store.backups import Backups
from supervisor.store.database import StorageSettings
from supervisor.tree.supervisor import Child, Supervisor
from supervisor.workdirs.bridge import Bridge
from supervisor.workdirs.file_jobs import FileJobs
from supervisor.workdirs.manager import WorkdirManager
from supervisor.workdirs.quotas import Quotas


@dataclass(frozen=True)
class Rules:
    """The parts of the config that the control plane follows."""

    strategy: Strategy
    max_envs_per_user: int
    warm_pools: WarmPoolSettings
    cleanup: CleanupSettings
    storage: StorageSettings
    snapshots: SnapshotSettings
    previews: PreviewRules
    signing_secret: bytes = field(repr=False)


class ControlPlane:
    """Everything that the API and the workers call."""

    def __init__(self, services: Services, rules: Rules, supervisor: Supervisor) -> None:
        database, fleet, clock = services.database, services.fleet, services.clock
        store_monitor = StoreMonitor(services.objects, services.storage)
        self.services = services = replace(services, objects=store_monitor.store)
        self.supervisor = supervisor
        self.started_at = time.monotonic()
        self.backups = Backups(database, rules.storage, clock)
        self.reaper = Reaper()
        self.registry = Registry(services, self.reaper, self._run_environment)
        pools = pools_for(
            wanted_pools(rules.warm_pools, services.catalogue), rules.warm_pools, fleet
        )
        self.pools = WarmPools(pools, rules.warm_pools, database, fleet, self.registry, clock)
        scratch = rules.storage.path.parent
        self.images = ImageRegistry(services.catalogue, services.limits, self.pools, scratch)
        self.readiness = ReadinessMonitor(database, store_monitor, self.pools)
        self.cleaner = Cleaner(rules.cleanup, services, self.registry, self.reaper)
        admission = Admission(services, pools, rules.strategy, rules.max_envs_per_user)
        self.queue = AdmissionQueue(admission, self.registry)
        resumer = Resumer(admission, self.queue, self.registry)
        self.manager = ResourceManager(
            services, admission, self.queue, self.registry, self.readiness, self.images, resumer
        )
        self.snapshots = Snapshots(
            rules.snapshots,
            database,
            services.objects,
            services.storage.artifact_prefix,
            services.catalogue,
            BaseCache([slot.backend for slot in fleet], rules.snapshots.cache_bytes),
            clock,
        )
        self.pauses = Pauses(rules.snapshots, self.manager, resumer, self.registry)
        self.forks = Forks(self.snapshots, self.manager, admission, self.queue, self.registry)
        self.previews = Previews(rules.previews, rules.signing_secret, self.manager, resumer)
        self.start_requests = StartRequests()
        self.runs = Runs(database, self.manager, self.registry)
        self.grants = Grants(database, services.skills, self.registry.refresh_skills)
        file_jobs = FileJobs()
        quotas = Quotas(database, file_jobs)
        self.workdirs = WorkdirManager(database, clock, services.workdirs, quotas)
        self.bridge = Bridge(
            database, services.limits, services.skills, self.workdirs, quotas, file_jobs
        )
        self.registry.observers += [
            self.pools.note_change,
            self.workdirs.note_change,
            self.queue.note_change,
            self.pauses.note_change,
            self.previews.note_change,
            self.images.maintenance.note_change,
        ]

    async def recover(self) -> None:
        """Load what the last daemon left. Call this before any request is served."""
        await self.services.database.write(revocations.recover, self.services.clock())
        await self.services.fleet.load()
        await self.pools.load()
        await self.images.load()
        await self.workdirs.reconcile()
        await self.registry.recover()
        await self.pauses.recover()
        await self.previews.load()
        await self.readiness.refresh()
        await self.pools.reconcile()

    async def _run_environment(self, environment: Environment) -> None:
        task = Lifecycle(self.services, self.snapshots, environment)
        run = partial(task.run, lambda: self.readiness.object_storage.error)
        await self.supervisor.supervise(
            Child("environment", run, "environments", may_give_up=False)
        )
