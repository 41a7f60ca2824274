"""Lists and reads an environment's outputs.

Once user code has been stopped, modes are opened up on the way: a result is not given up because
a command made it unreadable. While it still runs, nothing is changed.
"""

from __future__ import annotations

import contextlib
import fcntl
import fnmatch
import os
import re
import stat
import time
from collections.abc import Iterator

from gateway_client.contract import paths
from gateway_client.contract.errors import InternalError, InvalidPath
from runtime.agent.files import confine, walk
from runtime.agent.files.tools import MAX_LISTING_CHARACTERS
from runtime.agent.loop import Loop
from runtime.agent.records import Reply

# Only these parts of a virtual environment are left out, since it may share a folder with results.
_VIRTUAL_ENVIRONMENT_PARTS = ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg")

_BLOCK_BYTES = 2**18
# File times are coarse, so a file this new could change again and keep them.
_SETTLED_SECONDS = 2
# A program that keeps a file open and leaves it alone this long is between two writes.
_RESTING_SECONDS = 60

Found = dict[str, object]


class Outputs:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._scan: Iterator[Found | None] = iter(())
        self._next_page = 0

    async def scan(
        self, _: bytes, roots: list[str], excluded: list[str], page: int, is_live: bool
    ) -> Reply:
        """Page 0 starts a new scan."""
        if page == 0:
            # A mount whose folder was deleted on the host looks empty, which would read as the
            # deletion of every input.
            if any(os.stat(root).st_nlink == 0 for root in paths.OUTPUT_ROOTS):
                raise SystemExit("the workspace was deleted on the host")
            names = re.compile("|".join(map(fnmatch.translate, excluded)) or "(?!)")
            self._scan = (found for root in roots for found in _scan_root(root, names, is_live))
        elif page != self._next_page:
            raise InternalError("a page of the list of outputs was lost")
        self._next_page = page + 1
        entries: list[Found] = []
        room = MAX_LISTING_CHARACTERS
        for found in self._scan:
            if found:
                entries.append(found)
                room -= len(str(found))
            if room < 0:
                break
            await self._loop.breathe()
        return {"entries": entries, "more": room < 0}, b""

    async def read_chunk(self, _: bytes, source: str, offset: int, size: int) -> Reply:
        with confine.explained("the file"), open(_open(source), "rb", buffering=0) as file:
            return {}, os.pread(file.fileno(), size, offset)

    async def look_at(self, _: bytes, source: str) -> Reply:
        with confine.explained("the file"), open(_open(source), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            is_recent = status.st_ctime > time.time() - _RESTING_SECONDS
            return {
                "size": status.st_size,
                "inode": status.st_ino,
                "stamp": _stamp(status),
                "is_being_written": is_recent and _is_open_for_writing(file.fileno()),
            }, b""

    async def hash_file(self, _: bytes, source: str, size: int) -> Reply:
        """Of the first `size` bytes."""
        with confine.explained("the file"), open(_open(source), "rb", buffering=0) as file:
            return {"sha256": await sha256_of(self._loop, file.fileno(), size)}, b""


async def sha256_of(loop: Loop, fd: int, size: int) -> str:
    import hashlib  # It loads OpenSSL, which most agents never need.

    digest = hashlib.sha256()
    for offset in range(0, size, _BLOCK_BYTES):
        digest.update(os.pread(fd, min(_BLOCK_BYTES, size - offset), offset))
        await loop.breathe()
    return digest.hexdigest()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _is_open_for_writing(fd: int) -> bool:
    """The kernel then refuses a lease. One that it grants ends when `fd` is closed."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _open(source: str) -> int:
    return confine.open_file(os.fsdecode(source.encode("latin-1")))


def _scan_root(root: str, excluded: re.Pattern[str], is_live: bool) -> Iterator[Found | None]:
    """None marks a folder, so that the caller can pause in a tree that holds nothing else."""
    for folder in paths.ancestors(root):
        with contextlib.suppress(OSError):
            if not is_live and not os.access(folder, os.X_OK):
                os.chmod(folder, 0o700)
    try:
        real = confine.resolve(root)
        if not paths.is_within(real, paths.OUTPUT_ROOTS):
            yield _found(root, "symlink")
        elif any(excluded.match(name) for name in real.split("/")[2:]):
            yield _found(root, "excluded" if os.path.lexists(real) else "not_found")
        else:
            for entry in walk.walk(real, root, walk.REPORT if is_live else walk.UNLOCK):
                yield _classify(entry, real + entry.path[len(root) :], excluded, is_live)
    except InvalidPath:
        yield _found(root, "symlink")
    except (FileNotFoundError, NotADirectoryError):
        yield _found(root, "not_found")
    except OSError:
        yield _found(root, "unreadable")


def _classify(
    entry: walk.Entry, real: str, excluded: re.Pattern[str], is_live: bool
) -> Found | None:
    if entry.status is None:
        return _found(entry.path, "unreadable")
    if excluded.match(entry.name) or _is_in_virtual_environment(entry):
        entry.descend = False
        return _found(entry.path, "excluded")
    mode = entry.status.st_mode
    if stat.S_ISDIR(mode):
        return None
    if not stat.S_ISREG(mode):
        return _found(entry.path, "symlink" if stat.S_ISLNK(mode) else "special_file")
    if len(paths.escape_path(entry.path).encode()) > paths.MAX_PATH_BYTES:
        return _found(entry.path, "path_too_long")
    if not is_live and not mode & stat.S_IRUSR:
        with contextlib.suppress(OSError):
            os.chmod(entry.name, 0o600, dir_fd=entry.directory)
    # JSON cannot carry the bytes of every name, but it can carry them read as Latin-1.
    source = os.fsencode(real).decode("latin-1")
    status = entry.status
    found = {**_found(entry.path, "file"), "size": status.st_size, "source": source}
    if is_live and status.st_ctime < time.time() - _SETTLED_SECONDS:
        found["stamp"] = _stamp(status)
    return found


def _is_in_virtual_environment(entry: walk.Entry) -> bool:
    return entry.name in _VIRTUAL_ENVIRONMENT_PARTS and os.access(
        "pyvenv.cfg", os.F_OK, dir_fd=entry.directory
    )


def _found(path: str, kind: str) -> Found:
    escaped = shown = paths.escape_path(path)
    if len(shown.encode()) > paths.MAX_PATH_BYTES:
        clipped = shown.encode()[: paths.MAX_PATH_BYTES].decode(errors="ignore")
        shown = clipped.rpartition("/")[0]
    return {"path": shown, "kind": kind, "escaped": escaped != path}
