"""Changes to one scope's current files, within one transaction.

No path is ever both a file and a folder, since no sandbox could then be given the scope.
"""

import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import sqlalchemy as sa

from gateway_client.contract import paths
from gateway_client.contract.environments import Touch
from gateway_client.contract.errors import FileExists, FileNotFound
from gateway_client.database.tables import files
from gateway_client.storage import live, records
from gateway_client.storage.records import FileRecord
from gateway_client.storage.scopes import Scope, conflict_path, storable

_BATCH = 500
_INHERITED = ("mode", "original_path")
_ACTIVE = files.c.status == "active"
_UPDATE = sa.update(files).where(files.c.file_id == sa.bindparam("known_id"))


@dataclass(frozen=True)
class Change:
    """A new version, and the version that it is meant to replace."""

    new: FileRecord
    base_file_id: str | None = None
    """The version that it was made from, or None if there was no file at its path."""


class Tree:
    """One scope's current files, locked and in memory. `save` writes the changes back."""

    def __init__(
        self, connection: sa.Connection, scope: Scope, now: datetime, near: str | None = None
    ) -> None:
        """With `near`, load only the rows that affect that one path."""
        records.lock_owner(connection, scope.owner)
        self._connection = connection
        self._scope = scope
        self._now = now
        self._by_path: dict[str, FileRecord] = {}
        self._by_lineage: dict[str | None, FileRecord] = {}
        self._folders: Counter[str] = Counter()
        self._changed: dict[str, FileRecord] = {}
        self.stored_ids: set[str] = set()
        query = records.select(scope.condition, _ACTIVE)
        queries = [query]
        if near:
            queries = [
                query.where(files.c.logical_path.in_([*paths.ancestors(near), near])),
                query.where(records.below(near), records.current(now)).limit(1),
            ]
        for record in (record for each in queries for record in records.fetch(connection, each)):
            self.stored_ids.add(record.file_id)
            self._enter(record)
            if not record.is_current(now):
                self._retire(record)

    def overwrite(self, new: FileRecord) -> FileRecord:
        """Make `new` the current version. Raise FileExists if a file or folder is in its way."""
        path = new.logical_path
        if obstacle := self._obstacle(path):
            raise FileExists(f"{path}: {obstacle} is a {'folder' if obstacle == path else 'file'}")
        if old := self._by_path.get(path):
            self._retire(old)
            new = replace(new, version=old.version + 1, project_id=new.project_id or old.project_id)
            if "mode" not in new.metadata:
                # An upload has only bytes, so a script stays executable and keeps its exact name.
                kept = {key: old.metadata[key] for key in _INHERITED if key in old.metadata}
                new = replace(new, metadata_json=json.dumps(kept | new.metadata)) if kept else new
        new = replace(new, version=new.version or 1, status="active", updated_at=self._now)
        self._changed[new.file_id] = new
        self._enter(new)
        return new

    def merge(self, change: Change) -> FileRecord:
        """Replace the version that the change was made from. If that has changed, keep both."""
        new, base_file_id = change.new, change.base_file_id
        old, synced = self._by_path.get(new.logical_path), self._by_lineage.get(new.lineage)
        if old and _is_restored_over(old, new.lineage):
            base_file_id = None
        # An interrupted copy can put the user's version there. It must not replace a conflict copy.
        is_users = synced and synced.conflict_of and old and old.sha256 == new.sha256
        if synced and not is_users and not (old and old.file_id == base_file_id):
            # It follows that version, even to where a conflict has put it.
            conflict = {"conflict_of": synced.conflict_of} if synced.conflict_of else {}
            if synced.original_path:
                conflict = {"original_path": paths.quote(new.real_path)}
            new = _moved(new, synced.logical_path, **conflict)
            old, base_file_id = synced, synced.file_id
        elif base_file_id and not old and self._was_synced(new):
            base_file_id = None
        path = new.logical_path
        obstacle = self._obstacle(path)
        is_taken = obstacle or (old and old.file_id != base_file_id)
        if is_taken and self._is_lookalike(new, obstacle):
            taken = obstacle or path
            path = storable(f"{taken}~{secrets.token_hex(3)}{path[len(taken) :]}")
            return self.overwrite(_moved(new, path, original_path=paths.quote(new.real_path)))
        is_next = old is not None and old.file_id == base_file_id
        if old and old.sha256 == new.sha256 and not (is_next and _differs_otherwise(old, new)):
            self._changed[new.file_id] = replace(
                new, version=old.version, status="deleted", updated_at=self._now
            )
            return old
        if obstacle or base_file_id != (old.file_id if old else None):
            mark = f"{self._now:%Y-%m-%d} {secrets.token_hex(3)}"
            new = _moved(new, conflict_path(path, obstacle or path, mark), conflict_of=path)
        return self.overwrite(new)

    def versions_of(self, ids: Iterable[str | None]) -> dict[str | None, FileRecord]:
        """Map the artifact ids among `ids` to their records.

        The service uses artifact ids as `file_id` when it passes one sandbox's results to the next.
        """
        wanted = {each for each in ids if each and each.startswith("art_")}
        query = records.select(self._scope.condition, files.c.source == "artifact")
        found: dict[str | None, FileRecord] = {}
        for record in records.fetch(self._connection, query) if wanted else ():
            if (artifact_id := record.metadata.get("artifact_id")) in wanted:
                same = self.at(record.logical_path)
                found[artifact_id] = same if same and same.sha256 == record.sha256 else record
        return found

    def delete(self, file_ids: Iterable[str | None]) -> None:
        """Delete these versions. If one has been replaced since, its successor stays."""
        wanted = set(file_ids)
        for record in [each for each in self._by_path.values() if each.file_id in wanted]:
            self._retire(record)

    def withdraw(self, lineages: Iterable[str]) -> None:
        """Delete synced files that are gone. Each version only once, in case it was restored."""
        for lineage in lineages:
            if (synced := self._by_lineage.get(lineage)) and "withdrawn" not in synced.metadata:
                self._retire(_annotated(synced, withdrawn=True))

    def touch(self, path: str, touch: Touch) -> None:
        """Update a file's modification time, unless the file has been replaced."""
        if (record := self._by_path.get(path)) and record.sha256 == touch.sha256:
            touched = _annotated(record, modified_us=touch.modified_us)
            self._by_path[path] = self._changed[record.file_id] = touched

    def at(self, path: str) -> FileRecord | None:
        """Return the current version at `path`, if there is one."""
        return self._by_path.get(path)

    def by_key(self) -> dict[str, FileRecord]:
        """Return the current versions by their object keys."""
        return {each.object_key: each for each in self._by_path.values()}

    def save(self) -> None:
        """Write the changes. Active rows go last, so that no path ever has two."""
        rows = sorted(self._changed.values(), key=lambda row: row.status == "active")
        if old := [
            {"known_id": r.file_id, **vars(r)} for r in rows if r.file_id in self.stored_ids
        ]:
            self._connection.execute(_UPDATE, old)
        if new := [vars(row) for row in rows if row.file_id not in self.stored_ids]:
            self._connection.execute(sa.insert(files), new)

    def _was_synced(self, new: FileRecord) -> bool:
        """Whether an earlier sync from the same environment has replaced this file's base."""
        query = records.select(new.scope.condition, files.c.logical_path == new.logical_path)
        earlier = {each.lineage for each in records.fetch(self._connection, query)}
        return new.lineage is not None and new.lineage in earlier

    def _is_lookalike(self, new: FileRecord, obstacle: str | None) -> bool:
        """Whether the file in the way only has a similar name, such as `é` in another form."""
        taken = obstacle or new.logical_path
        others = [self._by_path[taken]] if taken in self._by_path else []
        others = others or [r for path, r in self._by_path.items() if path.startswith(f"{taken}/")]
        return not any(
            paths.is_within(new.real_path, [each.real_path])
            or paths.is_within(each.real_path, [new.real_path])
            for each in others
        )

    def _obstacle(self, path: str) -> str | None:
        above = next((each for each in paths.ancestors(path) if each in self._by_path), None)
        return above or (path if self._folders[path] else None)

    def _enter(self, record: FileRecord) -> None:
        self._by_path[record.logical_path] = record
        if (lineage := record.lineage) and not _is_restored_over(record, lineage):
            self._by_lineage[lineage] = record
        self._folders.update(paths.ancestors(record.logical_path))

    def _retire(self, record: FileRecord) -> None:
        del self._by_path[record.logical_path]
        if (latest := self._by_lineage.get(record.lineage)) and latest.file_id == record.file_id:
            del self._by_lineage[record.lineage]
        self._folders.subtract(paths.ancestors(record.logical_path))
        self._changed[record.file_id] = replace(record, status="deleted", updated_at=self._now)


def _is_restored_over(record: FileRecord, lineage: str | None) -> bool:
    """Whether the user brought this version back in place of what that lineage had stored."""
    # Parsing the metadata of every file would slow each turn down.
    is_restored = "restored_over" in (record.metadata_json or "")
    return is_restored and lineage in record.metadata.get("restored_over", ())


def _annotated(record: FileRecord, **metadata: object) -> FileRecord:
    return replace(record, metadata_json=json.dumps(record.metadata | metadata))


def _moved(record: FileRecord, path: str, **metadata: object) -> FileRecord:
    return replace(_annotated(record, **metadata), logical_path=path)


def _differs_otherwise(old: FileRecord, new: FileRecord) -> bool:
    return "mode" in new.metadata and any(
        getattr(old, name) != getattr(new, name) for name in ("mode", "partial", "original_path")
    )


def _based_on(change: Change, base: FileRecord | None) -> Change:
    """Rebase a change on `base`, following it to its conflict copy if it became one."""
    if base is None:
        return change
    new = change.new
    if base.conflict_of and base.status == "active":
        new = _moved(new, base.logical_path, conflict_of=base.conflict_of)
    return Change(new, base.file_id)


def place(connection: sa.Connection, change: Change, now: datetime, overwrite: bool) -> FileRecord:
    """Make a pending or a deleted version the current one, and return it.

    Raises:
        FileExists: With `overwrite`, a file or folder is in its way.
        FileNotFound: The version was changed or cleaned up meanwhile.
        WrongFileMode: The thread has a workdir.
    """
    new = change.new
    tree = Tree(connection, new.scope, now, near=new.logical_path)
    if new.thread_id and connection.scalar(live.binding(new.scope)):
        raise live.mode_error(new.scope)
    status = sa.select(files.c.status).where(files.c.file_id == new.file_id).with_for_update()
    if connection.scalar(status) != new.status:
        raise FileNotFound(
            f"this version of {new.logical_path} was changed or cleaned up meanwhile"
        )
    tree.stored_ids.add(new.file_id)
    placed = tree.overwrite(new) if overwrite else tree.merge(change)
    tree.save()
    return placed


def restore(connection: sa.Connection, record: FileRecord, now: datetime) -> FileRecord:
    """Make an earlier version the current one again. It raises as `place` does.

    If a sandbox has stored another one, that sandbox's further edits do not replace it.
    """
    same_path = files.c.logical_path == record.logical_path
    query = records.select(record.scope.condition, same_path, files.c.status != "purged")
    if lineages := {
        each.lineage
        for each in records.fetch(connection, query)
        if each.lineage and (each.lineage != record.lineage or each.revision > record.revision)
    }:
        record = _annotated(record, restored_over=sorted(lineages))
    return place(connection, Change(replace(record, expires_at=None)), now, overwrite=True)


def remove(connection: sa.Connection, owner: str, file_id: str, now: datetime) -> None:
    """Mark one of the owner's current files as deleted."""
    records.lock_owner(connection, owner)
    is_it = (files.c.file_id == file_id) & (files.c.owner_user_id == owner) & _ACTIVE
    connection.execute(sa.update(files).where(is_it).values(status="deleted", updated_at=now))


def remove_folder(connection: sa.Connection, scope: Scope, folder: str, now: datetime) -> int:
    """Mark the files in a folder as deleted, and return how many there were."""
    records.lock_owner(connection, scope.owner)
    removal = sa.update(files).where(scope.condition, _ACTIVE, records.below(folder))
    return connection.execute(removal.values(status="deleted", updated_at=now)).rowcount


def merge_all(
    connection: sa.Connection,
    thread: Scope,
    keys: Sequence[str],
    changes: Mapping[str, Change],
    deleted_file_ids: Sequence[str | None],
    withdrawn: Sequence[str],
    touched: Sequence[Touch],
    now: datetime,
) -> list[FileRecord]:
    """Apply a turn's results, and return a record for each key. Known objects are skipped.

    `changes` has, by key, at least those that are not known.
    """
    trees = {scope.root: Tree(connection, scope, now) for scope in (thread, Scope(thread.owner))}
    known = {key: each for tree in trees.values() for key, each in tree.by_key().items()}
    others = [key for key in keys if key not in known]
    for start in range(0, len(others), _BATCH):
        query = records.select(files.c.object_key.in_(others[start : start + _BATCH]))
        known |= {each.object_key: each for each in records.fetch(connection, query)}
    bases: dict[str | None, FileRecord] = {}
    base_ids = [*deleted_file_ids, *(each.base_file_id for each in changes.values())]
    for tree in trees.values():
        bases |= tree.versions_of(base_ids)
        tree.delete(bases[each].file_id if each in bases else each for each in deleted_file_ids)
        tree.withdraw(withdrawn)
    merged = []
    for key in keys:
        if key not in known:
            change = _based_on(changes[key], bases.get(changes[key].base_file_id))
            known[key] = trees[changes[key].new.scope.root].merge(change)
        record = known[key]
        if record.owner_user_id != thread.owner:
            raise FileExists(f"the object {key} is another user's file")
        same = trees[paths.root_of(record.logical_path)].at(record.logical_path)
        merged.append(same if same and same.sha256 == record.sha256 else record)
    for touch in touched:
        trees[paths.root_of(touch.logical_path)].touch(storable(touch.logical_path), touch)
    for tree in trees.values():
        tree.save()
    return merged
