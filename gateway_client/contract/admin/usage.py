"""Usage records, their settlement and their totals."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from gateway_client.contract.admin.base import AdminRequest, AdminResponse, PageSize
from gateway_client.contract.admin.environments import EnvironmentDetail
from gateway_client.contract.environments import OutputManifest, Usage
from gateway_client.contract.fields import Count, Identifier, Moment, ResponseModel


class PendingUsageRequest(AdminRequest):
    """Selects a page of usage records."""

    settled: bool = False
    limit: PageSize = 100
    after_id: Count = 0
    environment_id: Identifier | None = None
    """Return only this environment's record, settled or not."""


class UsageRecord(OutputManifest, Usage):
    """The billable usage and the results of one ended environment."""

    id: int
    billed_minutes: int = 0
    """Its time, rounded up to whole minutes and to at least one."""
    user_id: str
    thread_id: str
    backend_type: str
    estimate_reason: str | None
    """`sandbox_lost`, or `resource_lost_during_stopping`, for which the time is still exact."""
    usage_start_at: datetime
    usage_end_at: datetime
    running_intervals: list[tuple[datetime, datetime]] = Field(default_factory=list)
    """When it ran, between its pauses. Their lengths add up to `runtime_seconds`."""
    budget_snapshot: dict[str, JsonValue] | None
    output_manifest_json: str
    """The fields from `artifacts` to `artifacts_partial`, as one JSON text."""
    artifacts_registered: bool
    artifacts_lost: bool
    artifact_registration_retry_count: int
    artifact_registration_error: str | None
    artifacts_unregistered: bool
    """The Gateway has given up registering the artifacts, and should settle without them."""
    settled: bool
    created_at: datetime
    settled_at: datetime | None


class PendingUsageResponse(AdminResponse):
    """One page of usage records, oldest first."""

    records: list[UsageRecord]
    next_after_id: int | None
    """The `after_id` of the next page, if there is one."""


class OutstandingQuery(AdminRequest):
    """Names the thread whose outstanding results to list."""

    user_id: Identifier
    thread_id: Identifier


class OutstandingEnvironment(EnvironmentDetail):
    """An environment whose results are not among its thread's files yet."""

    budget_snapshot: dict[str, JsonValue] | None

    @property
    def hold_id(self) -> str | None:
        """The id of its hold, if a Gateway started it."""
        return str((self.budget_snapshot or {}).get("hold_id") or "") or None


class OutstandingResults(AdminResponse):
    """A thread's environments whose results are still to be registered."""

    environments: list[OutstandingEnvironment]
    """Environments without a workdir that are running, paused or stopping, or whose usage record is
    neither registered nor settled. They are listed in the order in which they stopped, with the
    others last."""


class MarkSettledRequest(AdminRequest):
    """Names the usage records that have been charged."""

    usage_ids: list[Annotated[Count, Field(strict=True)]] = Field(max_length=1000)


class UsageRecordRequest(AdminRequest):
    """Names one usage record, by either of its ids."""

    environment_id: Identifier | None = None
    usage_id: Count | None = None

    @model_validator(mode="after")
    def _name_one_record(self) -> Self:
        if (self.environment_id is None) == (self.usage_id is None):
            raise ValueError("give either environment_id or usage_id")
        return self


class Marked(AdminResponse):
    """How many usage records a call changed."""

    updated: int
    """Records changed by this call. Unknown and already marked ones do not count."""


class RegistrationFailedRequest(UsageRecordRequest):
    """Reports that a Gateway could not register a record's artifacts."""

    error: str = ""
    """The first 2,000 characters are kept."""
    max_retries: Annotated[Count, Field(ge=1)] = 10
    """With this many failures, the record becomes `artifacts_unregistered`."""


class RegistrationFailures(Marked):
    """How often registering has failed, and whether to give up."""

    artifact_registration_retry_count: int
    artifacts_unregistered: bool


class UsageSummaryQuery(AdminRequest):
    """The period and the grouping of a usage summary."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    since: Moment | None = Field(default=None, alias="from")
    """Count environments that ended at this time or later. Without a zone it is UTC."""
    until: Moment | None = Field(default=None, alias="to")
    """Count environments that ended before this time."""
    user_id: Identifier | None = None
    group_by: Literal["user", "thread", "plan", "resource_class", "day", "hour"] = "user"
    limit: PageSize = 100
    after_key: str | None = None


class UsageTotals(ResponseModel):
    """The usage of one group."""

    key: str
    """The user, thread, plan, class, or UTC day or hour. It is empty for runs without a plan."""
    runs: int
    runtime_seconds: float
    billed_minutes: int
    """The sum of the runs' minutes. Each run is rounded up, to at least one minute."""
    failures: int
    """Environments that did not start, or whose sandbox or results were lost."""
    average_create_seconds: float | None


class UsageSummary(AdminResponse):
    """One page of usage totals."""

    group_by: str
    groups: list[UsageTotals]
    next_after_key: str | None
