"""The table of routes. The server, the OpenAPI document and `exec-service admin` derive from it."""

import re
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from gateway_client.contract.admin import (
    capacity,
    environments,
    images,
    probes,
    service,
    snapshots,
    tokens,
    usage,
)
from gateway_client.contract.admin.base import AdminRequest, AdminResponse
from gateway_client.contract.fields import RequestModel, ResponseModel

RequestT = TypeVar("RequestT", bound=RequestModel)
ResponseT = TypeVar("ResponseT", bound=ResponseModel)


@dataclass(frozen=True, eq=False)
class Route(Generic[RequestT, ResponseT]):
    """The declaration of one probe or admin route: its method, path, models and description."""

    line: str
    """The method and the path, in which `{field}` stands for a field of the request."""
    request: type[RequestT]
    response: type[ResponseT]
    description: str
    alias: str = ""
    """Its name, where the last segment of its path would not say enough."""

    @property
    def name(self) -> str:
        """Its operation in OpenAPI and in the audit log, and with dashes its command."""
        return self.alias or self.path.rpartition("/")[2].replace("-", "_")

    @property
    def method(self) -> Literal["GET", "POST"]:
        """The HTTP method."""
        return "GET" if self.line.startswith("GET") else "POST"

    @property
    def path(self) -> str:
        """The URL path, with a `{field}` placeholder for each path field."""
        return self.line.partition(" ")[2]

    @property
    def path_fields(self) -> list[str]:
        """The names of the request fields that go in the path."""
        return re.findall(r"\{(\w+)\}", self.path)

    @property
    def needs_token(self) -> bool:
        """Whether the route requires the admin token."""
        return self.path.startswith("/admin/")


HEALTH = Route("GET /health", AdminRequest, probes.Health, "Whether the process is alive.")
READY = Route(
    "GET /ready", AdminRequest, probes.Ready, "Whether environments can be made; 503 when not."
)
READINESS = Route(
    "GET /admin/readiness",
    probes.ReadinessQuery,
    probes.Readiness,
    "Run the checks behind /ready now.",
)
STATS = Route("GET /admin/stats", AdminRequest, service.Stats, "Give the daemon's running figures.")
SUPERVISION = Route(
    "GET /admin/supervision",
    AdminRequest,
    service.Supervision,
    "List the supervisor's children, with their restarts.",
)
STORAGE_STATS = Route(
    "GET /admin/storage-stats",
    AdminRequest,
    service.StorageStats,
    "Give the state of the database and the object store.",
)
BACKUP = Route(
    "POST /admin/backup", AdminRequest, service.Backup, "Copy the database while the service runs."
)
AUDIT_LOG = Route(
    "GET /admin/audit-log",
    service.AuditQuery,
    service.AuditPage,
    "Page through the audit log, newest first.",
)
MAINTENANCE = Route(
    "POST /admin/maintenance",
    capacity.MaintenanceRequest,
    capacity.Maintenance,
    "Refuse new environments, or accept them again.",
)
PENDING_USAGE = Route(
    "POST /admin/pending-usage",
    usage.PendingUsageRequest,
    usage.PendingUsageResponse,
    "Page through usage records, oldest first.",
)
OUTSTANDING_RESULTS = Route(
    "GET /admin/outstanding-results",
    usage.OutstandingQuery,
    usage.OutstandingResults,
    "List a thread's environments whose results a Gateway has yet to register.",
)
MARK_SETTLED = Route(
    "POST /admin/mark-settled",
    usage.MarkSettledRequest,
    usage.Marked,
    "Mark usage records as paid.",
)
MARK_ARTIFACTS_REGISTERED = Route(
    "POST /admin/mark-artifacts-registered",
    usage.UsageRecordRequest,
    usage.Marked,
    "Note that the Gateway has recorded an environment's artifacts.",
)
MARK_ARTIFACT_REGISTRATION_FAILED = Route(
    "POST /admin/mark-artifact-registration-failed",
    usage.RegistrationFailedRequest,
    usage.RegistrationFailures,
    "Count a failure of the Gateway to record an environment's artifacts.",
)
USAGE_SUMMARY = Route(
    "GET /admin/usage-summary",
    usage.UsageSummaryQuery,
    usage.UsageSummary,
    "Total the finished environments that have not been pruned.",
)
ENVIRONMENTS = Route(
    "GET /admin/environments",
    environments.EnvironmentQuery,
    environments.EnvironmentPage,
    "Page through environments and warm sandboxes, newest first.",
)
HISTORY = Route(
    "GET /admin/environments/{environment_id}/history",
    environments.OneEnvironment,
    environments.EnvironmentReport,
    "Say what happened in an environment: its states, commands, files and bill.",
)
RESOURCE_USAGE = Route(
    "GET /admin/environments/{environment_id}/resource-usage",
    environments.OneEnvironment,
    environments.MeasuredResources,
    "Measure what a running environment uses.",
)
RETRY = Route(
    "POST /admin/environments/{environment_id}/retry",
    environments.RetryRequest,
    environments.Destroyed,
    "Try now to store the outputs of an environment in STOPPING_FAILED.",
)
DESTROY = Route(
    "POST /admin/environments/{environment_id}/destroy",
    environments.ForceDestroyRequest,
    environments.Destroyed,
    "End an environment, giving up any outputs that cannot be stored.",
)
PAUSE = Route(
    "POST /admin/environments/{environment_id}/pause",
    snapshots.PauseRequest,
    snapshots.Paused,
    "Stop an environment's code, its bill and its deadline.",
)
RESUME = Route(
    "POST /admin/environments/{environment_id}/resume",
    snapshots.ResumeRequest,
    snapshots.Resumed,
    "Let a paused environment run again.",
)
SNAPSHOTS = Route(
    "GET /admin/snapshots",
    snapshots.SnapshotQuery,
    snapshots.SnapshotPage,
    "Page through all users' snapshots, newest first.",
)
REMOVE_SNAPSHOT = Route(
    "POST /admin/snapshots/{snapshot_id}/remove",
    snapshots.OneSnapshot,
    snapshots.RemovedSnapshot,
    "Delete any user's snapshot. Environments that were made from it are not affected.",
    alias="remove_snapshot",
)
CLEANUP = Route(
    "POST /admin/cleanup",
    environments.CleanupRequest,
    environments.CleanupReport,
    "Stop idle environments, remove orphans and retry failed uploads now.",
)
SMOKE = Route(
    "POST /admin/smoke-test",
    environments.SmokeTestOrder,
    environments.SmokeTestReport,
    "Run the smoke_test tool.",
    alias="smoke",
)
RESOURCE_CLASSES = Route(
    "GET /admin/resource-classes",
    AdminRequest,
    capacity.ResourceClassList,
    "List the resource classes and the allowed images.",
)
IMAGES = Route(
    "GET /admin/images",
    AdminRequest,
    images.ImageList,
    "List the images, also those that are being prepared or have failed.",
)
ADD_IMAGE = Route(
    "POST /admin/images/add",
    images.AddImageRequest,
    images.ChangedImage,
    "Start to pull or build an image. Follow it with image_log.",
    alias="add_image",
)
UPLOAD_BUILD_CONTEXT = Route(
    "POST /admin/images/context",
    images.BuildContextPart,
    images.BuildContext,
    "Upload a part of a build context, for add_image.",
    alias="upload_build_context",
)
IMAGE_LOG = Route(
    "GET /admin/images/log",
    images.ImageLogQuery,
    images.ImageLog,
    "Read the log of an image's pull or build.",
    alias="image_log",
)
REMOVE_IMAGE = Route(
    "POST /admin/images/remove",
    images.OneImage,
    images.ChangedImage,
    "Stop offering an image, and delete it once no sandbox uses it.",
    alias="remove_image",
)
BACKENDS = Route(
    "GET /admin/backends",
    AdminRequest,
    capacity.BackendList,
    "List the backends, with their health and load.",
)
DRAIN_BACKEND = Route(
    "POST /admin/backends/{backend_id}/drain",
    capacity.OneBackend,
    capacity.ChangedBackend,
    "Place no more environments on a backend. Running ones go on.",
    alias="drain_backend",
)
RESUME_BACKEND = Route(
    "POST /admin/backends/{backend_id}/resume",
    capacity.OneBackend,
    capacity.ChangedBackend,
    "End a backend's drain.",
    alias="resume_backend",
)
WARM_POOLS = Route(
    "GET /admin/warm-pools", capacity.WarmPoolQuery, capacity.WarmPoolList, "List the warm pools."
)
REFILL_POOL = Route(
    "POST /admin/warm-pools/{pool_key}/refill",
    capacity.OneWarmPool,
    capacity.ChangedWarmPool,
    "Replace outdated warm sandboxes and start missing ones now; 409 if the pool may not fill.",
    alias="refill_pool",
)
DRAIN_POOL = Route(
    "POST /admin/warm-pools/{pool_key}/drain",
    capacity.OneWarmPool,
    capacity.ChangedWarmPool,
    "Disable a pool and remove its warm sandboxes.",
    alias="drain_pool",
)
RESUME_POOL = Route(
    "POST /admin/warm-pools/{pool_key}/resume",
    capacity.OneWarmPool,
    capacity.ChangedWarmPool,
    "Enable a drained pool.",
    alias="resume_pool",
)
RESIZE_POOL = Route(
    "POST /admin/warm-pools/{pool_key}/resize",
    capacity.ResizePoolRequest,
    capacity.ChangedWarmPool,
    "Set how many warm sandboxes a pool keeps. The size outlasts a restart.",
    alias="resize_pool",
)
TOKENS = Route(
    "GET /admin/tokens",
    tokens.TokenQuery,
    tokens.TokenPage,
    "Page through bearer tokens and what they have spent, newest first.",
)
REGISTER_TOKEN = Route(
    "POST /admin/tokens/register",
    tokens.RegisterTokenRequest,
    tokens.RegisteredToken,
    "Describe a token, and list it from now on even if it has not been used.",
    alias="register_token",
)
REVOKE_TOKENS = Route(
    "POST /admin/tokens/revoke",
    tokens.RevokeTokensRequest,
    tokens.RevokedTokens,
    "Revoke a token, or all of a user's, and stop their sandboxes.",
    alias="revoke_tokens",
)
CLAIM_STARTS = Route(
    "POST /admin/claim-starts",
    tokens.ClaimStartsRequest,
    tokens.ClaimedStarts,
    "For a Gateway: take its tokens' waiting requests for a sandbox.",
)
ANSWER_START = Route(
    "POST /admin/answer-start",
    tokens.StartAnswer,
    AdminResponse,
    "For a Gateway: say that it has started a token's sandbox, or why not.",
)

ROUTES: tuple[Route[Any, Any], ...] = tuple(
    value for value in list(globals().values()) if isinstance(value, Route)
)
