"""The local backend: a folder for each sandbox, and a Unix socket that only its agent may use."""

import contextlib
import errno
import math
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import structlog
import trio

from gateway_client.contract.errors import (
    BackendUnavailable,
    CapacityExhausted,
    ImageUnusable,
    InvalidPath,
)
from runtime.agent import places, proxy_relay
from runtime.backends import base, layout
from runtime.backends.base import Content, ReadOnlyWriter, SandboxGone, SandboxSpec, WorkspaceLost
from runtime.backends.bundle import agent_version
from runtime.backends.faults import FaultLog, counting_faults
from runtime.backends.local import agent_socket, disk_watch, init, oci_runtimes, root_layer
from runtime.backends.local.disk_shares import DiskShares
from runtime.backends.local.engine import Engine, Image
from runtime.backends.local.folder import SandboxFolder
from runtime.backends.local.settings import LocalSettings
from runtime.backends.local.trees import delete_tree
from runtime.backends.local.volume_service import VolumeClient
from runtime.backends.local.volumes import LoopVolumes, Volume, Volumes
from runtime.concurrency.nurseries import cancel_when, fail_fast_nursery
from runtime.egress.policy import Egress
from runtime.egress.proxy import Proxy

# With fewer, a sandbox could start but then create almost no files.
_LEAST_FREE_INODES = 100
# A sandbox's own files take about this much, whatever local.min_free_bytes says.
_LEAST_FREE_BYTES = 2 * 2**20

_Queue = tuple[trio.MemorySendChannel[socket.socket], trio.MemoryReceiveChannel[socket.socket]]

log = structlog.get_logger()


class LocalBackend:
    backend_type = "local"
    backend_id = "local"
    is_remote = False

    def __init__(self, settings: LocalSettings, instance_id: str, engine: Engine) -> None:
        self._settings = settings
        self._root = settings.runtime_root / instance_id
        self._engine = engine
        self.python = engine.python
        # By sandbox id: a queue that takes each socket from `attach` to the sandbox's proxy.
        self._proxy_listeners: dict[str, _Queue] = defaultdict(
            lambda: trio.open_memory_channel(math.inf)
        )
        self.faults = FaultLog(self.backend_type)
        self.has_process_cgroup = settings.runtime == "podman" and os.geteuid() == 0
        service = settings.volume_socket_or_default
        self._volumes: Volumes = (
            VolumeClient(service, instance_id) if service else LoopVolumes(self._root)
        )
        # The volume service's folder, once it has made a volume. It may be on a disk of its own.
        self._volumes_root: Path | None = None
        self._has_mounted_volumes = False
        self._shares = DiskShares()
        self._probes: set[str] = set()
        # More starts at once end no sooner, and take the CPU from running sandboxes.
        self._starting = trio.CapacityLimiter(len(os.sched_getaffinity(0)) + 1)
        self.volume_fault: str | None = None
        """Why sandboxes get plain folders."""

    @property
    def floor_bytes(self) -> int:
        return self._settings.min_free_bytes

    @counting_faults
    async def check(self) -> dict[str, str | int]:
        if not self._has_mounted_volumes:
            # After a reboot, even a sandbox that nothing reopens has its files in their place.
            for path in self._root.glob("*"):
                with contextlib.suppress(BackendUnavailable):
                    await self._mount(self._folder(path.name))
            self._has_mounted_volumes = True
        await self._engine.check()
        return {"runtime": self._settings.runtime, "free_bytes": self._usable_bytes()}

    async def prepare_images(self, images: Sequence[str]) -> None:
        """Do what each image's first start would do, however long that takes."""
        await self._engine.prepare_images(images)

    def require_room(self) -> None:
        self._usable_bytes()

    @counting_faults
    async def fingerprint(self, image: str) -> str:
        image_id = await self._engine.image_id(image)
        users = f"{self._settings.first_sandbox_uid} {self._settings.allow_user_namespaces}"
        return f"{image_id} {agent_version()} {users}"

    @counting_faults
    async def start(self, spec: SandboxSpec) -> str:
        self.require_room()
        if spec.resource_class is None:
            self._probes.add(spec.sandbox_id)

        async def create() -> None:
            # Copying a base can take long, and must not hold up other starts.
            limiter = None if spec.base_id else self._starting
            with _as_backend_fault("make the sandbox's folder under local.runtime_root"):
                await trio.to_thread.run_sync(self._create, spec, limiter=limiter)

        async with fail_fast_nursery() as nursery:
            nursery.start_soon(create)
            image = await self._engine.find_image(spec.image)
        if image:
            # Nor must a large image's first start. An export leaves a container if it is cancelled.
            with trio.CancelScope(shield=True), _as_backend_fault("start the sandbox"):
                await self._engine.prepare(image.id, spec.is_root)
        async with self._starting:
            return await self._launch(spec, self._folder_for(spec), image, is_new=True)

    @counting_faults
    async def reopen(self, spec: SandboxSpec, to_collect: bool = False) -> str:
        # The spec of a sandbox that was set aside is a guess.
        spec = replace(spec, is_root=self._folder(spec.sandbox_id).has_layer, base_id=None)
        folder = self._folder_for(spec)
        await self.kill(spec.sandbox_id)
        await self._mount(folder)
        if not folder.has_workspace:
            raise WorkspaceLost("its folder was deleted")
        await self._engine.discard(spec.sandbox_id)
        # The sandbox may be from before an upgrade. If the disk is full, it keeps its old agent.
        with contextlib.suppress(OSError):
            await trio.to_thread.run_sync(folder.install_agent)
        try:
            image = await self._engine.find_image(spec.image)
            return await self._launch(spec, folder, image, is_new=False, to_collect=to_collect)
        except ImageUnusable as error:
            # The files wait for the operator to bring the image or its runtime back.
            raise BackendUnavailable(error.message) from None

    @counting_faults
    async def attach(self, sandbox_id: str) -> trio.abc.Stream:
        folder = self._folder(sandbox_id)
        agent = proxy_listener = None
        with (
            _as_backend_fault("listen for the agent"),
            init.opened(folder.init_record) as (pid, pidfd),
            agent_socket.listening(folder.host_path(places.SOCKET)) as listener,
        ):
            async with cancel_when(partial(trio.lowlevel.wait_readable, pidfd)):
                if folder.secret_record.exists():
                    agent = await agent_socket.accept_by_secret(listener, folder.secret_record)
                    proxy_listener = agent_socket.listen(folder.host_path(proxy_relay.SOCKET))
                else:
                    agent, proxy_listener = await agent_socket.accept_only(listener, pid)
        if agent is None:
            raise SandboxGone(f"the agent has ended. {folder.log_tail()}".strip())
        if proxy_listener:
            self._proxy_listeners[sandbox_id][0].send_nowait(proxy_listener)
        return agent

    async def until_evicted(self, sandbox_id: str) -> str:
        await trio.sleep_forever()

    async def watch_disk(
        self, spec: SandboxSpec, owner: Callable[[], str | None], stop: base.StopSandbox
    ) -> None:
        folder, floor = self._folder_for(spec), self.floor_bytes

        async def log_and_stop(cause: str) -> None:
            log.warning(cause, operation="watch_disk", environment_id=spec.sandbox_id)
            await stop(cause)

        def allowance(used: int, room: int) -> int:
            return self._shares.allowance(spec.sandbox_id, owner() or spec.sandbox_id, used, room)

        def watch_plain(name: str, folders: list[Path], quota: int, used: int) -> None:
            runs_code = partial(init.runs_user_code, folder.init_record)
            watches.start_soon(disk_watch.watch_quota, name, folders, quota, used, log_and_stop)
            watches.start_soon(disk_watch.watch_floor, folders[0], floor, runs_code, log_and_stop)

        while not os.path.exists(folder.init_record):  # noqa: ASYNC110, ASYNC240
            await trio.sleep(0.05)
        async with trio.open_nursery() as watches:
            if volume := folder.volume:
                # The base may be from before a restart, and so not counted yet.
                with contextlib.suppress(OSError):
                    if (shared := volume.base) and (base_id := folder.base_id):
                        used = shared.image.stat().st_blocks * 512
                        self._shares.allowance(base_id, owner() or base_id, used, 0)
                watches.start_soon(disk_watch.watch_volume, volume, floor, allowance, log_and_stop)
            else:
                own = [folder.path / name for name in folder.writable.values()]
                watch_plain("the environment", own, spec.resources.disk_bytes, 0)
            if workdir := spec.workdir:
                used = workdir.used_bytes or 0
                watch_plain("the workdir", [workdir.folder], workdir.quota_bytes, used)

    async def serve_egress(
        self, sandbox_id: str, egress: Callable[[], Egress], on_refusal: Callable[[str], None]
    ) -> None:
        await Proxy(self._settings, egress, on_refusal).serve(self._proxy_listeners[sandbox_id][1])

    @contextlib.asynccontextmanager
    async def writing_read_only(self, sandbox_id: str) -> AsyncIterator[ReadOnlyWriter]:
        folder, in_thread = self._folder(sandbox_id), self._in_read_only_mount

        async def write(path: str, content: Content, mode: int) -> None:
            with contextlib.closing(await in_thread(folder.temporary_file, path)) as file:
                await content(partial(in_thread, file.write))
                await in_thread(file.commit, folder.real_path(path), mode)

        yield ReadOnlyWriter(write, partial(_place_read_only, folder.move_read_only))

    @counting_faults
    async def _in_read_only_mount(self, work: Callable[..., Any], *arguments: object) -> Any:
        self.require_room()
        return await _place_read_only(work, *arguments)

    @counting_faults
    async def kill(self, sandbox_id: str) -> None:
        with _as_backend_fault("kill the sandbox"):
            await init.kill(self._folder(sandbox_id).init_record)

    def can_freeze(self, sandbox_id: str) -> bool:
        return init.freezer_of(self._folder(sandbox_id).init_record) is not None

    @counting_faults
    async def freeze(self, sandbox_id: str) -> None:
        folder = self._folder(sandbox_id)
        with _as_backend_fault("freeze the sandbox"):
            if not (freezer := init.freezer_of(folder.init_record)):
                raise OSError("its agent has ended")
            folder.freeze_record.touch()
            await freezer.freeze()

    def thaw(self, sandbox_id: str) -> None:
        with _as_backend_fault("thaw the sandbox"):
            if freezer := init.freezer_of(self._folder(sandbox_id).init_record):
                freezer.thaw()

    def frozen_since(self, sandbox_id: str) -> datetime | None:
        folder = self._folder(sandbox_id)
        with contextlib.suppress(OSError):
            moment = datetime.fromtimestamp(folder.freeze_record.stat().st_mtime, UTC)
            freezer = init.freezer_of(folder.init_record)
            return moment if freezer and freezer.is_engaged else None
        return None

    @property
    def can_share_files(self) -> bool:
        # Under a root daemon they would share a uid, and without a cgroup its limit on processes.
        return self._volumes_root is not None and (self.has_process_cgroup or os.geteuid() != 0)

    @counting_faults
    async def seal_base(self, base_id: str) -> None:
        await self.kill(base_id)
        self._proxy_listeners.pop(base_id, None)
        volume = self._folder(base_id).volume
        assert volume
        async with fail_fast_nursery() as nursery:
            nursery.start_soon(self._engine.discard, base_id)
            with _as_backend_fault("write the snapshot's files to disk"):
                await disk_watch.settle(volume)

    async def remove_bases(self, is_wanted: Callable[[str], bool]) -> None:
        # A base is wanted until its sandbox has started, so the two checks leave no gap.
        found = [each.name for each in self._root.glob(f"{base.BASE_PREFIX}*")]
        if unwanted := {each for each in found if not is_wanted(each)}:
            shared = {self._folder(each.name).base_id for each in self._root.glob("*")}
            for base_id in unwanted - shared:
                await self.remove(base_id)

    @counting_faults
    async def was_used(self, sandbox_id: str) -> bool:
        await self._mount(self._folder(sandbox_id))
        with _as_backend_fault("look into the sandbox's folder"):
            return self._folder(sandbox_id).was_used

    @counting_faults
    async def remove(self, sandbox_id: str) -> None:
        self._proxy_listeners.pop(sandbox_id, None)
        self._shares.forget(sandbox_id)
        self._probes.discard(sandbox_id)
        await self.kill(sandbox_id)
        await self._engine.discard(sandbox_id)
        folder = self._folder(sandbox_id)
        with _as_backend_fault("delete the sandbox's folder"):
            if (volume := folder.volume) and not volume.base:
                # Unmounting would first write out whatever is still in memory.
                with contextlib.suppress(OSError):
                    await delete_tree(*filter(Path.is_dir, volume.files.iterdir()))
            if volume or self._can_reach_volumes:
                await trio.to_thread.run_sync(self._delete_volume, folder)
            await self._engine.delete_folder(folder.path)

    @counting_faults
    async def list_sandboxes(self) -> set[str]:
        folders = {path.name for path in self._root.glob("*")}
        if self._can_reach_volumes:
            with _as_backend_fault("list the sandboxes' volumes"):
                folders.update(await trio.to_thread.run_sync(self._volumes.names))
        # A probe sandbox has no row, and would be taken for an orphan.
        found = (folders | await self._engine.list_sandboxes()) - self._probes
        bases = {each for each in found if each.startswith(base.BASE_PREFIX)}
        # What is left of a base whose folder is gone is an orphan like any other.
        return found - {each for each in bases if (self._root / each).exists()}

    @property
    def _can_reach_volumes(self) -> bool:
        service = self._settings.volume_socket_or_default
        return service is None or os.access(service, os.W_OK)

    def _create(self, spec: SandboxSpec) -> None:
        """Plain folders will do only while no volume could be made. The probe reports that."""
        folder = self._folder_for(spec)
        quota_bytes = max(spec.resources.disk_bytes, spec.room_bytes)
        folder.create()
        if spec.base_id:
            folder.share_read_only(self._folder(spec.base_id))
        if spec.is_root and os.geteuid() == 0:
            if shared_ids := spec.base_id and root_layer.ids_of(self._root / spec.base_id):
                root_layer.record_ids(folder.path, shared_ids)
            else:
                root_layer.take_ids(folder.path, self._settings.first_root_uid)
            folder = self._folder_for(spec)
        files = None
        try:
            if not self._settings.volumes:
                raise OSError("local.volumes is off")
            files = self._volumes.create(folder.path.name, quota_bytes, spec.base_id)
            self._volumes_root, self.volume_fault = Volume.holding(files).folder.parent, None
        except OSError as error:
            if self._volumes_root:
                raise
            self.volume_fault = str(error)
        folder.create_writable(files)

    async def _mount(self, folder: SandboxFolder) -> None:
        with _as_backend_fault("mount the sandbox's volume"):
            if folder.is_unmounted:
                await trio.to_thread.run_sync(self._volumes.mount, folder.path.name)
            if folder.is_unmounted:
                raise OSError("the daemon does not see the mount")

    def _delete_volume(self, folder: SandboxFolder) -> None:
        if not self._can_reach_volumes:
            raise OSError("the volume service is out of reach")
        # A link that outlived its volume would look like files that cannot be mounted.
        folder.volume_link.unlink(missing_ok=True)
        self._volumes.delete(folder.path.name)

    async def _launch(
        self,
        spec: SandboxSpec,
        folder: SandboxFolder,
        image: Image | None,
        is_new: bool,
        to_collect: bool = False,
    ) -> str:
        # A sandbox that was started must also be recorded.
        with trio.CancelScope(shield=True), _as_backend_fault("start the sandbox"):
            resource_ref, pid = await self._engine.launch(spec, folder, image, to_collect)
            init.record(folder.init_record, pid)
            folder.secret_record.unlink(missing_ok=True)
            if oci_runtimes.is_gvisor(pid):
                folder.secret_record.touch()
            if spec.oci_runtime and is_new:
                oci_runtimes.require_set_up(spec, pid, self._settings.accept_unenforced_limits)
        return resource_ref

    def _folder(self, sandbox_id: str) -> SandboxFolder:
        """For whatever does not depend on the sandbox's user or its mounts."""
        return SandboxFolder(self._root / sandbox_id, None)

    def _folder_for(self, spec: SandboxSpec) -> SandboxFolder:
        path, workdir = self._root / spec.sandbox_id, spec.workdir
        if spec.is_root:
            return SandboxFolder(path, root_layer.ids_of(path), is_root=True)
        # For a sandbox that is reopened, only its folder is sure to know its base.
        owner = spec.base_id or self._folder(spec.sandbox_id).base_id or spec.sandbox_id
        own_uid = layout.uid_of(owner, self._settings.first_sandbox_uid)
        uid = (workdir.uid if workdir else own_uid) if os.geteuid() == 0 else None
        return SandboxFolder(path, uid, workdir.folder if workdir else None)

    def _usable_bytes(self) -> int:
        with _as_backend_fault("use local.runtime_root"):
            self._settings.runtime_root.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk = os.statvfs(self._settings.runtime_root)
            of_volumes = os.statvfs(self._volumes_root) if self._volumes_root else disk
        free = disk.f_bavail * disk.f_frsize
        # A file system that has no fixed number of inodes reports none at all.
        if free < _LEAST_FREE_BYTES or (disk.f_files and disk.f_favail < _LEAST_FREE_INODES):
            raise CapacityExhausted("the disk of local.runtime_root is full")
        if free < self.floor_bytes:
            raise CapacityExhausted("the disk of local.runtime_root is below local.min_free_bytes")
        free = min(free, of_volumes.f_bavail * of_volumes.f_frsize)
        if free < max(self.floor_bytes, _LEAST_FREE_BYTES):
            raise CapacityExhausted("the disk of the volume service is below local.min_free_bytes")
        return free


@contextlib.contextmanager
def _as_backend_fault(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendUnavailable(f"could not {action}: {error.strerror or error}") from error


async def _place_read_only(work: Callable[..., Any], *arguments: object) -> Any:
    with _as_backend_fault("write a read-only input"):
        try:
            return await trio.to_thread.run_sync(work, *arguments)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise InvalidPath("mount_path: too long for a read-only input") from None
            raise
