"""JSON logs on stderr, one object a line, with no secret and no user content."""

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, Literal

import structlog
from pydantic import BaseModel

from gateway_client.contract.commands import ExecuteCommandResponse, RunOptions
from runtime.settings import Settings
from supervisor.model.redaction import HIDDEN, KnownValues, first_line

FIELDS = (
    *("request_id", "environment_id", "user_id", "thread_id", "backend_type", "backend_id"),
    *("resource_ref", "operation", "status", "duration_ms", "resource_class", "error"),
)

_CALL_FIELDS = (
    *("path", "remote_path", "bytes_written", "size", "command_id", "session"),
    *("workdir_id", "runtime_scope_id", "run_id"),
)
_COMMAND_PREVIEW_CHARACTERS = 64
_STDERR_PREVIEW_CHARACTERS = 256

Event = MutableMapping[str, Any]


class LogSettings(Settings):
    level: Literal["debug", "info", "warning", "error"] = "info"


class _Stderr:
    """A log that cannot be written, as on a full disk, must not stop the work."""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            unwritten = f"{line}\n".encode()
            while unwritten:
                unwritten = unwritten[os.write(2, unwritten) :]

    debug = info = warning = error = critical = exception = _write


def configure_logs(settings: LogSettings, secrets: Iterable[str]) -> None:
    known = [secret for secret in secrets if len(secret) >= 8]

    def complete(_: object, __: str, event: Event) -> Event:
        for name, value in event.items():
            if isinstance(value, str):
                for secret in known:
                    value = event[name] = value.replace(secret, HIDDEN)
        return dict.fromkeys(FIELDS) | dict(event)

    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        complete,
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=lambda: _Stderr(),
        cache_logger_on_first_use=True,
    )
    # Libraries log only from warnings up: below that, botocore prints credentials and bodies.
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors]
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)


def note_call(
    request: BaseModel | None, response: BaseModel | None, variables: Mapping[str, str] | None
) -> None:
    """Add the fields of a call that are safe to log to this task's log lines.

    `variables` are its environment's. Their values are hidden, like those of the call's own. If
    they are not known, none of the command's text or output is logged.
    """
    asked, answered = (vars(each) if each else {} for each in (request, response))
    given = asked | answered
    fields = {name: given[name] for name in _CALL_FIELDS if given.get(name) is not None}
    if isinstance(request, RunOptions) and (source := asked.get("command") or asked.get("code")):
        hidden = KnownValues([*(variables or {}).values(), *asked.get("env", {}).values()])
        fields |= command_fields(source, hidden)
        if isinstance(response, ExecuteCommandResponse):
            fields |= output_fields(response.exit_code, response.stdout, response.stderr, hidden)
        if variables is None:
            fields = {name: each for name, each in fields.items() if not name.endswith("_preview")}
    structlog.contextvars.bind_contextvars(**fields)


def command_fields(command: str, hidden: KnownValues) -> dict[str, object]:
    return {
        "command_sha256": hashlib.sha256(command.encode()).hexdigest(),
        "command_length": len(command),
        "command_preview": hidden.head(first_line(command), _COMMAND_PREVIEW_CHARACTERS),
    }


def output_fields(
    exit_code: int, stdout: str, stderr: str, hidden: KnownValues
) -> dict[str, object]:
    return {
        "exit_code": exit_code,
        "stdout_bytes": len(stdout.encode()),
        "stderr_bytes": len(stderr.encode()),
        "stderr_preview": hidden.head(stderr, _STDERR_PREVIEW_CHARACTERS),
    }
