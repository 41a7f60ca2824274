"""The table of tools. Routes, the OpenAPI document and the client all derive from it."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gateway_client.contract import commands, diagnostics, environments, files
from gateway_client.contract.fields import EnvironmentRequest, RequestModel, ResponseModel

RequestT = TypeVar("RequestT", bound=RequestModel)
ResponseT = TypeVar("ResponseT", bound=ResponseModel)


@dataclass(frozen=True)
class Tool(Generic[RequestT, ResponseT]):
    name: str
    request: type[RequestT]
    response: type[ResponseT]
    description: str
    folder: str = "tools"

    @property
    def path(self) -> str:
        return f"/{self.folder}/{self.name}"


CREATE_ENVIRONMENT = Tool(
    "create_environment",
    environments.CreateEnvironmentRequest,
    environments.CreateEnvironmentResponse,
    "Start a sandbox and copy its inputs in.",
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
DESTROY_ENVIRONMENT = Tool(
    "destroy_environment",
    environments.DestroyEnvironmentRequest,
    environments.DestroyEnvironmentResponse,
    "Stop user code, store the outputs, record the usage and delete the sandbox.",
)
EXECUTE_COMMAND = Tool(
    "execute_command",
    commands.ExecuteCommandRequest,
    commands.ExecuteCommandResponse,
    "Run a shell command and wait for its shell to exit.",
)
READ_FILE = Tool(
    "read_file",
    files.ReadFileRequest,
    files.ReadFileResponse,
    "Read lines of a UTF-8 text file.",
)
WRITE_FILE = Tool(
    "write_file",
    files.WriteFileRequest,
    files.WriteFileResponse,
    "Make or replace a text file, with the folders above it.",
)
EDIT_FILE = Tool(
    "edit_file",
    files.EditFileRequest,
    files.EditFileResponse,
    "Replace an exact piece of text in a file.",
)
LIST_DIR = Tool(
    "list_dir",
    files.ListDirRequest,
    files.ListDirResponse,
    "List a folder, sorted by name.",
)
GREP_FILES = Tool(
    "grep_files",
    files.GrepFilesRequest,
    files.GrepFilesResponse,
    "Find lines in text files.",
)
GLOB_FILES = Tool(
    "glob_files",
    files.GlobFilesRequest,
    files.GlobFilesResponse,
    "Find files by name.",
)
UPLOAD_FILE = Tool(
    "upload_file",
    files.UploadFileRequest,
    files.UploadFileResponse,
    "Make or replace a file from base64.",
)
DOWNLOAD_FILE = Tool(
    "download_file",
    files.DownloadFileRequest,
    files.DownloadFileResponse,
    "Give a whole file as base64.",
)
DELETE_FILE = Tool(
    "delete_file",
    files.DeleteFileRequest,
    files.DeleteFileResponse,
    "Delete a file, a link or a folder.",
)
MOVE_FILE = Tool(
    "move_file",
    files.MoveFileRequest,
    files.MoveFileResponse,
    "Move or rename a file or a folder, making the folders above its new place.",
)
GET_RESOURCE_USAGE = Tool(
    "get_resource_usage",
    EnvironmentRequest,
    diagnostics.ResourceUsage,
    "Measure an environment's CPU, memory, processes and disk. It does not count as activity.",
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
STREAMS: tuple[Tool[Any, Any], ...] = (STREAM_UPLOAD, STREAM_DOWNLOAD)
