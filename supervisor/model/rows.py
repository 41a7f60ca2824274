"""An environment as the database holds it."""

import json
import math
import secrets
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gateway_client.contract.admin.environments import EnvironmentDetail
from gateway_client.contract.environments import (
    E2B_LABELS,
    DestroyOptions,
    InputArchive,
    InputObject,
    State,
)
from gateway_client.contract.errors import ScopeCleanupPending, WrongFileMode
from runtime.backends.base import Resources, WorkdirMount
from runtime.egress.policy import Egress
from runtime.egress.secrets import BoundSecret
from supervisor.model import states
from supervisor.model.audit import AuditEvent
from supervisor.model.published import Published

StopReason = Literal["destroyed", "deadline", "idle", "preempted", "expired", "evicted", "lost"]
_FROM_JSON = BeforeValidator(lambda raw: json.loads(raw) if isinstance(raw, str) else raw)
Devices = Annotated[tuple[str, ...], _FROM_JSON]


def new_environment_id(now: datetime) -> str:
    """The time in front keeps new rows together in the indexes."""
    return f"env_{int(now.timestamp() * 1000):011x}{secrets.token_hex(10)}"


class Launch(BaseModel):
    """What it takes to start the sandbox and collect from it. Dropped when the environment ends."""

    resources: Resources
    inputs: list[InputObject] = Field(default_factory=list)
    archives: list[InputArchive] = Field(default_factory=list)
    former_inputs: list[str] = Field(default_factory=list)
    """Digests of replaced or removed inputs, which a later create in the scope must not restore."""
    output_paths: list[str] = Field(default_factory=list)
    variables: dict[str, str] = Field(default_factory=dict, exclude=True)
    """With the placeholders of `secrets`. They are in no dump of this model, and have a file."""
    secrets: list[BoundSecret] = Field(default_factory=list, exclude=True)
    """They are in no dump either, and are stored encrypted with the variables."""
    egress: Egress = Egress()
    sync_interval_seconds: float | None = None
    """As the caller asked. Without it, the operator's interval applies."""
    published: Published = Field(default_factory=Published)
    workdir: WorkdirMount | None = None
    keep_when_idle: bool = False
    image: str | None = None
    """What the backend starts. Without it, that is the row's `image`."""
    image_id: str | None = None
    """The registered image, which is not deleted while the environment is unfinished."""
    image_digest: str | None = None
    is_root: bool = False
    oci_runtime: str | None = None
    base_id: str | None = None
    """The base whose files its sandbox shares."""


class StopOptions(BaseModel):
    """How to stop an environment. It is stored first, so a restarted daemon follows it too."""

    options: DestroyOptions = Field(default_factory=DestroyOptions)
    given: AuditEvent | None = None
    """The request, for the audit log's entry of a force-destroy."""
    is_imposed: bool = False
    """The operator asked for the stop, and not the owner."""
    is_narrowed: bool = False
    """The operator chose the `output_paths`, so they must exist, and the owner's are left out."""

    @property
    def owners_paths(self) -> list[str]:
        """The `output_paths`, unless the operator chose them."""
        return [] if self.is_narrowed else self.options.output_paths

    @property
    def abandons(self) -> bool:
        """Whether it gives up the outputs, even those of an upload that is under way."""
        return self.options.force_destroy and not self.options.persist_outputs


class Allocation(BaseModel):
    """As much of a row as it takes to count capacity."""

    model_config = ConfigDict(frozen=True)

    environment_id: str
    state: State
    backend_id: str
    created_at: datetime
    """When it was admitted. For a warm sandbox, when its row was inserted, until it is claimed."""
    user_id: str | None = None
    gpus: Devices = ()
    warm_pool_key: str | None = None
    warm_generation: int = 0
    snapshot_id: str | None = None
    """Its files are this snapshot's, and not yet or no longer in a sandbox."""

    @property
    def holds_room(self) -> bool:
        """Many pauses can expire at once, so those that end from disk have a limit of their own."""
        ends_from_disk = self.snapshot_id and self.state in (State.STOPPING, State.STOPPING_FAILED)
        return self.state in states.HOLDING_ROOM and not ends_from_disk


class EnvironmentRow(Allocation):
    """Every column but the large JSON ones, which are read when needed."""

    backend_type: str
    resource_class: str
    image: str
    last_active_at: datetime
    resource_ref: str | None = None
    thread_id: str | None = None
    started_at: datetime | None = None
    last_seen_at: datetime | None = None
    stopped_at: datetime | None = None
    """When user code was stopped, which is where the bill ends."""
    finished_at: datetime | None = None
    force_destroy_at: datetime | None = None
    is_free: bool = False
    """It is left out of users' totals, and any usage record is written as settled."""
    max_runtime_seconds: int | None = None
    command_count: int = 0
    idempotency_key: str | None = None
    request_fingerprint: str | None = None
    artifact_prefix: str | None = None
    warm_created_at: datetime | None = None
    warm_last_used_at: datetime | None = None
    stop_reason: StopReason | None = None
    stop_failure: Literal["upload", "limit", "set_aside"] | None = None
    estimate_reason: str | None = None
    error: str | None = None
    artifact_upload_error: str | None = None
    artifact_retry_count: int = 0
    next_retry_at: datetime | None = None
    artifacts_lost: bool = False
    workdir_id: str | None = None
    runtime_scope_id: str | None = None
    pending_cleanup: Literal["commands", "environment"] | None = None
    """What has to end because a root run has."""
    earlier_seconds: float = 0
    """The time that it ran before `resumed_at`."""
    resumed_at: datetime | None = None
    paused_at: datetime | None = None
    """Where the bill has stopped, until it runs again."""
    pause_expires_at: datetime | None = None
    processes_kept: bool = True
    labels: Annotated[dict[str, str], _FROM_JSON] = Field(default_factory=dict)

    @property
    def callers_labels(self) -> dict[str, str]:
        """The labels, without those that the service has set."""
        return {name: v for name, v in self.labels.items() if not name.startswith(E2B_LABELS)}

    @property
    def is_on_disk(self) -> bool:
        """It is paused, and needs no sandbox."""
        return self.state == State.PAUSED and self.snapshot_id is not None

    @property
    def is_fenced(self) -> bool:
        """Its scope is closed: something of the last run may still be alive, or unsaved."""
        if self.runtime_scope_id is None or self.finished_at:
            return False
        return bool(self.pending_cleanup or self.stop_reason)

    def require_open_scope(self) -> None:
        """Raise ScopeCleanupPending while `is_fenced`."""
        if self.is_fenced:
            cause = f": {self.artifact_upload_error}" if self.artifact_upload_error else ""
            raise ScopeCleanupPending(
                f"runtime_scope_id: its last run is not cleaned up yet{cause}",
                environment_id=self.environment_id,
                state=self.state,
            )

    def require_publishing_for(self, output_paths: list[str]) -> None:
        """Raise WrongFileMode if outputs are named for an environment on a workdir."""
        if self.workdir_id and output_paths:
            raise WrongFileMode("output_paths: nothing is published from a workdir")

    @property
    def running_since(self) -> datetime:
        """When its latest running interval began. Only for one that has started."""
        assert self.started_at
        return self.resumed_at or self.started_at

    @property
    def deadline(self) -> datetime:
        """When `max_runtime_seconds` runs out, if it is not paused before."""
        assert self.max_runtime_seconds
        seconds_left = max(self.max_runtime_seconds - self.earlier_seconds, 0)
        return self.running_since + timedelta(seconds=seconds_left)

    def billable_end(self, moment: datetime) -> datetime:
        """`moment`, kept within the latest interval even if the clock was set meanwhile."""
        return max(self.running_since, min(moment, self.deadline))

    def latest_interval(self, now: datetime) -> tuple[datetime, datetime]:
        """The billable time since it started or last resumed."""
        return self.running_since, self.billable_end(self.stopped_at or self.paused_at or now)

    def loss_columns(self) -> dict[str, object]:
        """The changes for a lost sandbox, whose bill ends when it was last seen alive."""
        stopped_at = self.billable_end(self.last_seen_at or self.last_active_at)
        return {"stop_reason": "lost", "estimate_reason": "sandbox_lost", "stopped_at": stopped_at}

    def runtime_seconds(self, now: datetime) -> float:
        """The billable time so far."""
        if self.started_at is None:
            return 0.0
        start, end = self.latest_interval(now)
        # Times have microseconds. An error beyond that could add a minute to the bill.
        return round(self.earlier_seconds + (end - start).total_seconds(), 6)

    def granted_runtime(self, wanted: int, limit: int, now: datetime) -> int:
        """A new `max_runtime_seconds`, kept between the time used and the operator's limit."""
        assert self.max_runtime_seconds
        ceiling = max(limit, self.max_runtime_seconds)
        return max(min(wanted, ceiling), math.ceil(self.runtime_seconds(now)))

    def log_fields(self) -> dict[str, object]:
        """The fields that identify it in a log line."""
        names = ("environment_id", "user_id", "backend_type", "backend_id", "resource_ref")
        return {name: getattr(self, name) for name in (*names, "thread_id", "resource_class")}

    def detail(self, now: datetime) -> EnvironmentDetail:
        """The row as the API shows it."""
        derived = {
            "runtime_seconds": self.runtime_seconds(now),
            "from_warm_pool": self.warm_last_used_at is not None,
            "cleanup_pending": self.is_fenced,
            "is_on_disk": self.is_on_disk,
        }
        return EnvironmentDetail.model_validate(dict(self) | derived)
