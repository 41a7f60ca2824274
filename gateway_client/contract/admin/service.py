"""The daemon itself: its figures, its database and its audit log."""

from datetime import datetime

from pydantic import JsonValue

from gateway_client.contract.admin.base import AdminRequest, AdminResponse, PageSize
from gateway_client.contract.admin.probes import ObjectStorageCheck
from gateway_client.contract.fields import Count, Identifier, ResponseModel


class Stats(AdminResponse):
    uptime_seconds: float
    maintenance: bool
    environments: dict[str, int]
    """The unfinished ones, by state."""
    reserved_cpu: float
    """The sum of the limits of users' environments."""
    reserved_memory_bytes: int
    daemon_cpu_seconds: float
    daemon_memory_bytes: int
    requests: dict[str, int]
    """Since the daemon started, by HTTP status."""
    backend_errors: dict[str, int]
    restarts: dict[str, int]
    """For each child of the supervisor."""


class SupervisedChild(ResponseModel):
    name: str
    parent: str | None
    """Null for a child of the root."""
    running: int = 0
    """Tasks of this name. `environment` has one for each environment and spare."""
    restarting: int = 0
    """Tasks that have failed, and wait for their restart."""
    restarts: int = 0
    last_error: str | None = None
    """The class of the exception. The log has its text and traceback."""


class Supervision(AdminResponse):
    children: list[SupervisedChild]


class StorageStats(AdminResponse):
    database_bytes: int
    environments: int
    """Rows, finished ones included."""
    pending_usage: int
    last_backup_at: datetime | None
    object_storage: ObjectStorageCheck


class Backup(AdminResponse):
    path: str
    """On the service's host."""
    size_bytes: int


class AuditQuery(AdminRequest):
    operation: Identifier | None = None
    target_id: str | None = None
    limit: PageSize = 100
    before_id: Count | None = None


class AuditEntry(ResponseModel):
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
    entries: list[AuditEntry]
    next_before_id: int | None
