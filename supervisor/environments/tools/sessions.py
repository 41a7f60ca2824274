"""The tools for shell and Python sessions, and the notices about the state that they keep."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from gateway_client.contract import sessions, tools
from runtime.protocol import commands as ops
from supervisor.environments.sizes import require_at_most, require_small_variables
from supervisor.environments.tools.background import chunks_of
from supervisor.environments.tools.commands import (
    TIMEOUT_GRACE_SECONDS,
    CommandTools,
    output_fields,
)
from supervisor.model import internal_tools
from supervisor.model.calls import Call, Handlers

# With this much of each stream, a cell's report still fits the channel's limit for one answer.
_MAX_PYTHON_OUTPUT_BYTES = 8 * 2**20

_STATE = "directory, variables, aliases and (in bash) functions"
_NEW_SHELL = f"The shell ended. The next command gets a new one, with the {_STATE}"
_RESET = "Options such as `set -e`, and traps, are reset."
_WHAT_WAS_KEPT = {
    ("shell", "state"): f"{_NEW_SHELL} as this command left them. {_RESET}",
    ("shell", "earlier_state"): f"{_NEW_SHELL} as they were before this command. {_RESET}",
    ("shell", "nothing"): "The shell ended, and nothing of it is kept.",
    ("python", "nothing"): "The interpreter ended, and its variables are lost. Files are kept.",
}
_INTERRUPTED = "The code was interrupted. The interpreter and its variables are kept."
_HAD_ENDED = "The session's process had been killed since the last call. This ran in a new one"


class _Report(BaseModel):
    value: str | None = None
    error: sessions.PythonError | None = None
    results: list[internal_tools.CellResult] = Field(default_factory=list, max_length=100)
    execution_count: int = 0
    truncated: bool = False


class SessionTools:
    handlers = Handlers["SessionTools"]()

    def __init__(self, commands: CommandTools) -> None:
        self._commands = commands
        self._limits = commands.limits

    @handlers.add(tools.EXECUTE_IN_SESSION)
    async def execute(
        self, call: Call, request: sessions.ExecuteInSessionRequest
    ) -> sessions.ExecuteInSessionResponse:
        """Run a command in a named shell."""
        source = request.command.encode()
        require_at_most("command", len(source), self._limits.max_command_bytes)
        require_small_variables(request.env, self._limits.max_command_bytes)
        result, fields = await self._run(call, request, "shell", source)
        return sessions.ExecuteInSessionResponse(cwd=result.cwd, **fields)

    @handlers.add(tools.RUN_PYTHON)
    async def run_python(
        self, call: Call, request: sessions.RunPythonRequest
    ) -> sessions.RunPythonResponse:
        """Run a cell in a named interpreter."""
        fields = await self._run_python(call, request)
        shown = [sessions.RichResult(**dict(each)) for each in fields["results"]]
        return sessions.RunPythonResponse(**fields | {"results": shown})

    @handlers.add(internal_tools.RUN_CELL)
    async def run_cell(
        self, call: Call, request: internal_tools.RunCell
    ) -> internal_tools.CellResponse:
        """The same, for a caller that follows the output with READ_CELL."""
        require_small_variables(request.env, self._limits.max_command_bytes)
        fields = await self._run_python(call, request)
        return internal_tools.CellResponse(**fields, cell_results=fields["results"])

    @handlers.add(internal_tools.READ_CELL)
    async def read_cell(
        self, _: Call, request: internal_tools.ReadCell
    ) -> internal_tools.CellOutput:
        """Return one page of a cell's output."""
        read = ops.ReadCell(**request.model_dump(exclude={"environment_id"}))
        page = await self._commands.sandbox.agent.call(read)
        return internal_tools.CellOutput(
            chunks=chunks_of(page),
            next_offset=page.start + len(page.data),
            dropped_bytes=max(page.start - request.offset, 0),
        )

    async def _run_python(self, call: Call, request: sessions.RunPythonRequest) -> dict[str, Any]:
        source = request.code.encode()
        require_at_most("code", len(source), self._limits.max_edit_bytes)
        report = _Report()

        def exception_in(result: ops.SessionResult) -> str | None:
            nonlocal report
            error = (report := _report_in(result)).error
            return (error.traceback or f"{error.name}: {error.message}") if error else None

        result, fields = await self._run(call, request, "python", source, exception_in)
        fields["exit_code"] = fields["exit_code"] or int(report.error is not None)
        if fields["timed_out"] and result.kept == "everything":
            fields["notices"].append(_INTERRUPTED)
        report.truncated |= result.truncated
        return fields | dict(report)

    @handlers.add(tools.CLOSE_SESSION)
    async def close(
        self, call: Call, request: sessions.CloseSessionRequest
    ) -> sessions.CloseSessionResponse:
        """End a session and its processes."""
        name = _name(call, request.session)
        close = ops.CloseSession(kind=request.kind, name=name, once=call.key_and_fingerprint())
        return await self._commands.sandbox.agent.call(close)

    async def _run(
        self,
        call: Call,
        request: sessions.SessionCall,
        kind: sessions.SessionKind,
        source: bytes,
        failure_of: Callable[[ops.SessionResult], str | None] = lambda _: None,
    ) -> tuple[ops.SessionResult, dict[str, Any]]:
        """Return the agent's answer, and the fields of a SessionResponse."""
        timeout, max_output = self._commands.bounds(request)
        run = ops.RunInSession(
            data=source,
            kind=kind,
            name=_name(call, request.session),
            cwd=None,
            user=self._commands.sandbox.checked_user(request.user),
            variables={},
            timeout=timeout,
            max_output=max_output,
        )
        if isinstance(request, sessions.ExecuteInSessionRequest | internal_tools.RunCell):
            run.cwd, run.variables = request.cwd, request.env
        if isinstance(request, internal_tools.RunCell):
            run.cell_id = request.cell_id
        if kind == "python":
            run.max_output = min(max_output, _MAX_PYTHON_OUTPUT_BYTES)
            timeout += ops.PYTHON_START_SECONDS + ops.PYTHON_INTERRUPTS
        result = await self._commands.run(call, run, timeout + TIMEOUT_GRACE_SECONDS, failure_of)
        fields = output_fields(result, result.stdout_size + result.stderr_size)
        if result.had_ended:
            restored = "nothing of the old" if result.is_new else f"the old one's {_STATE}"
            fields["notices"].append(f"{_HAD_ENDED}, with {restored}.")
        if printed := result.printed_between_calls:
            fields["notices"].append(f"Since the last call, the session's jobs printed:\n{printed}")
        if notice := _WHAT_WAS_KEPT.get((kind, result.kept)):
            fields["notices"].append(notice)
        fields |= {"session": request.session, "is_new": result.is_new, "kept": result.kept}
        return result, fields


def _report_in(result: ops.SessionResult) -> _Report:
    """User code can forge its report, so check that."""
    raw = result.data[result.stdout_size + result.stderr_size :][: ops.MAX_REPORT_BYTES]
    try:
        return _Report.model_validate_json(raw or b"{}")
    except ValidationError:
        return _Report(truncated=True)


def _name(call: Call, session: str) -> str:
    """A child run has its own default sessions. Callers cannot use `@` in a name."""
    is_runs_own = call.child_run and session == sessions.DEFAULT_SESSION
    return f"{session}@{call.child_run}" if is_runs_own else session
