"""Keeps a running environment's files and a thread's stored ones in step."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from anyio.to_thread import run_sync

from gateway_client.client import notices
from gateway_client.client.compute import ComputeClient
from gateway_client.client.handles import EnvironmentRef
from gateway_client.contract import paths
from gateway_client.contract.environments import InputArchive, InputObject, OutputManifest
from gateway_client.database.columns import utc_now
from gateway_client.gateway.settlement import conflicts_of, register
from gateway_client.gateway.turns.thread_leases import SyncState
from gateway_client.storage import FileRecord, StorageService, archives
from gateway_client.storage.scopes import Scope


def listed_now(roots: Sequence[str]) -> dict[str, datetime]:
    """Return entries for `TurnFiles.began_at`. Call it before the trees are listed."""
    return dict.fromkeys((each.removesuffix("/") for each in roots), utc_now())


@dataclass
class TurnFiles:
    """Syncs one environment with its thread's stored files. `inputs` is what it was given."""

    compute: ComputeClient
    storage: StorageService
    scope: Scope
    hold_id: str
    inputs: list[InputObject]
    archives: list[InputArchive] = field(default_factory=list)
    """The archives that the environment began with."""
    began_at: dict[str, datetime] = field(default_factory=dict)
    """For each of the turn's trees, the time up to which it has all stored changes at its start."""
    added_at: dict[str, datetime] = field(default_factory=dict)
    """The same after `add_new`, which brings files but no archive."""

    @property
    def listed_at(self) -> dict[str, datetime]:
        """For each tree, the time up to which it has been given all stored files."""
        return self.began_at | self.added_at

    async def sync(self, environment: EnvironmentRef) -> list[FileRecord]:
        """Store and register the new and changed files, but no deleted inputs."""
        synced = await self.compute.sync_outputs(environment)
        # A file that took a folder's place, or the reverse, waits for the turn's deletions.
        given = {each.mount_path for each in self.inputs}
        folders = {folder for path in given for folder in paths.ancestors(path)}
        synced.artifacts = [
            each
            for each in synced.artifacts
            if each.logical_path not in folders
            and given.isdisjoint(paths.ancestors(each.logical_path))
        ]
        return await register(self.storage, environment, self.scope.project_id, synced)

    async def sync_whole(
        self, environment: EnvironmentRef
    ) -> tuple[OutputManifest, list[FileRecord]]:
        """Sync with deletions, as a destroy would. Return one record for each artifact."""
        synced = await self.compute.sync_outputs(environment, report_deletions=True)
        records = await register(self.storage, environment, self.scope.project_id, synced)
        # Otherwise the same bytes, written there again, would pass for the unchanged input.
        await self.change(environment, [], synced.deleted_paths)
        return synced, records

    async def problems(self, synced: OutputManifest, records: list[FileRecord]) -> list[str]:
        """Return the messages for the user about a sync: files not stored yet, and conflicts."""
        moved = await conflicts_of(self.storage, synced, records)
        return [*notices.about(synced, is_final=False), *moved]

    async def add_new(
        self, environment: EnvironmentRef, roots: Sequence[str], overwrite: bool
    ) -> list[str]:
        """Copy in the stored files that the environment lacks, and return their paths."""
        listed_at = listed_now(roots)
        given = {(each.mount_path, each.file_id) for each in self.inputs}
        added = [
            each
            for each in await self.stored(environment, roots)
            if (each.mount_path, each.file_id) not in given
            # What was synced came from the sandbox, which may have moved on.
            and f"/{self.hold_id}/" not in each.object_key
        ]
        await self.change(environment, added, [], overwrite)
        self.added_at |= listed_at
        return [each.mount_path for each in added]

    async def catch_up(self, environment: EnvironmentRef, roots: Sequence[str]) -> bool:
        """Sync both ways between turns, when both jobs and the user may have changed files.

        Return False if that is impossible, because a workspace archive was changed elsewhere.
        """
        synced, records = await self.sync_whole(environment)
        if not await self._has_archives(roots, _archive_lineages(synced)):
            return False
        held = self._held(synced, records)
        self.began_at = listed_now(roots)
        if await self._stored_ids(environment, roots) == held:
            return True
        # These stay as they are, even if stored under another name. A conflict copy goes back in
        # under its own, beside the user's version.
        keys = {each.object_key for each in synced.artifacts}
        from_there = {
            each.file_id
            for each in records
            if each.object_key in keys and each.status == "active" and not each.conflict_of
        }
        stored = {each.mount_path: each for each in await self.stored(environment, roots)}
        added = [
            each
            for path, each in stored.items()
            if each.file_id != held.get(path) and each.file_id not in from_there
        ]
        # Another version of a result's bytes is in `stored` only if its tree was listed.
        listed = [each.removesuffix("/") for each in roots]
        removed = [
            path
            for path, file_id in held.items()
            if path not in stored
            and file_id not in from_there
            and (file_id or paths.is_within(path, listed))
        ]
        await self.change(environment, added, removed)
        return True

    def state_after(self, synced: OutputManifest, records: list[FileRecord]) -> SyncState | None:
        """Summarize the results of `sync_whole`, or return None if some files were left out."""
        if synced.artifacts_partial:
            return None
        held = self._held(synced, records)
        return SyncState(files_digest=_digest(held), archive_lineages=_archive_lineages(synced))

    async def is_current(
        self, environment: EnvironmentRef, roots: Sequence[str], state: SyncState
    ) -> bool:
        """Whether the stored files are still those of `state`, so there is nothing to copy in."""
        self.began_at = listed_now(roots)
        is_same = _digest(await self._stored_ids(environment, roots)) == state.files_digest
        return is_same and await self._has_archives(roots, state.archive_lineages)

    def _held(self, synced: OutputManifest, records: list[FileRecord]) -> dict[str, str | None]:
        """Map the environment's paths to the stored versions that it has there."""
        held = {each.mount_path: each.file_id for each in self.inputs}
        # Another version of the same bytes is copied in, for its mode and as the next edit's base.
        own = {record.object_key: record.file_id for record in records}
        return held | {each.logical_path: own.get(each.object_key) for each in synced.artifacts}

    async def _stored_ids(
        self, environment: EnvironmentRef, roots: Sequence[str]
    ) -> dict[str, str]:
        return await self.storage.input_file_ids(environment.user_id, environment.thread_id, roots)

    async def _has_archives(self, roots: Sequence[str], lineages: Mapping[str, str]) -> bool:
        for root in set(paths.OUTPUT_ROOTS).intersection(each.removesuffix("/") for each in roots):
            stored = await run_sync(
                archives.current, self.storage.contents, self.scope.holding(root)
            )
            given = next((each.file_id for each in self.archives if each.root == root), None)
            sent = lineages.get(root)
            if stored and sent and stored.held_by == sent:
                continue
            if (stored.file_id if stored else None) != given or (sent and not stored):
                return False
        return True

    async def stored(self, environment: EnvironmentRef, roots: Sequence[str]) -> list[InputObject]:
        """List the current files of these trees, as inputs."""
        owner = (environment.user_id, environment.thread_id)
        return await self.storage.build_input_manifest(*owner, roots)

    async def change(
        self,
        environment: EnvironmentRef,
        added: list[InputObject],
        removed: list[str],
        overwrite: bool = False,
    ) -> None:
        """Delete and then add inputs, in the environment and in `inputs`."""
        if added or removed:
            await self.compute.add_inputs(
                environment, added, overwrite=overwrite, removed_paths=removed
            )
            replaced = {*removed, *(each.mount_path for each in added)}
            self.inputs = [each for each in self.inputs if each.mount_path not in replaced] + added


def _archive_lineages(synced: OutputManifest) -> dict[str, str]:
    return {each.root: each.lineage for each in synced.archives}


def _digest(file_ids: Mapping[str, str | None]) -> str:
    return hashlib.sha256(json.dumps(file_ids, sort_keys=True).encode()).hexdigest()
