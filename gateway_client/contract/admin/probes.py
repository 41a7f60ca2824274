"""Whether the service is alive, and whether it can make environments."""

from gateway_client.contract.admin.base import AdminRequest, AdminResponse
from gateway_client.contract.fields import ResponseModel


class Health(ResponseModel):
    status: str
    active_envs: int
    """Users' unfinished environments. Spares do not count."""


class Ready(ResponseModel):
    ready: bool
    degraded: bool
    reason_code: str
    """`ok`, `warm_pool_degraded`, or why it is not ready."""


class ObjectStorageCheck(ResponseModel):
    status: str
    bucket: str | None
    endpoint: str
    artifact_prefix: str
    probe_duration_ms: int
    error: str | None


class WarmPoolCheck(ResponseModel):
    required_default_pool: str
    """`ok` or `degraded`, for the pool of `small` on the default image."""
    idle: int
    warming: int
    problems: list[str]


class ReadinessChecks(ResponseModel):
    sqlite: str
    object_storage: ObjectStorageCheck
    backends: dict[str, str]
    """`healthy`, `draining`, or what is wrong."""
    enforced_limits: dict[str, list[str]]
    """For each backend, the limits that held in a trial sandbox."""
    warm_pools: WarmPoolCheck
    maintenance: bool


class ReadinessQuery(AdminRequest):
    cached: bool = False
    """Answer from the latest probes, as /ready does."""


class Readiness(AdminResponse, Ready):
    checks: ReadinessChecks
