"""Running commands."""

from typing import Annotated

from pydantic import Field

from gateway_client.contract.fields import (
    AsUser,
    Count,
    KeyedRequest,
    NonEmptyText,
    ResponseModel,
    ToolPath,
    Variables,
)

TIMEOUT_EXIT_CODE = 124
# An operator's default timeout is at most this, so a client that names none knows how long to wait.
LONGEST_DEFAULT_TIMEOUT_SECONDS = 3600


class RunOptions(KeyedRequest, AsUser):
    """The limits that every way of running code takes."""

    timeout_seconds: Annotated[float, Field(gt=0)] | None = None
    """Stop the code after this long, or at the environment's deadline if that comes first."""
    max_output_bytes: Count | None = None
    """The limit for each of stdout and stderr. Longer output keeps its head and tail, around a mark
    such as `[... 120 bytes cut ...]`. A limit under 64 bytes keeps only the head."""


class CommandOptions(RunOptions):
    """A shell command, with its working directory, variables and input."""

    command: NonEmptyText
    """The command, which is run as by `bash -c`."""
    cwd: ToolPath | None = None
    """The default is the image's WORKDIR, or /workspace if it has none."""
    env: Variables = Field(default_factory=dict)
    stdin: str = ""


class ExecuteCommandRequest(CommandOptions):
    """Runs a shell command and waits for it."""


class ExecuteCommandResponse(ResponseModel):
    """The output and exit code of a command."""

    stdout: str
    stderr: str
    exit_code: int
    """The exit code. It is 124 after a timeout, and 128 plus the signal's number after a signal."""
    truncated: bool
    timed_out: bool
    oom_killed: bool
    code: str | None = None
    """Why the service ended the command: `CommandTimeout`, `NoSpace` or `EnvironmentStopped`."""
    notices: list[str] = Field(default_factory=list)
    """Messages about other events in the environment, such as a full disk."""
