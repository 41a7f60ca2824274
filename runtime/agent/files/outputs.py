"""Lists and reads an environment's outputs, in the agent or in a Pod's second container."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gateway_client.contract import paths
from gateway_client.contract.errors import InternalError
from runtime.agent import confine, gvisor
from runtime.agent.files import scan
from runtime.agent.files.scan import Scan, blocks_of, real_of
from runtime.agent.files.tools import MAX_LISTING_CHARACTERS
from runtime.agent.loop import Loop
from runtime.protocol import IS_BUNDLED, files
from runtime.protocol.flow import Stream
from runtime.protocol.messages import Done, Route

if not IS_BUNDLED:
    from runtime.agent.files.packing import Packing


class Outputs:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._unlocked: dict[tuple[int, int], int] = {}
        self._scan: Scan | None = None
        self._entries: Iterator[files.ScanEntry | None] = iter(())
        self._next_page = 0
        self._packing: Packing | None = None

    def routes(self) -> list[Route]:
        """Every operation that a collection uses."""
        return [
            files.ScanOutputs.handled_by(self._scan_page),
            files.ClaimFiles.handled_by(self._claim),
            files.PlanArchive.handled_by(self._plan_archive),
            files.PackArchive.handled_by(self._pack_archive),
            files.ReadOutput.handled_by(self._read),
            files.StatOutput.handled_by(self._stat),
            files.HashOutput.handled_by(self._hash),
        ]

    async def _scan_page(self, call: files.ScanOutputs) -> files.ScanPage:
        if call.page == 0:
            # A mount whose folder was deleted on the host looks empty, which would read as the
            # deletion of every input.
            if any(map(_is_deleted, paths.OUTPUT_ROOTS)):
                raise SystemExit("the workspace was deleted on the host")
            self._scan = begun = Scan(list(call.excluded), call.is_live, self._unlocked)
            self._entries = (found for root in call.roots for found in begun.entries(root))
            self._packing = None
        elif call.page != self._next_page:
            raise InternalError("a page of the list of outputs was lost")
        self._next_page = call.page + 1
        parts = self._latest().parts
        entries: list[files.ScanEntry] = []
        room = MAX_LISTING_CHARACTERS
        for found in self._entries:
            if found:
                entries.append(found)
                room -= found.characters
            if room < 0:
                return files.ScanPage(entries=entries, more=True)
            await self._loop.checkpoint()
        with_parts = sorted({paths.root_of(part.real) for part in parts})
        return files.ScanPage(entries=entries, more=False, roots_with_parts=with_parts)

    async def _claim(self, call: files.ClaimFiles) -> Done:
        self._latest().want(map(real_of, call.sources), call.contents)
        self._entries = self._latest().claims()
        return Done()

    async def _plan_archive(self, call: files.PlanArchive) -> files.ArchivePlan:
        from runtime.agent.files.packing import Packing  # It loads tarfile and OpenSSL.

        earlier = self._packing
        changing = earlier.changing if earlier and earlier.root == call.path else set()
        self._packing = packing = Packing(self._loop, self._latest(), call.path, changing)
        return await packing.plan(call.max_bytes, call.without_changing)

    async def _pack_archive(self, call: files.PackArchive, stream: Stream) -> files.Packed:
        if self._packing is None:
            raise InternalError("the list of outputs was lost")
        return files.Packed(sha256=await self._packing.send(stream, call.offset))

    async def _read(self, call: files.ReadOutput, stream: Stream) -> Done:
        with confine.opened("the file", real=real_of(call.source)) as fd:
            return await send_range(fd, call, stream)

    async def _stat(self, call: files.StatOutput) -> files.OutputStatus:
        with confine.opened("the file", real=real_of(call.source)) as fd:
            status = os.fstat(fd)
            return files.OutputStatus(
                size=status.st_size,
                inode=status.st_ino,
                stamp=scan.stamp_of(status),
                is_open=scan.is_open_for_writing(fd),
                is_being_written=scan.is_being_written(fd, status),
            )

    async def _hash(self, call: files.HashOutput) -> files.FileHash:
        with confine.opened("the file", real=real_of(call.source)) as fd:
            return files.FileHash(sha256=await sha256_of(self._loop, fd, call.size))

    def _latest(self) -> Scan:
        if self._scan is None:
            raise InternalError("the list of outputs was lost")
        return self._scan


def _is_deleted(root: str) -> bool:
    return gvisor.is_deleted_on_host(root) if gvisor.IS_KERNEL else os.stat(root).st_nlink == 0


async def send_range(fd: int, wanted: files.ByteRange, stream: Stream) -> Done:
    """Send part of a file. The daemon notices if fewer bytes arrive than it asked for."""
    for block in blocks_of(fd, wanted.size, wanted.offset):
        await stream.send(block)
    return Done()


async def sha256_of(loop: Loop, fd: int, size: int) -> str:
    """Hash a file's first `size` bytes, and let other work run in between."""
    import hashlib  # It loads OpenSSL, which most agents never need.

    digest = hashlib.sha256()
    for block in blocks_of(fd, size):
        digest.update(block)
        await loop.checkpoint()
    return digest.hexdigest()
