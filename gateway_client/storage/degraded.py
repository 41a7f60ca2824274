"""A folder in which a turn can edit files while compute is down. Nothing in it is ever run.

Its note says whose it is and what it was copied from, so it can be synced by a process that knows
nothing else of it. Whoever works on it holds its lock.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from gateway_client.contract import paths
from gateway_client.contract.errors import (
    ComputeUnavailable,
    ExecServiceError,
    ObjectStorageUnavailable,
)
from gateway_client.storage import folders, records, tree
from gateway_client.storage.contents import Contents
from gateway_client.storage.folders import Found
from gateway_client.storage.places import Scope, storable
from gateway_client.storage.records import FileRecord

# Larger files are data rather than something to edit, and would hold up the turn's start.
_LARGEST_COPY_BYTES = 10 * 2**20


class Base(BaseModel):
    file_id: str
    sha256: str


class Note(BaseModel):
    user_id: str
    thread_id: str
    project_id: str | None
    bases: dict[str, Base] = {}
    """By each file's path in the folder."""


class FailedFile(BaseModel):
    logical_path: str
    size_bytes: int
    sha256: str | None = None
    error: str = ""


@dataclass
class DegradedWorkspace:
    path: Path
    """It has `workspace` and `__global__`. Whatever else is put in it counts as /workspace."""
    unavailable: list[str] = field(default_factory=list)
    """Files that were too large to copy in, or that the store has not given or not yet taken."""
    files: list[FileRecord] = field(default_factory=list)
    """Once the block has ended, the new and changed files."""
    failed: list[FailedFile] = field(default_factory=list)
    """Those that are not stored yet. The folder is kept, and they are retried."""


class Folder:
    def __init__(self, contents: Contents, path: Path) -> None:
        self._contents = contents
        self.path = path
        self.files = path / "files"

    @property
    def note(self) -> Note:
        return Note.model_validate_json((self.path / "note.json").read_bytes())

    @property
    def has_note(self) -> bool:
        return (self.path / "note.json").exists()

    @contextlib.contextmanager
    def locked(self, wait: bool = False) -> Iterator[bool]:
        """False if it is gone, or someone else has it."""
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_held = self.path.exists()
            except (BlockingIOError, FileNotFoundError):
                is_held = False
            yield is_held

    def fill(self, scope: Scope, room_bytes: int) -> DegradedWorkspace:
        """The note is written last. Until then the folder holds nothing that a user made."""
        contents, workspace = self._contents, DegradedWorkspace(self.files)
        note = Note(
            user_id=scope.owner, thread_id=scope.thread_id or "", project_id=scope.project_id
        )
        is_reachable = True
        for each in (scope, Scope(scope.owner)):
            (self.files / each.root[1:]).mkdir(parents=True)
            query = records.select(each.condition, records.current(contents.clock()))
            for record in contents.find(query):
                target = self.files / record.logical_path[1:]
                try:
                    if is_reachable and record.size_bytes <= min(room_bytes, _LARGEST_COPY_BYTES):
                        content = b"".join(contents.read(record))
                        target.parent.mkdir(parents=True, exist_ok=True)
                        room_bytes -= target.write_bytes(content)
                        note.bases[record.logical_path] = Base.model_validate(vars(record))
                        continue
                except ExecServiceError as error:
                    is_reachable = not isinstance(error, ObjectStorageUnavailable)
                workspace.unavailable.append(record.logical_path)
        self._save(note)
        return workspace

    def sync(self) -> tuple[list[FileRecord], list[FailedFile]]:
        """Store what has changed, as a turn's results would be."""
        attempt = _Sync(self._contents, self.note)
        found = {
            paths.escape_path(str(each.path).removeprefix(str(self.files))): each
            for each in folders.files_in(self.files)
        }
        # What lies in a folder that cannot be read is not known to be gone.
        unread = [place for place, each in found.items() if each.fault]
        for place in attempt.note.bases.keys() - found.keys():
            if not paths.is_within(place, unread):
                attempt.delete(place)
        for place, each in found.items():
            if each.fault != folders.NOT_A_FILE:
                attempt.store(place, each)
        self._save(attempt.note)
        return attempt.stored, attempt.failed

    def delete(self) -> None:
        """The note goes first, so that a half-deleted folder never reads as a user's deletions."""
        (self.path / "note.json").unlink(missing_ok=True)
        shutil.rmtree(self.path)

    def _save(self, note: Note) -> None:
        draft = self.path / "note.draft"
        draft.write_text(note.model_dump_json(), encoding="utf-8")
        draft.replace(self.path / "note.json")


class _Sync:
    """One attempt. After an outage of the store or the database, it only lists what is left."""

    def __init__(self, contents: Contents, note: Note) -> None:
        self._contents = contents
        self._scope = Scope(note.user_id, note.thread_id, note.project_id)
        self._outage: ComputeUnavailable | None = None
        self.note = note
        self.stored: list[FileRecord] = []
        self.failed: list[FailedFile] = []

    def delete(self, place: str) -> None:
        contents, file_id = self._contents, self.note.bases[place].file_id
        with self._trying(FailedFile(logical_path=place, size_bytes=0)):
            contents.database.run(tree.remove, self._scope.owner, file_id, contents.clock())
            del self.note.bases[place]

    def store(self, place: str, found: Found) -> None:
        contents, base = self._contents, self.note.bases.get(place)
        is_rooted = paths.is_within(place.rpartition("/")[0], paths.OUTPUT_ROOTS)
        path = place if is_rooted else paths.WORKSPACE + place
        failure = FailedFile(logical_path=path, size_bytes=found.size)
        with self._trying(failure):
            if found.fault:
                raise OSError(found.fault)
            with folders.spooled(contents, found) as spool:
                sha256 = failure.sha256 = spool.digest.hexdigest()
                if base and base.sha256 == sha256:
                    return
                if self._outage:
                    raise self._outage
                new = contents.describe(self._scope, storable(path), "agent", sha256, spool.size)
                change = tree.Change(new, base.file_id if base else None)
                self.stored.append(contents.store(change, spool, overwrite=False))
            self.note.bases[place] = Base.model_validate(vars(self.stored[-1]))

    @contextlib.contextmanager
    def _trying(self, failure: FailedFile) -> Iterator[None]:
        try:
            yield
        except (ExecServiceError, OSError) as error:
            self._outage = error if isinstance(error, ComputeUnavailable) else self._outage
            failure.error = str(error)
            self.failed.append(failure)
