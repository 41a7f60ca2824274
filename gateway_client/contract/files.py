"""Reading, writing and searching an environment's files."""

from typing import Annotated, Literal

from pydantic import Field, computed_field

from gateway_client.contract.fields import (
    AsUser,
    Count,
    EnvironmentRequest,
    KeyedRequest,
    NonEmptyText,
    ResponseModel,
    Sha256,
    ToolPath,
)

SIGNED_REQUEST_HEADER = "X-Signed-Request"
CONTENT_HASH_HEADER = "X-Content-Sha256"

Pattern = Annotated[NonEmptyText, Field(max_length=4096)]


class ReadFileRequest(EnvironmentRequest, AsUser):
    """Reads lines of a text file."""

    path: ToolPath
    offset: Count = 0
    """How many lines to skip."""
    limit: Annotated[Count, Field(ge=1)] | None = None
    """The most lines to return. A value over the operator's limit is lowered."""


class ReadFileResponse(ResponseModel):
    """Lines of a text file."""

    content: str
    total_lines: int
    truncated: bool
    """More lines follow."""


class WriteFileRequest(KeyedRequest, AsUser):
    """Creates or replaces a text file."""

    path: ToolPath
    content: str


class WriteFileResponse(ResponseModel):
    """The size of the file that was written."""

    bytes_written: int


class EditFileRequest(KeyedRequest, AsUser):
    """Replaces an exact piece of text in a file."""

    path: ToolPath
    old_string: str = Field(min_length=1)
    new_string: str
    replace_all: bool = False


class EditFileResponse(ResponseModel):
    """What an edit changed."""

    diff: str
    """A unified diff without context lines, cut at 64 KiB."""
    occurrences: int


class UploadFileRequest(KeyedRequest, AsUser):
    """Creates or replaces a file from base64."""

    remote_path: ToolPath
    content_base64: str
    sha256: Sha256


class UploadFileResponse(ResponseModel):
    """The size and hash of the content that was received."""

    size: int
    sha256: str


class DownloadFileRequest(EnvironmentRequest, AsUser):
    """Reads a whole file."""

    remote_path: ToolPath


class DownloadFileResponse(ResponseModel):
    """A whole file, as base64."""

    content_base64: str
    size: int
    sha256: str
    truncated: bool = False
    """Always false: a file past the limit is refused, never cut."""


class StreamUploadRequest(KeyedRequest, AsUser):
    """Describes a file that is sent as the raw body."""

    remote_path: ToolPath
    size: Count
    sha256: Sha256


class StreamDownloadRequest(DownloadFileRequest):
    """Reads a whole file as the raw body."""

    max_bytes: Annotated[Count, Field(ge=1)] | None = None
    """Refuse a larger file."""


class DeleteFileRequest(KeyedRequest, AsUser):
    """Deletes a file, a link or a folder."""

    path: ToolPath
    recursive: bool = False
    """Also delete a folder that is not empty."""


class DeleteFileResponse(ResponseModel):
    """How much was deleted."""

    deleted_count: Count
    """The number of files, links and folders that were deleted."""


class MoveFileRequest(KeyedRequest, AsUser):
    """Moves or renames a file or a folder."""

    source: ToolPath
    destination: ToolPath
    """The new path itself, not a folder to move into."""
    overwrite: bool = False
    """Let a file replace a file."""


class MoveFileResponse(ResponseModel):
    """The new path."""

    path: str


class Listing(ResponseModel):
    """The base of lists that may have been cut at a limit."""

    truncated: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def code(self) -> str | None:
        """`ResultLimitExceeded` when the listing was cut."""
        return "ResultLimitExceeded" if self.truncated else None


class ListDirRequest(EnvironmentRequest, AsUser):
    """Lists a folder."""

    path: ToolPath


class DirectoryEntry(ResponseModel):
    """One file, folder or link in a listing."""

    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int


class ListDirResponse(Listing):
    """A folder's entries, sorted by name."""

    entries: list[DirectoryEntry]


class SearchListing(Listing):
    """The base of search results, which name what could not be searched."""

    unreadable: list[str]
    """Files and folders that could not be searched. For `grep_files` that includes UTF-16 text, and
    files searched only in part."""
    more_unreadable: Count = 0
    """How many more unreadable paths there are than `unreadable` lists."""


class GrepFilesRequest(EnvironmentRequest, AsUser):
    """Searches text files for matching lines."""

    pattern: Pattern
    path: ToolPath
    glob: Pattern | None = None
    """Search only these files. Without a slash it is matched against names, at any depth."""
    regex: bool = False
    """Read `pattern` as a Python regular expression."""


class GrepMatch(ResponseModel):
    """One matching line."""

    path: str
    line: int
    """The line's number, counted from 1."""
    text: str
    """The line, or 1,000 characters around the match."""


class GrepFilesResponse(SearchListing):
    """The matching lines."""

    matches: list[GrepMatch]
    binary_files: list[str] = Field(default_factory=list)
    """Binary files, which were not searched."""
    more_binary_files: Count = 0
    """How many more binary files there are than `binary_files` lists."""


class GlobFilesRequest(EnvironmentRequest, AsUser):
    """Finds files by name."""

    pattern: Pattern
    """A glob relative to `path`, with `*`, `?`, `[set]`, `{a,b}`, and `**` for any depth."""
    path: ToolPath


class GlobFilesResponse(SearchListing):
    """The matching files."""

    matches: list[str]
    """The absolute paths of the matches. Folders are left out."""
