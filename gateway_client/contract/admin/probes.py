"""Whether the service is alive, and whether it can make environments."""

from gateway_client.contract.admin.base import AdminRequest, AdminResponse
from gateway_client.contract.fields import ResponseModel


class Health(ResponseModel):
    """Shows that the process is alive."""

    status: str
    active_envs: int
    """The number of users' unfinished environments, not counting paused ones."""


class Ready(ResponseModel):
    """Whether the service can create environments."""

    ready: bool
    degraded: bool
    reason_code: str
    """`ok`, `warm_pool_degraded`, or why it is not ready."""


class ObjectStorageCheck(ResponseModel):
    """The result of the latest probe of the object store."""

    status: str
    bucket: str | None
    endpoint: str
    artifact_prefix: str
    probe_duration_ms: int
    error: str | None


class WarmPoolCheck(ResponseModel):
    """The state of the warm pools."""

    required_default_pool: str
    """`ok` or `degraded`, for the pool of `small` on the default image."""
    idle: int
    warming: int
    problems: list[str]


class ReadinessChecks(ResponseModel):
    """The result of each check that readiness depends on."""

    sqlite: str
    object_storage: ObjectStorageCheck
    backends: dict[str, str]
    """For each backend: `healthy`, `draining`, or what is wrong."""
    enforced_limits: dict[str, list[str]]
    """For each backend, the limits that were enforced in a probe sandbox."""
    warm_pools: WarmPoolCheck
    maintenance: bool
    is_full: bool = False
    """No working backend has room. The service is still ready, since creates wait for room."""


class ReadinessQuery(AdminRequest):
    """The options of a readiness check."""

    cached: bool = False
    """Use the results of the latest probes, as /ready does, instead of probing now."""


class Readiness(AdminResponse, Ready):
    """Whether the service is ready, with the result of each check."""

    checks: ReadinessChecks
