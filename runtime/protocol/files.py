# mypy: always-false=IS_BUNDLED
"""The operations on files.

A `path` is spelled as in a tool's request, with escapes. A `source` is a file's exact name: its
bytes read as Latin-1, since JSON cannot carry every name. A stream's `offset` is where it resumes
after a channel drop.
"""

from __future__ import annotations

from collections.abc import Sequence

from gateway_client.contract import paths
from runtime.protocol import IS_BUNDLED
from runtime.protocol.messages import Answer, Arguments, Done, Operation, StreamOperation

if not IS_BUNDLED:
    from typing import Annotated, Literal

    from pydantic import Field

    from gateway_client.contract import fields, workdirs
    from gateway_client.contract import files as responses
    from gateway_client.contract.fields import Count

    Stamp = Annotated[str, Field(max_length=100)]
    """A text that changes when the file does. It is empty where that cannot be relied on."""
    FileType = Literal["file", "directory", "symlink", "other"]
    ScanKind = (
        Literal["file", "symlink", "special_file", "excluded", "not_found", "unreadable"]
        | Literal["path_too_long", "rebuildable", "changing", "incomplete"]
    )
    Edited = responses.EditFileResponse
    Deleted = responses.DeleteFileResponse
    Globbed = responses.GlobFilesResponse
    Grepped = responses.GrepFilesResponse
    Hashed = workdirs.HashedFile
    HashPage = workdirs.HashWorkdirFilesResponse
else:
    Edited = Deleted = Globbed = Grepped = Hashed = HashPage = Answer

MAX_ENTRIES_BYTES = 8 * 2**20


class AtPath(Arguments):
    path: str


class AtSource(Arguments):
    source: str


class ByteRange(Arguments):
    offset: int
    size: int


# The file tools. A workdir serves some of them too, with the same code.


class Lines(Answer):
    total_lines: Count
    truncated: bool
    data: bytes = b""


class ReadLines(AtPath, Operation[Lines], op="read_lines"):
    offset: int
    limit: int
    max_bytes: int


class Content(Answer):
    file_size: Count = 0
    modified_at: float = 0
    data: bytes = b""


class ReadBytes(AtPath, Operation[Content], op="read_bytes"):
    """Read a file or a range of it. More than `max_bytes` is refused, never cut."""

    max_bytes: int
    offset: int = 0
    length: int | None = None
    is_streamed = True

    def max_answer_bytes(self) -> int:
        return self.max_bytes


class WriteFile(AtPath, Operation[Done], op="write"):
    """Replace the file with `data`."""

    is_streamed = True


class EditFile(AtPath, Operation[Edited], op="edit"):
    """`data` holds the old string, which is `old_size` bytes long, and then the new one."""

    old_size: int
    replace_all: bool
    max_bytes: int
    is_streamed = True


class FolderEntry(Answer):
    name: str
    path: str
    type: FileType
    size: int
    modified_at: float = 0


class FolderPage(Answer):
    entries: list[FolderEntry]
    truncated: bool


class ListFolder(AtPath, Operation[FolderPage], op="list_dir"):
    limit: int
    after: str = ""


class DescribeEntries(AtPath, Operation[Content], op="describe_entries"):
    """`data` is a JSON list. A longer one than MAX_ENTRIES_BYTES is refused, never cut."""

    depth: int
    is_streamed = True

    def max_answer_bytes(self) -> int:
        return MAX_ENTRIES_BYTES


class MakeFolder(AtPath, Operation[Done], op="make_folder"):
    """It must not exist yet."""


class SetAttributes(AtPath, Operation[Done], op="set_attributes"):
    attributes: dict[str, str]


class Search(AtPath):
    pattern: str
    limit: int
    timeout: float


class GlobFiles(Search, Operation[Globbed], op="glob"):
    """Find files by name."""


class GrepFiles(Search, Operation[Grepped], op="grep"):
    glob: str | None
    regex: bool


class DeleteFile(AtPath, Operation[Deleted], op="delete"):
    recursive: bool


class MoveFile(Operation[Done], op="move"):
    source: str
    destination: str
    overwrite: bool


class FileHash(Answer):
    sha256: fields.Sha256
    size: Count = 0


class DescribeFile(AtPath, Operation[FileHash], op="describe"):
    max_bytes: int


class Download(AtPath, ByteRange, StreamOperation[Done], op="read_part"):
    """Send that range of the file, or less if the file ends sooner."""


# Files that go into a sandbox.


class Placed(Answer):
    stamp: Stamp


class Upload(AtPath, ByteRange, StreamOperation[Placed], op="upload"):
    """Write a file of `size` bytes. It appears, whole, when the daemon finishes the stream."""

    transfer_id: str
    commit_once: Sequence[str]
    """The idempotency key and fingerprint, which are used up only once all bytes have arrived.

    It is empty for an environment's first inputs, which arrive before any user code runs.
    """
    source: str = ""
    """Set for an input, which is put under exactly this name."""
    mode: int | None = None
    modified_us: int | None = None
    replaceable: list[str] | None = None
    """If set, a file that is there must have one of these hashes. The first is the upload's."""


class LinkInput(AtPath, Operation[Done], op="link_input"):
    """Make `path` a link to its read-only input."""

    replaceable: list[str] | None


class RemoveInput(AtPath, Operation[Done], op="remove_input"):
    """Delete an input, unless user code has changed or replaced it."""

    replaceable: list[str]


class WriteReadOnly(AtPath, StreamOperation[Done], op="write_read_only"):
    """Write a file in a read-only mount. Only a Pod's second container can."""

    mode: int


class MoveReadOnly(AtPath, Operation[Done], op="move_read_only"):
    """Rename a file or folder in a read-only mount, or delete it if there is no `target`."""

    target: str | None


class ArchiveState(Answer):
    """An archive is unchanged if its fingerprint is, and no member changed after `measured_ns`."""

    fingerprint: Annotated[int, Field(ge=0, lt=2**128)]
    measured_ns: Count
    """By the sandbox's clock."""


class Unpacked(ArchiveState):
    displaced: Annotated[list[fields.OutputPath], Field(max_length=100)]
    """The new paths of members whose place an input had taken."""


class UnpackArchive(AtPath, StreamOperation[Unpacked], op="unpack_archive"):
    """Unpack a workspace archive into the root `path`, using at most `room` bytes."""

    offset: int
    room: int


class UnpackImageFiles(Operation[Done], op="unpack_image_files"):
    """Copy in what the image has in /workspace, wherever no input is in the way."""


# Collecting outputs. The operations after `ScanOutputs` work on the latest scan.


class ScanEntry(Answer):
    path: fields.OutputPath
    kind: ScanKind
    escaped: bool
    original_path: fields.OriginalPath | None = None
    size: Count = 0
    mode: fields.Mode | None = None
    modified_us: fields.Microseconds | None = None
    source: str = ""
    stamp: Stamp = ""
    is_archived: bool = False
    was_cut_off: bool = False
    """A program had the file open for writing when it was stopped."""

    @property
    def real_path(self) -> str:
        """The path without escapes."""
        return paths.unquote(self.original_path) if self.original_path else self.path

    @property
    def characters(self) -> int:
        """About how long it is as JSON: its names, and 200 for the other fields."""
        return len(f"{self.path}{self.source}{self.original_path}") + 200


class ScanPage(Answer):
    entries: list[ScanEntry]
    more: bool
    roots_with_parts: Annotated[Sequence[str], Field(max_length=2)] = ()
    """On the last page: the roots that hold something for the archive."""


class ScanOutputs(Operation[ScanPage], op="scan"):
    """Page 0 starts a new scan. `is_live` says that user code is still running."""

    roots: list[str]
    excluded: Sequence[str]
    page: int
    is_live: bool


class ClaimFiles(Operation[Done], op="claim"):
    """Name files that are artifacts wherever they lie. The scan's next pages list them."""

    sources: Sequence[str] = ()
    contents: Sequence[tuple[int, int | None, str]] = ()
    """For files that may have been moved: the size, the time of change and the SHA-256."""


class OutputStatus(Answer):
    size: Count
    inode: int
    stamp: Stamp
    is_open: bool = False
    """A program has the file open for writing."""
    is_being_written: bool
    """The file is open for writing, and was changed in the last minute."""


class StatOutput(AtSource, Operation[OutputStatus], op="look_at"):
    """Describe an output as it is now, which may be long after the scan."""


class HashOutput(AtSource, Operation[FileHash], op="hash_file"):
    """Hash the first `size` bytes."""

    size: int


class ReadOutput(AtSource, ByteRange, StreamOperation[Done], op="read_chunk"):
    """Send that range of an output, or less if the file ends sooner."""


class ArchivePlan(ArchiveState):
    size: Count
    """Before compression."""
    changed_ns: Count
    private_version: int
    """It changes with every member that cannot be rebuilt."""
    skipped: Annotated[list[ScanEntry], Field(max_length=1000)]


class PlanArchive(AtPath, Operation[ArchivePlan], op="plan_archive"):
    """Decide what goes into the archive of the root `path`. This replaces the previous plan."""

    max_bytes: int
    without_changing: bool


class Packed(Answer):
    sha256: fields.Sha256 | None
    """Of the whole archive. None if the files changed after the plan, which makes it useless."""


class PackArchive(StreamOperation[Packed], op="pack_archive"):
    """Send the archive that was planned last."""

    offset: int


# Operations on a workdir alone, which the daemon runs in a worker process.


class DiskUse(Answer):
    size: Count


class MeasureTree(AtPath, Operation[DiskUse], op="measure_tree"):
    """Add up the disk space that a folder and its contents use."""


class HashTree(AtPath, Operation[HashPage], op="hash_tree"):
    offset: int
    limit: int
    with_folders: bool


class ArchiveFile(AtPath):
    archive: str
    """The archive's path on the host."""
    room: int


class MeasureArchiveFile(ArchiveFile, Operation[DiskUse], op="measure_archive_file"):
    """Check the whole archive, and estimate its size on disk. It stops early past `room`."""


class UnpackArchiveFile(ArchiveFile, Operation[Done], op="unpack_archive_file"):
    """Unpack the archive and flush it to disk, since the caller may then delete its own copy."""


IN_AGENT = (
    *(ReadLines, ReadBytes, WriteFile, EditFile, ListFolder, DescribeEntries, MakeFolder),
    *(SetAttributes, GlobFiles, GrepFiles, DeleteFile, MoveFile, DescribeFile, Download, Upload),
    *(UnpackArchive, LinkInput, RemoveInput, ScanOutputs, ClaimFiles, PlanArchive, PackArchive),
    *(ReadOutput, StatOutput, HashOutput),
)
"""What the agent offers in its greeting, before it has loaded their handlers."""
