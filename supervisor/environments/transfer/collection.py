"""Stores a sandbox's outputs: the last time once user code has been stopped, or in a sync."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import ClassVar

from prometheus_client import Counter

from gateway_client.contract import paths
from gateway_client.contract.environments import Artifact, OutputManifest
from gateway_client.contract.errors import (
    ArtifactLimitExceeded,
    ExecServiceError,
    FileNotFound,
    InvalidRequest,
    PermissionDenied,
    SandboxRestarted,
)
from runtime import operations
from runtime.operations import ScanEntry
from runtime.parallel import for_each
from runtime.sandbox import FilesLost, Sandbox
from supervisor.environments.transfer import survey
from supervisor.environments.transfer.output_file import Changed, OutputFile
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.store import TRANSFERS_AT_ONCE, ObjectStore
from supervisor.store.rows import EnvironmentRow, Launch, StopOrder

_MAX_NAMED_SKIPS = 1000
# The list of files is cut at this many characters for each file that the limits allow.
_LIST_CHARACTERS_PER_FILE = 2000
_UPLOADS = Counter("exec_service_artifacts", "Uploads of artifacts.", ["status", "resource_class"])


class Collection:
    """One pass over the outputs. `manifest` tells what is stored, even if the pass then failed."""

    _is_live: ClassVar[bool]
    """User code still runs, so a file may change while it is read."""

    def __init__(
        self,
        sandbox: Sandbox,
        store: ObjectStore,
        limits: ObjectStorageSettings,
        launch: Launch,
        row: EnvironmentRow,
    ) -> None:
        assert row.artifact_prefix
        self._sandbox = sandbox
        self._store = store
        self._limits = limits
        self._inputs = {item.mount_path: item for item in launch.inputs}
        self._default_paths = launch.output_paths or paths.OUTPUT_ROOTS
        self._prefix = row.artifact_prefix
        self._resource_class = row.resource_class
        self._is_narrowed = False
        self._found = survey.Survey()
        self._published = launch.published
        self._were_withdrawn = set(launch.published.withdrawn)
        # By path: the stamps of files that are known to need no upload.
        self._stamps: dict[str, str] = {}
        self.uploaded: dict[str, Artifact] = {}

    @property
    def withdrawn(self) -> list[str]:
        return self._found.withdrawn

    def manifest(self, *, with_deletions: bool) -> OutputManifest:
        found = self._found
        accounted_for = self.uploaded.keys() | {each.logical_path for each in found.skipped}
        unsent = survey.Survey()
        for entry in found.files:
            if entry.path not in accounted_for:
                unsent.skip(entry.path, "upload_failed")
        harmless = [each for each in found.skipped if each.reason not in survey.LOSSES]
        skipped = [*found.losses, *unsent.skipped, *harmless]
        stored = self._published.artifacts | self.uploaded
        deleted = found.deleted if with_deletions else []
        return OutputManifest(
            artifacts=[stored[path] for path in sorted(stored.keys() - self.withdrawn)],
            deleted_paths=[item.mount_path for item in deleted],
            deleted_file_ids=[item.file_id for item in deleted],
            withdrawn_artifact_ids=self._published.withdrawn_after(self.uploaded, self.withdrawn),
            skipped_artifacts=skipped[:_MAX_NAMED_SKIPS],
            skipped_count=len(skipped),
            artifacts_partial=self._is_narrowed or len(skipped) > len(harmless),
        )

    async def _collect(self, roots: list[str], allow_partial: bool) -> None:
        entries, whole = await self._scan(roots)
        published = self._published.artifacts
        found = survey.survey(roots, entries, list(self._inputs.values()), whole, published)
        absent = [each.logical_path for each in found.skipped if each.reason == "not_found"]
        if absent and self._is_narrowed:
            raise ArtifactLimitExceeded(f"output_paths: {absent[0]} is not there; nothing was done")
        # Keeps the stamps from growing with every name that there has ever been.
        for path in self._stamps.keys() - published.keys() - self._inputs.keys():
            del self._stamps[path]
        found.files = [entry for entry in found.files if await self._needs_upload(entry)]
        kept = published.keys() - found.withdrawn
        survey.apply_limits(
            found, self._limits, {path: published[path].size_bytes for path in kept}
        )
        self._found = found
        self._require_no_loss(allow_partial)
        suffix = await self._suffix_for(found.files)
        await for_each(found.files, lambda entry: self._upload(entry, suffix), TRANSFERS_AT_ONCE)
        self._require_no_loss(allow_partial)

    async def _suffix_for(self, files: list[ScanEntry]) -> str:
        """What follows each file's lineage in its key."""
        raise NotImplementedError

    def _require_no_loss(self, allow_partial: bool) -> None:
        losses = self._found.losses
        if losses and not allow_partial:
            first, limits = losses[0], self._limits
            others = f" (and {len(losses) - 1} more)" if len(losses) > 1 else ""
            raise ArtifactLimitExceeded(
                f"{first.logical_path} {survey.LOSSES[first.reason]}{others}. The limits are"
                f" {limits.max_artifact_files} files, {limits.max_artifact_object_bytes:d} bytes"
                f" each and {limits.max_artifact_total_bytes:d} in all. The workspace is kept:"
                " destroy again with narrower output_paths, allow_partial or force_destroy"
            )

    async def _scan(self, roots: list[str]) -> tuple[list[ScanEntry], bool]:
        """The agent's list of files, and whether it is whole."""
        entries: list[ScanEntry] = []
        most_files = max(self._limits.max_artifact_files, 10_000) + len(self._inputs)
        room = most_files * _LIST_CHARACTERS_PER_FILE
        arguments = {"roots": roots, "excluded": survey.EXCLUDED_NAMES, "is_live": self._is_live}
        number = 0
        while room > 0:
            page, _ = await self._sandbox.ask(operations.SCAN, {**arguments, "page": number})
            entries += page.entries
            if not page.more:
                return entries, True
            sizes = (len(entry.path) + len(entry.source) + 200 for entry in page.entries)
            # Even an empty page uses up room, so that no agent can make this go on for ever.
            room -= max(sum(sizes), 100_000)
            number += 1
        return entries, False

    async def _needs_upload(self, entry: ScanEntry) -> bool:
        known = self._published.artifacts.get(entry.path) or self._inputs.get(entry.path)
        # A caller may have replaced the input by a synced version, and deleted that since.
        if self._were_withdrawn and self._lineage(entry) in self._were_withdrawn:
            return True
        if known is None or known.size_bytes != entry.size:
            return True
        if entry.stamp and self._stamps.get(entry.path) == entry.stamp:
            return False
        if await OutputFile(self._sandbox, entry, None).hash_of_first(entry.size) != known.sha256:
            return True
        self._stamps[entry.path] = entry.stamp
        return False

    def _lineage(self, entry: ScanEntry) -> str:
        """The id that every published version of one file begins with."""
        generation = self._published.generations.get(entry.path, "")
        identity = f"{self._sandbox.spec.sandbox_id}{generation}{entry.path}".encode()
        return f"art_{hashlib.sha256(identity).hexdigest()[:32]}"

    async def _upload(self, entry: ScanEntry, suffix: str) -> None:
        file = OutputFile(self._sandbox, entry, self._published.artifacts.get(entry.path))
        artifact_id = self._lineage(entry) + suffix
        key = self._prefix + artifact_id
        try:
            if self._is_live:
                await file.begin_live(self._limits.max_artifact_object_bytes)
            await self._store.upload(key, file.size, file.read)
        except ExecServiceError as error:
            if self._is_live and isinstance(error, Changed | FileNotFound | InvalidRequest):
                return self._found.skip(entry.path, "changing")
            if isinstance(error, PermissionDenied | FileNotFound):
                return self._found.skip(entry.path, "unreadable")
            _UPLOADS.labels("error", self._resource_class).inc()
            raise
        _UPLOADS.labels("success", self._resource_class).inc()
        original, self._stamps[entry.path] = self._inputs.get(entry.path), entry.stamp
        self.uploaded[entry.path] = Artifact(
            artifact_id=artifact_id,
            object_key=key,
            sha256=file.digest.sha256,
            size_bytes=file.size,
            logical_path=entry.path,
            file_id=original.file_id if original else None,
        )
        return None


class Sync(Collection):
    """While user code runs. Each version of a file gets a key of its own."""

    _is_live = True

    def __init__(
        self,
        sandbox: Sandbox,
        store: ObjectStore,
        limits: ObjectStorageSettings,
        launch: Launch,
        row: EnvironmentRow,
        stamps: dict[str, str],
        next_revision: Callable[[list[str]], Awaitable[str]],
    ) -> None:
        """`stamps` is kept up to date, for the next sync."""
        super().__init__(sandbox, store, limits, launch, row)
        self._stamps = stamps
        self._next_revision = next_revision

    async def run(self, output_paths: list[str]) -> None:
        """What is past a limit, or is being rewritten, is left for a later time."""
        roots = survey.outermost(output_paths or self._default_paths)
        await self._collect(roots, allow_partial=True)

    async def _suffix_for(self, files: list[ScanEntry]) -> str:
        keys = [self._prefix + self._lineage(entry) for entry in files]
        return await self._next_revision(keys) if keys else ""


class LastCollection(Collection):
    """Once user code has been stopped. It decides whether the workspace may be deleted."""

    _is_live = False
    files_are_gone = False

    async def run(self, order: StopOrder) -> str | None:
        """Return if the workspace may now be deleted, saying why if results are lost by that."""
        options, self._is_narrowed = order.options, order.is_narrowed
        if not options.persist_outputs:
            return None
        roots = survey.outermost(options.output_paths or self._default_paths)
        allow_partial = options.allow_partial or options.force_destroy
        self._sandbox.allow_reconnects()
        try:
            try:
                await self._collect(roots, allow_partial)
            except SandboxRestarted:
                await self._collect(roots, allow_partial)
        except ExecServiceError as error:
            self.files_are_gone = isinstance(error, FilesLost)
            if options.force_destroy or self.files_are_gone:
                return error.message
            raise
        if self._found.losses and not options.allow_partial:
            return "force_destroy gave up the results that were past a limit or unreadable"
        return None

    async def _suffix_for(self, files: list[ScanEntry]) -> str:
        """The last version of a file always gets one key, so a further attempt leaves no copy."""
        return ""
