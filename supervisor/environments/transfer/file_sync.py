"""Moves files between the object store and an environment that has started, one job at a time."""

import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import structlog
import trio
from prometheus_client import Counter

from gateway_client.contract import environments as contract
from gateway_client.contract import errors, tools
from gateway_client.contract.environments import InputObject
from gateway_client.contract.errors import ExecServiceError
from runtime.agent.records import KEY_LENGTH
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import for_each
from supervisor.environments.services import Services
from supervisor.environments.sizes import require_inputs_fit
from supervisor.environments.transfer import inputs
from supervisor.environments.transfer.baseline import Baseline
from supervisor.environments.transfer.collection import LastCollection, Sync
from supervisor.environments.transfer.sync_list import SyncList
from supervisor.model.calls import Call, Handlers
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions
from supervisor.objects.store import TRANSFERS_AT_ONCE
from supervisor.store import launches

_DELETE_SECONDS = 10
_SYNCS = Counter(
    "exec_service_syncs", "Rounds of syncing: success, or the error's code.", ["status"]
)

log = structlog.get_logger()


@dataclass(eq=False)
class FileSync:
    """Nothing else changes the Launch of an environment that has started."""

    handlers = Handlers["FileSync"]()

    services: Services
    sandbox: Sandbox
    row: EnvironmentRow
    launch: Launch
    baseline_at_start: Baseline | None
    """None if the environment was started by an earlier task."""

    def __post_init__(self) -> None:
        self._lock = trio.StrictFIFOLock()
        self._automatic = trio.CancelScope()
        self._baseline = self.baseline_at_start or Baseline()
        self._list = SyncList(self.services.objects, self.row)
        self._is_saved = self._is_listed = True
        self._is_row_current = self.baseline_at_start is not None

    @handlers.add(tools.SYNC_OUTPUTS)
    async def _sync_outputs(
        self, _: Call, request: contract.SyncOutputsRequest
    ) -> contract.SyncOutputsResponse:
        if self.launch.workdir:
            raise errors.WrongFileMode("nothing is published from a workdir; its files are live")
        async with self._lock:
            collection = await self._sync(request.output_paths, is_requested=True)
            manifest = collection.manifest(with_deletions=request.report_deletions)
            return contract.SyncOutputsResponse(
                changed_paths=sorted(collection.uploaded), **dict(manifest)
            )

    @handlers.add(tools.ADD_INPUTS)
    async def _add_inputs(
        self, call: Call, request: contract.AddInputsRequest
    ) -> contract.AddInputsResponse:
        if self.launch.workdir:
            raise errors.WrongFileMode("nothing is copied into a workdir; use upload_workdir_file")
        async with self._lock:
            await self._change_inputs(request, call.key_and_fingerprint)
        return contract.AddInputsResponse(added_paths=[i.mount_path for i in request.input_objects])

    async def supply(self, wanted: list[InputObject]) -> None:
        """Add those of `wanted` that the environment was never given."""
        if not wanted:
            return
        async with self._lock:
            given = {*map(_version, self.launch.inputs), *self.launch.former_inputs}
            missing = [each for each in wanted if _version(each) not in given]
            name = self.row.environment_id
            request = contract.AddInputsRequest(environment_id=name, input_objects=missing)
            await self._change_inputs(request, lambda _: [secrets.token_hex(KEY_LENGTH // 2), ""])

    @property
    def keep_when_idle(self) -> bool:
        """Whether the idle timeout leaves the environment running."""
        return self.launch.keep_when_idle

    async def set_keep_when_idle(self, keep: bool) -> None:
        """Change and store `keep_when_idle`."""
        if keep != self.launch.keep_when_idle or not self._is_saved:
            async with self._lock:
                self.launch.keep_when_idle, self._is_saved = keep, False
                await self._save()

    async def sync_at_intervals(self) -> None:
        """Run automatic syncs until cancelled. A failed one is logged."""
        seconds = self.launch.sync_interval_seconds or self.services.storage.sync_interval_seconds
        while not self.launch.workdir:
            await trio.sleep(seconds)
            try:
                async with self._lock:
                    with trio.CancelScope() as self._automatic:
                        await self._sync([], is_requested=False)
            except ExecServiceError as error:
                log.warning("outputs were not synced", operation="sync", error=error.message)

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """Run the block between two jobs. An automatic sync gives way, and goes on next time."""
        self._automatic.cancel()
        async with self._lock:
            yield

    async def last_collection(self, row: EnvironmentRow, stop: StopOptions) -> LastCollection:
        """Prepare the last collection. `row` has the time and the reason of the stop."""
        try:
            await self._check_row()
        except ExecServiceError:
            # A row that has published nothing cannot be out of date, and force goes on regardless.
            if self.launch.published.revision and not stop.options.force_destroy:
                raise
        return LastCollection(self.services, self.sandbox, self.launch, row, self._baseline)

    async def conclude(self, collection: LastCollection) -> None:
        """After the last collection: delete the synced versions that it has replaced."""
        published = self.launch.published
        if published.revision and self._is_row_current:
            published.absorb(collection.uploaded, collection.withdrawn, collection.archives)
            if collection.files_are_gone and not published.serial:
                # The row may be a backup from within the first sync, whose objects are in use.
                published.keep_all()
            self._is_saved = False
            await self._save()
            # The list is deleted first, because a restore trusts that the objects it names exist.
            remaining = [self._list.key]
            await self._delete(remaining)
            if not remaining:
                await self._delete(published.needless)

    async def _check_row(self) -> None:
        """The row may come from a backup, and so name objects that were replaced or handed out."""
        if not self._is_row_current and not self.launch.workdir:
            await self._list.correct(self.launch.published)
            self._is_row_current, self._is_saved = True, False
            self._is_listed = not self.launch.published.revision

    async def _change_inputs(
        self, request: contract.AddInputsRequest, once: Callable[[str], list[str]]
    ) -> None:
        await self._check_row()
        sandbox, published, removed = self.sandbox, self.launch.published, {*request.removed_paths}
        known = {item.mount_path: item for item in self.launch.inputs}
        staying = {path: item for path, item in known.items() if path not in removed}
        disk_bytes = self.launch.resources.disk_bytes
        require_inputs_fit(staying, request.input_objects, disk_bytes, self.services.storage)
        stored = {path: [item.sha256] for path, item in known.items()}
        for path, artifact in published.reported().items():
            stored.setdefault(path, []).append(artifact.sha256)

        changed: set[str] = set()
        withdrawn = set(published.withdrawn)

        def forget(path: str) -> None:
            if old := known.pop(path, None):
                self.launch.former_inputs.append(_version(old))
            published.disown(path, published.lineage(sandbox.spec.sandbox_id, path) in withdrawn)
            changed.add(path)
            self._baseline.forget(path)
            self._is_saved = False

        def record(item: InputObject) -> None:
            forget(item.mount_path)
            known[item.mount_path] = item

        try:
            await inputs.remove_inputs(sandbox, removed & stored.keys(), known, stored, forget)
            await inputs.add_inputs(sandbox, self.services.objects, request, once, stored, record)
        finally:
            self.launch.inputs = list(known.values())
            del self.launch.former_inputs[: -contract.MAX_INPUT_OBJECTS]
            published.deleted = [path for path in published.deleted if path not in changed]
            await self._save()

    async def _sync(self, paths: list[str], is_requested: bool) -> Sync:
        published = self.launch.published
        try:
            await self._check_row()
            collection = Sync(self.services, self.sandbox, self.launch, self.row, self._baseline)
            try:
                await collection.run(paths, is_requested, self._next_revision)
            finally:
                self._absorb(collection)
            if is_requested and published.told_revision != published.revision:
                published.told_revision, self._is_listed = published.revision, False
            # An object is deleted only once neither the row nor the list in the store names it.
            if not self._is_listed:
                published.serial, self._is_saved = published.serial + 1, False
            await self._save()
            if not self._is_listed:
                await self._list.write(collection.manifest(with_deletions=False), published)
                self._is_listed = True
            await self._delete(published.needless)
        except ExecServiceError as error:
            _SYNCS.labels(error.code).inc()
            raise
        _SYNCS.labels("success").inc()
        return collection

    def _absorb(self, collection: Sync) -> None:
        published = self.launch.published
        if collection.uploaded or collection.withdrawn or collection.archives:
            published.absorb(collection.uploaded, collection.withdrawn, collection.archives)
            self._is_saved = self._is_listed = False
        if (deleted := collection.safe_deletions()) != published.deleted:
            published.deleted, self._is_saved = deleted, False

    async def _next_revision(self, keys: list[str]) -> str:
        """Return the suffix for these keys. It is stored before the upload, so no object leaks."""
        suffix = self.launch.published.plan(keys, self.services.clock())
        self._is_saved = False
        await self._save()
        return suffix

    async def _save(self) -> None:
        if not self._is_saved:
            await self.services.database.write(
                launches.update, self.row.environment_id, self.launch.model_dump_json()
            )
            self._is_saved = True

    async def _delete(self, keys: list[str]) -> None:
        """Delete objects, and remove them from `keys`. After a failure, the rest stay for later."""
        deleted = set()

        async def delete(key: str) -> None:
            await self.services.objects.delete(key)
            deleted.add(key)

        with trio.move_on_after(_DELETE_SECONDS), contextlib.suppress(errors.ComputeUnavailable):
            await for_each(keys, delete, TRANSFERS_AT_ONCE)
        keys[:] = [key for key in keys if key not in deleted]


def _version(item: InputObject) -> str:
    return hashlib.sha256(f"{item.sha256}{item.mount_path}".encode()).hexdigest()[:16]
