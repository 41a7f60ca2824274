"""Creating, inspecting and destroying environments."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, model_validator

from gateway_client.contract import paths
from gateway_client.contract.egress import Allowlist, EgressPolicy
from gateway_client.contract.errors import InvalidRequest
from gateway_client.contract.fields import (
    Count,
    EnvironmentRequest,
    Identifier,
    InputPath,
    KeyedRequest,
    KeyPrefix,
    Microseconds,
    Mode,
    MountPath,
    ObjectKey,
    OriginalPath,
    OutputPath,
    RequestModel,
    ResponseModel,
    Sha256,
    Variables,
)
from gateway_client.contract.secrets import Secrets

MAX_INPUT_OBJECTS = 100_000
MAX_LABEL_CHARACTERS = 8192
# The prefix of the labels that the service sets on a sandbox of E2B's API.
E2B_LABELS = "e2b:"
MAX_WAIT_SECONDS = 86_400
WaitSeconds = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)]
OutputPaths = Annotated[list[OutputPath], Field(max_length=1000)]
SyncInterval = Annotated[float, Field(ge=1, le=10**8)]
# Where a Gateway keeps the files of threads, of projects and of users, in the service's bucket.
STORED_FILE_PREFIXES = ("threads/", "projects/", "users/")

BackendPolicy = Literal["auto", "local", "kubernetes"]


class State(StrEnum):
    """The states of an environment. STOPPED and FAILED are final."""

    WARMING = "WARMING"
    WARM_IDLE = "WARM_IDLE"
    WARM_BINDING = "WARM_BINDING"
    CREATING = "CREATING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    RESUMING = "RESUMING"
    STOPPING = "STOPPING"
    STOPPING_FAILED = "STOPPING_FAILED"
    STOPPED = "STOPPED"
    ORPHAN = "ORPHAN"
    FAILED = "FAILED"


class InputObject(RequestModel):
    """An object in the store that is copied into an environment as a file."""

    object_key: ObjectKey
    sha256: Sha256
    size_bytes: Count
    mount_path: MountPath
    file_id: Identifier | None = None
    """The Gateway's id for the file. It is returned if the file is edited or deleted."""
    read_only: bool = False
    """Always true under /threads and /skills."""
    executable: bool = False
    mode: Mode | None = None
    """The permission bits as a number: 420 is 0644. A read-only input keeps only `executable`."""
    modified_us: Microseconds | None = None
    """The modification time, in microseconds since 1970."""
    original_path: OriginalPath | None = None
    """An artifact's `original_path`. The file is put there, and still listed as `mount_path`."""

    @property
    def real_path(self) -> str:
        """The file's exact path in the sandbox."""
        if self.original_path and not self.read_only:
            return paths.unquote(self.original_path)
        return self.mount_path

    @model_validator(mode="after")
    def _follow_read_only_root(self) -> Self:
        if paths.is_within(self.mount_path, paths.READ_ONLY_ROOTS):
            if not self.read_only and "read_only" in self.model_fields_set:
                raise ValueError(f"read_only cannot be false for {self.mount_path}")
            self.read_only = True
        return self


class InputArchive(RequestModel):
    """A workspace archive that an earlier environment stored. It is unpacked after the inputs."""

    root: str = Field(pattern=f"^({'|'.join(paths.OUTPUT_ROOTS)})$")
    """/workspace or /__global__."""
    object_key: ObjectKey
    sha256: Sha256
    size_bytes: Count
    file_id: Identifier | None = None
    """The Gateway's id for the archive. It is returned with the archive that replaces it."""


def check_wait(seconds: float) -> float:
    """Return a valid `wait_seconds`, or raise InvalidRequest."""
    if type(seconds) not in (int, float) or not 0 <= seconds <= MAX_WAIT_SECONDS:
        raise InvalidRequest(f"wait_seconds: must be a number from 0 to {MAX_WAIT_SECONDS}")
    return seconds


def refuse_overlaps(mount_paths: Iterable[str]) -> None:
    """Raise ValueError if a path is given twice, or lies below another."""
    files: set[str] = set()
    for path in mount_paths:
        if path in files:
            raise ValueError(f"two inputs have the mount_path {path}")
        files.add(path)
    # With this key a path sorts directly before everything below it.
    ordered = sorted(files, key=lambda path: path.replace("/", "\0"))
    for outer, inner in pairwise(ordered):
        if inner.startswith(outer + "/"):
            raise ValueError(f"mount_path {outer} is a file, and also the folder of {inner}")


def _without_overlaps(inputs: list[InputObject]) -> list[InputObject]:
    refuse_overlaps(item.mount_path for item in inputs)
    if any(item.original_path for item in inputs):
        refuse_overlaps(paths.quote(item.real_path) for item in inputs)
    return inputs


def _one_for_each_root(archives: list[InputArchive]) -> list[InputArchive]:
    if len({each.root for each in archives}) < len(archives):
        raise ValueError("two archives have the same root")
    return archives


def _plan_is_text(snapshot: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if not isinstance(snapshot.get("plan"), str | None):
        raise ValueError("plan must be a string")
    return snapshot


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    if any(name.startswith(E2B_LABELS) for name in labels):
        raise ValueError(f"a name cannot begin with {E2B_LABELS}")
    if sum(len(name) + len(text) for name, text in labels.items()) > MAX_LABEL_CHARACTERS:
        raise ValueError(f"must have at most {MAX_LABEL_CHARACTERS} characters in all")
    return labels


Labels = Annotated[dict[Identifier, str], AfterValidator(_check_labels)]
InputObjects = Annotated[
    list[InputObject], Field(max_length=MAX_INPUT_OBJECTS), AfterValidator(_without_overlaps)
]
Budget = Annotated[dict[str, JsonValue], AfterValidator(_plan_is_text)]


class CreateEnvironmentRequest(RequestModel):
    """Starts a sandbox."""

    model_config = ConfigDict(hide_input_in_errors=True)

    resource_class: Identifier = "small"
    backend_policy: BackendPolicy = "auto"
    image_ref: Identifier | None = None
    """An image's name, or a reference that matches one of the operator's patterns."""
    snapshot_id: Identifier | None = None
    """Begin with this snapshot's files, on its image, and by default in its class."""
    input_objects: InputObjects = Field(default_factory=list)
    archives: Annotated[list[InputArchive], AfterValidator(_one_for_each_root)] = Field(
        default_factory=list
    )
    """Workspace archives to unpack. Their keys must also be in `object_scope.read`."""
    artifact_prefix: KeyPrefix | None = None
    """Where artifacts are stored. It must lie in `object_scope.write_prefixes`."""
    default_output_paths: OutputPaths = Field(default_factory=list)
    """What to collect when a destroy names nothing. Empty means /workspace and /__global__."""
    max_runtime_seconds: Annotated[Count, Field(ge=1)] | None = None
    """The environment is stopped after this long. A value over the operator's limit is lowered."""
    budget_snapshot: Budget | None = None
    """The Gateway's own data, returned with the usage record. The service reads only `plan`."""
    labels: Labels = Field(default_factory=dict)
    """The caller's own names and values, 8,192 characters in all. Its status has them, and a
    fork's children get them. They are stored in clear."""
    env: Variables = Field(default_factory=dict)
    """Variables for every command."""
    secrets: Secrets = Field(default_factory=list)
    """Values that user code can send to the hosts that are named for them, and cannot read."""
    egress_policy: EgressPolicy | None = None
    """What the sandbox may reach. The default is the operator's policy, and it cannot be wider."""
    egress_allowlist: Allowlist | None = None
    """Hosts such as `pypi.org` or `*.example.com`, addresses and ranges. Giving it selects the
    `allowlist` policy."""
    sync_interval_seconds: SyncInterval | None = None
    """Run `sync_outputs` automatically, this long apart. The default is the operator's setting."""
    workdir_id: Identifier | None = None
    """Mount this workdir as /workspace. Nothing is then copied in or published."""
    runtime_scope_id: Identifier | None = None
    """If the user already has an environment in this scope, reuse it and add any inputs it
    lacks."""
    idempotency_key: Identifier | None = None
    """Repeating the request with the same key returns the same environment."""
    wait_seconds: WaitSeconds = 0
    """If the user's or the service's environments are all taken, wait this long for a turn.
    Waiting is not billed. A repeat under one key may change it."""
    waited_seconds: WaitSeconds = 0
    """For a retry: how much of `wait_seconds` has passed. It restores the request's place in the
    queue after a restart of the service."""

    @model_validator(mode="after")
    def _allowlist_fits_policy(self) -> Self:
        if self.egress_allowlist is not None and self.egress_policy not in (None, "allowlist"):
            raise ValueError(f"egress_allowlist: cannot go with egress_policy {self.egress_policy}")
        return self

    @model_validator(mode="after")
    def _secrets_have_variables_of_their_own(self) -> Self:
        for index, secret in enumerate(self.secrets):
            if secret.name in self.env:
                raise ValueError(f"secrets.{index}.name: env has a variable of the same name")
        return self

    @model_validator(mode="after")
    def _one_source_of_files(self) -> Self:
        if self.snapshot_id and (self.archives or self.workdir_id):
            other = "archives" if self.archives else "workdir_id"
            raise ValueError(f"snapshot_id: cannot go with {other}; each brings its own /workspace")
        return self


class CreateEnvironmentResponse(ResponseModel):
    """The environment that was created or reused."""

    environment_id: str
    status: str
    """`running`, or the current state in lower case if an old idempotency key was repeated."""
    backend_type: str
    resource_ref: str | None
    from_warm_pool: bool
    artifact_prefix: str
    max_runtime_seconds: int
    workdir_id: str | None = None
    runtime_scope_id: str | None = None
    reused: bool = False
    """The scope already had this environment, which keeps its variables, deadline and prefix."""
    working_dir: str = paths.WORKSPACE
    """Where commands start: the image's WORKDIR, if it has one."""
    is_root: bool = False
    """It runs a root image."""


class EnvironmentStatus(ResponseModel):
    """An environment's state, and its usage so far."""

    environment_id: str
    state: State
    user_id: str | None
    thread_id: str | None
    backend_type: str
    resource_class: str
    from_warm_pool: bool
    runtime_seconds: float
    """The billable time so far. It stops growing when user code is stopped."""
    max_runtime_seconds: int | None
    command_count: int
    created_at: datetime
    last_active_at: datetime
    stop_reason: str | None
    """`destroyed`, `deadline`, `idle`, `preempted`, `expired` (while paused), `evicted` (from
    Kubernetes) or `lost`."""
    artifact_upload_error: str | None
    labels: dict[str, str] = Field(default_factory=dict)
    workdir_id: str | None = None
    runtime_scope_id: str | None = None
    cleanup_pending: bool = False
    """Its scope is being cleaned up, and accepts no new run or environment until that is done."""
    working_dir: str = paths.WORKSPACE
    """Where commands start: the image's WORKDIR, if it has one. Known only while it runs."""
    is_root: bool = False
    """It runs a root image. Known only while it runs."""
    paused_at: datetime | None = None
    """Set while it is paused."""
    pause_expires_at: datetime | None = None
    """When it ends, if it is still paused then."""
    processes_kept: bool = True
    """For one that has been paused or rolled back: false if that has ended its processes."""
    finished_at: datetime | None = None


class ListEnvironmentsRequest(RequestModel):
    """Lists the user's environments."""

    include_finished: bool = False
    """Also list stopped and failed environments. At most the newest 1,000 are returned."""


class ListEnvironmentsResponse(ResponseModel):
    """The user's environments, newest first."""

    environments: list[EnvironmentStatus]


class DestroyOptions(RequestModel):
    """What to do with an environment's outputs when it is destroyed."""

    persist_outputs: bool = True
    output_paths: OutputPaths = Field(default_factory=list)
    """Files and folders to collect. Empty means the environment's defaults."""
    allow_partial: bool = False
    """Give up files that are past a limit or cannot be read, instead of failing."""
    force_destroy: bool = False
    """Delete the workspace even if its outputs cannot be stored."""


class DestroyEnvironmentRequest(DestroyOptions, EnvironmentRequest):
    """Stops an environment, stores its outputs and deletes its sandbox."""


class StoredOutput(ResponseModel):
    """What an artifact and a workspace archive have in common: an object in the store."""

    artifact_id: str
    """Versions of one file from one environment share the part before the first `-`."""
    object_key: str
    sha256: str
    size_bytes: int

    @property
    def lineage(self) -> str:
        """The part of `artifact_id` that all versions from one environment share."""
        return self.artifact_id.partition("-")[0]


class Artifact(StoredOutput):
    """A new or edited file that was stored from an environment."""

    logical_path: str
    file_id: str | None = None
    """The input's id, when this is an edited input."""
    mode: int | None = None
    """The permission bits as a number: 420 is 0644."""
    modified_us: int | None = None
    """The modification time, in microseconds since 1970."""
    original_path: str | None = None
    """The exact path, with `%XX` escapes, if `logical_path` cannot spell it."""
    partial: bool = False
    """A program still had the file open for writing, so it may be incomplete."""

    @property
    def real_path(self) -> str:
        """The exact path that the file had in the sandbox."""
        return paths.unquote(self.original_path) if self.original_path else self.logical_path


class Archive(StoredOutput):
    """A gzipped tar of what is not an artifact: `.git`, secrets, links and dependencies."""

    root: str
    """/workspace or /__global__."""
    paths: list[str]
    """The paths under `root` that were collected. The archive says nothing about other paths."""
    file_id: str | None = None
    """The `file_id` of the archive that the environment began with."""

    def as_input(self) -> InputArchive:
        """Return this archive as an entry for the `archives` of `create_environment`."""
        return InputArchive(**self.model_dump(include=set(InputArchive.model_fields) - {"file_id"}))


class Touch(ResponseModel):
    """An input or a synced file of which only the modification time has changed."""

    logical_path: str
    sha256: str
    modified_us: int


class SkippedArtifact(ResponseModel):
    """A file that was not stored as an artifact, and the reason."""

    logical_path: str
    reason: str


class OutputManifest(ResponseModel):
    """The files that an environment created, changed and deleted."""

    artifacts: list[Artifact] = Field(default_factory=list)
    """New files and edited inputs."""
    archives: list[Archive] = Field(default_factory=list)
    """One for each root whose archive is new or has changed."""
    touched: list[Touch] = Field(default_factory=list)
    """Files with a new modification time. An input is listed only if it had a `modified_us`."""
    deleted_paths: list[str] = Field(default_factory=list)
    """The inputs that were deleted."""
    deleted_file_ids: list[str | None] = Field(default_factory=list)
    """The `file_id` of each of `deleted_paths`, in the same order."""
    withdrawn_artifact_ids: list[str] = Field(default_factory=list)
    """Synced files that were deleted later, by the part of `artifact_id` that versions share."""
    skipped_artifacts: list[SkippedArtifact] = Field(default_factory=list)
    """Files that are not artifacts, and why. At most 1,000 are listed, lost results first."""
    skipped_count: int = 0
    artifacts_partial: bool = False
    """Some results were not stored."""


class Usage(ResponseModel):
    """The billable usage of an environment."""

    environment_id: str
    runtime_seconds: float
    command_count: int
    resource_class: str
    usage_estimated: bool


class DestroyEnvironmentResponse(OutputManifest):
    """The results and the usage of an environment that has ended."""

    destroyed: str
    environment_id: str
    state: State
    usage: Usage
    artifacts_lost: bool
    """Results were given up by `force_destroy`, or vanished with the sandbox."""


class SyncOutputsRequest(EnvironmentRequest):
    """Stores a running environment's changed outputs."""

    output_paths: OutputPaths = Field(default_factory=list)
    """Files and folders to look at. Empty means the environment's defaults."""
    report_deletions: bool = False
    """Also list the inputs that were deleted, as a destroy does."""


class SyncOutputsResponse(OutputManifest):
    """The results so far. `artifacts` lists all that are stored, not only the new ones."""

    changed_paths: list[str]
    """The files that this call uploaded."""


class AddInputsRequest(KeyedRequest):
    """Copies more objects into a running environment."""

    input_objects: InputObjects
    overwrite: bool = False
    """Also replace files that the sandbox has made or changed."""
    removed_paths: Annotated[list[InputPath], Field(max_length=2 * MAX_INPUT_OBJECTS)] = Field(
        default_factory=list
    )
    """Inputs and synced results to delete first. A file that has changed since is kept."""


class AddInputsResponse(ResponseModel):
    """The inputs that were added."""

    added_paths: list[str]


class ExtendEnvironmentRequest(EnvironmentRequest):
    """Moves a running environment's deadline."""

    max_runtime_seconds: Annotated[Count, Field(ge=1)]
    """Counted from the start. The service keeps it between the time used and the operator's
    limit."""
    budget_snapshot: Budget | None = None
    """Replaces the snapshot that the usage record will carry."""
    keep_when_idle: bool = False
    """Until the next extension, `cleanup.idle_timeout_seconds` does not end the environment.
    While it is idle, it gives way to a create of its owner's that waits for room."""


class ExtendEnvironmentResponse(ResponseModel):
    """The runtime that was granted, and the new deadline."""

    max_runtime_seconds: int
    runtime_seconds: float
    deadline: datetime
