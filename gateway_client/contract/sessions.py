"""Shells and Python interpreters that keep their state from one call to the next."""

from typing import Annotated, Literal

from pydantic import Field

from gateway_client.contract.commands import ExecuteCommandResponse, RunOptions
from gateway_client.contract.fields import (
    KeyedRequest,
    NonEmptyText,
    ProcessText,
    ResponseModel,
    ToolPath,
)

SessionName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
SessionKind = Literal["shell", "python"]
Kept = Literal["everything", "state", "earlier_state", "nothing"]
DEFAULT_SESSION = "default"


class SessionCall(RunOptions):
    """The base of calls that run code in a session."""

    session: SessionName = DEFAULT_SESSION
    """The session's name. It is created on first use. It runs one call at a time, and waiting
    counts toward the timeout. Each child run has its own `default` session."""


class ExecuteInSessionRequest(SessionCall):
    """Runs a command in a shell session."""

    command: NonEmptyText
    """The command. Its stdin is empty."""
    cwd: ToolPath | None = None
    """Change to this folder first."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], ProcessText] = Field(
        default_factory=dict
    )
    """Export these variables first."""


class RunPythonRequest(SessionCall):
    """Runs Python in a session, with IPython if the image has it."""

    code: NonEmptyText
    """The code, as in a notebook's cell. With IPython, it may use `%magics` and `!commands`."""


class SessionResponse(ExecuteCommandResponse):
    """The output of a call in a session, and what is left of the session's state."""

    session: str
    is_new: bool
    """The call began with no state from earlier calls."""
    kept: Kept
    """What the next call will find: `everything`; a shell's `state` (directory, variables,
    functions and aliases) as this call left it; the `earlier_state` from before this call; or
    `nothing`."""


class ExecuteInSessionResponse(SessionResponse):
    """The result of a command in a shell session."""

    cwd: str
    """Where the next command will run."""


class PythonError(ResponseModel):
    """An exception that the code raised."""

    name: str
    message: str
    traceback: str


class RichResult(ResponseModel):
    """One figure, table or other display, in each format that it offers."""

    text: str | None = None
    html: str | None = None
    """User code wrote this and `svg`, so show them only in a sandboxed frame."""
    markdown: str | None = None
    latex: str | None = None
    svg: str | None = None
    png_base64: str | None = None
    jpeg_base64: str | None = None
    json_text: str | None = None


class RunPythonResponse(SessionResponse):
    """The result of running Python."""

    value: str | None
    """The last expression's value as a notebook would print it, or null if that is None."""
    error: PythonError | None
    """The exception that the code raised, if any. `exit_code` is then 1."""
    results: list[RichResult]
    """Figures and other displays: at most 100, and 6 MiB. Past that, `truncated` is set."""


class CloseSessionRequest(KeyedRequest):
    """Closes a shell or a Python session."""

    session: SessionName = DEFAULT_SESSION
    kind: SessionKind = "shell"


class CloseSessionResponse(ResponseModel):
    """Whether there was a session to close."""

    was_open: bool
