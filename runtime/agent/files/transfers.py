"""Files that arrive or leave on a stream: uploads, downloads, inputs and unpacked archives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from functools import partial

from gateway_client.contract import paths
from gateway_client.contract.errors import FileExists, InternalError
from runtime.agent import confine, places
from runtime.agent.disk import Disk
from runtime.agent.files.outputs import send_range, sha256_of
from runtime.agent.files.scan import is_open_for_writing, real_of, stamp_of
from runtime.agent.files.temporary import TemporaryFile, mode_for, temporary_path
from runtime.agent.files.tools import size_within
from runtime.agent.link import ConnectionLost
from runtime.agent.loop import Loop
from runtime.agent.records import Reply, RunOnce
from runtime.protocol import IS_BUNDLED, files
from runtime.protocol.flow import Stream
from runtime.protocol.messages import Done

if not IS_BUNDLED:
    from runtime.agent.files.unpacking import Unpacking

# Longer than the daemon tries to resume a transfer, so only a dead daemon's files are deleted.
_ABANDONED_SECONDS = 180
# A channel drop can lose a transfer's answer. The daemon then resumes, and must get that answer.
_REMEMBERED_ANSWERS = 256


class Transfers:
    def __init__(self, loop: Loop, disk: Disk, run_once: RunOnce) -> None:
        self._loop = loop
        self._disk = disk
        self._run_once = run_once
        self._arriving: dict[str, TemporaryFile] = {}
        self._finished: dict[str, files.Placed] = {}
        self._unpacking: dict[str, Unpacking] = {}

    async def describe(self, call: files.DescribeFile) -> files.FileHash:
        """Give the size and the hash that a download announces before its bytes."""
        with confine.opened(call.path) as fd:
            size = size_within(os.fstat(fd).st_size, call.max_bytes, call.path)
            return files.FileHash(size=size, sha256=await sha256_of(self._loop, fd, size))

    async def download(self, call: files.Download, stream: Stream) -> Done:
        """Send a range of a file."""
        with confine.opened(call.path) as fd:
            return await send_range(fd, call, stream)

    async def upload(self, call: files.Upload, stream: Stream) -> files.Placed:
        """Fill a temporary file and commit it. Only a lost connection leaves it, for a resume."""
        transfer_id = call.transfer_id
        if transfer_id in self._finished:
            return self._finished[transfer_id]
        is_kept = False
        try:
            with confine.explained(call.path):
                commit = partial(self._commit, call, await self._receive(call, stream))
            once = call.commit_once
            answer, _ = await (self._run_once(once[0], once[1], commit) if once else commit())
        except ConnectionLost:
            is_kept = True
            self._loop.start(self._discard_if_abandoned(transfer_id))
            raise
        finally:
            if not is_kept and transfer_id in self._arriving:
                self._arriving.pop(transfer_id).close()
        if len(self._finished) == _REMEMBERED_ANSWERS:
            del self._finished[next(iter(self._finished))]
        return self._finished.setdefault(transfer_id, files.Placed(stamp=str(answer["stamp"])))

    async def unpack_archive(self, call: files.UnpackArchive, stream: Stream) -> files.Unpacked:
        """Unpack the archive as it arrives. If that fails, the sandbox is never used."""
        from runtime.agent.files.unpacking import Unpacking  # It loads tarfile and OpenSSL.

        if call.path not in self._unpacking:
            self._unpacking[call.path] = Unpacking(call.path, call.room)
        unpacking = self._unpacking[call.path]
        async for block in _new_blocks(stream, call.offset, unpacking):
            unpacking.write(block)
        unpacked = unpacking.finish()
        await self._disk.refresh(unpacking.unpacker.written)
        return unpacked

    async def link_input(self, call: files.LinkInput) -> Done:
        """A link that is already right stays, so the call can be repeated."""
        path = call.path
        with confine.explained(path), confine.parent_of(path, create=True) as (directory, name):
            if not is_link_to_input(path, path):
                await self._require_replaceable(path, call.replaceable)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=directory)
                os.symlink(places.INPUTS + path, name, dir_fd=directory)
        return Done()

    async def _receive(self, call: files.Upload, stream: Stream) -> TemporaryFile:
        """A bad target or a lack of space is refused before any byte is taken."""
        real = _target_of(call)
        if call.transfer_id not in self._arriving:
            self._arriving[call.transfer_id] = TemporaryFile(temporary_path(real))
        file = self._arriving[call.transfer_id]
        await self._disk.require(call.size - file.size, real, call.path)
        async for block in _new_blocks(stream, call.offset, file):
            file.write(block)
            if file.size < call.size:
                # Commands and other uploads use up space in the meantime.
                await self._disk.require(0, real, call.path)
        if file.size != call.size:
            raise InternalError(f"{call.path}: {file.size} of {call.size} bytes arrived")
        return file

    async def _commit(self, call: files.Upload, file: TemporaryFile) -> Reply:
        with confine.explained(call.path):
            real = _target_of(call)
            found = await self._require_replaceable(real, call.replaceable)
            mode = mode_for(real) if call.mode is None else call.mode
            is_same = call.replaceable and found == call.replaceable[0]
            if is_same and _update_if_open(real, mode, call.modified_us):
                return {"stamp": ""}, b""
            return {"stamp": stamp_of(file.commit(real, mode, call.modified_us))}, b""

    async def _discard_if_abandoned(self, transfer_id: str) -> None:
        if file := self._arriving.get(transfer_id):
            size = file.size
            await self._loop.sleep(_ABANDONED_SECONDS)
            if file.size == size:
                self._arriving.pop(transfer_id, file).close()

    async def _require_replaceable(self, real: str, hashes: list[str] | None) -> str | None:
        """With `hashes`, a file that is there must have one of them, which is returned."""
        if hashes is None:
            return None
        with contextlib.suppress(FileNotFoundError), open(confine.open_file(real), "rb") as file:
            before = os.fstat(file.fileno())
            found = await sha256_of(self._loop, file.fileno(), before.st_size)
            if found not in hashes or os.lstat(real).st_ctime_ns != before.st_ctime_ns:
                raise FileExists(f"{real} was made or changed in the sandbox; pass overwrite")
            return found
        return None


def _update_if_open(real: str, mode: int, modified_us: int | None) -> bool:
    """Replacing a file that a program has open would lose whatever that writes later."""
    with open(confine.open_file(real), "rb") as file:
        if not is_open_for_writing(fd := file.fileno()):
            return False
        os.fchmod(fd, mode)
        if modified_us is not None:
            os.utime(fd, ns=(modified_us * 1000,) * 2)
    return True


def _target_of(call: files.Upload) -> str:
    """The real path to write. Before any user code has run, nothing can be in the way."""
    if not call.commit_once:
        return real_of(call.source)
    if real := real_of(call.source):
        _require_no_link(real)
    else:
        real = confine.resolve(call.path, to_write=True)
    mode_for(real)
    return real


def _require_no_link(real: str) -> None:
    """A scan follows no link, so it would report an input behind one as deleted."""
    for place in (*paths.ancestors(real), real):
        if os.path.islink(place):
            raise FileExists(f"{paths.escape_path(place)} is a link; delete it first")


async def _new_blocks(
    stream: Stream, offset: int, target: TemporaryFile | Unpacking
) -> AsyncIterator[bytes]:
    """A resumed stream starts at `offset`, and may repeat bytes that `target` already has."""
    if offset > target.size:
        raise InternalError("the transfer was interrupted for too long; send it again")
    while block := await stream.receive():
        yield block[target.size - offset :]
        offset += len(block)


def is_link_to_input(real: str, path: str) -> bool:
    """Whether `real` is the link that stands for the read-only input at `path`."""
    return os.path.islink(real) and os.readlink(real) == places.INPUTS + path
