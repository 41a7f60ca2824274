"""`execute_command`, and what all tools that start user code share: limits, metrics, notices."""

import codecs
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from prometheus_client import Counter, Histogram

from gateway_client.contract import commands as contract
from gateway_client.contract import tools
from gateway_client.contract.errors import ExecServiceError, InvalidRequest
from gateway_client.contract.history import CommandKind
from runtime.backends.connection import DiedDuringCall
from runtime.backends.sandbox import Sandbox
from runtime.protocol.commands import (
    CommandResult,
    Outcome,
    Output,
    OutputPage,
    RunCode,
    RunCommand,
    RunInSession,
    SessionResult,
    Start,
)
from runtime.protocol.terminals import OpenTerminal, TerminalState
from supervisor.environments.reporting import SECONDS_BUCKETS
from supervisor.environments.sizes import require_at_most, require_small_variables
from supervisor.environments.tools.event_log import EventLog
from supervisor.model.calls import Call, Handlers
from supervisor.model.redaction import KnownValues
from supervisor.model.settings import LimitSettings

OutputT = TypeVar("OutputT", bound=Output)

# The agent enforces a command's timeout. An agent that answers this much later counts as hung.
TIMEOUT_GRACE_SECONDS = 15

_CODES = {
    "timeout": "CommandTimeout",
    "cancelled": "CommandCancelled",
    "disk_full": "NoSpace",
    "stopped": "EnvironmentStopped",
}

_COMMANDS = Counter("exec_service_execute_command", "Commands.", ["exit_code", "status"])
_commands_with = cache(_COMMANDS.labels)
_COMMAND_SECONDS = Histogram(
    "exec_service_command_duration_seconds", "How long commands ran.", buckets=SECONDS_BUCKETS
)
_LABELLED_EXIT_CODES = (0, 1, 2, 124, 126, 127, 137)


class CommandTools:
    handlers = Handlers["CommandTools"]()

    def __init__(self, sandbox: Sandbox, limits: LimitSettings, events: EventLog) -> None:
        self.sandbox = sandbox
        self.limits = limits
        self._events = events
        # The agent's restart that a caller has already seen as DiedDuringCall.
        self._reported_restart: int | None = None

    @handlers.add(tools.EXECUTE_COMMAND)
    async def execute(
        self, call: Call, request: contract.ExecuteCommandRequest
    ) -> contract.ExecuteCommandResponse:
        """Run a shell command, and return its output when it ends."""
        stdin, (timeout, max_output) = self.checked_stdin(request), self.bounds(request)
        run = RunCommand(
            data=stdin,
            command=request.command,
            cwd=request.cwd or self.sandbox.working_dir,
            user=self.sandbox.checked_user(request.user),
            variables=request.env,
            timeout=timeout,
            max_output=max_output,
        )
        result = await self.run(call, run, timeout + TIMEOUT_GRACE_SECONDS)
        return contract.ExecuteCommandResponse(**output_fields(result, len(result.data)))

    def bounds(self, request: contract.RunOptions) -> tuple[float, int]:
        """Return the request's timeout and output limit, or their defaults. Both are checked."""
        limits, max_output = self.limits, request.max_output_bytes
        if (request.timeout_seconds or 0) > limits.max_runtime_seconds:
            raise InvalidRequest(f"timeout_seconds: must be at most {limits.max_runtime_seconds}")
        if max_output is not None and max_output > limits.max_output_bytes:
            raise InvalidRequest(f"max_output_bytes: must be at most {limits.max_output_bytes:d}")
        timeout = request.timeout_seconds or limits.command_timeout_seconds
        return timeout, limits.max_output_bytes if max_output is None else max_output

    def checked_stdin(self, request: contract.CommandOptions) -> bytes:
        """Check the sizes of the command, its variables and its stdin, and return the stdin."""
        limits, stdin = self.limits, request.stdin.encode()
        require_at_most("command", len(request.command.encode()), limits.max_command_bytes)
        require_small_variables(request.env, limits.max_command_bytes)
        require_at_most("stdin", len(stdin), limits.max_transfer_bytes)
        return stdin

    async def run(
        self,
        call: Call,
        code: RunCode[OutputT],
        answer_within: float,
        failure_of: Callable[[OutputT], str | None] = lambda _: None,
    ) -> OutputT:
        """Have the agent start the code, at most once for the call's key, and note it.

        `failure_of` gives the text of a failure that a result's exit code does not show.
        """
        code.once, code.run_id = call.key_and_fingerprint(), call.child_run
        name, events, started = code.once[0], self._events, time.perf_counter()
        hidden = KnownValues([*self.sandbox.variables.values(), *code.variables.values()])
        is_first = events.begin(name, *_described(code), hidden)
        try:
            result = await self._start(code, answer_within)
        except BaseException as error:
            if is_first:
                events.fail(name, error.message if isinstance(error, ExecServiceError) else None)
            raise
        if isinstance(result, CommandResult):
            end = (
                result.stdout_size + result.stderr_size
                if isinstance(result, SessionResult)
                else None
            )
            stderr = result.data[result.stdout_size : end].decode(errors="replace")
            outcome, seconds = result, None if result.replayed else time.perf_counter() - started
            if failure := failure_of(result):
                outcome, stderr = replace(result, exit_code=result.exit_code or 1), stderr + failure
            events.end(name, outcome, seconds, stderr)
        elif isinstance(result, OutputPage):
            events.note_id(name, result.status.command_id)
        elif isinstance(result, TerminalState):
            events.note_id(name, result.terminal_id)
        return result

    async def _start(self, code: RunCode[OutputT], answer_within: float) -> OutputT:
        agent = self.sandbox.agent
        channel, started = await agent.connect(), time.perf_counter()
        code.restart_is_known = self._reported_restart == agent.restart_count
        try:
            result = await agent.call(code, answer_within=answer_within)
        except ExecServiceError as error:
            _COMMANDS.labels("none", error.code).inc()
            if isinstance(error, DiedDuringCall):
                self._reported_restart = agent.restart_count
            raise
        if not result.replayed:
            self.sandbox.count_command_if_version_0(channel)
        # After a drop the request was sent again, so a replayed result is this call's own.
        if not result.replayed or channel.closed.is_set():
            _observe(result, time.perf_counter() - started)
        return result


def outcome_fields(outcome: Outcome) -> dict[str, Any]:
    """Return the response fields that say how a command ended."""
    notices = {
        "A process was killed at the environment's memory limit.": outcome.memory_ran_out,
        "Background processes had used up the process limit, and were killed to make room.": (
            outcome.cleared_background
        ),
        "No space is left in this environment. Commands cannot write until files are deleted.": (
            outcome.disk_full or outcome.ending == "disk_full"
        ),
        "A process that reads the command's output had not finished. Its later output is not"
        " shown.": outcome.output_is_unfinished,
    }
    timed_out = outcome.ending == "timeout"
    return {
        "exit_code": contract.TIMEOUT_EXIT_CODE if timed_out else outcome.exit_code,
        "timed_out": timed_out,
        "oom_killed": outcome.memory_ran_out and outcome.exit_code == 137 and not outcome.ending,
        "code": _CODES[outcome.ending] if outcome.ending else None,
        "notices": [notice for notice, applies in notices.items() if applies],
    }


def output_fields(result: CommandResult, stderr_end: int) -> dict[str, Any]:
    """Return the response's output and outcome. Stderr ends at this offset in `result.data`."""

    def text(raw: bytes) -> str:
        # A character that the limit cut in two is dropped, not shown as invalid.
        return codecs.getincrementaldecoder("utf-8")("replace").decode(raw, not result.truncated)

    stdout, stderr = result.data[: result.stdout_size], result.data[result.stdout_size : stderr_end]
    output = {"stdout": text(stdout), "stderr": text(stderr), "truncated": result.truncated}
    return output | outcome_fields(result)


def _described(code: RunCode[Any]) -> tuple[CommandKind, str]:
    """Its kind and its source."""
    if isinstance(code, RunInSession):
        kind: CommandKind = "python" if code.kind == "python" else "shell"
        return kind, code.data[: 2**14].decode(errors="ignore")
    if isinstance(code, OpenTerminal):
        return "terminal", code.command or ""
    assert isinstance(code, RunCommand | Start)
    return "background" if isinstance(code, Start) else "command", code.command


def _observe(result: Output, seconds: float) -> None:
    if not isinstance(result, Outcome):
        _COMMANDS.labels("none", "background").inc()
        return
    fields = outcome_fields(result)
    exit_code = fields["exit_code"] if fields["exit_code"] in _LABELLED_EXIT_CODES else "other"
    status = fields["code"] or ("failure" if fields["exit_code"] else "success")
    _commands_with(exit_code, "OutOfMemory" if fields["oom_killed"] else status).inc()
    _COMMAND_SECONDS.observe(seconds)
