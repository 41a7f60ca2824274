# mypy: always-false=IS_BUNDLED
"""The operations for commands, background commands and sessions, and their answers."""

from __future__ import annotations

import struct

from runtime.protocol import IS_BUNDLED
from runtime.protocol.messages import Answer, AnswerT, Done, Operation, StreamOperation

if not IS_BUNDLED:
    from typing import Annotated, Literal

    from pydantic import Field

    from gateway_client.contract.fields import Count
    from gateway_client.contract.sessions import CloseSessionResponse as CloseSessionResponse
    from gateway_client.contract.sessions import Kept as Kept

    Ending = Literal["timeout", "cancelled", "stopped", "disk_full"]
    StreamName = Literal["stdout", "stderr"]
else:
    Ending = Kept = StreamName = str
    CloseSessionResponse = Answer

ACTIVITY = struct.Struct(">ii")
"""A record of WatchActivity: the commands started so far, and the background ones running now."""

PAGE_BYTES = 2**18
"""The size of an OutputPage, which a character may overrun."""
MAX_REPORT_BYTES = 8 * 2**20
"""The limit for a Python cell's value, error and rich results together."""
PYTHON_START_SECONDS, PYTHON_INTERRUPTS = 45, 5
"""A Python call may outlast its timeout by the interpreter's start, and a second per interrupt."""


class Outcome(Answer):
    """How a command ended. `ending` says why the agent stopped it, if it did."""

    exit_code: Annotated[int, Field(ge=0, le=255)]
    ending: Ending | None
    memory_ran_out: bool
    cleared_background: bool
    disk_full: bool = False
    output_is_unfinished: bool = False
    """A process that filters its output was still busy when the wait for it ended."""


class Output(Answer):
    """An answer that carries what user code printed."""

    data: bytes = b""
    replayed: bool = False
    """An earlier request with the same key started the code."""


class CommandResult(Outcome, Output):
    """`data` holds stdout, then stderr."""

    stdout_size: Count
    truncated: bool


class SessionResult(CommandResult):
    """In `data`, a Python cell's report follows stderr."""

    stderr_size: Count
    is_new: bool
    had_ended: bool
    """The session's process had died since the last call."""
    kept: Kept
    cwd: Annotated[str, Field(max_length=20_000)] = ""
    printed_between_calls: Annotated[str, Field(max_length=20_000)] = ""


class BackgroundStatus(Answer):
    command_id: Annotated[str, Field(pattern=r"^cmd_[0-9a-f]{16}$")]
    command: Annotated[str, Field(max_length=1000)]
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    pid: Count = 0
    output_end: Count
    outcome: Outcome | None


class BackgroundEnding(Answer):
    """Once the command has ended, `data` holds both ends of its stderr."""

    status: BackgroundStatus
    data: bytes = b""


class BackgroundList(Answer):
    commands: Annotated[list[BackgroundStatus], Field(max_length=1000)]


class Pieces(Output):
    """`data` holds the pieces one after another, from the offset `start`."""

    start: Count
    pieces: Annotated[list[tuple[StreamName, Count]], Field(max_length=2000)]


class OutputPage(Pieces):
    status: BackgroundStatus


class RunCode(Operation[AnswerT]):
    """What the operations that start user code have in common. Each counts as one command."""

    is_streamed = True
    variables: dict[str, str]
    max_output: int
    run_id: str | None = None
    """The child run with which the code must end."""
    restart_is_known: bool = False
    """A caller has already seen an error about the restart that began this agent."""

    def max_answer_bytes(self) -> int:
        return 2 * self.max_output + PAGE_BYTES


class RunCommand(RunCode[CommandResult], op="run"):
    """Run a shell command to its end, with `data` as its stdin."""

    command: str
    cwd: str
    timeout: float


class Start(RunCode[OutputPage], op="start"):
    """Start a background command with `data` as its stdin, and `wait` for its first output."""

    command: str
    cwd: str
    timeout: float | None
    keep_stdin_open: bool
    reader_patience: float
    """The tool's `reader_patience_seconds`."""
    wait: float


class RunInSession(RunCode[SessionResult], op="run_in_session"):
    """Run the source in `data` in a named shell or interpreter."""

    kind: str
    name: str
    cwd: str | None
    timeout: float
    cell_id: str | None = None
    """Keep the output of a Python call for ReadCell, and report data frames' and figures' data."""

    def max_answer_bytes(self) -> int:
        return 2 * self.max_output + MAX_REPORT_BYTES


class ReadCell(Operation[Pieces], op="read_cell"):
    """A cell that is not known has no output. One that has ended is forgotten once it is read."""

    cell_id: str
    offset: int
    interrupt: bool


class CloseSession(Operation[CloseSessionResponse], op="close_session"):
    kind: str
    name: str


class ListCommands(Operation[BackgroundList], op="list_commands"):
    """List the running background commands, and the finished ones that are still remembered."""


class DescribeEnding(Operation[BackgroundEnding], op="describe_ending"):
    command_id: str


class ReadOutput(Operation[OutputPage], op="read_output", cancellable=True):
    command_id: str
    offset: int
    wait: float


class SendInput(Operation[BackgroundStatus], op="send_input"):
    is_streamed = True
    command_id: str
    close: bool


class Wait(Operation[BackgroundStatus], op="wait", cancellable=True):
    command_id: str
    wait: float


class Cancel(Operation[BackgroundStatus], op="cancel"):
    command_id: str


class CancelRuns(Operation[Done], op="cancel_runs"):
    run_ids: list[str]


class WatchActivity(StreamOperation[Done], op="watch_activity", cancellable=True):
    """Send an ACTIVITY record now, and another whenever either number changes."""


class WarmUp(Operation[Done], op="rehearse"):
    """Run an empty command in a warm sandbox, since a subreaper's first takes twice as long."""
