"""One warm pool: warm sandboxes of one class and image on one backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gateway_client.contract.environments import State
from gateway_client.contract.errors import ExecServiceError
from supervisor.model.rows import Allocation
from supervisor.model.settings import Catalogue, Requirements
from supervisor.placement.fleet import BackendSlot
from supervisor.placement.settings import PoolSettings, WarmPoolSettings

DEFAULT_CLASS = PoolSettings().resource_class


@dataclass(eq=False)
class Pool:
    """Its settings, and what upkeep has learned of it since the daemon started."""

    slot: BackendSlot
    requirements: Requirements
    configured_min_idle: int
    configured_max_idle: int | None
    ttl: timedelta
    idle_timeout: timedelta
    enabled: bool = True
    resized_min_idle: int | None = None
    """The size that an operator has set in place of the configured one."""
    demand: int = 0
    """The size of its latest burst of creates, until `demand_until`."""
    demand_until: datetime | None = None
    starts: dict[str, tuple[datetime, datetime]] = field(default_factory=dict)
    """By id: when each of the latest creates that it could have served began and ended."""
    generation: int = 0
    is_generation_current: bool = False
    """False while the image's fingerprint is unknown. Then no sandbox is started or claimed."""
    shortage: str | None = None
    """The limit that keeps it from filling."""
    failures: int = 0
    paused_until: datetime | None = None
    last_error: str | None = None
    last_created_at: datetime | None = None
    last_bound_at: datetime | None = None
    last_destroyed_at: datetime | None = None

    @property
    def key(self) -> str:
        """Its name in the API and the database."""
        return pool_key(self.slot, self.requirements)

    @property
    def min_idle(self) -> int:
        """How many warm sandboxes it always has."""
        return self.configured_min_idle if self.resized_min_idle is None else self.resized_min_idle

    @property
    def max_idle(self) -> int:
        """Sandboxes beyond this many are removed at once."""
        if self.resized_min_idle is not None:
            return self.resized_min_idle
        if self.configured_max_idle is not None:
            return self.configured_max_idle
        # A pool of size 0 is one that the operator does not want filled.
        return max(self.min_idle + 1, self.demand if self.min_idle else 0)

    def wanted(self, now: datetime) -> int:
        """How many warm sandboxes it is filled to, as far as the limits allow."""
        is_in_demand = self.min_idle and self.demand_until and now < self.demand_until
        return max(self.min_idle, min(self.demand, self.max_idle) if is_in_demand else 0)

    def note_burst(self, size: int, now: datetime) -> None:
        """Be ready for another such burst. One of less than half the size changes nothing."""
        earlier = self.demand if self.demand_until and now < self.demand_until else 0
        if 2 * size >= earlier:
            self.demand, self.demand_until = max(size, earlier), now + self.idle_timeout

    @property
    def is_required(self) -> bool:
        """Whether it is the default pool, without which /ready says degraded."""
        wanted = self.requirements
        return wanted.class_name == DEFAULT_CLASS and wanted.image.name == "default"

    def is_outdated(self, warm: Allocation, now: datetime) -> bool:
        """Whether the sandbox must be replaced."""
        return (
            self.generation != warm.warm_generation
            or not set(warm.gpus) <= set(self.slot.gpus)
            or now - warm.created_at >= self.ttl
        )

    def claimable(self, sandboxes: Iterable[Allocation], now: datetime) -> Allocation | None:
        """A ready sandbox of this pool that a user may be given."""
        if not (self.enabled and self.is_generation_current):
            return None
        ready = (s for s in sandboxes if (s.warm_pool_key, s.state) == (self.key, State.WARM_IDLE))
        return next((warm for warm in ready if not self.is_outdated(warm, now)), None)

    def note_failure(self, error: str, now: datetime) -> None:
        """Pause refills, for twice as long after each failure."""
        self.last_error = error
        self.paused_until = now + timedelta(seconds=min(2**self.failures, 300))
        self.failures = min(self.failures + 1, 10)


def pool_key(slot: BackendSlot, requirements: Requirements) -> str:
    """The key of the pool that could serve these requirements on this backend."""
    backend = f"{slot.backend.backend_type}/{slot.backend_id}"
    return f"{backend}/{requirements.class_name}/{requirements.image.label}"


def wanted_pools(
    settings: WarmPoolSettings, catalogue: Catalogue
) -> dict[Requirements, PoolSettings]:
    """The pools that the config lists. Raises ValueError if one is invalid or repeated."""
    listed = settings.pools
    if listed is None:
        listed = [PoolSettings()] if DEFAULT_CLASS in catalogue.resource_classes else []
    wanted: dict[Requirements, PoolSettings] = {}
    for index, each in enumerate(listed):
        try:
            requirements = catalogue.requirements(
                each.resource_class, each.image, each.backend_policy
            )
        except ExecServiceError as error:
            fault = error.message.replace("image_ref", "image")
            raise ValueError(f"warm_pools.pools.{index}.{fault}") from None
        for other in wanted:
            is_alike = (
                other.class_name == requirements.class_name and other.image == requirements.image
            )
            if is_alike and other.backend_types & requirements.backend_types:
                raise ValueError(f"warm_pools.pools.{index}: repeats an earlier pool")
        wanted[requirements] = each
    return wanted


def pools_for(
    wanted: Mapping[Requirements, PoolSettings],
    settings: WarmPoolSettings,
    slots: Iterable[BackendSlot],
) -> dict[str, Pool]:
    """By key: one pool for each of `wanted` on each backend that can run it."""
    pools = (
        Pool(
            slot,
            requirements,
            each.min_idle,
            each.max_idle,
            timedelta(seconds=each.warm_ttl_seconds or settings.default_warm_ttl_seconds),
            timedelta(seconds=each.idle_timeout_seconds),
        )
        for requirements, each in wanted.items()
        for slot in slots
        if settings.enabled and slot.can_run(requirements)
    )
    return {pool.key: pool for pool in pools}
