"""An environment as the database holds it."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from gateway_client.contract.admin import EnvironmentDetail
from gateway_client.contract.environments import DestroyOptions, InputObject, State
from runtime.backend import Resources
from supervisor.store.audit import Actor

StopReason = Literal["destroyed", "deadline", "lost"]


class Launch(BaseModel):
    """What it takes to start the sandbox and collect from it. Dropped when the environment ends."""

    resources: Resources
    inputs: list[InputObject] = Field(default_factory=list)
    output_paths: list[str] = Field(default_factory=list)
    variables: dict[str, str] = Field(default_factory=dict)


class StopOrder(BaseModel):
    """The latest word on how to end. It is stored first, so a restarted daemon follows it too."""

    options: DestroyOptions = Field(default_factory=DestroyOptions)
    actor: Actor | None = None


class EnvironmentRow(BaseModel):
    """Every column but the JSON ones, which may be large and are read when needed."""

    model_config = ConfigDict(frozen=True)

    environment_id: str
    state: State
    backend_type: str
    backend_id: str
    resource_class: str
    image: str
    created_at: datetime
    last_active_at: datetime
    resource_ref: str | None = None
    user_id: str | None = None
    thread_id: str | None = None
    started_at: datetime | None = None
    last_seen_at: datetime | None = None
    stopped_at: datetime | None = None
    """When user code was stopped, which is where the bill ends."""
    max_runtime_seconds: int | None = None
    command_count: int = 0
    idempotency_key: str | None = None
    request_fingerprint: str | None = None
    artifact_prefix: str | None = None
    warm_last_used_at: datetime | None = None
    stop_reason: StopReason | None = None
    estimate_reason: str | None = None
    error: str | None = None
    artifact_upload_error: str | None = None
    artifact_retry_count: int = 0
    next_retry_at: datetime | None = None
    artifacts_lost: bool = False

    @property
    def deadline(self) -> datetime:
        assert self.started_at
        assert self.max_runtime_seconds
        return self.started_at + timedelta(seconds=self.max_runtime_seconds)

    def billable_end(self, moment: datetime) -> datetime:
        """`moment`, kept between the start and the deadline even if the clock was set meanwhile."""
        assert self.started_at
        return max(self.started_at, min(moment, self.deadline))

    def runtime_seconds(self, now: datetime) -> float:
        if self.started_at is None:
            return 0.0
        return (self.billable_end(self.stopped_at or now) - self.started_at).total_seconds()

    def log_fields(self) -> dict[str, object]:
        names = ("environment_id", "user_id", "backend_type", "backend_id", "resource_ref")
        return {name: getattr(self, name) for name in (*names, "thread_id", "resource_class")}

    def detail(self, now: datetime) -> EnvironmentDetail:
        derived = {
            "runtime_seconds": self.runtime_seconds(now),
            "from_warm_pool": self.warm_last_used_at is not None,
        }
        return EnvironmentDetail.model_validate(dict(self) | derived)
