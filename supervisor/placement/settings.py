"""The `scheduler` and `warm_pools` sections of the config."""

from typing import Literal, Self

from pydantic import Field, model_validator

from gateway_client.contract.environments import BackendPolicy
from runtime.settings import Seconds, Settings

Strategy = Literal["priority", "least_load", "lowest_cost"]


class SchedulerSettings(Settings):
    strategy: Strategy = "priority"
    """`priority`, `least_load` or `lowest_cost`: the order in which fit backends are tried."""


class PoolSettings(Settings):
    backend_policy: BackendPolicy = "auto"
    """`auto` keeps such a pool on every backend that can run it."""
    resource_class: str = "small"
    image: str = "default"
    """An allowed image, by its name or its reference."""
    min_idle: int = Field(default=1, ge=0)
    """The pool is filled up to this many warm sandboxes."""
    max_idle: int | None = Field(default=None, ge=0)
    """After a burst of creates, the pool grows to the size of that burst, but not past this. Unset,
    only the limits of all pools apply."""
    warm_ttl_seconds: Seconds | None = None
    idle_timeout_seconds: Seconds = 600
    """How long a pool stays grown after a burst."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_idle is not None and self.max_idle < self.min_idle:
            raise ValueError("max_idle must not be less than min_idle")
        return self


class WarmPoolSettings(Settings):
    enabled: bool = True
    refill_interval_seconds: Seconds = 10
    """Pools also refill after each claim. A rebuilt image is noticed within this time."""
    default_warm_ttl_seconds: Seconds = 1800
    """A warm sandbox of this age is replaced."""
    max_warm_envs_global: int = Field(default=5, ge=0)
    warm_pool_reserved_capacity_ratio: float = Field(default=0.2, ge=0, le=1)
    """The share of a backend's capacity that warm sandboxes may take, rounded up."""
    pools: list[PoolSettings] | None = None
    """Unset, there is one pool with these defaults."""
