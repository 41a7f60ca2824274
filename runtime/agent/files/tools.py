"""The file tools.

A write or edit never waits between reading and replacing, so parallel calls cannot lose each
other's changes.
"""

from __future__ import annotations

import contextlib
import heapq
import os
import shlex
import stat

from gateway_client.contract import paths
from gateway_client.contract.errors import EditMismatch, FileTooLarge, NotText, WrongFileType
from runtime.agent import confine
from runtime.agent.disk import Disk
from runtime.agent.files.diff import replacement_diff
from runtime.agent.files.temporary import TemporaryFile, mode_for
from runtime.agent.loop import Loop
from runtime.protocol import files
from runtime.protocol.messages import Done

# With at most this much text, a listing fits in a frame however it is escaped.
MAX_LISTING_CHARACTERS = 300_000
_MAX_PAGED_FILE_BYTES = 2**30
_BLOCK_BYTES = 2**18
_TYPES: dict[int, files.FileType]
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class Files:
    def __init__(self, loop: Loop, disk: Disk) -> None:
        self._loop = loop
        self._disk = disk

    async def read_lines(self, call: files.ReadLines) -> files.Lines:
        """Give whole lines of a text file, as many as fit in `max_bytes`."""
        path, offset, max_bytes = call.path, call.offset, call.max_bytes
        with confine.opened(path) as fd, open(fd, "rb", closefd=False) as file:
            size = size_within(os.fstat(fd).st_size, _MAX_PAGED_FILE_BYTES, path)
            total, start = await self._count_lines(fd, size, offset)
            file.seek(start)
            lines: list[bytes] = []
            room = max_bytes
            for _line in range(min(call.limit, total - offset)):
                line = file.readline(room + 1)
                if len(line) > room:
                    break
                lines.append(line)
                room -= len(line)
        if offset < total and not lines:
            part = f"tail -c +{start + 1} {_shell_word(path)} | head -c {min(max_bytes, 10_000)}"
            raise FileTooLarge(
                f"line {offset + 1} of {path} is longer than {max_bytes} bytes;"
                f" read it in parts with a command such as `{part}`"
            )
        content = b"".join(lines)
        _require_text(content, path)
        return files.Lines(total_lines=total, truncated=offset + len(lines) < total, data=content)

    async def read_bytes(self, call: files.ReadBytes) -> files.Content:
        """See `read_bytes`."""
        return read_bytes(confine.OWN, call)

    async def write(self, call: files.WriteFile) -> Done:
        """Create or replace a file, and any missing folders above it."""
        with confine.explained(call.path):
            real = confine.resolve(call.path, to_write=True)
            await self._disk.require(len(call.data), real, call.path)
            _replace(real, call.data)
        return Done()

    async def edit(self, call: files.EditFile) -> files.Edited:
        """Replace a string in a file. Without `replace_all`, it must occur exactly once."""
        path, max_bytes = call.path, call.max_bytes
        old, new = call.data[: call.old_size], call.data[call.old_size :]
        with confine.explained(path):
            real = confine.resolve(path, to_write=True)
            await self._disk.require(len(new), real, path)
            with open(confine.open_file(real), "rb") as file:
                content = file.read(size_within(os.fstat(file.fileno()).st_size, max_bytes, path))
            if old not in content:
                # Language models write \n even if the file has \r\n.
                old, new = _with_crlf(old), _with_crlf(new)
            count = content.count(old)
            if count == 0:
                raise EditMismatch(f"old_string was not found in {path}")
            if count > 1 and not call.replace_all:
                raise EditMismatch(
                    f"old_string has multiple matches: it is in {path} {count} times;"
                    " make it longer or pass replace_all"
                )
            if len(content) + count * (len(new) - len(old)) > max_bytes:
                raise FileTooLarge(f"the edit would make {path} larger than {max_bytes} bytes")
            _replace(real, content.replace(old, new))
        return files.Edited(occurrences=count, diff=replacement_diff(path, content, old, new))

    async def list_folder(self, call: files.ListFolder) -> files.FolderPage:
        """See `list_folder`."""
        return list_folder(confine.OWN, call)

    async def _count_lines(self, fd: int, size: int, skip: int) -> tuple[int, int]:
        """The number of lines, and where the first after `skip` begins."""
        total = start = 0
        block = b""
        for position in range(0, size, _BLOCK_BYTES):
            block = os.pread(fd, min(_BLOCK_BYTES, size - position), position)
            newlines = block.count(b"\n")
            if total < skip <= total + newlines:
                start = position + len(block) - len(block.split(b"\n", skip - total)[-1])
            total += newlines
            await self._loop.checkpoint()
        return total + (block[-1:] not in (b"", b"\n")), start


def read_bytes(view: confine.View, call: files.ReadBytes) -> files.Content:
    """Read a file, or a range of it that ends early where the file does."""
    with confine.opened(call.path, view) as fd, open(fd, "rb", closefd=False) as file:
        status = os.fstat(fd)
        start, length = clip_range(call.offset, call.length, status.st_size)
        size_within(length, call.max_bytes, call.path, view.if_too_large)
        file.seek(start)
        data = file.read(length)
    return files.Content(file_size=status.st_size, modified_at=_modified_at(status), data=data)


def clip_range(offset: int, length: int | None, size: int) -> tuple[int, int]:
    """The start and the length of the part of a range that lies within a file of `size` bytes."""
    start = min(offset, size)
    return start, size - start if length is None else min(length, size - start)


def list_folder(view: confine.View, call: files.ListFolder) -> files.FolderPage:
    """List the first names after `call.after`, in the order of their escaped forms."""
    path, limit, after = call.path, call.limit, call.after
    with confine.explained(path), confine.parent_of(view.resolve(path), view=view) as place:
        if not stat.S_ISDIR(os.lstat(place[1], dir_fd=place[0]).st_mode):
            raise WrongFileType(f"{path} is not a folder")
        with confine.closing(confine.open_folder(*place)) as folder:
            with os.scandir(folder) as found:
                pairs = ((paths.escape_name(each.name), each.name) for each in found)
                wanted = (p for p in pairs if p[0] > after and view.shows(f"{path}/{p[0]}"))
                names = [name for _, name in heapq.nsmallest(limit + 1, wanted)]
            fitting = names[: min(limit, MAX_LISTING_CHARACTERS // (len(path) + 100))]
            # The next page begins after a spelling, which several names can share.
            if len(names) > len(fitting):
                following = paths.escape_name(names[len(fitting)])
                fitting = [n for n in fitting if paths.escape_name(n) != following] or fitting
            entries = [_describe(view, folder, each, path.rstrip("/")) for each in fitting]
    return files.FolderPage(entries=[*filter(None, entries)], truncated=len(names) > len(fitting))


def _modified_at(status: os.stat_result) -> float:
    """A command can set any time, even one that `datetime` cannot represent."""
    return min(max(status.st_mtime, 0), paths.LATEST_SECONDS)


def _shell_word(path: str) -> str:
    """A command needs the file's real name, which a tool's path may have escaped."""
    real = os.fsencode(confine.resolve(path))
    if (text := real.decode(errors="replace")).isprintable() and text.encode() == real:
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in real) + "'"


def _with_crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def size_within(size: int, max_bytes: int, path: str, hint: str = confine.OWN.if_too_large) -> int:
    """Return `size`, or raise FileTooLarge."""
    if size > max_bytes:
        raise FileTooLarge(f"{path} is {size} bytes, and this tool's limit is {max_bytes}; {hint}")
    return size


def _require_text(content: bytes, path: str) -> None:
    if b"\0" in content:
        raise NotText(f"{path} is binary, not UTF-8 text; look at it with a command such as od")
    try:
        content.decode()
    except UnicodeDecodeError as error:
        raise NotText(
            f"{path} is not UTF-8 text (it has the byte {content[error.start]:#04x});"
            " convert it with iconv"
        ) from None


def _replace(real: str, content: bytes) -> None:
    mode = mode_for(real)
    with contextlib.closing(TemporaryFile(beside=real)) as file:
        file.write(content)
        file.commit(real, mode)


def _describe(view: confine.View, folder: int, name: str, parent: str) -> files.FolderEntry | None:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(status.st_mode) and (target := view.input_behind(folder, name)):
        status = os.stat(target)
    kind, shown = _TYPES.get(stat.S_IFMT(status.st_mode), "other"), paths.escape_name(name)
    size, changed = status.st_size if kind == "file" else 0, _modified_at(status)
    return files.FolderEntry(
        name=shown, path=f"{parent}/{shown}", type=kind, size=size, modified_at=changed
    )
