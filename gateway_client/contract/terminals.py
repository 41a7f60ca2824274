"""Terminals: programs on a PTY, which outlive the connections to them.

On the socket `connect_terminal`, binary messages are the input and the output. Each direction is a
sequence of bytes that is numbered from 0, so a client can go on where a lost connection ended.
"""

from typing import Annotated, Literal

from pydantic import Field

from gateway_client.contract.background import WaitSeconds
from gateway_client.contract.fields import (
    AsUser,
    Count,
    EnvironmentRequest,
    Identifier,
    KeyedRequest,
    NonEmptyText,
    RequestModel,
    ResponseModel,
    ToolPath,
    Variables,
)

ACK_BYTES = 2**16
"""With a `client_id`, each side acknowledges whenever it has received this much more."""
WINDOW_BYTES = 2**18
"""With a `client_id`, each side sends at most this much that is not acknowledged."""

Cells = Annotated[int, Field(ge=1, le=10_000)]
Patience = Annotated[float, Field(ge=0, le=3600)]
SignalName = Literal[
    "SIGINT",
    "SIGQUIT",
    "SIGTSTP",
    "SIGCONT",
    "SIGHUP",
    "SIGTERM",
    "SIGKILL",
    "SIGWINCH",
    "SIGUSR1",
    "SIGUSR2",
]


class OpenTerminalRequest(KeyedRequest, AsUser):
    """Starts a program on a new terminal."""

    command: NonEmptyText | None = None
    """It is run as by `bash -c`. Unset, the program is an interactive shell."""
    rows: Cells = 24
    columns: Cells = 80
    cwd: ToolPath | None = None
    """The default is the image's WORKDIR, or /workspace if it has none."""
    env: Variables = Field(default_factory=dict)
    """`TERM` is `xterm-256color`, unless it is set here."""
    timeout_seconds: Annotated[float, Field(gt=0)] | None = None
    """Close the terminal after this long. Unset, only the environment's end closes it."""
    reader_patience_seconds: Patience = 30
    """How long a program that has filled the replay buffer waits for the first connection."""


class ListTerminalsRequest(EnvironmentRequest):
    """Lists the terminals, now or when one has ended."""

    wait_for: Identifier | None = None
    """A terminal's id. The answer comes when its program has ended, or after `wait_seconds`."""
    wait_seconds: WaitSeconds = 60


class TerminalRequest(EnvironmentRequest):
    """Names a terminal."""

    terminal_id: Identifier


class ConnectTerminalRequest(TerminalRequest):
    """Connects to a terminal."""

    offset: Count = 0
    """Where in the output to start. If that is no longer kept, it starts at the oldest byte."""
    client_id: Identifier | None = None
    """A random name that a client keeps across its connections, of which only the latest counts.
    Such a client must send `ack` messages. It then loses nothing when a connection drops."""
    input_offset: Count = 0
    """How much input this `client_id` has sent before. It is used only if the terminal has
    forgotten the client, so that nothing is typed twice."""
    reader_patience_seconds: Patience = 30
    """How long the program waits for this client, if that stalls or vanishes, before output that it
    has not read is dropped."""
    expires_at: Count | None = None
    """For a ticket: the Unix time after which the request is refused."""


class TerminalStatus(ResponseModel):
    """The state of a terminal."""

    terminal_id: str
    command: str | None
    """The first 1,000 characters of the command, or null for a shell."""
    pid: int
    """The program's process id in the sandbox."""
    rows: int
    columns: int
    running: bool
    exit_code: int | None
    """Null while it runs, and then as for `execute_command`."""
    runtime_seconds: float
    output_bytes: int
    """How many bytes it has written, which is also the offset of the output's end."""
    connections: int
    timed_out: bool = False
    oom_killed: bool = False
    code: str | None = None
    """Why the service stopped it: a code as for `execute_command`, or `CommandCancelled`."""
    notices: list[str] = Field(default_factory=list)


class ListTerminalsResponse(ResponseModel):
    """An environment's terminals."""

    terminals: list[TerminalStatus]
    """Running terminals and the latest finished ones, oldest first."""


class TerminalReady(ResponseModel):
    """The fields of the `ready` message."""

    offset: int
    """The offset of the first output that follows."""
    dropped_bytes: int
    """How many bytes between the request's offset and this one are no longer kept."""
    output_bytes: int
    """The end of the output so far. What comes before it is a replay."""
    input_offset: int
    """How much of this `client_id`'s input the terminal has. The client sends the rest again."""


class OutputDropped(ResponseModel):
    """From the service: the client was too slow, and the output goes on at a later offset."""

    type: Literal["dropped"] = "dropped"
    offset: int
    dropped_bytes: int


class InputAck(ResponseModel):
    """From the service: the terminal has the input up to this offset."""

    type: Literal["ack"] = "ack"
    input_offset: int


class OutputAck(RequestModel):
    """From the client: it has the output up to this offset."""

    type: Literal["ack"] = "ack"
    offset: Count


class Resize(RequestModel):
    """From the client: the window's new size."""

    type: Literal["resize"] = "resize"
    rows: Cells
    columns: Cells


class SendSignal(RequestModel):
    """From the client: a signal for the foreground job."""

    type: Literal["signal"] = "signal"
    signal: SignalName


class Detach(RequestModel):
    """From the client: it is leaving. The `result` says that the terminal has all of its input."""

    type: Literal["detach"] = "detach"


ClientMessage = Annotated[OutputAck | Resize | SendSignal | Detach, Field(discriminator="type")]
ServiceMessage = Annotated[OutputDropped | InputAck, Field(discriminator="type")]


class TerminalTicket(ResponseModel):
    """What a browser needs to connect to one terminal, once. It holds no secret."""

    url: str
    """The `ws://` or `wss://` URL to open."""
    request: str
    """The text to send as the first message."""
    expires_at: int
    """A Unix time. It limits when the connection may begin, and not how long it lasts."""
