"""Every user's environments, and ending them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from gateway_client.contract.admin.base import AdminRequest, AdminResponse, PageSize
from gateway_client.contract.diagnostics import ResourceUsage, SmokeTestRequest, SmokeTestResponse
from gateway_client.contract.environments import (
    DestroyEnvironmentResponse,
    EnvironmentStatus,
    OutputPaths,
    State,
)
from gateway_client.contract.fields import Identifier, Moment
from gateway_client.contract.history import EnvironmentHistory, RunSummary


class EnvironmentQuery(AdminRequest):
    """Filters for the list of all users' environments."""

    search: str | None = Field(default=None, min_length=1, max_length=10_000)
    """A whole user, thread or environment id, or a label's name, value or `name=value`."""
    user_id: Identifier | None = None
    thread_id: Identifier | None = None
    state: State | None = None
    live: bool = False
    """List only users' unfinished environments."""
    only: Literal["users", "active", "warm", "billed", "failed"] | None = None
    """`users` leaves out warm sandboxes. `active` and `warm` are what a backend's `active_envs` and
    `warm_envs` count. `billed` and `failed` are a usage summary's `runs` and `failures`."""
    backend_id: Identifier | None = None
    pool_key: str | None = Field(default=None, max_length=1024)
    resource_class: Identifier | None = None
    idempotency_key: Identifier | None = None
    """The key that the environment was created with. Give `user_id` with it."""
    created_after: Moment | None = None
    created_before: Moment | None = None
    finished_after: Moment | None = None
    summaries: bool = False
    """Give each environment's `summary`."""
    limit: PageSize = 100
    before_id: Identifier | None = None
    """List only environments older than this one."""


class EnvironmentDetail(EnvironmentStatus):
    """An environment's status, with the details that an operator needs."""

    backend_id: str
    resource_ref: str | None
    image: str
    idempotency_key: str | None
    artifact_retry_count: int
    stop_failure: Literal["upload", "limit", "set_aside"] | None = None
    """Why it is in STOPPING_FAILED. `upload` is retried when the store recovers. `limit` waits for
    a retry or a destroy with other options. `set_aside` is a used sandbox that a restored database
    does not know, and waits for an operator."""
    next_retry_at: datetime | None
    artifacts_lost: bool
    force_destroy_at: datetime | None
    error: str | None
    """Why it failed to start, or was lost."""
    is_on_disk: bool = False
    """It is paused, its files are in the object store, and it needs no sandbox."""
    summary: RunSummary | None = None


class EnvironmentPage(AdminResponse):
    """One page of environments, newest first."""

    environments: list[EnvironmentDetail]
    next_before_id: str | None
    """The `before_id` of the next page, if there is one."""


class EnvironmentReport(AdminResponse, EnvironmentHistory):
    """What happened in any user's environment."""

    environment: EnvironmentDetail
    uses_image: bool
    """False under bubblewrap, which runs the host's programs."""


class OneEnvironment(AdminRequest):
    """Names an environment."""

    environment_id: Identifier


class ForceDestroyRequest(OneEnvironment):
    """Destroys an environment even if its outputs cannot be stored."""

    skip_upload: bool = False
    """Discard the outputs without trying to store them."""


class RetryRequest(OneEnvironment):
    """Tries again to store the outputs of an environment that failed to stop."""

    output_paths: OutputPaths = Field(default_factory=list)
    """Collect only these paths. If empty, the paths of the last attempt are used."""
    allow_partial: bool | None = None
    """Give up files that are past a limit or cannot be read. Unset, the last choice applies."""


class Destroyed(AdminResponse, DestroyEnvironmentResponse):
    """The results and usage of an environment that an operator ended."""


class MeasuredResources(AdminResponse, ResourceUsage):
    """An environment's current use of resources."""


class SmokeTestOrder(AdminRequest, SmokeTestRequest):
    """The kind of environment that a smoke test creates."""


class SmokeTestReport(AdminResponse, SmokeTestResponse):
    """The outcome of a smoke test."""


class CleanupRequest(AdminRequest):
    """Runs a round of cleanup now. With `dry_run`, it only reports what it would do."""

    dry_run: bool = False
    older_than_seconds: float | None = Field(default=None, ge=0, le=10**9)
    """Stop environments idle for this long. The default is `cleanup.idle_timeout_seconds`."""


class CleanupReport(AdminResponse):
    """What a round of cleanup did, or in a dry run would do."""

    dry_run: bool
    idle: list[str]
    """Environments stopped for being idle. Their outputs are saved as by a destroy."""
    orphans: list[str]
    """Sandboxes of this instance that no unfinished environment owns. They are removed, or set
    aside if they hold work that the database does not know."""
    retried: list[str]
    """Environments whose failed upload is tried again."""
