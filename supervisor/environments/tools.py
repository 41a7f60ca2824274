"""The tools that work inside a running sandbox: each request's limits, and its agent operation."""

import base64
import codecs
import hashlib
import json
import secrets
import time
from collections.abc import Mapping

from prometheus_client import Counter, Histogram

from gateway_client.contract import files
from gateway_client.contract.commands import (
    TIMEOUT_EXIT_CODE,
    ExecuteCommandRequest,
    ExecuteCommandResponse,
)
from gateway_client.contract.diagnostics import ResourceUsage
from gateway_client.contract.errors import (
    ChecksumMismatch,
    ExecServiceError,
    InvalidRequest,
)
from gateway_client.contract.fields import KeyedRequest
from runtime import operations
from runtime.agent.records import KEY_LENGTH
from runtime.operations import AnswerT, CommandResult, Operation
from runtime.sandbox import ANSWER_SECONDS, DiedDuringCall, Sandbox
from supervisor.environments.digest import sha256_of
from supervisor.environments.reporting import SECONDS_BUCKETS
from supervisor.environments.settings import LimitSettings
from supervisor.environments.sizes import require_at_most, require_small_variables

# The agent enforces a command's timeout. If it has not by this much later, it is replaced.
_TIMEOUT_GRACE_SECONDS = 15
# Deleting or moving may have to go through a whole disk quota of files.
_TREE_SECONDS = 3000

_CODES = {"timeout": "CommandTimeout", "disk_full": "NoSpace", "stopped": "EnvironmentStopped"}

_COMMANDS = Counter("exec_service_execute_command", "Commands.", ["exit_code", "status"])
_COMMAND_SECONDS = Histogram(
    "exec_service_command_duration_seconds", "How long commands ran.", buckets=SECONDS_BUCKETS
)
_LABELLED_EXIT_CODES = (0, 1, 2, 124, 126, 127, 137)


class SandboxTools:
    def __init__(self, sandbox: Sandbox, limits: LimitSettings, command_count: int) -> None:
        self.sandbox = sandbox
        self._limits = limits
        self._restart_told: int | None = None
        self.command_count = command_count

    async def execute_command(self, request: ExecuteCommandRequest) -> ExecuteCommandResponse:
        limits, stdin = self._limits, request.stdin.encode()
        require_at_most("command", len(request.command.encode()), limits.max_command_bytes)
        require_small_variables(request.env, limits.max_command_bytes)
        require_at_most("stdin", len(stdin), limits.max_transfer_bytes)
        timeout = request.timeout_seconds or limits.command_timeout_seconds
        if (request.timeout_seconds or 0) > limits.max_runtime_seconds:
            raise InvalidRequest(f"timeout_seconds: must be at most {limits.max_runtime_seconds}")
        max_output = request.max_output_bytes
        if max_output is not None and max_output > limits.max_output_bytes:
            raise InvalidRequest(f"max_output_bytes: must be at most {limits.max_output_bytes:d}")
        job = {
            "command": request.command,
            "cwd": request.cwd,
            "variables": request.env,
            "timeout": timeout,
            "max_output": limits.max_output_bytes if max_output is None else max_output,
        }
        key = await once(request, operations.RUN, job, stdin)
        sandbox = self.sandbox
        await sandbox.connect()
        job["restart_is_known"] = self._restart_told == sandbox.restart_count
        self.command_count += 1
        started = time.perf_counter()
        try:
            result, output = await sandbox.ask(
                operations.RUN, job | key, stdin, patience=timeout + _TIMEOUT_GRACE_SECONDS
            )
        except ExecServiceError as error:
            _COMMANDS.labels("none", error.code).inc()
            if isinstance(error, DiedDuringCall):
                self._restart_told = sandbox.restart_count
            else:
                self.command_count -= 1
            raise
        response = _command_response(result, output)
        if result.replayed:
            self.command_count -= 1
        else:
            _count_command(response, time.perf_counter() - started)
        return response

    async def measure(self) -> ResourceUsage:
        measured, _ = await self.sandbox.ask(operations.MEASURE, {})
        limits = self.sandbox.spec.resources
        return ResourceUsage(
            **dict(measured),
            cpu_limit=limits.cpus,
            memory_limit_bytes=limits.memory_bytes,
            process_limit=limits.processes,
            disk_limit_bytes=limits.disk_bytes,
        )

    async def read_file(self, request: files.ReadFileRequest) -> files.ReadFileResponse:
        most_lines = self._limits.max_read_lines
        arguments = {
            "path": request.path,
            "offset": request.offset,
            "limit": min(request.limit or most_lines, most_lines),
            "max_bytes": self._limits.max_read_bytes,
        }
        lines, content = await self.sandbox.ask(operations.READ_LINES, arguments)
        return files.ReadFileResponse(content=content.decode(errors="replace"), **dict(lines))

    async def write_file(self, request: files.WriteFileRequest) -> files.WriteFileResponse:
        content = request.content.encode()
        require_at_most("content", len(content), self._limits.max_transfer_bytes)
        await self._ask_once(request, operations.WRITE, {"path": request.path}, content)
        return files.WriteFileResponse(bytes_written=len(content))

    async def edit_file(self, request: files.EditFileRequest) -> files.EditFileResponse:
        old, new = request.old_string.encode(), request.new_string.encode()
        require_at_most("old_string", len(old), self._limits.max_edit_bytes)
        require_at_most("new_string", len(new), self._limits.max_edit_bytes)
        arguments = {
            "path": request.path,
            "old_size": len(old),
            "replace_all": request.replace_all,
            "max_bytes": self._limits.max_edit_bytes,
        }
        return (await self._ask_once(request, operations.EDIT, arguments, old + new))[0]

    async def list_dir(self, request: files.ListDirRequest) -> files.ListDirResponse:
        arguments = {"path": request.path, "limit": self._limits.max_results}
        return (await self.sandbox.ask(operations.LIST_DIR, arguments))[0]

    async def grep_files(self, request: files.GrepFilesRequest) -> files.GrepFilesResponse:
        return await self._search(operations.GREP, request)

    async def glob_files(self, request: files.GlobFilesRequest) -> files.GlobFilesResponse:
        return await self._search(operations.GLOB, request)

    async def upload_file(self, request: files.UploadFileRequest) -> files.UploadFileResponse:
        try:
            # The base64 program wraps its lines.
            content = base64.b64decode("".join(request.content_base64.split()), validate=True)
        except ValueError as error:
            raise InvalidRequest(f"content_base64: is not base64 ({error})") from None
        require_at_most("content_base64", len(content), self._limits.max_transfer_bytes)
        if (actual := await sha256_of(content)) != request.sha256:
            raise ChecksumMismatch(f"sha256: that of content_base64, decoded, is {actual}")
        await self._ask_once(request, operations.WRITE, {"path": request.remote_path}, content)
        return files.UploadFileResponse(size=len(content), sha256=actual)

    async def download_file(self, request: files.DownloadFileRequest) -> files.DownloadFileResponse:
        arguments = {"path": request.remote_path, "max_bytes": self._limits.max_transfer_bytes}
        _, content = await self.sandbox.ask(operations.READ_BYTES, arguments)
        return files.DownloadFileResponse(
            content_base64=base64.b64encode(content).decode(),
            size=len(content),
            sha256=await sha256_of(content),
        )

    async def delete_file(self, request: files.DeleteFileRequest) -> files.DeleteFileResponse:
        arguments = request.model_dump(include={"path", "recursive"})
        return (await self._ask_once(request, operations.DELETE, arguments, b"", _TREE_SECONDS))[0]

    async def move_file(self, request: files.MoveFileRequest) -> files.MoveFileResponse:
        arguments = request.model_dump(include={"source", "destination", "overwrite"})
        await self._ask_once(request, operations.MOVE, arguments, b"", _TREE_SECONDS)
        return files.MoveFileResponse(path=request.destination)

    async def _search(
        self,
        operation: Operation[AnswerT],
        request: files.GrepFilesRequest | files.GlobFilesRequest,
    ) -> AnswerT:
        arguments = request.model_dump(exclude={"environment_id"}) | {
            "limit": self._limits.max_results,
            "timeout": self._limits.search_timeout_seconds,
        }
        return (await self.sandbox.ask(operation, arguments))[0]

    async def _ask_once(
        self,
        request: KeyedRequest,
        operation: Operation[AnswerT],
        arguments: dict[str, object],
        data: bytes,
        patience: float = ANSWER_SECONDS,
    ) -> tuple[AnswerT, bytes]:
        key = await once(request, operation, arguments, data)
        return await self.sandbox.ask(operation, arguments | key, data, patience=patience)


async def once(
    request: KeyedRequest,
    operation: Operation[AnswerT],
    arguments: Mapping[str, object],
    data: bytes,
) -> dict[str, object]:
    """A call without a key gets one too, since it is sent again if the channel drops."""
    key = (request.idempotency_key or secrets.token_hex(16)).encode()
    asked = json.dumps([operation.name, arguments, await sha256_of(data)], sort_keys=True).encode()
    return {"once": [hashlib.sha256(each).hexdigest()[:KEY_LENGTH] for each in (key, asked)]}


def _count_command(response: ExecuteCommandResponse, seconds: float) -> None:
    exit_code = response.exit_code if response.exit_code in _LABELLED_EXIT_CODES else "other"
    status = response.code or ("failure" if response.exit_code else "success")
    _COMMANDS.labels(exit_code, "OutOfMemory" if response.oom_killed else status).inc()
    _COMMAND_SECONDS.observe(seconds)


def _command_response(result: CommandResult, output: bytes) -> ExecuteCommandResponse:
    def text(raw: bytes) -> str:
        # A character that the limit cut in two is dropped, not shown as invalid.
        return codecs.getincrementaldecoder("utf-8")("replace").decode(raw, not result.truncated)

    notices = {
        "A process was killed at the environment's memory limit.": result.memory_ran_out,
        "Background processes had used up the process limit, and were killed to make room.": (
            result.cleared_background
        ),
        "No space is left in this environment. Commands cannot write until files are deleted.": (
            result.disk_full
        ),
    }
    timed_out = result.ending == "timeout"
    return ExecuteCommandResponse(
        stdout=text(output[: result.stdout_size]),
        stderr=text(output[result.stdout_size :]),
        exit_code=TIMEOUT_EXIT_CODE if timed_out else result.exit_code,
        truncated=result.truncated,
        timed_out=timed_out,
        oom_killed=result.memory_ran_out and result.exit_code == 137 and not result.ending,
        code=_CODES[result.ending] if result.ending else None,
        notices=[notice for notice, applies in notices.items() if applies],
    )
