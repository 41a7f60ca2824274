"""Files too large for one frame, and inputs. Each grows in a draft, which replaces its target."""

from __future__ import annotations

import contextlib
import os
import stat

from gateway_client.contract.errors import ChecksumMismatch, ExecServiceError, FileExists
from runtime.agent import places
from runtime.agent.disk import Disk
from runtime.agent.files import confine
from runtime.agent.files.outputs import sha256_of
from runtime.agent.files.tools import draft_beside_root, mode_to_keep, size_within
from runtime.agent.loop import Loop
from runtime.agent.records import Reply

# Longer than the daemon waits for the next bytes, so only a dead daemon's draft is dropped.
_ABANDONED_SECONDS = 180


class Streams:
    def __init__(self, loop: Loop, disk: Disk) -> None:
        self._loop = loop
        self._disk = disk
        self._drafts: dict[str, tuple[str, object]] = {}

    async def write_part(
        self, chunk: bytes, path: str, upload: str, offset: int, size: int
    ) -> Reply:
        with confine.explained(path):
            real = confine.resolve(path, to_write=True)
            if offset == 0:
                with contextlib.suppress(FileNotFoundError), confine.parent_of(real) as place:
                    mode_to_keep(*place)
            await self._disk.require(len(chunk) if offset else size, real, path)
            draft = draft_beside_root(real, upload)
            self._loop.cancel(self._drafts.get(upload, ("", None))[1])
            timer = self._loop.call_later(_ABANDONED_SECONDS, lambda: self._drop(upload))
            self._drafts[upload] = (draft, timer)
            flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if offset else os.O_CREAT)
            with open(os.open(draft, flags, 0o644), "wb") as file:
                file.seek(offset)
                file.write(chunk)
        return {}, b""

    async def finish_upload(self, _: bytes, path: str, upload: str, size: int) -> Reply:
        with confine.explained(path):
            real = confine.resolve(path, to_write=True)
            draft = draft_beside_root(real, upload)
            if os.lstat(draft).st_size != size:
                raise ChecksumMismatch(f"a command changed the upload to {path}")
            with confine.parent_of(real, create=True) as (directory, name):
                if (mode := mode_to_keep(directory, name)) is not None:
                    os.chmod(draft, mode)
                os.rename(draft, name, dst_dir_fd=directory)
        return {}, b""

    async def finish_input(
        self,
        _: bytes,
        path: str,
        upload: str,
        size: int,
        executable: bool,
        replaceable: list[str] | None,
    ) -> Reply:
        with confine.explained(path):
            real = confine.resolve(path, to_write=True)
            if os.path.islink(path):
                raise FileExists(f"{path} is a link; delete it first")
            await self._require_replaceable(real, replaceable)
            await self.finish_upload(b"", path, upload, size)
            if executable:
                os.chmod(real, 0o755)
        return {}, b""

    async def link_input(self, _: bytes, path: str, replaceable: list[str] | None) -> Reply:
        target = places.INPUTS + path
        with confine.explained(path), confine.parent_of(path, create=True) as (directory, name):
            with contextlib.suppress(FileNotFoundError):
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=directory).st_mode)
                if is_link and os.readlink(name, dir_fd=directory) == target:
                    return {}, b""
                await self._require_replaceable(path, replaceable)
                os.unlink(name, dir_fd=directory)
            os.symlink(target, name, dir_fd=directory)
        return {}, b""

    async def remove_input(self, _: bytes, path: str, replaceable: list[str]) -> Reply:
        """Whatever else is there by now stays."""
        with contextlib.suppress(OSError, ExecServiceError):
            real = confine.resolve_entry(path)
            if not (os.path.islink(real) and os.readlink(real) == places.INPUTS + path):
                await self._require_replaceable(real, replaceable)
            os.unlink(real)
        return {}, b""

    async def drop_upload(self, _: bytes, upload: str) -> Reply:
        self._drop(upload)
        return {}, b""

    async def describe(self, _: bytes, path: str, max_bytes: int) -> Reply:
        with confine.explained(path), open(confine.open_file(confine.resolve(path)), "rb") as file:
            size = size_within(file.fileno(), max_bytes, path)
            return {"size": size, "sha256": await sha256_of(self._loop, file.fileno(), size)}, b""

    async def read_part(self, _: bytes, path: str, offset: int, size: int) -> Reply:
        with confine.explained(path), open(confine.open_file(confine.resolve(path)), "rb") as file:
            return {}, os.pread(file.fileno(), size, offset)

    async def _require_replaceable(self, real: str, hashes: list[str] | None) -> None:
        """With `hashes`, a file that is there must have one of them."""
        if hashes is None:
            return
        with contextlib.suppress(FileNotFoundError), open(confine.open_file(real), "rb") as file:
            before = os.fstat(file.fileno())
            found = await sha256_of(self._loop, file.fileno(), before.st_size)
            if found not in hashes or os.lstat(real).st_ctime_ns != before.st_ctime_ns:
                raise FileExists(f"{real} was made or changed in the sandbox; pass overwrite")

    def _drop(self, upload: str) -> None:
        draft, timer = self._drafts.pop(upload, ("", None))
        self._loop.cancel(timer)
        with contextlib.suppress(OSError):
            os.unlink(draft)
