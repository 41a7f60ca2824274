"""The local backend: a folder for each sandbox, and a Unix socket that only its agent may use."""

import contextlib
import errno
import hashlib
import os
import shutil
import socket
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

from gateway_client.contract.errors import BackendUnavailable, CapacityExhausted, InvalidPath
from runtime import layout
from runtime.agent import places
from runtime.backend import SandboxGone, SandboxSpec, WorkspaceLost, WritePart
from runtime.bundle import agent_bundle
from runtime.faults import FaultLog, counting_faults
from runtime.local import init
from runtime.local.engine import Engine
from runtime.local.folder import SandboxFolder
from runtime.local.settings import LocalSettings

_CREDENTIALS = struct.Struct("iII")


class LocalBackend:
    backend_type = "local"
    backend_id = "local"
    is_remote = False

    def __init__(self, settings: LocalSettings, instance_id: str, engine: Engine) -> None:
        self._settings = settings
        self._root = settings.runtime_root / instance_id
        self._engine = engine
        self.faults = FaultLog(self.backend_type)

    @property
    def floor_bytes(self) -> int:
        return self._settings.min_free_bytes

    @counting_faults
    async def check(self) -> dict[str, str | int]:
        await self._engine.check()
        return {"runtime": self._settings.runtime, "free_bytes": self._require_room()}

    @counting_faults
    async def fingerprint(self, image: str) -> str:
        agent = hashlib.sha256(agent_bundle()).hexdigest()
        return f"{await self._engine.image_id(image)} {agent} {self._settings.first_sandbox_uid}"

    @counting_faults
    async def start(self, spec: SandboxSpec) -> str:
        self._require_room()
        folder = self._folder(spec.sandbox_id)
        with _as_backend_fault("make the sandbox's folder under local.runtime_root"):
            await trio.to_thread.run_sync(folder.create)
        return await self._launch(spec, folder)

    @counting_faults
    async def reopen(self, spec: SandboxSpec) -> str:
        folder = self._folder(spec.sandbox_id)
        await self.kill(spec.sandbox_id)
        if not folder.has_workspace:
            raise WorkspaceLost("its folder was deleted")
        await self._engine.discard(spec.sandbox_id)
        return await self._launch(spec, folder)

    @counting_faults
    async def attach(self, sandbox_id: str) -> trio.abc.Stream:
        folder = self._folder(sandbox_id)
        agent = None
        with (
            _as_backend_fault("listen for the agent"),
            init.opened(folder.init_record) as (pid, pidfd),
            _listening(folder.host_path(places.SOCKET)) as listener,
        ):
            async with trio.open_nursery() as nursery:

                async def stop_when_dead() -> None:
                    await trio.lowlevel.wait_readable(pidfd)
                    nursery.cancel_scope.cancel()

                nursery.start_soon(stop_when_dead)
                agent = await _accept_only(listener, pid)
                nursery.cancel_scope.cancel()
        if agent is None:
            raise SandboxGone(f"the agent has ended. {folder.last_words()}".strip())
        return agent

    def writing_read_only(
        self, sandbox_id: str
    ) -> contextlib.AbstractAsyncContextManager[WritePart]:
        return contextlib.nullcontext(partial(self.write_read_only, sandbox_id))

    @counting_faults
    async def write_read_only(
        self, sandbox_id: str, path: str, offset: int, chunk: bytes, executable: bool
    ) -> None:
        self._require_room()
        write = self._folder(sandbox_id).write_read_only
        with _as_backend_fault("write a read-only input"):
            try:
                await trio.to_thread.run_sync(write, path, offset, chunk, executable)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise InvalidPath("mount_path: too long for a read-only input") from None
                raise

    @counting_faults
    async def kill(self, sandbox_id: str) -> None:
        with _as_backend_fault("kill the sandbox"):
            await init.kill(self._folder(sandbox_id).init_record)

    @counting_faults
    async def remove(self, sandbox_id: str) -> None:
        await self.kill(sandbox_id)
        await self._engine.discard(sandbox_id)
        with _as_backend_fault("delete the sandbox's folder"):
            await _delete_tree(self._folder(sandbox_id).path)

    @counting_faults
    async def list_sandboxes(self) -> set[str]:
        folders = {path.name for path in self._root.glob("*")}
        return folders | await self._engine.list_sandboxes()

    async def _launch(self, spec: SandboxSpec, folder: SandboxFolder) -> str:
        # A sandbox that was started must also be recorded.
        with trio.CancelScope(shield=True), _as_backend_fault("start the sandbox"):
            launched = await self._engine.launch(spec, folder)
            init.record(folder.init_record, launched.init_pid)
        return launched.resource_ref

    def _folder(self, sandbox_id: str) -> SandboxFolder:
        uid = layout.uid_of(sandbox_id, self._settings.first_sandbox_uid)
        return SandboxFolder(self._root / sandbox_id, uid if os.geteuid() == 0 else None)

    def _require_room(self) -> int:
        with _as_backend_fault("use local.runtime_root"):
            self._settings.runtime_root.mkdir(mode=0o700, parents=True, exist_ok=True)
            free = shutil.disk_usage(self._settings.runtime_root).free
        if free < self.floor_bytes:
            raise CapacityExhausted("the disk of local.runtime_root is below local.min_free_bytes")
        return free


@contextlib.contextmanager
def _as_backend_fault(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendUnavailable(f"could not {action}: {error.strerror or error}") from error


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[trio.SocketListener]:
    """The socket listens only while the agent is awaited, so user code has nothing to call."""
    try:
        folder = os.open(path.parent, os.O_PATH)
    except FileNotFoundError:
        raise SandboxGone("the sandbox's folder is gone") from None
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder)
        plain = stack.enter_context(socket.socket(socket.AF_UNIX))
        path.unlink(missing_ok=True)
        # A socket's address ends at 107 bytes, and the folder's own path may be longer.
        plain.bind(f"/proc/self/fd/{folder}/{path.name}")
        path.chmod(0o666)
        plain.listen()
        yield trio.SocketListener(stack.enter_context(trio.socket.from_stdlib_socket(plain)))


async def _accept_only(listener: trio.SocketListener, pid: int) -> trio.SocketStream:
    while True:
        with contextlib.suppress(OSError):
            stream = await listener.accept()
            peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[0] == pid:
                return stream
            stream.socket.close()
        await trio.sleep(0.002)


async def _delete_tree(path: Path) -> None:
    """shutil.rmtree fails on very deep trees, and on folders whose mode shuts out their owner."""
    remove = ["rm", "-rf", "--one-file-system", "--", str(path)]
    for command in (remove, ["chmod", "-R", "u+rwX", "--", str(path)], remove):
        ended = await trio.run_process(command, check=False, capture_stderr=True)
        if not os.path.lexists(path):  # noqa: ASYNC240
            return
    raise OSError(ended.stderr.decode(errors="replace")[:200])
