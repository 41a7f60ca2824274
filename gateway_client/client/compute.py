"""The client: one method for each tool."""

import base64
import contextlib
import hashlib
import os
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, TypeVar, Unpack

from pydantic import JsonValue

from gateway_client.client.admin import AdminCalls
from gateway_client.client.connections import Connections
from gateway_client.client.environ import objects_from, required, tls_from
from gateway_client.client.handles import Environment, EnvironmentRef, Job
from gateway_client.client.io import AsyncIo, BlockingIo
from gateway_client.client.jobs import JobRunner
from gateway_client.client.session import ANSWER_SECONDS, TRANSFER_SECONDS, ResponseT, Session
from gateway_client.client.streams import Stream
from gateway_client.client.transfers import Inputs, LocalPath, Progress, Transfers
from gateway_client.contract import commands, diagnostics, environments, files, tools
from gateway_client.contract.environments import Artifact, BackendPolicy, InputObject
from gateway_client.contract.errors import ChecksumMismatch, FileTooLarge, InvalidRequest
from gateway_client.contract.paths import WORKSPACE
from gateway_client.objects.store import Objects

_STREAM_FROM_BYTES = 2**20

T = TypeVar("T")
U = TypeVar("U")


class CreateOptions(TypedDict, total=False):
    resource_class: str
    backend_policy: BackendPolicy
    image_ref: str | None
    artifact_prefix: str | None
    default_output_paths: list[str]
    max_runtime_seconds: int | None
    budget_snapshot: dict[str, JsonValue] | None
    env: dict[str, str]


class ComputeClient(AdminCalls):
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
        self._session, self._stream_session = (
            Session(io, Connections(io, url, verify), hmac_secret, admin_token, retry_seconds)
            for io in (self._io_class(), BlockingIo())
        )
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
        await self._stream_session.connections.close()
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
            tools.CREATE_ENVIRONMENT, auth, fields, TRANSFER_SECONDS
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
        return await self._call(tools.DESTROY_ENVIRONMENT, environment, fields, TRANSFER_SECONDS)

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
        if len(content) > _STREAM_FROM_BYTES:
            try:
                encoded = content.encode()
            except UnicodeEncodeError as error:
                raise InvalidRequest(f"content: {error}") from None
            await self.upload_file(environment, path, encoded, idempotency_key=idempotency_key)
            return files.WriteFileResponse(bytes_written=len(encoded))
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
        content: bytes | Path,
        *,
        idempotency_key: str | None = None,
    ) -> files.UploadFileResponse:
        """A local file, or more than 1 MiB of bytes, is streamed."""
        fields = {"remote_path": remote_path, "idempotency_key": idempotency_key}
        if isinstance(content, Path):
            return await self._stream(environment, fields, Stream.upload_from, content)
        if len(content) > _STREAM_FROM_BYTES:
            return await self._stream(environment, fields, Stream.upload, BytesIO(content))
        fields["content_base64"] = base64.b64encode(content).decode()
        fields["sha256"] = hashlib.sha256(content).hexdigest()
        return await self._call(tools.UPLOAD_FILE, environment, fields)

    async def download_file(
        self, environment: EnvironmentRef, remote_path: str, *, max_bytes: int | None = None
    ) -> bytes:
        """A file past `max_bytes` raises FileTooLarge. To keep one out of memory, `save_file`."""
        fields = {"remote_path": remote_path}
        if max_bytes is None:
            with contextlib.suppress(FileTooLarge):
                response = await self._call(tools.DOWNLOAD_FILE, environment, fields)
                content = base64.b64decode(response.content_base64)
                if hashlib.sha256(content).hexdigest() != response.sha256:
                    raise ChecksumMismatch(f"{remote_path} was damaged on the way")
                return content
        streamed = BytesIO()
        await self._stream(
            environment, {**fields, "max_bytes": max_bytes}, Stream.download, streamed
        )
        return streamed.getvalue()

    async def save_file(
        self, environment: EnvironmentRef, remote_path: str, local_path: LocalPath
    ) -> None:
        """`local_path` is replaced only once the whole file has arrived."""
        fields = {"remote_path": remote_path}
        await self._stream(environment, fields, Stream.download_to, Path(local_path))

    async def delete_file(
        self,
        environment: EnvironmentRef,
        path: str,
        *,
        recursive: bool = False,
        idempotency_key: str | None = None,
    ) -> files.DeleteFileResponse:
        fields = {"path": path, "recursive": recursive, "idempotency_key": idempotency_key}
        return await self._call(tools.DELETE_FILE, environment, fields, TRANSFER_SECONDS)

    async def move_file(
        self,
        environment: EnvironmentRef,
        source: str,
        destination: str,
        *,
        overwrite: bool = False,
        idempotency_key: str | None = None,
    ) -> files.MoveFileResponse:
        fields = {
            "source": source,
            "destination": destination,
            "overwrite": overwrite,
            "idempotency_key": idempotency_key,
        }
        return await self._call(tools.MOVE_FILE, environment, fields, TRANSFER_SECONDS)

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

    @cached_property
    def _objects(self) -> Objects:
        return self._given_objects or objects_from(self._environ)

    async def _stream(
        self,
        environment: EnvironmentRef,
        fields: Mapping[str, object],
        transfer: Callable[[Stream, U], T],
        local: U,
    ) -> T:
        auth = {"user_id": environment.user_id, "thread_id": environment.thread_id}
        fields = {"environment_id": environment.environment_id, **fields}
        stream = Stream(self._stream_session, auth, fields)
        try:
            return await self._session.io.run_blocking(lambda: transfer(stream, local))
        finally:
            stream.abandoned.set()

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
