"""The table of tools. Routes, the OpenAPI document, MCP and the client all derive from it."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gateway_client.contract import (
    background,
    commands,
    diagnostics,
    environments,
    files,
    history,
    ports,
    previews,
    runs,
    sessions,
    skills,
    snapshots,
    terminals,
    watching,
    workdirs,
)
from gateway_client.contract.fields import EnvironmentRequest, RequestModel, ResponseModel

RequestT = TypeVar("RequestT", bound=RequestModel)
ResponseT = TypeVar("ResponseT", bound=ResponseModel)


@dataclass(frozen=True, eq=False)
class Tool(Generic[RequestT, ResponseT]):
    """The declaration of one tool: its name, request and response models, and description."""

    name: str
    request: type[RequestT]
    response: type[ResponseT]
    description: str
    folder: str = "tools"
    in_mcp: bool = False
    """An MCP token allows it. No tool that names an object or moves a deadline may be."""
    ends_work: bool = False
    """It passes the limits on calls in flight, since a user at a limit must be able to end them."""
    is_activity: bool = True
    """A call in a sandbox restarts the environment's idle timeout."""

    @property
    def path(self) -> str:
        """The tool's URL path, such as `/tools/read_file`."""
        return f"/{self.folder}/{self.name}"


CREATE_ENVIRONMENT = Tool(
    "create_environment",
    environments.CreateEnvironmentRequest,
    environments.CreateEnvironmentResponse,
    "Start a sandbox with its inputs or its workdir, or find that of a runtime scope.",
)
LIST_ENVIRONMENTS = Tool(
    "list_environments",
    environments.ListEnvironmentsRequest,
    environments.ListEnvironmentsResponse,
    "List the user's unfinished environments.",
)
GET_ENVIRONMENT_STATUS = Tool(
    "get_environment_status",
    EnvironmentRequest,
    environments.EnvironmentStatus,
    "Give an environment's state and its usage so far.",
)
GET_ENVIRONMENT_HISTORY = Tool(
    "get_environment_history",
    EnvironmentRequest,
    history.EnvironmentHistory,
    "Say what happened in an environment, also an ended one: its commands, its files and its bill.",
)
DESTROY_ENVIRONMENT = Tool(
    "destroy_environment",
    environments.DestroyEnvironmentRequest,
    environments.DestroyEnvironmentResponse,
    "Stop user code, store the outputs, record the usage and delete the sandbox.",
    in_mcp=True,
    ends_work=True,
)
SYNC_OUTPUTS = Tool(
    "sync_outputs",
    environments.SyncOutputsRequest,
    environments.SyncOutputsResponse,
    "Store the outputs that have changed, and leave the environment running.",
)
ADD_INPUTS = Tool(
    "add_inputs",
    environments.AddInputsRequest,
    environments.AddInputsResponse,
    "Copy more objects into a running environment. Each appears whole or not at all.",
)
EXTEND_ENVIRONMENT = Tool(
    "extend_environment",
    environments.ExtendEnvironmentRequest,
    environments.ExtendEnvironmentResponse,
    "Raise or lower a running environment's deadline.",
)
SNAPSHOT_ENVIRONMENT = Tool(
    "snapshot_environment",
    snapshots.SnapshotEnvironmentRequest,
    snapshots.Snapshot,
    "Store the files as they are now, to roll back to or to start other environments from.",
    in_mcp=True,
)
LIST_SNAPSHOTS = Tool(
    "list_snapshots",
    snapshots.ListSnapshotsRequest,
    snapshots.ListSnapshotsResponse,
    "List the user's snapshots.",
    in_mcp=True,
)
DELETE_SNAPSHOT = Tool(
    "delete_snapshot",
    snapshots.DeleteSnapshotRequest,
    snapshots.DeleteSnapshotResponse,
    "Delete a snapshot. Environments that were made from it are not affected.",
    in_mcp=True,
)
ROLL_BACK_ENVIRONMENT = Tool(
    "roll_back_environment",
    snapshots.RollBackEnvironmentRequest,
    snapshots.ResumeEnvironmentResponse,
    "End all processes, and replace the files with those of a snapshot. Later changes are lost.",
    in_mcp=True,
)
FORK_ENVIRONMENT = Tool(
    "fork_environment",
    snapshots.ForkEnvironmentRequest,
    snapshots.ForkEnvironmentResponse,
    "Start new environments with this one's files: all of them, or none.",
)
PAUSE_ENVIRONMENT = Tool(
    "pause_environment",
    snapshots.PauseEnvironmentRequest,
    snapshots.PauseEnvironmentResponse,
    "Stop an environment's code, its bill and its deadline, until it is resumed.",
    ends_work=True,
)
RESUME_ENVIRONMENT = Tool(
    "resume_environment",
    snapshots.ResumeEnvironmentRequest,
    snapshots.ResumeEnvironmentResponse,
    "Let a paused environment run again, and say whether it has kept its processes.",
)
EXECUTE_COMMAND = Tool(
    "execute_command",
    commands.ExecuteCommandRequest,
    commands.ExecuteCommandResponse,
    "Run a shell command and wait for its shell to exit.",
    in_mcp=True,
)
START_COMMAND = Tool(
    "start_command",
    background.StartCommandRequest,
    background.CommandOutput,
    "Start a shell command that goes on in the background, such as a long job or a server.",
    in_mcp=True,
)
LIST_COMMANDS = Tool(
    "list_commands",
    EnvironmentRequest,
    background.ListCommandsResponse,
    "List the background commands, running and finished.",
    in_mcp=True,
)
READ_COMMAND_OUTPUT = Tool(
    "read_command_output",
    background.ReadCommandOutputRequest,
    background.CommandOutput,
    "Give a background command's status, and its output from an offset.",
    in_mcp=True,
)
SEND_COMMAND_INPUT = Tool(
    "send_command_input",
    background.SendCommandInputRequest,
    background.CommandStatus,
    "Write to the stdin of a background command that was started with keep_stdin_open.",
    in_mcp=True,
)
WAIT_COMMAND = Tool(
    "wait_command",
    background.WaitCommandRequest,
    background.CommandStatus,
    "Wait for a background command to end.",
    in_mcp=True,
)
CANCEL_COMMAND = Tool(
    "cancel_command",
    background.CommandRequest,
    background.CommandStatus,
    "End a background command and all that it started: SIGTERM, then SIGKILL after 2 s."
    " Its output stays readable.",
    in_mcp=True,
    ends_work=True,
)
EXECUTE_IN_SESSION = Tool(
    "execute_in_session",
    sessions.ExecuteInSessionRequest,
    sessions.ExecuteInSessionResponse,
    "Run a command in a named shell that keeps its directory, variables and functions.",
    in_mcp=True,
)
RUN_PYTHON = Tool(
    "run_python",
    sessions.RunPythonRequest,
    sessions.RunPythonResponse,
    "Run Python in a notebook interpreter that keeps its variables. Plots come back as images.",
    in_mcp=True,
)
CLOSE_SESSION = Tool(
    "close_session",
    sessions.CloseSessionRequest,
    sessions.CloseSessionResponse,
    "End a shell or a Python interpreter with all that it started, and forget its state.",
    in_mcp=True,
    ends_work=True,
)
OPEN_TERMINAL = Tool(
    "open_terminal",
    terminals.OpenTerminalRequest,
    terminals.TerminalStatus,
    "Start a shell or a command on a terminal, which goes on when nobody is connected to it.",
)
LIST_TERMINALS = Tool(
    "list_terminals",
    terminals.ListTerminalsRequest,
    terminals.ListTerminalsResponse,
    "List the terminals, running and finished.",
    is_activity=False,
)
CLOSE_TERMINAL = Tool(
    "close_terminal",
    terminals.TerminalRequest,
    terminals.TerminalStatus,
    "End a terminal and all that it started.",
    ends_work=True,
)
EXPOSE_PORT = Tool(
    "expose_port",
    previews.ExposePortRequest,
    previews.Preview,
    "Give a URL at which a browser reaches a web server that runs in the sandbox.",
    in_mcp=True,
)
LIST_PREVIEWS = Tool(
    "list_previews",
    EnvironmentRequest,
    previews.ListPreviewsResponse,
    "List the URLs that expose_port has given out and that still work.",
    in_mcp=True,
)
REVOKE_PREVIEW = Tool(
    "revoke_preview",
    previews.RevokePreviewRequest,
    previews.RevokePreviewResponse,
    "End a URL that expose_port gave out, with its open connections.",
    in_mcp=True,
    ends_work=True,
)
READ_FILE = Tool(
    "read_file",
    files.ReadFileRequest,
    files.ReadFileResponse,
    "Read lines of a UTF-8 text file.",
    in_mcp=True,
)
WRITE_FILE = Tool(
    "write_file",
    files.WriteFileRequest,
    files.WriteFileResponse,
    "Make or replace a text file, with the folders above it.",
    in_mcp=True,
)
EDIT_FILE = Tool(
    "edit_file",
    files.EditFileRequest,
    files.EditFileResponse,
    "Replace an exact piece of text in a file.",
    in_mcp=True,
)
LIST_DIR = Tool(
    "list_dir",
    files.ListDirRequest,
    files.ListDirResponse,
    "List a folder, sorted by name.",
    in_mcp=True,
)
GREP_FILES = Tool(
    "grep_files",
    files.GrepFilesRequest,
    files.GrepFilesResponse,
    "Find lines in text files.",
    in_mcp=True,
)
GLOB_FILES = Tool(
    "glob_files",
    files.GlobFilesRequest,
    files.GlobFilesResponse,
    "Find files by name.",
    in_mcp=True,
)
UPLOAD_FILE = Tool(
    "upload_file",
    files.UploadFileRequest,
    files.UploadFileResponse,
    "Make or replace a file from base64.",
    in_mcp=True,
)
DOWNLOAD_FILE = Tool(
    "download_file",
    files.DownloadFileRequest,
    files.DownloadFileResponse,
    "Give a whole file as base64.",
    in_mcp=True,
)
DELETE_FILE = Tool(
    "delete_file",
    files.DeleteFileRequest,
    files.DeleteFileResponse,
    "Delete a file, a link or a folder.",
    in_mcp=True,
)
MOVE_FILE = Tool(
    "move_file",
    files.MoveFileRequest,
    files.MoveFileResponse,
    "Move or rename a file or a folder, making the folders above its new place.",
    in_mcp=True,
)
WATCH_FILES = Tool(
    "watch_files",
    watching.WatchFilesRequest,
    watching.WatchFilesResponse,
    "Report the changes in a folder, at any depth, since a cursor. Without one, start watching.",
    in_mcp=True,
    is_activity=False,
)
GET_RESOURCE_USAGE = Tool(
    "get_resource_usage",
    EnvironmentRequest,
    diagnostics.ResourceUsage,
    "Measure an environment's CPU, memory, processes and disk. It does not count as activity.",
    is_activity=False,
)
BEGIN_RUN = Tool(
    "begin_run",
    runs.BeginRunRequest,
    runs.BeginRunResponse,
    "Begin a root run or a child run in a runtime scope's environment.",
)
END_RUN = Tool(
    "end_run",
    runs.EndRunRequest,
    runs.EndRunResponse,
    "End a run with its descendants and their commands. A root run's scope is then cleaned up.",
    ends_work=True,
)
CREATE_WORKDIR = Tool(
    "create_workdir",
    workdirs.CreateWorkdirRequest,
    workdirs.WorkdirInfo,
    "Make an empty workdir, which lasts until it is deleted.",
)
LIST_WORKDIRS = Tool(
    "list_workdirs",
    workdirs.ListWorkdirsRequest,
    workdirs.ListWorkdirsResponse,
    "List the user's workdirs.",
)
GET_WORKDIR = Tool(
    "get_workdir",
    workdirs.WorkdirRequest,
    workdirs.WorkdirStatus,
    "Measure how much of its quota a workdir uses.",
)
DELETE_WORKDIR = Tool(
    "delete_workdir",
    workdirs.WorkdirRequest,
    workdirs.DeleteWorkdirResponse,
    "Delete a workdir and all its files, unless an environment is on it.",
)
LIST_WORKDIR_FILES = Tool(
    "list_workdir_files",
    workdirs.ListWorkdirFilesRequest,
    workdirs.ListWorkdirFilesResponse,
    "List a folder of a workdir or of /skills, sorted by name.",
)
GLOB_WORKDIR_FILES = Tool(
    "glob_workdir_files",
    workdirs.GlobWorkdirFilesRequest,
    files.GlobFilesResponse,
    "Find a workdir's files by name.",
)
GREP_WORKDIR_FILES = Tool(
    "grep_workdir_files",
    workdirs.GrepWorkdirFilesRequest,
    files.GrepFilesResponse,
    "Find lines in a workdir's text files.",
)
PREVIEW_WORKDIR_FILE = Tool(
    "preview_workdir_file",
    workdirs.PreviewWorkdirFileRequest,
    workdirs.PreviewWorkdirFileResponse,
    "Describe a workdir's file, and give its beginning if it is text.",
)
DOWNLOAD_WORKDIR_FILE = Tool(
    "download_workdir_file",
    workdirs.DownloadWorkdirFileRequest,
    workdirs.DownloadWorkdirFileResponse,
    "Give a workdir's file, or a range of its bytes, as base64.",
)
UPLOAD_WORKDIR_FILE = Tool(
    "upload_workdir_file",
    workdirs.UploadWorkdirFileRequest,
    files.UploadFileResponse,
    "Make or replace a workdir's file from base64. It appears whole, and is on the disk.",
)
DELETE_WORKDIR_FILE = Tool(
    "delete_workdir_file",
    workdirs.DeleteWorkdirFileRequest,
    files.DeleteFileResponse,
    "Delete a file, a link or a folder in a workdir.",
)
HASH_WORKDIR_FILES = Tool(
    "hash_workdir_files",
    workdirs.HashWorkdirFilesRequest,
    workdirs.HashWorkdirFilesResponse,
    "Give the size, SHA-256 and mode of everything in a workdir, a page at a time.",
)
LIST_SKILLS = Tool(
    "list_skills",
    skills.ListSkillsRequest,
    skills.ListSkillsResponse,
    "List the user's skills, and those on offer.",
)
GRANT_SKILL = Tool(
    "grant_skill",
    skills.SkillRequest,
    skills.SkillChange,
    "Put a skill at /skills/<name> in the user's environments. Granting it again renews it.",
)
REVOKE_SKILL = Tool(
    "revoke_skill",
    skills.SkillRequest,
    skills.SkillChange,
    "Take a skill from the user, and out of their environments.",
)
SMOKE_TEST = Tool(
    "smoke_test",
    diagnostics.SmokeTestRequest,
    diagnostics.SmokeTestResponse,
    "Create an environment, run a command and store its result, unbilled.",
)

TOOLS: tuple[Tool[Any, Any], ...] = tuple(
    value for value in list(globals().values()) if isinstance(value, Tool)
)

STREAM_UPLOAD = Tool(
    "upload_file",
    files.StreamUploadRequest,
    files.UploadFileResponse,
    "Make or replace a file from the raw body. The signed request is in the header"
    f" {files.SIGNED_REQUEST_HEADER}, as base64 of its JSON.",
    "streams",
)
STREAM_DOWNLOAD = Tool(
    "download_file",
    files.StreamDownloadRequest,
    ResponseModel,
    f"Give a file as the raw body, with its SHA-256 in the header {files.CONTENT_HASH_HEADER}.",
    "streams",
)
STREAM_WORKDIR_UPLOAD = Tool(
    "upload_workdir_file",
    workdirs.StreamWorkdirUploadRequest,
    files.UploadFileResponse,
    "Make or replace a workdir's file from the raw body, signed as for `upload_file`.",
    "streams",
)
STREAM_WORKDIR_UNPACK = Tool(
    "unpack_workdir_files",
    workdirs.UnpackWorkdirFilesRequest,
    files.UploadFileResponse,
    "Add the files, folders and links of a gzipped tar to a workdir, with their modes and times."
    " The tar is the raw body, signed as for `upload_file`. No file is replaced.",
    "streams",
)
STREAM_WORKDIR_DOWNLOAD = Tool(
    "download_workdir_file",
    workdirs.DownloadWorkdirFileRequest,
    ResponseModel,
    "Give a workdir's file, or a range of it, as the raw body, with the whole file's size in the"
    f" header {workdirs.FILE_SIZE_HEADER}.",
    "streams",
)

UPLOADS: tuple[Tool[Any, Any], ...] = (STREAM_UPLOAD, STREAM_WORKDIR_UPLOAD, STREAM_WORKDIR_UNPACK)
DOWNLOADS: tuple[Tool[Any, Any], ...] = (STREAM_DOWNLOAD, STREAM_WORKDIR_DOWNLOAD)
STREAMS = (*UPLOADS, *DOWNLOADS)

CONNECT_TERMINAL = Tool(
    "connect_terminal",
    terminals.ConnectTerminalRequest,
    terminals.TerminalStatus,
    "Carry a terminal's input and output, starting with a replay of its recent output.",
    "sockets",
)
CONNECT_PORT = Tool(
    "connect_port",
    ports.ConnectPortRequest,
    ResponseModel,
    "Carry one TCP connection to a port in the sandbox. An empty binary message ends its sender's"
    " data, and the result follows when both sides have ended.",
    "sockets",
)

SOCKETS: tuple[Tool[Any, Any], ...] = (CONNECT_TERMINAL, CONNECT_PORT)
"""Calls over a WebSocket, as `contract.sockets` describes."""
