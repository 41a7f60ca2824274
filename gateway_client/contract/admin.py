"""The probes and the operator's routes, and their table."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, JsonValue, model_validator

from gateway_client.contract.environments import EnvironmentStatus, OutputManifest, State, Usage
from gateway_client.contract.fields import Count, Identifier, RequestModel, ResponseModel

PageSize = Annotated[int, Field(ge=1, le=1000)]


class AdminRequest(RequestModel):
    """Its fields may come in a query string, where every value is text."""

    model_config = ConfigDict(strict=False)


class Health(ResponseModel):
    status: str
    active_envs: int


class Ready(ResponseModel):
    ready: bool
    degraded: bool
    reason_code: str


class ObjectStorageCheck(ResponseModel):
    status: str
    bucket: str | None
    endpoint: str
    probe_duration_ms: int
    error: str | None


class ReadinessChecks(ResponseModel):
    sqlite: str
    object_storage: ObjectStorageCheck
    backends: dict[str, str]
    """`healthy`, or what is wrong."""
    enforced_limits: dict[str, list[str]]
    """For each backend, the limits that held in a trial sandbox."""


class Readiness(Ready):
    checks: ReadinessChecks


class PendingUsageRequest(AdminRequest):
    settled: bool = False
    limit: PageSize = 100
    after_id: Count = 0


class UsageRecord(OutputManifest, Usage):
    id: int
    user_id: str
    thread_id: str
    backend_type: str
    estimate_reason: str | None
    usage_start_at: datetime
    usage_end_at: datetime
    budget_snapshot: dict[str, JsonValue] | None
    output_manifest_json: str
    """The fields from `artifacts` to `artifacts_partial`, as one JSON text."""
    artifacts_registered: bool
    artifacts_lost: bool
    settled: bool
    created_at: datetime
    settled_at: datetime | None


class PendingUsageResponse(ResponseModel):
    records: list[UsageRecord]
    next_after_id: int | None
    """The `after_id` of the next page, if there is one."""


class MarkSettledRequest(AdminRequest):
    usage_ids: list[Annotated[Count, Field(strict=True)]] = Field(max_length=1000)


class MarkArtifactsRegisteredRequest(AdminRequest):
    environment_id: Identifier | None = None
    usage_id: Count | None = None

    @model_validator(mode="after")
    def _name_one_record(self) -> Self:
        if (self.environment_id is None) == (self.usage_id is None):
            raise ValueError("give either environment_id or usage_id")
        return self


class Marked(ResponseModel):
    updated: int
    """Records changed by this call. Unknown and already marked ones do not count."""
    request_id: str


class EnvironmentQuery(AdminRequest):
    user_id: Identifier | None = None
    thread_id: Identifier | None = None
    state: State | None = None
    resource_class: Identifier | None = None
    limit: PageSize = 100
    before_id: Identifier | None = None
    """List only environments older than this one."""


class EnvironmentDetail(EnvironmentStatus):
    backend_id: str
    resource_ref: str | None
    image: str
    artifact_retry_count: int
    next_retry_at: datetime | None
    artifacts_lost: bool
    error: str | None
    """Why it failed to start."""


class EnvironmentPage(ResponseModel):
    environments: list[EnvironmentDetail]
    next_before_id: str | None
    """The `before_id` of the next page, if there is one."""


RequestT = TypeVar("RequestT", bound=AdminRequest)
ResponseT = TypeVar("ResponseT", bound=ResponseModel)


@dataclass(frozen=True)
class Route(Generic[RequestT, ResponseT]):
    method: Literal["GET", "POST"]
    path: str
    request: type[RequestT]
    response: type[ResponseT]
    description: str

    @property
    def needs_token(self) -> bool:
        return self.path.startswith("/admin/")


HEALTH = Route("GET", "/health", AdminRequest, Health, "Whether the process is alive.")
READY = Route(
    "GET", "/ready", AdminRequest, Ready, "Whether environments can be made; 503 when not."
)
READINESS = Route(
    "GET", "/admin/readiness", AdminRequest, Readiness, "Run the checks behind /ready now."
)
PENDING_USAGE = Route(
    "POST",
    "/admin/pending-usage",
    PendingUsageRequest,
    PendingUsageResponse,
    "Page through usage records, oldest first.",
)
MARK_SETTLED = Route(
    "POST", "/admin/mark-settled", MarkSettledRequest, Marked, "Mark usage records as paid."
)
MARK_ARTIFACTS_REGISTERED = Route(
    "POST",
    "/admin/mark-artifacts-registered",
    MarkArtifactsRegisteredRequest,
    Marked,
    "Note that the Gateway has recorded an environment's artifacts.",
)
ENVIRONMENTS = Route(
    "GET",
    "/admin/environments",
    EnvironmentQuery,
    EnvironmentPage,
    "Page through environments, newest first.",
)

ROUTES: tuple[Route[Any, Any], ...] = tuple(
    value for value in list(globals().values()) if isinstance(value, Route)
)
