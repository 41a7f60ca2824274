"""The client: one method for each tool, and for the admin routes that a Gateway needs."""

import base64
import contextlib
import hashlib
import os
import secrets
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, Unpack

from pydantic import JsonValue

from gateway_client.client.connections import Connections
from gateway_client.client.environ import objects_from, required, tls_from
from gateway_client.client.handles import Environment, EnvironmentRef, Job
from gateway_client.client.io import AsyncIo, BlockingIo
from gateway_client.client.jobs import JobRunner
from gateway_client.client.session import ANSWER_SECONDS, ResponseT, Session
from gateway_client.client.transfers import Inputs, LocalPath, Progress, Transfers
from gateway_client.contract import commands, diagnostics, environments, files, tools
from gateway_client.contract.admin import probes, routes, usage
from gateway_client.contract.admin.environments import EnvironmentPage
from gateway_client.contract.environments import Artifact, BackendPolicy, InputObject, State
from gateway_client.contract.errors import ChecksumMismatch, ExecServiceError
from gateway_client.contract.paths import WORKSPACE
from gateway_client.objects.store import Objects

# Creating and destroying move up to several GiB of files.
_TRANSFER_SECONDS = 3600


class CreateOptions(TypedDict, total=False):
    resource_class: str
    backend_policy: BackendPolicy
    image_ref: str | None
    artifact_prefix: str | None
    default_output_paths: list[str]
    max_runtime_seconds: int | None
    budget_snapshot: dict[str, JsonValue] | None
    env: dict[str, str]


class ComputeClient:
    """For asyncio and Trio. Keep one for the life of the program: it holds its connections open.

    A call that finds the service unreachable or unavailable is retried for `retry_seconds`, under
    one idempotency key, and then raises ComputeUnavailable.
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
        """`objects` carries the files of `job`. Unset, the STORAGE_* variables describe it."""
        io = self._io_class()
        connections = Connections(io, url, verify)
        self._session = Session(io, connections, hmac_secret, admin_token, retry_seconds)
        self._given_objects = objects
        self._environ: Mapping[str, str] = os.environ

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, **options: Any) -> Self:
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
        await self._session.connections.close()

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
        """An environment that starts with local files and leaves its artifacts in `output`.

        However the block ends, the environment is destroyed and its artifacts are fetched.
        """
        create = partial(
            self.create_environment,
            user_id=user_id,
            thread_id=thread_id or f"job_{secrets.token_hex(8)}",
            idempotency_key=secrets.token_hex(16),
            **options,
        )
        runner = JobRunner(
            self._session.io, lambda: self._objects, create, self.destroy_environment, progress
        )
        job = await runner.begin(inputs, output)
        try:
            yield job
        finally:
            await runner.end(job, output, allow_partial)

    async def fetch_artifacts(
        self, artifacts: Sequence[Artifact], output: LocalPath, progress: Progress | None = None
    ) -> list[Path]:
        """Save artifacts under `output`, as a job does."""
        return await self._session.io.run_blocking(
            lambda: Transfers(self._objects, progress).fetch(artifacts, Path(output))
        )

    async def create_environment(
        self,
        *,
        user_id: str,
        thread_id: str,
        input_objects: Sequence[InputObject] = (),
        idempotency_key: str | None = None,
        **options: Unpack[CreateOptions],
    ) -> Environment:
        """The signed object scope is exactly these inputs and this `artifact_prefix`."""
        prefix = options.get("artifact_prefix")
        scope = {
            "read": [item.object_key for item in input_objects],
            "write_prefixes": [prefix] if prefix else [],
        }
        auth = {"user_id": user_id, "thread_id": thread_id, "object_scope": scope}
        fields = {"input_objects": [*input_objects], "idempotency_key": idempotency_key, **options}
        created = await self._session.call_tool(
            tools.CREATE_ENVIRONMENT, auth, fields, _TRANSFER_SECONDS
        )
        return Environment(created.environment_id, user_id, thread_id, created)

    async def list_environments(
        self, *, user_id: str, thread_id: str, include_finished: bool = False
    ) -> environments.ListEnvironmentsResponse:
        auth = {"user_id": user_id, "thread_id": thread_id}
        fields = {"include_finished": include_finished}
        return await self._session.call_tool(tools.LIST_ENVIRONMENTS, auth, fields)

    async def get_environment_status(
        self, environment: EnvironmentRef
    ) -> environments.EnvironmentStatus:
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
        fields = {
            "persist_outputs": persist_outputs,
            "output_paths": output_paths,
            "allow_partial": allow_partial,
            "force_destroy": force_destroy,
        }
        return await self._call(tools.DESTROY_ENVIRONMENT, environment, fields, _TRANSFER_SECONDS)

    async def execute_command(
        self,
        environment: EnvironmentRef,
        command: str,
        *,
        timeout_seconds: float | None = None,
        max_output_bytes: int | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        stdin: str | None = None,
        idempotency_key: str | None = None,
    ) -> commands.ExecuteCommandResponse:
        """A command that fails or times out is a result, not an exception."""
        fields = {
            "command": command,
            "timeout_seconds": timeout_seconds,
            "max_output_bytes": max_output_bytes,
            "cwd": cwd,
            "env": env,
            "stdin": stdin,
            "idempotency_key": idempotency_key,
        }
        wait = (timeout_seconds or commands.LONGEST_DEFAULT_TIMEOUT_SECONDS) + ANSWER_SECONDS
        return await self._call(tools.EXECUTE_COMMAND, environment, fields, wait)

    async def read_file(
        self, environment: EnvironmentRef, path: str, *, offset: int = 0, limit: int | None = None
    ) -> files.ReadFileResponse:
        fields = {"path": path, "offset": offset, "limit": limit}
        return await self._call(tools.READ_FILE, environment, fields)

    async def write_file(
        self,
        environment: EnvironmentRef,
        path: str,
        content: str,
        *,
        idempotency_key: str | None = None,
    ) -> files.WriteFileResponse:
        fields = {"path": path, "content": content, "idempotency_key": idempotency_key}
        return await self._call(tools.WRITE_FILE, environment, fields)

    async def edit_file(
        self,
        environment: EnvironmentRef,
        path: str,
        old_string: str,
        new_string: str,
        *,
        replace_all: bool = False,
        idempotency_key: str | None = None,
    ) -> files.EditFileResponse:
        fields = {
            "path": path,
            "old_string": old_string,
            "new_string": new_string,
            "replace_all": replace_all,
            "idempotency_key": idempotency_key,
        }
        return await self._call(tools.EDIT_FILE, environment, fields)

    async def list_dir(
        self, environment: EnvironmentRef, path: str = WORKSPACE
    ) -> files.ListDirResponse:
        return await self._call(tools.LIST_DIR, environment, {"path": path})

    async def grep_files(
        self,
        environment: EnvironmentRef,
        pattern: str,
        path: str = WORKSPACE,
        *,
        glob: str | None = None,
        regex: bool = False,
    ) -> files.GrepFilesResponse:
        fields = {"pattern": pattern, "path": path, "glob": glob, "regex": regex}
        return await self._call(tools.GREP_FILES, environment, fields)

    async def glob_files(
        self, environment: EnvironmentRef, pattern: str, path: str = WORKSPACE
    ) -> files.GlobFilesResponse:
        return await self._call(tools.GLOB_FILES, environment, {"pattern": pattern, "path": path})

    async def upload_file(
        self,
        environment: EnvironmentRef,
        remote_path: str,
        content: bytes,
        *,
        idempotency_key: str | None = None,
    ) -> files.UploadFileResponse:
        fields = {
            "remote_path": remote_path,
            "content_base64": base64.b64encode(content).decode(),
            "sha256": hashlib.sha256(content).hexdigest(),
            "idempotency_key": idempotency_key,
        }
        return await self._call(tools.UPLOAD_FILE, environment, fields)

    async def download_file(self, environment: EnvironmentRef, remote_path: str) -> bytes:
        response = await self._call(tools.DOWNLOAD_FILE, environment, {"remote_path": remote_path})
        content = base64.b64decode(response.content_base64)
        if hashlib.sha256(content).hexdigest() != response.sha256:
            raise ChecksumMismatch(f"{remote_path} was damaged on the way")
        return content

    async def get_resource_usage(self, environment: EnvironmentRef) -> diagnostics.ResourceUsage:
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
        auth = {"user_id": user_id, "thread_id": thread_id}
        fields = {
            "resource_class": resource_class,
            "backend_policy": backend_policy,
            "image_ref": image_ref,
            "plan": plan,
        }
        return await self._session.call_tool(tools.SMOKE_TEST, auth, fields)

    async def check_health(self) -> bool:
        """Whether the process is alive. Only `check_ready` says whether it can do work."""
        with contextlib.suppress(ExecServiceError):
            return (await self._session.probe(routes.HEALTH)).status == "ok"
        return False

    async def check_ready(self) -> bool:
        with contextlib.suppress(ExecServiceError):
            return (await self._session.probe(routes.READY)).ready
        return False

    async def check_poll_available(self) -> bool:
        """Whether usage can be read with the client's admin token."""
        with contextlib.suppress(ExecServiceError):
            await self.list_pending_usage(limit=1)
            return True
        return False

    async def admin(self, route: routes.Route[Any, ResponseT], /, **fields: Any) -> ResponseT:
        """Any admin route, as in `admin(routes.DRAIN_BACKEND, backend_id="local")`."""
        return await self._session.call_route(route, fields, None, _TRANSFER_SECONDS)

    async def readiness(self, admin_token: str | None = None) -> probes.Readiness:
        return await self._session.call_route(routes.READINESS, {}, admin_token)

    async def list_pending_usage(
        self,
        admin_token: str | None = None,
        settled: int = 0,
        *,
        limit: int | None = None,
        after_id: int | None = None,
    ) -> usage.PendingUsageResponse:
        fields = {"settled": settled, "limit": limit, "after_id": after_id}
        return await self._session.call_route(routes.PENDING_USAGE, fields, admin_token)

    async def mark_usage_settled(
        self, admin_token: str | None = None, usage_ids: Sequence[int] | None = None
    ) -> usage.Marked:
        fields = {"usage_ids": usage_ids}
        return await self._session.call_route(routes.MARK_SETTLED, fields, admin_token)

    async def mark_artifacts_registered(
        self,
        admin_token: str | None = None,
        *,
        environment_id: str | None = None,
        usage_id: int | None = None,
    ) -> usage.Marked:
        fields = {"environment_id": environment_id, "usage_id": usage_id}
        return await self._session.call_route(routes.MARK_ARTIFACTS_REGISTERED, fields, admin_token)

    async def list_all_environments(
        self,
        admin_token: str | None = None,
        *,
        user_id: str | None = None,
        thread_id: str | None = None,
        state: State | None = None,
        resource_class: str | None = None,
        limit: int | None = None,
        before_id: str | None = None,
    ) -> EnvironmentPage:
        fields = {
            "user_id": user_id,
            "thread_id": thread_id,
            "state": state,
            "resource_class": resource_class,
            "limit": limit,
            "before_id": before_id,
        }
        return await self._session.call_route(routes.ENVIRONMENTS, fields, admin_token)

    @cached_property
    def _objects(self) -> Objects:
        return self._given_objects or objects_from(self._environ)

    async def _call(
        self,
        tool: tools.Tool[Any, ResponseT],
        environment: EnvironmentRef,
        fields: Mapping[str, object],
        wait: float = ANSWER_SECONDS,
    ) -> ResponseT:
        auth = {"user_id": environment.user_id, "thread_id": environment.thread_id}
        return await self._session.call_tool(
            tool, auth, {"environment_id": environment.environment_id, **fields}, wait
        )
