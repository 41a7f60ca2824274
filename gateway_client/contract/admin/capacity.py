"""Backends, resource classes and warm pools."""

from datetime import datetime

from pydantic import Field

from gateway_client.contract.admin.base import AdminRequest, AdminResponse
from gateway_client.contract.fields import Identifier, ResponseModel


class MaintenanceRequest(AdminRequest):
    """Turns maintenance on or off. While it is on, no environment is created or resumed."""

    enabled: bool


class Maintenance(AdminResponse):
    """Whether maintenance is on."""

    enabled: bool


class ResourceClassDetail(ResponseModel):
    """A size of sandbox, and who may use it."""

    name: str
    cpu: float
    memory_bytes: int
    processes: int
    disk_bytes: int
    gpus: int
    plans: list[str] | None
    """The plans that may use it, or null if all may."""
    runtime: str | None = None
    """The OCI runtime of its sandboxes, or null for the backend's default."""
    backends: list[str]
    """The ids of the backends that can run it."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The node selector of its Pods."""
    tolerations: list[dict[str, str | int]] = Field(default_factory=list)
    """The tolerations of its Pods."""


class ResourceClassList(AdminResponse):
    """The resource classes and images that a create may ask for."""

    resource_classes: list[ResourceClassDetail]
    images: dict[str, str]
    """The allowed images, by `image_ref`."""


class BackendDetail(ResponseModel):
    """The health and load of one backend."""

    backend_id: str
    backend_type: str
    enabled: bool
    healthy: bool
    drain: bool
    maintenance: bool
    active_envs: int
    warm_envs: int
    paused_envs: int = 0
    """They take none of `capacity`, and can resume only on a backend of this type."""
    frozen_envs: int = 0
    """Those of `paused_envs` that have not moved to disk, and so still have a sandbox here."""
    removals_pending: int
    """Finished sandboxes that are not deleted yet."""
    capacity: int
    gpus: int
    resource_classes: list[str]
    error_count: int
    """Failed calls to its runtime since the daemon started."""
    last_error: str | None
    facts: dict[str, str | int]
    """Details that depend on the backend's type, such as free disk space."""


class BackendList(AdminResponse):
    """All backends."""

    backends: list[BackendDetail]


class OneBackend(AdminRequest):
    """Names a backend."""

    backend_id: Identifier


class ChangedBackend(AdminResponse, BackendDetail):
    """A backend, after it was drained or resumed."""


class WarmPoolQuery(AdminRequest):
    """Filters for the list of warm pools."""

    backend_type: Identifier | None = None
    backend_id: Identifier | None = None
    resource_class: Identifier | None = None
    image: Identifier | None = None
    enabled: bool | None = None


class WarmPoolDetail(ResponseModel):
    """The settings and state of one pool of warm sandboxes."""

    pool_key: str
    backend_type: str
    backend_id: str
    resource_class: str
    image: str
    image_ref: str
    uses_image: bool = True
    """False under bubblewrap, which runs the host's programs."""
    min_idle: int
    configured_min_idle: int | None = None
    """Set if an operator has resized the pool."""
    max_idle: int
    current_idle: int
    current_warming: int
    enabled: bool
    generation: int
    """Increases when the image, the class's limits or the service's version change."""
    warm_ttl_seconds: float
    idle_timeout_seconds: float
    last_created_at: datetime | None
    last_bound_at: datetime | None
    last_destroyed_at: datetime | None
    last_error: str | None


class WarmPoolList(AdminResponse):
    """The warm pools that match the filters."""

    pools: list[WarmPoolDetail]


class OneWarmPool(AdminRequest):
    """Names a warm pool."""

    pool_key: str = Field(min_length=1, max_length=1024)


class ResizePoolRequest(OneWarmPool):
    """A pool's new size."""

    min_idle: int | None = Field(default=None, ge=0, le=10_000)
    """Unset, the pool goes back to its configured size."""


class ChangedWarmPool(AdminResponse, WarmPoolDetail):
    """A warm pool, after it was drained, resumed or refilled."""
