"""Takes a turn's snapshots, and rolls back to one without undoing anybody else's changes.

After a rollback, the service reports every input that differs from the snapshot as edited or
deleted. That is right for what the thread's own sandboxes did. An *outside* version, such as an
upload or another thread's file in /__global__, must stay if the snapshot never had it.
"""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from anyio.to_thread import run_sync

from gateway_client.client import notices
from gateway_client.client.handles import EnvironmentRef
from gateway_client.contract import errors, paths
from gateway_client.contract.archives import conflict_folder
from gateway_client.contract.environments import InputObject
from gateway_client.contract.snapshots import Snapshot
from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.gateway import snapshots
from gateway_client.gateway.snapshots import Given
from gateway_client.gateway.turns.files import TurnFiles
from gateway_client.storage import FileRecord, records
from gateway_client.storage.scopes import results_prefix

_NEVER = datetime.min.replace(tzinfo=UTC)
_FILES = tables.files.c
# `restore_file` makes an old version current again.
_ARRIVED_AT = sa.case((_FILES.status == "active", _FILES.updated_at), else_=_FILES.created_at)

# Of the paths on stdin, it prints those that are of the wrong type. A folder's ends in a slash.
_OBSTACLES = """while IFS= read -r line; do
  path=${line%/}
  if [ "$path" = "$line" ]; then [ -d "$path" ]; else [ -e "$path" ] && [ ! -d "$path" ]; fi ||
    [ -L "$path" ] && printf '%s\\n' "$path"
done; true"""


def given_now(files: TurnFiles) -> Given:
    """Describe what the turn's sandbox has been given so far."""
    read_only = {each.mount_path: each.file_id for each in files.inputs if each.read_only}
    own = results_prefix(str(files.scope.thread_id))
    file_ids = {each.file_id for each in files.inputs if not each.object_key.startswith(own)}
    return Given(
        began_at=files.began_at, listed_at=files.listed_at, file_ids=file_ids, read_only=read_only
    )


async def take_snapshot(
    files: TurnFiles, environment: EnvironmentRef, given: Given, **options: Any
) -> Snapshot:
    """Take a snapshot of the turn's sandbox or of a fork, and store what a rollback needs."""
    snapshot = await files.compute.snapshot_environment(environment, **options)
    database = files.storage.contents.database
    await database.transact(snapshots.record, environment.user_id, snapshot, given)
    return snapshot


@dataclass(frozen=True)
class Rollback:
    """One rollback of a turn's sandbox. `problems` is the turn's list, which it may add to."""

    files: TurnFiles
    environment: EnvironmentRef
    problems: list[str]

    async def run(self, snapshot_id: str) -> list[str]:
        """Roll back, and return the paths of the outside versions that were kept."""
        files, environment = self.files, self.environment
        then = await files.storage.contents.database.transact(
            snapshots.given_to, environment.user_id, environment.thread_id, snapshot_id
        )
        await self._require_same_global_archive(then)
        outside = await self._outside_versions(then)
        read_only = {each.mount_path: each for each in files.inputs if each.read_only}
        if outside:
            # Once they are no longer inputs, not even a crash can report them as deleted.
            await files.sync_whole(environment)
            await files.change(environment, [], [*outside])
        try:
            await files.compute.roll_back_environment(environment, snapshot_id)
        except errors.ExecServiceError:
            with contextlib.suppress(errors.ExecServiceError):
                await files.change(environment, await self._stored(outside), [])
            raise
        added = [e for path, e in read_only.items() if then.read_only.get(path) != e.file_id]
        removed = [path for path in then.read_only if path not in read_only]
        await files.change(environment, added, removed, overwrite=True)
        await self._restore(outside)
        if stored := await self._stored(outside):
            await self._move_obstacles_aside([each.real_path for each in stored])
            await files.change(environment, stored, [], overwrite=True)
        return [each.mount_path for each in stored]

    async def _move_obstacles_aside(self, real_paths: list[str]) -> None:
        """The snapshot may have a folder or link where a file must go, or a file for its folder."""
        compute, conflicts = self.files.compute, conflict_folder()
        line_of = {up: f"{up}/\n" for path in real_paths for up in paths.ancestors(path)[1:]}
        line_of |= {path: f"{path}\n" for path in real_paths}
        # No tool could move one whose name needs escapes.
        line_of = {path: line for path, line in line_of.items() if paths.escape_path(path) == path}
        lines = "".join(line_of.values())
        found = await compute.execute_command(self.environment, _OBSTACLES, stdin=lines)
        if found.exit_code or found.truncated:
            raise errors.Conflict(
                "the snapshot is restored, but the sandbox could not be checked for what is in the"
                " way of later uploads; those stay stored, but are not in this sandbox"
            )
        moved: dict[str, str] = {}
        try:
            for path in sorted(line_of.keys() & found.stdout.split("\n")[:-1]):
                if moved.keys().isdisjoint(paths.ancestors(path)):
                    root = paths.root_of(path)
                    place = f"{root}/{conflicts}{path.removeprefix(root)}"
                    await compute.move_file(self.environment, path, place)
                    moved[path] = place
        finally:
            self.problems.extend(
                notices.truncated(
                    f"{path} is in the way of a later upload, so the snapshot's is kept as {place}"
                    for path, place in moved.items()
                )
            )

    async def _outside_versions(self, then: Given) -> dict[str, FileRecord]:
        """Return the latest at each path, of those that the snapshot never had.

        A call that failed midway may have given the sandbox any of them, so there is no end date.
        """
        found: dict[str, FileRecord] = {}
        for root in self.files.listed_at.keys() & paths.OUTPUT_ROOTS:
            since = then.listed_at.get(root, _NEVER)
            # Archives, and uploads that never finished, have no version.
            for each in await self._outside(root, _FILES.updated_at > since, _FILES.version > 0):
                # A replaced version no longer says when it became current.
                is_new = each.status == "active" or each.created_at > since
                if is_new or each.file_id not in then.file_ids:
                    found[each.logical_path] = each
        return found

    async def _require_same_global_archive(self, then: Given) -> None:
        """No call can put an archive into a running sandbox, so a newer one could not be kept."""
        root = paths.GLOBAL
        since, until = then.began_at.get(root, _NEVER), self.files.began_at.get(root, _NEVER)
        in_period = sa.or_(
            *((at > since) & (at <= until) for at in (_FILES.created_at, _ARRIVED_AT))
        )
        if await self._outside(root, in_period, _FILES.source == "archive"):
            raise errors.Conflict(
                f"repositories, links or other unlisted files in {root} were changed outside this"
                " thread after the snapshot, and a rollback would undo that; roll back in a new"
                f" sandbox whose `paths` leave out {root}"
            )

    async def _outside(self, root: str, *conditions: sa.ColumnElement[bool]) -> list[FileRecord]:
        """List a tree's outside versions, oldest first."""
        query = records.select(
            self.files.scope.holding(root).condition,
            ~_FILES.object_key.startswith(self._own_prefix, autoescape=True),
            *conditions,
        )
        return await run_sync(self.files.storage.contents.find, query.order_by(_ARRIVED_AT))

    async def _restore(self, outside: dict[str, FileRecord]) -> None:
        """Undo this thread's edits and deletions of the outside versions."""
        files, lost = self.files, []
        current = {e.mount_path: e for e in await self._stored(outside)}
        for path, version in outside.items():
            if stored := current.get(path):
                is_undone = stored.object_key.startswith(self._own_prefix)
            else:
                # Rows do not say who deleted a file, and bringing one back loses nothing.
                is_undone = not version.has_expired(utc_now())
            try:
                if is_undone:
                    await files.storage.restore_file(version.file_id, version.owner_user_id)
            except (errors.FileNotFound, errors.FileExists) as error:
                lost.append(f"{path} was added after the snapshot, and is not restored: {error}")
        self.problems.extend(notices.truncated(lost))

    async def _stored(self, outside: dict[str, FileRecord]) -> list[InputObject]:
        """List the current files at these paths."""
        roots = sorted(set(map(paths.root_of, outside)))
        stored = await self.files.stored(self.environment, roots)
        return [each for each in stored if each.mount_path in outside]

    @property
    def _own_prefix(self) -> str:
        return results_prefix(self.environment.thread_id)
