"""The storage API that an application calls."""

import contextlib
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Generator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import BinaryIO

import sqlalchemy as sa
from anyio.to_thread import run_sync

from gateway_client.contract import errors
from gateway_client.contract import paths as sandbox_paths
from gateway_client.contract.environments import Archive, Artifact, InputArchive, InputObject, Touch
from gateway_client.contract.paths import GLOBAL, THREADS, WORKSPACE
from gateway_client.database.columns import utc_now
from gateway_client.database.engine import Database
from gateway_client.database.names import check_id
from gateway_client.database.tables import files
from gateway_client.objects.store import CHUNK_BYTES, Objects
from gateway_client.storage import archives as stored_archives
from gateway_client.storage import live, manifest, records, tree
from gateway_client.storage.contents import Contents
from gateway_client.storage.records import FileRecord, Source
from gateway_client.storage.recovery import Recoveries
from gateway_client.storage.scopes import Scope, storable
from gateway_client.storage.settings import StorageSettings

SharedThreadOwner = Callable[[str, str], Awaitable[str | None]]
"""Takes a user and a thread. Returns the owner, if that is someone who shares it with the user."""

_LARGEST_PAGE = 10_000
_READ_ATTEMPTS = 10


class StorageService:
    """Users' files and their versions. Get it as `gateway.storage`.

    A thread has one tree of files at /workspace, and a user one more at /__global__. A user can
    reach their own files, and read the threads that are shared with them. Any method can raise
    DatabaseUnavailable, and InvalidRequest for a malformed id.
    """

    def __init__(
        self,
        database: Database,
        settings: StorageSettings,
        objects: Objects | None = None,
        *,
        shared_thread_owner: SharedThreadOwner | None = None,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._database = database
        self._clock = clock
        self._shared_thread_owner = shared_thread_owner
        self.contents = Contents(database, settings, objects, clock)
        self.recoveries = Recoveries(self.contents)
        self.snapshot_bytes: Callable[[str], Awaitable[int]] | None = None
        """Returns the size of a user's snapshots. A Gateway with compute sets it."""

    async def put_file(
        self,
        owner_user_id: str,
        logical_path: str,
        data: bytes | BinaryIO | AsyncIterable[bytes],
        *,
        thread_id: str | None = None,
        project_id: str | None = None,
        expires_at: datetime | None = None,
        source: Source = "upload",
    ) -> FileRecord:
        """Store a new file, or a new version of an existing one, and return its record.

        With neither `thread_id` nor `project_id`, the file is global.

        Args:
            logical_path: Its path, with or without the root, such as `data/a.csv`.
            data: Bytes, an open binary file, or an async stream of chunks.
            expires_at: When it is deleted. Unset, the retention setting applies.

        Raises:
            InvalidPath: The path is invalid or too long.
            FileTooLarge: The data is past the size limit.
            FileExists: The path is a folder, or lies below a file.
            WrongFileMode: The thread has a workdir.
            Forbidden: The thread is another user's, shared with this one.
            ObjectStorageUnavailable: The object store cannot be used.
        """
        scope = Scope(owner_user_id, thread_id, project_id)
        path = scope.locate(logical_path)
        await self.require_own(scope)
        with contextlib.closing(self.contents.spool()) as spool:
            if isinstance(data, bytes | bytearray | memoryview):
                await run_sync(spool.write, data)
            elif isinstance(data, AsyncIterable):
                gathered = bytearray()
                async for chunk in data:
                    gathered += chunk
                    spool.expect(spool.size + len(gathered))
                    if len(gathered) >= CHUNK_BYTES:
                        await run_sync(spool.write, bytes(gathered))
                        gathered.clear()
                await run_sync(spool.write, bytes(gathered))
            else:
                await run_sync(shutil.copyfileobj, data, spool, CHUNK_BYTES)
            new = self.contents.describe(scope, path, source, spool.digest.hexdigest(), spool.size)
            change = tree.Change(replace(new, expires_at=expires_at or new.expires_at))
            return await run_sync(self.contents.store, change, spool, True)

    async def get_file(self, file_id: str, requester_user_id: str) -> FileRecord:
        """Return the record of a current file.

        Raises:
            FileNotFound: It does not exist for this user, or is deleted, replaced or expired.
        """
        record = await self._version(file_id, requester_user_id, may_be_shared=True)
        if not record.is_current(self._clock()):
            raise errors.FileNotFound("that file has been deleted or replaced, or has expired")
        return record

    async def open_read(self, file_id: str, requester_user_id: str) -> AsyncIterator[bytes]:
        """Return an async iterator over a current file's bytes.

        The first chunk is read here, so a missing file fails before a response has begun.

        Raises:
            FileNotFound: As for `get_file`, or its object is missing.
            ChecksumMismatch: The stored content is damaged. Iterating can raise this too.
            ObjectStorageUnavailable: The object store cannot be used.
        """
        chunks = self.contents.read(await self.get_file(file_id, requester_user_id))
        return _from_thread(await run_sync(next, chunks), chunks)

    async def delete_file(self, file_id: str, requester_user_id: str) -> None:
        """Delete a file. `restore_file` can bring it back, for seven days by default.

        Raises:
            FileNotFound: The user owns no such file.
        """
        await self._version(file_id, requester_user_id)
        await self._database.transact(tree.remove, requester_user_id, file_id, self._clock())

    async def delete_folder(
        self,
        user_id: str,
        thread_id: str | None = None,
        *,
        project_id: str | None = None,
        folder: str | None = None,
    ) -> int:
        """Delete the files in a folder, or in a whole tree, and return how many there were.

        The files can be restored. What the workspace archive held there, such as `.git`, cannot.

        Raises:
            InvalidPath: `folder` is invalid.
            WrongFileMode: The thread has a workdir.
            Forbidden: The thread is another user's, shared with this one.
            ObjectStorageUnavailable: The object store cannot be used.
        """
        scope = Scope(user_id, thread_id, project_id)
        await self.require_own(scope)
        await self.require_stored(scope)
        top = scope.locate_folder(folder)
        scope = scope.holding(top)
        return await run_sync(
            stored_archives.commit_with,
            self.contents,
            lambda: [stored_archives.prepare_removal(self.contents, scope, top)],
            lambda connection: tree.remove_folder(connection, scope, top, self._clock()),
        )

    async def list_files(
        self,
        user_id: str,
        thread_id: str | None = None,
        *,
        project_id: str | None = None,
        folder: str | None = None,
        after: str = "",
        limit: int = 1000,
    ) -> list[FileRecord]:
        """Return a page of one tree's current files, at any depth, sorted by path.

        With neither `thread_id` nor `project_id`, it lists the user's global files. For the next
        page, pass the last `logical_path` as `after`.

        Raises:
            InvalidRequest: `limit` is not between 1 and 10,000, or `folder` is invalid.
        """
        if not 1 <= limit <= _LARGEST_PAGE or "\0" in after:
            raise errors.InvalidRequest(
                f"limit must be from 1 to {_LARGEST_PAGE}, and after a path"
            )
        scope = Scope(user_id, thread_id, project_id)
        if thread_id and (owner := await self._sharer(user_id, thread_id)):
            scope = Scope(owner, thread_id)
        top = scope.locate_folder(folder)
        scope = scope.holding(top) if scope.owner == user_id else scope
        query = records.select(
            scope.condition,
            records.current(self._clock()),
            records.below(top),
            files.c.logical_path > after,
        )
        return await run_sync(self.contents.find, query.order_by(files.c.logical_path).limit(limit))

    async def list_versions(self, file_id: str, requester_user_id: str) -> list[FileRecord]:
        """Return all kept versions at this file's path, newest first.

        Raises:
            FileNotFound: The user owns no such file.
        """
        record = await self._version(file_id, requester_user_id)
        query = records.select(
            record.scope.condition,
            files.c.logical_path == record.logical_path,
            files.c.status.in_(["active", "deleted"]),
        )
        newest = query.order_by(files.c.created_at.desc(), files.c.version.desc())
        return await run_sync(self.contents.find, newest)

    async def restore_file(self, file_id: str, requester_user_id: str) -> FileRecord:
        """Make a deleted, expired or replaced version current again, with no expiry.

        Raises:
            FileNotFound: The user owns no such version, or it has been cleaned up.
            FileExists: Its path is now a folder, or lies below a file.
            WrongFileMode: The thread has a workdir.
        """
        record = await self._version(file_id, requester_user_id)
        if record.is_current(self._clock()):
            return record
        return await self._database.transact(tree.restore, record, self._clock())

    async def build_input_manifest(
        self, user_id: str, thread_id: str, paths: Sequence[str] = (WORKSPACE, GLOBAL)
    ) -> list[InputObject]:
        """List a thread's files as the `input_objects` of `create_environment`.

        Each of `paths` is /workspace, /__global__ or /threads/<id>.

        Raises:
            InvalidPath: One of `paths` is none of those.
            Forbidden: A thread belongs to another user.
            WrongFileMode: A thread has a workdir.
            InputObjectMissing: A file's object is not in the store.
            InputObjectCorrupt: A file's object has the wrong size.
            PayloadTooLarge: There are more than 100,000 files.
            StorageBackendUnsupportedForCompute: The storage backend is `local`.
            ObjectStorageUnavailable: The object store cannot be used.
        """
        scopes = await self._trees(user_id, thread_id, paths)
        return await run_sync(manifest.build, self.contents, scopes)

    async def input_file_ids(
        self, user_id: str, thread_id: str, paths: Sequence[str] = (WORKSPACE, GLOBAL)
    ) -> dict[str, str]:
        """Map the `mount_path` of each input that `build_input_manifest` lists to its `file_id`.

        This is far faster, since it does not check the objects.

        Raises:
            ExecServiceError: The errors of `build_input_manifest` that concern `paths`.
        """
        scopes = await self._trees(user_id, thread_id, paths)
        return await run_sync(manifest.file_ids, self.contents, scopes)

    async def _trees(self, user_id: str, thread_id: str, paths: Sequence[str]) -> dict[str, Scope]:
        """Map each sandbox folder to the tree that the thread may read there."""
        self.require_shared_store()
        own = Scope(user_id, thread_id)
        await self.require_own(own)
        scopes = {}
        for path in (each.removesuffix("/") for each in paths):
            folder, _, other = path.rpartition("/")
            if path in sandbox_paths.OUTPUT_ROOTS:
                scopes[path] = own.holding(path)
            elif folder == THREADS:
                scopes[path] = await self._readable(Scope(user_id, other))
            else:
                raise errors.InvalidPath(
                    f"{path!r:.200} is not {WORKSPACE}, {GLOBAL} or {THREADS}/<id>"
                )
        for scope in scopes.values():
            await self.require_stored(scope)
        return scopes

    async def workspace_archives(
        self, user_id: str, thread_id: str, paths: Sequence[str] = (WORKSPACE, GLOBAL)
    ) -> list[InputArchive]:
        """List a thread's workspace archives as the `archives` of `create_environment`.

        Another thread's archive is never included.

        Raises:
            Forbidden: The thread is another user's, shared with this one.
            InputObjectMissing: An archive is still in `local` storage.
        """
        own = Scope(user_id, thread_id)
        await self.require_own(own)
        roots = {each.removesuffix("/") for each in paths}.intersection(sandbox_paths.OUTPUT_ROOTS)
        return await run_sync(manifest.archives_of, self.contents, map(own.holding, sorted(roots)))

    async def turn_inputs(
        self, user_id: str, thread_id: str, paths: Sequence[str] = (WORKSPACE, GLOBAL)
    ) -> tuple[list[InputObject], list[InputArchive]]:
        """Return `build_input_manifest` and `workspace_archives` as of one moment.

        Raises:
            Conflict: Other turns keep changing the thread's files.
            ExecServiceError: The errors of those two methods.
        """
        archives = await self.workspace_archives(user_id, thread_id, paths)
        for _ in range(_READ_ATTEMPTS):
            inputs, before = await self.build_input_manifest(user_id, thread_id, paths), archives
            if (archives := await self.workspace_archives(user_id, thread_id, paths)) == before:
                return inputs, archives
        raise stored_archives.ArchiveChanged("other turns keep changing the thread's files")

    async def register_artifacts(
        self,
        user_id: str,
        thread_id: str,
        artifacts: Sequence[Artifact],
        deleted_file_ids: Sequence[str | None] = (),
        *,
        withdrawn_artifact_ids: Sequence[str] = (),
        archives: Sequence[Archive] = (),
        touched: Sequence[Touch] = (),
        project_id: str | None = None,
    ) -> list[FileRecord]:
        """Make an environment's results the thread's files, and return each artifact's record.

        The arguments are the fields of a destroy's or a sync's response. They are applied in one
        transaction, and repeating the call changes nothing. A file that was changed elsewhere
        meanwhile is kept, and the result becomes a conflict copy.

        Raises:
            FileExists: An object is already registered to another user.
            Conflict: Other turns keep changing the workspace archive.
            StorageBackendUnsupportedForCompute: The storage backend is `local`.
            ObjectStorageUnavailable: Archives must be merged, and the store cannot be used.
        """
        if not (artifacts or deleted_file_ids or withdrawn_artifact_ids or archives or touched):
            return []
        self.require_shared_store()
        scope = Scope(user_id, thread_id, project_id)

        def prepare() -> list[stored_archives.Update | None]:
            return [stored_archives.prepare(self.contents, scope, each) for each in archives]

        def merge(connection: sa.Connection) -> list[FileRecord]:
            gone = (deleted_file_ids, withdrawn_artifact_ids)
            return tree.merge_all(connection, scope, keys, changes, *gone, touched, self._clock())

        keys = [each.object_key for each in artifacts]
        changes = await run_sync(_new_changes, self.contents, scope, artifacts)
        return await run_sync(stored_archives.commit_with, self.contents, prepare, merge)

    async def used_bytes(self, user_id: str) -> int:
        """Return the total size of a user's current files, workspace archives and snapshots."""
        query = sa.select(sa.func.sum(files.c.size_bytes).label("total")).where(
            files.c.owner_user_id == check_id("user_id", user_id),
            records.current(self._clock(), ("active", "archive")),
        )
        [row] = await self._database.rows(query)
        in_snapshots = await self.snapshot_bytes(user_id) if self.snapshot_bytes else 0
        return int(row["total"] or 0) + in_snapshots

    async def clean_up(self) -> int:
        """Expire files, remove the objects of long-deleted ones, and return how many it removed.

        The Gateway does this periodically.

        Raises:
            ObjectStorageUnavailable: The object store cannot be used.
        """
        return await run_sync(self.contents.clean_up)

    async def probe(self) -> None:
        """Check the object store by writing, reading and deleting a small object.

        Raises:
            ObjectStorageUnavailable: The object store cannot be used.
        """
        await run_sync(self.contents.probe)

    async def require_own(self, scope: Scope) -> None:
        """Raise Forbidden if the scope's thread is another user's, shared with this one."""
        if scope.thread_id and await self._sharer(scope.owner, scope.thread_id):
            raise errors.Forbidden(
                f"a shared thread is read-only; name {THREADS}/<id> in another's paths"
            )

    async def workdir_of(self, scope: Scope) -> str | None:
        """Return the id of the workdir of the scope's thread, or None if it has none."""
        found = await self._database.rows(live.binding(scope)) if scope.thread_id else []
        return str(found[0]["workdir_id"]) if found else None

    async def require_stored(self, scope: Scope) -> None:
        """Raise WrongFileMode if the scope's thread keeps its files in a workdir."""
        if await self.workdir_of(scope):
            raise live.mode_error(scope)

    def require_shared_store(self) -> None:
        """Raise StorageBackendUnsupportedForCompute if the storage backend is `local`."""
        if self.contents.settings.storage_backend == "local":
            raise errors.StorageBackendUnsupportedForCompute(
                "STORAGE_BACKEND is local, which the service cannot read; use s3 or directory"
            )

    async def _version(self, file_id: str, user_id: str, may_be_shared: bool = False) -> FileRecord:
        """Find a version. Another user's file raises FileNotFound, as if it did not exist."""
        is_it = files.c.file_id == check_id("file_id", file_id)
        query = records.select(is_it, files.c.status.in_(["active", "deleted"]))
        for record in await run_sync(self.contents.find, query):
            if record.owner_user_id == user_id or (
                may_be_shared
                and record.thread_id
                and record.owner_user_id == await self._sharer(user_id, record.thread_id)
            ):
                return record
        raise errors.FileNotFound("file_id: there is no such file")

    async def _readable(self, asked: Scope) -> Scope:
        assert asked.thread_id
        if owner := await self._sharer(asked.owner, asked.thread_id):
            return Scope(owner, asked.thread_id)
        owners = sa.select(files.c.owner_user_id).where(files.c.thread_id == asked.thread_id)
        found = {row["owner_user_id"] for row in await self._database.rows(owners.distinct())}
        if found and asked.owner not in found:
            raise errors.Forbidden(f"{THREADS}/{asked.thread_id} is another user's thread")
        return asked

    async def _sharer(self, user_id: str, thread_id: str) -> str | None:
        ask = self._shared_thread_owner
        return await ask(user_id, thread_id) if ask else None


def _new_changes(
    contents: Contents, scope: Scope, artifacts: Sequence[Artifact]
) -> dict[str, tree.Change]:
    """A kept environment reports all of its artifacts at each turn, and most are known."""
    query = sa.select(files.c.object_key).where(scope.condition, files.c.status == "active")
    known = {row["object_key"] for row in contents.database.read(query)}
    new = (each for each in reversed(artifacts) if each.object_key not in known)
    return {each.object_key: _change_for(contents, scope, each) for each in new}


def _change_for(contents: Contents, scope: Scope, artifact: Artifact) -> tree.Change:
    path = storable(artifact.logical_path)
    meta = artifact.model_dump(include={"mode", "modified_us", "partial"}, exclude_defaults=True)
    if path != artifact.real_path:
        meta["original_path"] = sandbox_paths.quote(artifact.real_path)
    size = artifact.size_bytes
    new = contents.describe(
        scope, path, "artifact", artifact.sha256, size, artifact_id=artifact.artifact_id, **meta
    )
    return tree.Change(replace(new, object_key=artifact.object_key), artifact.file_id)


async def _from_thread(first: bytes, rest: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    with contextlib.closing(rest):
        chunk = first
        while chunk:
            yield chunk
            chunk = await run_sync(next, rest, b"")
