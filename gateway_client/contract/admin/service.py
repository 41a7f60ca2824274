"""The daemon itself: its statistics, its database and its audit log."""

from datetime import datetime

from pydantic import JsonValue

from gateway_client.contract.admin.base import AdminRequest, AdminResponse, PageSize
from gateway_client.contract.admin.probes import ObjectStorageCheck
from gateway_client.contract.fields import Count, Identifier, ResponseModel


class Stats(AdminResponse):
    """The daemon's current load and its counts since it started."""

    uptime_seconds: float
    maintenance: bool
    environments: dict[str, int]
    """The number of unfinished environments, by state."""
    waiting: int = 0
    """The number of creates and resumes that wait for room."""
    reserved_cpu: float
    """The sum of the CPU limits of users' environments, not counting paused ones."""
    reserved_memory_bytes: int
    """The same for memory, but a paused one counts until it has moved to disk."""
    daemon_cpu_seconds: float
    daemon_memory_bytes: int
    requests: dict[str, int]
    """The number of requests since the daemon started, by HTTP status."""
    backend_errors: dict[str, int]
    restarts: dict[str, int]
    """The number of restarts of each child of the supervisor."""


class SupervisedChild(ResponseModel):
    """The tasks of one name in the supervision tree."""

    name: str
    parent: str | None
    """Null for a child of the root."""
    running: int = 0
    """Tasks of this name. `environment` has one for each environment and each warm sandbox."""
    restarting: int = 0
    """Tasks that have failed, and are waiting to be restarted."""
    restarts: int = 0
    last_error: str | None = None
    """The class of the exception. The log has its text and traceback."""


class Supervision(AdminResponse):
    """The supervision tree, as a flat list."""

    children: list[SupervisedChild]


class StorageStats(AdminResponse):
    """The size of the database, and the state of the object store."""

    database_bytes: int
    environments: int
    """The number of stored environments, including finished ones."""
    pending_usage: int
    last_backup_at: datetime | None
    object_storage: ObjectStorageCheck


class Backup(AdminResponse):
    """A backup of the database that has just been written."""

    path: str
    """The backup's path on the service's host."""
    size_bytes: int


class AuditQuery(AdminRequest):
    """Filters for the audit log."""

    operation: Identifier | None = None
    target_id: str | None = None
    settlements: bool = True
    """False leaves out a Gateway's routine: successful `mark_settled` and
    `mark_artifacts_registered`."""
    limit: PageSize = 100
    before_id: Count | None = None


class AuditEntry(ResponseModel):
    """One recorded operation."""

    id: int
    created_at: datetime
    request_id: str
    actor: str
    operation: str
    target_type: str | None
    target_id: str | None
    status: str
    """`success` or `failed`."""
    payload: dict[str, JsonValue]


class AuditPage(AdminResponse):
    """One page of the audit log, newest first."""

    entries: list[AuditEntry]
    next_before_id: int | None
