"""Stores a sandbox's outputs, in a sync while user code runs or finally after it has stopped."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import trio
from prometheus_client import Counter

from gateway_client.contract import errors, paths
from gateway_client.contract.environments import (
    Archive,
    Artifact,
    InputObject,
    OutputManifest,
    Touch,
)
from runtime.backends.connection import FilesLost
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import for_each
from runtime.protocol.files import ScanEntry
from supervisor.environments.services import Services
from supervisor.environments.transfer import survey
from supervisor.environments.transfer.archive_collection import ArchiveCollection
from supervisor.environments.transfer.baseline import Baseline
from supervisor.environments.transfer.listing import Listing
from supervisor.environments.transfer.output_file import Changed, OutputFile
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions
from supervisor.objects.store import TRANSFERS_AT_ONCE

_MAX_NAMED_SKIPS = 1000
# With more files than this, going through the list would hold up other environments' calls.
_MANY_FILES = 2000

_NextRevision = Callable[[list[str]], Awaitable[str]]

_UPLOADS = Counter("exec_service_artifacts", "Uploads of artifacts.", ["status", "resource_class"])


@dataclass(eq=False)
class Collection:
    """One pass over the outputs. The first failure of the store ends it."""

    _is_live: ClassVar[bool]
    """User code still runs, so a file may change while it is read."""

    services: Services
    sandbox: Sandbox
    launch: Launch
    row: EnvironmentRow
    baseline: Baseline

    def __post_init__(self) -> None:
        services, launch, prefix = self.services, self.launch, self.row.artifact_prefix
        assert prefix
        self._limits = services.storage
        self._inputs = {item.mount_path: item for item in launch.inputs}
        self._default_roots = survey.outermost(launch.output_paths or paths.OUTPUT_ROOTS)
        self._is_narrowed = False
        self._found = survey.Survey()
        self._published = launch.published
        self._were_withdrawn = set(launch.published.withdrawn)
        agent = self.sandbox.agent
        self._archives = ArchiveCollection(services, agent, launch, self.baseline, prefix)
        self._touched: list[Touch] = []
        self.uploaded: dict[str, Artifact] = {}

    @property
    def archives(self) -> dict[str, Archive]:
        """Those that this pass uploaded, by root."""
        return self._archives.uploaded

    @property
    def withdrawn(self) -> list[str]:
        """The paths that were published earlier, and are now gone."""
        return self._found.withdrawn

    def manifest(self, *, with_deletions: bool) -> OutputManifest:
        """What is stored and what is not. It is right even if the pass failed midway."""
        found = self._found
        accounted_for = self.uploaded.keys() | {each.logical_path for each in found.losses}
        unsent = survey.Survey()
        for path in (*(entry.path for entry in found.files), *self._archives.pending):
            if path not in accounted_for:
                unsent.skip(path, "upload_failed")
        harmless = [each for each in found.skipped if each.reason not in survey.LOSSES]
        harmless.sort(key=lambda each: each.reason in ("excluded", "symlink"))
        skipped = [*found.losses, *unsent.skipped, *harmless]
        stored = self._published.artifacts | self.uploaded
        deleted = found.deleted if with_deletions else []
        return OutputManifest(
            artifacts=[stored[path] for path in sorted(stored.keys() - self.withdrawn)],
            archives=list((self._published.archives | self.archives).values()),
            touched=self._touched,
            deleted_paths=[item.mount_path for item in deleted],
            deleted_file_ids=[item.file_id for item in deleted],
            withdrawn_artifact_ids=self._published.withdrawn_after(self.uploaded, self.withdrawn),
            skipped_artifacts=skipped[:_MAX_NAMED_SKIPS],
            skipped_count=len(skipped),
            artifacts_partial=self._is_narrowed or len(skipped) > len(harmless),
        )

    async def _survey(self, roots: list[str]) -> None:
        """Find what has to be uploaded, and what is gone."""
        most_files = self._limits.max_artifact_files + len(self._inputs)
        listing = Listing(self.sandbox.agent, roots, self._is_live, most_files)
        await listing.read()
        found = await self._sort(roots, listing)
        published = self._published.artifacts
        if listing.roots_with_parts and (found.deleted or found.withdrawn):
            reported = self._published.reported()
            gone = [published[path] for path in found.withdrawn]
            moved = [each for each in gone if each.file_id or each.logical_path in reported]
            await listing.claim([*found.deleted, *gone], [*found.deleted, *moved])
            found = await self._sort(roots, listing)
        absent = [each.logical_path for each in found.skipped if each.reason == "not_found"]
        if absent and self._is_narrowed:
            raise errors.ArtifactLimitExceeded(
                f"output_paths: {absent[0]} is not there; nothing was done"
            )
        # Keeps the stamps from growing with every name that there has ever been.
        for path in self.baseline.synced.keys() - published.keys() - self._inputs.keys():
            self.baseline.forget(path)
        found.files = await self._changed_among(found.files)
        kept = published.keys() - found.withdrawn
        room = survey.apply_limits(
            found, self._limits, {path: published[path].size_bytes for path in kept}
        )
        for path in self.baseline.displaced:
            found.skip(path, "displaced")
        self._found = found
        if listing.is_whole:
            self._archives.begin(roots, listing.roots_with_parts, found, room)

    async def _changed_among(self, files: list[ScanEntry]) -> list[ScanEntry]:
        changed, self._touched = set(), []

        async def compare(numbered: tuple[int, ScanEntry]) -> None:
            index, entry = numbered
            if await self._needs_upload(entry):
                changed.add(index)
            elif (known := self._earlier(entry)) and entry.modified_us is not None:
                self._note_time(entry.path, known, entry.modified_us)
            if index % _MANY_FILES == _MANY_FILES - 1:
                await trio.lowlevel.checkpoint()

        await for_each(enumerate(files), compare, TRANSFERS_AT_ONCE)
        return [files[index] for index in sorted(changed)]

    def _note_time(self, path: str, known: Artifact | InputObject, modified_us: int) -> None:
        """Report a new time of change, which `make` depends on. The file needs no upload."""
        if known.modified_us not in (None, modified_us):
            self._touched.append(
                Touch(logical_path=path, sha256=known.sha256, modified_us=modified_us)
            )

    async def _sort(self, roots: list[str], listing: Listing) -> survey.Survey:
        inputs, published = list(self._inputs.values()), list(self._published.artifacts.values())
        sort = partial(survey.survey, roots, listing.entries, inputs, listing.is_whole, published)
        is_long = len(listing.entries) > _MANY_FILES
        return await trio.to_thread.run_sync(sort) if is_long else sort()

    def _earlier(self, entry: ScanEntry) -> Artifact | InputObject | None:
        return self._published.artifacts.get(entry.path) or self._inputs.get(entry.path)

    async def _needs_upload(self, entry: ScanEntry) -> bool:
        known, stamps = self._earlier(entry), self.baseline
        # A caller may have replaced the input by a synced version, and deleted that since.
        if self._were_withdrawn and self._lineage(entry.path) in self._were_withdrawn:
            return True
        if known is None or known.size_bytes != entry.size or known.mode not in (None, entry.mode):
            return True
        if known.original_path != entry.original_path:
            return True
        is_partial = isinstance(known, Artifact) and known.partial
        trusted = stamps.placed.get(entry.path) if isinstance(known, InputObject) else None
        if self._is_live and not is_partial:
            trusted = stamps.synced.get(entry.path, trusted)
        if entry.stamp and entry.stamp == trusted:
            return False
        file = OutputFile(self.sandbox.agent, entry, None)
        if is_partial and not (entry.was_cut_off or (self._is_live and await file.is_open())):
            return True
        if await file.hash_of_first(entry.size) != known.sha256:
            return True
        stamps.synced[entry.path] = entry.stamp
        return False

    def _lineage(self, path: str) -> str:
        return self._published.lineage(self.sandbox.spec.sandbox_id, path)

    def _key(self, artifact_id: str) -> str:
        return f"{self.row.artifact_prefix}{artifact_id}"

    async def _upload_files(self, suffix: str) -> None:
        files = self._found.files
        await for_each(files, lambda entry: self._upload(entry, suffix), TRANSFERS_AT_ONCE)

    async def _upload(self, entry: ScanEntry, suffix: str) -> None:
        earlier = self._earlier(entry)
        file = OutputFile(self.sandbox.agent, entry, earlier)
        artifact_id = self._lineage(entry.path) + suffix
        try:
            if self._is_live:
                await file.begin_live(self._limits.max_artifact_object_bytes)
            await file.upload(self.services.objects, self._key(artifact_id))
        except errors.ExecServiceError as error:
            if self._is_live and isinstance(
                error, Changed | errors.FileNotFound | errors.InvalidRequest
            ):
                return self._found.skip(entry.path, "changing")
            if isinstance(error, errors.PermissionDenied | errors.FileNotFound):
                return self._found.skip(entry.path, "unreadable")
            _UPLOADS.labels("error", self.row.resource_class).inc()
            raise
        _UPLOADS.labels("success", self.row.resource_class).inc()
        original, self.baseline.synced[entry.path] = self._inputs.get(entry.path), entry.stamp
        # Nobody saw the program finish a file that it had open when its sandbox was lost.
        was_open = isinstance(earlier, Artifact) and earlier.partial
        self.uploaded[entry.path] = Artifact(
            artifact_id=artifact_id,
            object_key=self._key(artifact_id),
            sha256=file.digest.sha256,
            size_bytes=file.size,
            logical_path=entry.path,
            file_id=original.file_id if original else None,
            mode=entry.mode,
            modified_us=entry.modified_us,
            original_path=entry.original_path,
            partial=file.is_partial or (was_open and self.row.stop_reason == "lost"),
        )
        return None


class Sync(Collection):
    """A collection while user code runs. Each version of a file gets a key of its own."""

    _is_live = True
    _saw_everything = False

    async def run(
        self, output_paths: list[str], is_requested: bool, next_revision: _NextRevision
    ) -> None:
        """Upload what has changed. Files past a limit or being rewritten wait for a later sync."""
        roots = survey.outermost(output_paths) or self._default_roots
        await self._survey(roots)
        # At this point only folders are marked unreadable. They may hold parts of an archive.
        unread = (each for each in self._found.losses if each.reason == "unreadable")
        closed = {paths.root_of(each.logical_path) for each in unread}
        if files := self._found.files:
            keys = [self._key(self._lineage(entry.path)) for entry in files]
            await self._upload_files(await next_revision(keys))
        # An archive replaces the last one, so it must cover as much.
        if roots == self._default_roots:
            for root in self._archives.pending:
                if root in closed:
                    self._found.skip(root, "unreadable")
                else:
                    next_id = partial(self._next_id, root, next_revision)
                    await self._archives.sync(root, is_requested, next_id)
            self._saw_everything = True
        self._archives.pending = []
        if is_requested:
            self.baseline.displaced = []

    def safe_deletions(self) -> list[str]:
        """The inputs to report as deleted if the sandbox is lost. A moved one must be stored."""
        if not self._saw_everything:
            return self._published.deleted
        gone = [item.mount_path for item in self._found.deleted]
        return sorted(
            set(gone).intersection(self._published.deleted) if self._found.losses else gone
        )

    async def _next_id(self, root: str, next_revision: _NextRevision) -> str:
        lineage = self._lineage(root)
        return lineage + await next_revision([self._key(lineage)])


class LastCollection(Collection):
    """The collection after user code has stopped. It decides whether the workspace may go."""

    _is_live = False
    files_are_gone = False

    async def run(self, stop: StopOptions) -> str | None:
        """Raise if the workspace must be kept. Otherwise return why any results are lost."""
        options, self._is_narrowed = stop.options, stop.is_narrowed
        roots = survey.outermost(options.output_paths) or self._default_roots
        if not options.persist_outputs:
            self._discard_automatic_syncs(set())
            return None
        if not stop.is_narrowed and roots != self._default_roots:
            self._discard_automatic_syncs(set(roots))
        allow_partial = options.allow_partial or options.force_destroy
        self.sandbox.agent.prepare_to_collect()
        try:
            try:
                await self._collect(roots, allow_partial)
            except errors.SandboxRestarted:
                await self._collect(roots, allow_partial)
        except errors.ExecServiceError as error:
            self.files_are_gone = isinstance(error, FilesLost)
            if self.files_are_gone:
                gone = (self._inputs.get(path) for path in self._published.deleted)
                self._found.deleted = list(filter(None, gone))
            if options.force_destroy or self.files_are_gone:
                return error.message
            raise
        if self._found.losses and not options.allow_partial:
            return "force_destroy gave up the results that were past a limit or unreadable"
        return None

    def _discard_automatic_syncs(self, roots: set[str]) -> None:
        """If the caller never asked for a sync, keep only the files that the destroy names."""
        published = self._published
        if self.launch.sync_interval_seconds is None and not published.told_revision:
            outside = [path for path in published.artifacts if not paths.is_within_set(path, roots)]
            for root in published.archives:
                self.baseline.archives.pop(root, None)
            published.discard(outside, list(published.archives))

    async def _collect(self, roots: list[str], allow_partial: bool) -> None:
        await self._survey(roots)
        self._require_no_loss(allow_partial)
        # Nothing changes after the stop, so a further attempt writes the same bytes to each key.
        assert self.row.stopped_at
        suffix = f"-{self._published.revision_at(self.row.stopped_at)}"
        for root in list(self._archives.pending):
            check = partial(self._require_no_loss, allow_partial)
            await self._archives.store_last(root, self._lineage(root) + suffix, check)
        await self._upload_files(suffix)
        self._require_no_loss(allow_partial)

    def _require_no_loss(self, allow_partial: bool) -> None:
        losses = self._found.losses
        if losses and not allow_partial:
            first, limits = losses[0], self._limits
            others = f" (and {len(losses) - 1} more)" if len(losses) > 1 else ""
            raise errors.ArtifactLimitExceeded(
                f"{first.logical_path} {survey.LOSSES[first.reason]}{others}. The limits are"
                f" {limits.max_artifact_files} files, {limits.max_artifact_object_bytes:d} bytes"
                f" each and {limits.max_artifact_total_bytes:d} in all. The workspace is kept:"
                " destroy again with narrower output_paths, allow_partial or force_destroy"
            )
