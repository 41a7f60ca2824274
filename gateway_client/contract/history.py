"""What happened in an environment: its states, commands and refused connections, and its bill."""

from datetime import datetime
from typing import Literal

from gateway_client.contract.environments import EnvironmentStatus, SkippedArtifact, State
from gateway_client.contract.fields import ResponseModel

CommandKind = Literal["command", "background", "shell", "python", "terminal"]
CommandEnding = Literal[
    "running",
    "exited",
    "timeout",
    "out_of_memory",
    "disk_full",
    "cancelled",
    "stopped",
    "error",
    "unknown",
]
Results = Literal["stored", "partial", "lost"]

MAX_LISTED_FILES = 200


class StateChange(ResponseModel):
    """An environment's entry into a state."""

    at: datetime
    state: State
    cause: str | None = None
    """The `stop_reason`, the error, or both."""


class CommandRecord(ResponseModel):
    """A command, a call to a session, or a terminal. Text that looks like a secret is hidden."""

    at: datetime
    """When the service was asked to run it."""
    kind: CommandKind
    summary: str
    """The start of its first line."""
    status: CommandEnding = "running"
    """`exited` by itself, with any `exit_code`. `stopped` with its environment. `error` if the call
    failed. `unknown` if the service did not see its end, as after a restart."""
    exit_code: int | None = None
    seconds: float | None = None
    stderr_head: str = ""
    stderr_tail: str = ""
    """Empty if `stderr_head` has all of it. A Python cell's exception counts as its stderr."""
    error: str | None = None
    """The call's error."""
    command_id: str | None = None
    """The id of a background command or a terminal."""


class RefusedEgress(ResponseModel):
    """Connections that the egress proxy refused or could not make, for one reason."""

    at: datetime
    """When the latest was tried."""
    reason: str
    """It names the host."""
    count: int


class ResourceTotals(ResponseModel):
    """What an environment's last sandbox had used when its code was stopped. It is never billed."""

    at: datetime
    cpu_seconds: float
    largest_process_bytes: int
    """The most memory that any one process held."""
    memory_limit_bytes: int
    disk_bytes: int
    """As last measured."""
    disk_limit_bytes: int


class StoredFile(ResponseModel):
    """An artifact in the object store."""

    path: str
    size_bytes: int


class FileReport(ResponseModel):
    """What became of an environment's files. Until it has ended, what has been synced."""

    results: Results | None
    """Whether all results were stored. Null until it has ended, and if it never ran or has a
    workdir."""
    stored: list[StoredFile]
    """The first 200."""
    stored_count: int
    stored_bytes: int
    archive_bytes: int
    skipped: list[SkippedArtifact]
    """The first 200 files that are no artifacts, lost results first."""
    skipped_count: int


class Bill(ResponseModel):
    """An environment's usage record."""

    usage_id: int
    runtime_seconds: float
    billed_minutes: int
    """Rounded up, to at least one minute. A smoke test has none."""
    usage_estimated: bool
    running_intervals: list[tuple[datetime, datetime]]
    settled_at: datetime | None
    """When a Gateway charged for it. Null until then."""
    artifacts_registered: bool
    artifact_registration_error: str | None


class RunSummary(ResponseModel):
    """As much of an environment's history as a list needs."""

    last_command: CommandRecord | None
    results: Results | None
    billed_minutes: int | None
    """Null unless it has a usage record."""
    settled: bool | None


class EnvironmentHistory(ResponseModel):
    """What happened in an environment. Each list has its latest entries, oldest first."""

    environment: EnvironmentStatus
    states: list[StateChange]
    commands: list[CommandRecord]
    refused_egress: list[RefusedEgress]
    resources: ResourceTotals | None
    """Null until it has been stopped, and if it was paused or lost then."""
    files: FileReport
    bill: Bill | None
    """Null until it has ended, and if it never ran."""
