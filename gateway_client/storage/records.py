"""The rows of `user_files`. Each is one version of one file.

The status goes from `pending` (the object is being written) to `active`, `deleted` (it can be
restored), `orphan` (the object is being removed) and `purged`. The row stays, so that an artifact
which is registered again is recognised.

An `imported` version was copied to a workdir, and keeps its object until someone asks to remove
that. Workspace archives have statuses of their own.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from gateway_client.contract import paths
from gateway_client.database import locks
from gateway_client.database.tables import files
from gateway_client.storage.scopes import Scope

Source = Literal["upload", "agent", "artifact", "import", "archive"]
_ARTIFACT_KEY = re.compile(r"(art_[0-9a-f]{32})(?:-(\d+))?$")


@dataclass(frozen=True)
class FileRecord:
    """One version of one stored file. Pass its `file_id` to the methods of StorageService."""

    file_id: str
    owner_user_id: str
    thread_id: str | None
    project_id: str | None
    logical_path: str
    object_key: str
    storage_backend: str
    sha256: str
    size_bytes: int
    mime_type: str | None
    source: Source
    version: int
    """Counts from 1 at each path. It is 0 while the upload is pending."""
    status: str
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    metadata_json: str | None

    @property
    def scope(self) -> Scope:
        """The file tree that this version is in."""
        return Scope(self.owner_user_id, self.thread_id, self.project_id)

    @property
    def metadata(self) -> dict[str, Any]:
        """The parsed `metadata_json`."""
        return dict(json.loads(self.metadata_json or "{}"))

    @property
    def conflict_of(self) -> str | None:
        """For a conflict copy, the path that it was meant to have. Otherwise None."""
        return self.metadata.get("conflict_of")

    @property
    def lineage(self) -> str | None:
        """The id that one environment's versions of this file share. None if none made it."""
        found = _ARTIFACT_KEY.search(self.object_key)
        return found[1] if found else None

    @property
    def revision(self) -> int:
        """The position of this version within its `lineage`. Later ones are higher."""
        found = _ARTIFACT_KEY.search(self.object_key)
        return int(found[2] or 0) if found else 0

    @property
    def mode(self) -> int:
        """The file's permission bits in a sandbox."""
        return int(self.metadata.get("mode", 0o644))

    @property
    def modified_us(self) -> int:
        """The file's modification time in a sandbox, in microseconds since 1970."""
        return int(self.metadata.get("modified_us", self.created_at.timestamp() * 10**6))

    @property
    def partial(self) -> bool:
        """Whether a program was still writing the file when it was stored."""
        return bool(self.metadata.get("partial"))

    @property
    def original_path(self) -> str | None:
        """The exact path in a sandbox, with `%XX` escapes, if `logical_path` cannot spell it."""
        return None if self.conflict_of else self.metadata.get("original_path")

    @property
    def real_path(self) -> str:
        """The file's exact path in its own thread's sandbox."""
        return paths.unquote(self.original_path) if self.original_path else self.logical_path

    @property
    def held_by(self) -> str | None:
        """For a workspace archive, the lineage of an environment that has all of its content."""
        return self.metadata.get("held_by")

    def has_expired(self, now: datetime) -> bool:
        """Whether the version's `expires_at` has passed at `now`."""
        return bool(self.expires_at and self.expires_at <= now)

    def is_current(self, now: datetime) -> bool:
        """Whether this is the file's active version, and has not expired at `now`."""
        return self.status == "active" and not self.has_expired(now)


def lock_owner(connection: sa.Connection, owner: str) -> None:
    """Lock all of a user's files until the transaction ends."""
    locks.lock(connection, f"files:{owner}")


def select(*conditions: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """Return a query for the rows that meet the conditions."""
    return sa.select(*(files.c[each.name] for each in fields(FileRecord))).where(*conditions)


def fetch(connection: sa.Connection, query: sa.Select[Any]) -> list[FileRecord]:
    """Run a query from `select`, and return its rows as records."""
    rows: Sequence[Sequence[Any]] = connection.execute(query).all()
    return [FileRecord(*row) for row in rows]


def current(now: datetime, statuses: Sequence[str] = ("active",)) -> sa.ColumnElement[bool]:
    """Return the condition for current rows. It hides expired ones before cleanup has run."""
    return files.c.status.in_(statuses) & (
        files.c.expires_at.is_(None) | (files.c.expires_at > now)
    )


def below(folder: str) -> sa.ColumnElement[bool]:
    """Return the condition for the paths inside `folder`, at any depth."""
    # "0" follows "/".
    return (files.c.logical_path > f"{folder}/") & (files.c.logical_path < f"{folder}0")
