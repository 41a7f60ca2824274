"""ComputeClient, with its methods for an environment as a whole. `calls/` has the others."""

import contextlib
import os
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, Unpack

from pydantic import JsonValue

from gateway_client.client import notices
from gateway_client.client.calls.commands import CommandCalls
from gateway_client.client.calls.creation import CreateOptions, CreationCalls
from gateway_client.client.calls.files import FileCalls
from gateway_client.client.calls.images import ImageCalls
from gateway_client.client.calls.ports import PortCalls
from gateway_client.client.calls.previews import PreviewCalls
from gateway_client.client.calls.snapshots import SnapshotCalls
from gateway_client.client.calls.terminals import TerminalCalls
from gateway_client.client.calls.workdirs import WorkdirCalls
from gateway_client.client.environ import objects_from, required, tls_from, without_returns
from gateway_client.client.handles import EnvironmentRef, Job, Run
from gateway_client.client.job_inputs import Inputs, JobInputs, LocalPath
from gateway_client.client.job_outputs import save_outputs
from gateway_client.client.jobs import JobRunner
from gateway_client.client.output_folder import OutputFolder
from gateway_client.client.transfers import Progress, Transfers
from gateway_client.client.transport.connections import Connections
from gateway_client.client.transport.io import AsyncIo, BlockingIo
from gateway_client.client.transport.session import TRANSFER_SECONDS, SignedCaller
from gateway_client.contract import diagnostics, environments, history, runs, tokens, tools
from gateway_client.contract.environments import BackendPolicy, InputObject
from gateway_client.objects.store import Objects


class EndOptions(TypedDict, total=False):
    """The optional arguments of `end_run`."""

    persist_outputs: bool
    output_paths: list[str] | None
    allow_partial: bool
    force_destroy: bool
    keep_environment: bool


class ComputeClient(
    ImageCalls,
    CommandCalls,
    CreationCalls,
    FileCalls,
    PortCalls,
    PreviewCalls,
    SnapshotCalls,
    TerminalCalls,
    WorkdirCalls,
):
    """The async client of the service, for asyncio and Trio.

    Keep one for the life of the program, since it holds its connections open, and end it with
    `close` or `async with`. A command that fails or times out is a result, not an exception.

    While the service is unreachable or busy, a call is retried for `retry_seconds` under one
    idempotency key, so nothing runs twice. Pass your own `idempotency_key` to get the same
    guarantee for your own retries.

    Each method lists its own errors. Those below can come from any call. All are in
    `gateway_client.errors`, under ExecServiceError.

    Raises:
        ComputeUnavailable: The service stayed unreachable or unavailable. Trying again is safe.
        TooManyCalls: The user stayed over the rate limit.
        AuthenticationFailed: The secret is wrong, or the two clocks are too far apart.
        InvalidRequest: An argument is invalid. For a path it is the subclass InvalidPath.
        PayloadTooLarge: An argument is larger than the operator allows.
        EnvironmentNotFound: The call names an environment that does not exist.
        NotOwner: The environment or the workdir belongs to another user.
        EnvironmentPaused: The call needs a running environment, and this one is paused. It is a
            subclass of EnvironmentNotRunning.
        RunEnded: The call was made with a Run that has ended.
        IdempotencyKeyReused: `idempotency_key` was used for a different request.
        OutcomeUnknown: An earlier attempt started the call, and its result is lost. It is not run
            again.
        SandboxRestarted: The sandbox died and was restarted. Its files are kept, and its processes
            are gone.
        InternalError: The service failed. Its log has the details under `request_id`.
    """

    _io_class: ClassVar[type[AsyncIo | BlockingIo]] = AsyncIo

    def __init__(
        self,
        url: str,
        hmac_secret: str,
        admin_token: str | None = None,
        *,
        objects: Objects | None = None,
        retry_seconds: float = 15,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """Build a client. Nothing is sent until the first call.

        Args:
            url: The service's address, such as `http://127.0.0.1:9020`.
            hmac_secret: The secret that signs tool calls.
            admin_token: Needed only for the admin methods.
            objects: The object store for the files of `job`. Unset, it is built from the STORAGE_*
                variables on first use.
            retry_seconds: How long to retry a call while the service is unreachable or busy.
            verify: An SSL context, for a private authority or mutual TLS.
        """
        self._caller, self._stream_caller = (
            SignedCaller(io, Connections(io, url, verify), hmac_secret, admin_token, retry_seconds)
            for io in (self._io_class(), BlockingIo())
        )
        self._given_objects = objects
        self._environ: Mapping[str, str] = os.environ

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, **options: Any) -> Self:
        """Build a client from EXECUTION_SERVICE_URL and EXECUTION_HMAC_SECRET.

        EXECUTION_ADMIN_TOKEN and the EXECUTION_TLS_* variables are optional. `options` go to the
        constructor.

        Raises:
            ValueError: A required variable is not set, or a TLS file cannot be loaded.
        """
        environ = without_returns(environ)
        options.setdefault("verify", tls_from(environ))
        client = cls(
            required(environ, "EXECUTION_SERVICE_URL"),
            required(environ, "EXECUTION_HMAC_SECRET"),
            environ.get("EXECUTION_ADMIN_TOKEN"),
            **options,
        )
        client._environ = environ
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the client's connections. Its environments keep running."""
        await self._stream_caller.connections.close()
        await self._caller.connections.close()

    @contextlib.asynccontextmanager
    async def job(
        self,
        inputs: Inputs = (),
        output: LocalPath | None = None,
        *,
        user_id: str = "local",
        thread_id: str | None = None,
        allow_partial: bool = False,
        progress: Progress | None = None,
        **options: Unpack[CreateOptions],
    ) -> AsyncIterator[Job]:
        """Open an environment that starts with local files and saves its results locally.

        Use it as a context manager. When the block exits, normally or with an exception, the
        environment is destroyed and what it changed is saved under `output`. The Job then has
        `files`, `result` and `notices`.

        Args:
            inputs: Files and folders to put in /workspace, or a mapping from sandbox paths to local
                paths.
            output: The folder for the results. Unset, they are only stored.
            thread_id: Unset, the job gets a new one.
            allow_partial: Give up results that are past a limit, instead of raising.
            progress: Called from threads with "upload" or "download", the bytes moved so far, and
                the total.
            options: As for `create_environment`. With `snapshot_id`, the inputs are added to the
                snapshot's files, and can only be regular files and the folders that hold them.

        Raises:
            FileNotFound: An input does not exist.
            WrongFileType: An input is neither a regular file nor a folder.
            ValueError: Files must be moved, and the STORAGE_* variables are not set.
            ObjectStorageUnavailable: The object store cannot be used.
            ExecServiceError: On entry, the errors of `create_environment`. On exit, those of
                `destroy_environment` and `fetch_artifacts`.
        """
        create = partial(
            self.create_environment,
            user_id=user_id,
            thread_id=thread_id or f"job_{secrets.token_hex(8)}",
            idempotency_key=secrets.token_hex(16),
            **options,
        )
        runner = JobRunner(
            self._caller.io, lambda: self._objects, create, self.destroy_environment, progress
        )
        job, given = await runner.begin(inputs, output, bool(options.get("snapshot_id")))
        try:
            yield job
        finally:
            await runner.end(job, given, output, allow_partial)

    async def fetch_artifacts(
        self,
        artifacts: Sequence[environments.Artifact],
        output: LocalPath,
        progress: Progress | None = None,
        *,
        archives: Sequence[environments.Archive] = (),
        on_notice: Callable[[str], None] = lambda _: None,
    ) -> list[Path]:
        """Download stored results into the folder `output`, and return the artifacts' paths.

        Files are saved as `job` saves them. Every download is verified before any local file
        changes.

        Args:
            artifacts: From the response of `destroy_environment` or `sync_outputs`.
            progress: As for `job`.
            archives: Workspace archives from the same response, to unpack as well.
            on_notice: Called with a message for each local file that is moved aside, and for each
                result that is left packed.

        Raises:
            FileNotFound: An object is no longer in the store.
            ChecksumMismatch: An object does not have its recorded SHA-256.
            InputObjectCorrupt: An archive cannot be read.
            ValueError: The client has no `objects`, and the STORAGE_* variables are not set.
            ObjectStorageUnavailable: The object store cannot be used.
        """
        results = environments.OutputManifest(artifacts=[*artifacts], archives=[*archives])
        folder = OutputFolder(Path(output))
        files = await self._caller.io.run_blocking(
            lambda: save_outputs(Transfers(self._objects, progress), results, JobInputs(), folder)
        )
        for notice in notices.truncated(folder.notices):
            on_notice(notice)
        return files

    async def list_environments(
        self, *, user_id: str, thread_id: str, include_finished: bool = False
    ) -> environments.ListEnvironmentsResponse:
        """List the user's unfinished environments, in all threads, newest first.

        With `include_finished`, stopped and failed ones are listed too, up to 1,000 in all.

        Raises:
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call_as_user(tools.LIST_ENVIRONMENTS, locals())

    async def get_environment_status(
        self, environment: EnvironmentRef
    ) -> environments.EnvironmentStatus:
        """Return an environment's state and its usage so far, also after it has stopped.

        It does not reset the idle timeout.

        Raises:
            EnvironmentNotFound: There is no such environment.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.GET_ENVIRONMENT_STATUS, environment, {})

    async def destroy_environment(
        self,
        environment: EnvironmentRef,
        *,
        persist_outputs: bool = True,
        output_paths: list[str] | None = None,
        allow_partial: bool = False,
        force_destroy: bool = False,
    ) -> environments.DestroyEnvironmentResponse:
        """Stop user code, store the outputs and delete the sandbox.

        The response has the artifacts and the usage. Calling it again returns the same one. After
        either error below, the workspace is kept and billing has stopped. A paused environment
        need not be resumed first.

        Args:
            persist_outputs: If false, the outputs are discarded.
            output_paths: Collect only these files and folders.
            allow_partial: Give up files that are past a limit or cannot be read.
            force_destroy: Delete the workspace even if its outputs cannot be stored.

        Raises:
            ArtifactLimitExceeded: Some outputs are past a limit. Call again with narrower
                `output_paths` or with `allow_partial`.
            ArtifactUploadFailed: The store did not take the outputs. The service keeps retrying.
            WrongFileMode: `output_paths` is given for an environment on a workdir.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.DESTROY_ENVIRONMENT, environment, locals(), TRANSFER_SECONDS)

    async def sync_outputs(
        self,
        environment: EnvironmentRef,
        *,
        output_paths: list[str] | None = None,
        report_deletions: bool = False,
    ) -> environments.SyncOutputsResponse:
        """Store the outputs that have changed, and leave the environment running.

        The response lists all artifacts stored so far, and their object keys stay valid.

        Args:
            output_paths: Look only at these files and folders.
            report_deletions: Also list the inputs that were deleted.

        Raises:
            WrongFileMode: The environment is on a workdir.
            EnvironmentNotRunning: The environment is paused, stopping or stopped.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.SYNC_OUTPUTS, environment, locals(), TRANSFER_SECONDS)

    async def add_inputs(
        self,
        environment: EnvironmentRef,
        input_objects: Sequence[InputObject],
        *,
        overwrite: bool = False,
        removed_paths: Sequence[str] = (),
        idempotency_key: str | None = None,
    ) -> environments.AddInputsResponse:
        """Copy more objects from the store into a running environment.

        Each file appears whole or not at all. The request is signed for exactly these inputs.

        Args:
            overwrite: Also replace files that the sandbox has created or changed.
            removed_paths: Inputs and synced results to delete first, unless they have changed.

        Raises:
            FileExists: The sandbox has created or changed a file, and `overwrite` is false.
            InputObjectMissing: An input is not in the store.
            InputObjectCorrupt: An input has another size or SHA-256.
            NoSpace: The inputs do not fit on the sandbox's disk.
            WrongFileMode: The environment is on a workdir.
            EnvironmentNotRunning: The environment is paused, stopping or stopped.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        fields = {
            "input_objects": [*input_objects],
            "overwrite": overwrite,
            "removed_paths": [*removed_paths],
            "idempotency_key": idempotency_key,
        }
        scope = {"read": [item.object_key for item in input_objects]}
        return await self._call(
            tools.ADD_INPUTS, environment, fields, TRANSFER_SECONDS, object_scope=scope
        )

    async def extend_environment(
        self,
        environment: EnvironmentRef,
        max_runtime_seconds: int,
        *,
        budget_snapshot: dict[str, JsonValue] | None = None,
        keep_when_idle: bool = False,
    ) -> environments.ExtendEnvironmentResponse:
        """Move an environment's deadline, later or earlier, and return what was granted.

        Args:
            max_runtime_seconds: Counted from the environment's start. The service keeps it between
                the time already used and the operator's limit.
            budget_snapshot: Replaces the one that the usage record will carry.
            keep_when_idle: Turn the idle timeout off until the next extension.

        Raises:
            EnvironmentNotRunning: The environment is paused, stopping or stopped.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.EXTEND_ENVIRONMENT, environment, locals())

    async def begin_run(
        self,
        environment: EnvironmentRef,
        *,
        run_id: str | None = None,
        parent_run_id: str | None = None,
    ) -> Run:
        """Begin a run in an environment that has a runtime scope, and return its handle.

        A run groups the commands of one agent or sub-agent. Given a Run as `environment`, this
        begins a child of it. Otherwise it begins a root run, unless `parent_run_id` is set.

        Raises:
            InvalidRequest: The environment was created without `runtime_scope_id`.
            ScopeBusy: The scope already has a root run.
            ScopeCleanupPending: The scope's last run is not cleaned up yet.
            RunNotFound: There is no such parent run.
            ProcessLimitReached: The environment has had too many runs.
            EnvironmentNotRunning: The environment is paused, stopping or stopped.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        if isinstance(environment, Run):
            parent_run_id = parent_run_id or environment.run_id
        fields = {
            "run_id": run_id or f"run_{secrets.token_hex(12)}",
            "parent_run_id": parent_run_id,
        }
        begun = await self._call(tools.BEGIN_RUN, environment, fields)
        owner = (environment.user_id, environment.thread_id)
        return Run(environment.environment_id, *owner, begun.run_id)

    async def end_run(self, run: Run, **options: Unpack[EndOptions]) -> runs.EndRunResponse:
        """End a run and its descendants, and stop the commands of the child runs among them.

        Ending a root run also destroys the environment, unless `keep_environment` is true. The
        other `options` are as for `destroy_environment`.

        Raises:
            RunNotFound: The environment has no such run.
            ExecServiceError: For a root run, the errors of `destroy_environment`.
        """
        arguments = {"run_id": run.run_id, "options": options}
        return await self._call(tools.END_RUN, run, arguments, TRANSFER_SECONDS)

    def mcp_token(
        self, *, user_id: str, thread_id: str, lifetime_seconds: int = 3600, **terms: Any
    ) -> str:
        """Return a signed bearer token for /mcp. Nothing is sent to the service.

        `terms` are further fields of `contract.tokens.Grant`, such as `max_minutes`,
        `resource_class` or `workdir_id`.

        Raises:
            InvalidRequest: A term is unknown or invalid, or the lifetime is over 30 days.
            WrongFileMode: `workdir_id` is combined with `artifact_prefix` or
                `sync_interval_seconds`.
        """
        grant = tokens.make_grant(lifetime_seconds, user_id=user_id, thread_id=thread_id, **terms)
        return tokens.mint(self._caller.hmac_secret, grant)

    async def get_environment_history(
        self, environment: EnvironmentRef
    ) -> history.EnvironmentHistory:
        """Return an environment's states, commands, refused connections, files and bill.

        It works on an ended environment too, and does not reset the idle timeout.

        Raises:
            EnvironmentNotFound: There is no such environment, or it has been pruned.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.GET_ENVIRONMENT_HISTORY, environment, {})

    async def get_resource_usage(self, environment: EnvironmentRef) -> diagnostics.ResourceUsage:
        """Measure an environment's CPU, memory, processes and disk, with their limits.

        It does not reset the idle timeout.

        Raises:
            EnvironmentNotRunning: The environment is paused, stopping or stopped.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return await self._call(tools.GET_RESOURCE_USAGE, environment, {})

    async def smoke_test(
        self,
        *,
        user_id: str,
        thread_id: str,
        resource_class: str | None = None,
        backend_policy: BackendPolicy | None = None,
        image_ref: str | None = None,
        plan: str | None = None,
    ) -> diagnostics.SmokeTestResponse:
        """Create an unbilled environment, run a command in it and store its result.

        A failure after the create is not raised: `ok` is false, and the step has the error. `plan`
        is for a resource class that needs one.

        Raises:
            ExecServiceError: The errors of `create_environment`.
        """
        return await self._call_as_user(tools.SMOKE_TEST, locals())

    @property
    def _objects(self) -> Objects:
        """Build the store on first use. Python 3.11's cached_property is not safe to fork."""
        self._given_objects = self._given_objects or objects_from(self._environ)
        return self._given_objects
