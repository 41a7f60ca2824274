"""Sorts an environment's outputs into artifacts, and parts for the workspace archive.

After user code has been stopped, the scan makes unreadable files and folders readable, so that no
result is lost to a `chmod`. While user code runs, the scan changes nothing.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from functools import cache

from gateway_client.contract import exclusions, paths
from gateway_client.contract.errors import InvalidPath
from runtime.agent import confine, cut_off, gvisor, places, users, walk
from runtime.agent.files.temporary import TEMPORARY_PREFIX
from runtime.agent.files.writers import Writers
from runtime.protocol import files
from runtime.protocol.files import ScanEntry

# File times are coarse, so a file this new could change again and keep them.
_SETTLED_SECONDS = 2
# An open file that has not changed for this long is taken to be between two writes.
_IDLE_SECONDS = 60
_WRITERS = Writers()
_BLOCK_BYTES = 2**18
_TEMPORARY_FILE = re.compile(re.escape(TEMPORARY_PREFIX) + "[0-9a-f]{16}")


class Part:
    """An excluded file or folder, a link, or a folder that is empty or has an unusual mode."""

    __slots__ = ("is_tree", "kind", "real")

    def __init__(self, real: str, kind: str, is_tree: bool) -> None:
        self.real = real
        self.kind = kind
        self.is_tree = is_tree
        """The folder's contents belong to this part too."""


class Scan:
    def __init__(
        self, excluded: list[str], is_live: bool, unlocked: dict[tuple[int, int], int]
    ) -> None:
        """`unlocked` has, by device and inode, the original modes of what scans made readable."""
        self.is_live = is_live
        self.parts: list[Part] = []
        self.claimed: set[str] = set()
        """Files within the parts that are artifacts after all."""
        self._wanted_places: set[str] = set()
        self._wanted_contents: dict[tuple[int, int | None], set[str]] = {}
        self._exclusions = exclusions.Exclusions(_names_in, excluded)
        # Judging a folder lists it, and many roots can lie in one folder.
        self._kind_of_ancestor = cache(self._exclusions.kind_of)
        self._unlocked = unlocked
        # A Pod's volumes give every folder this bit, so there it is not the user's choice.
        self._inherited = os.stat(paths.WORKSPACE).st_mode & stat.S_ISGID

    def entries(self, root: str) -> Iterator[ScanEntry | None]:
        """List what lies under `root`. Each folder yields None, which lets the caller pause."""
        for folder in paths.ancestors(root):
            with contextlib.suppress(OSError):
                if not self.is_live and not os.access(folder, os.X_OK):
                    os.chmod(folder, 0o700)
        try:
            real = confine.resolve(root)
            if not paths.is_within(real, paths.OUTPUT_ROOTS):
                yield found(root, "symlink")
                return
            above = (self._kind_of_ancestor(each, True) for each in paths.ancestors(real)[1:])
            inherited_kind = next(filter(None, above), None)
            for entry in self._walk(real, root):
                yield self._classify(entry, real + entry.path[len(root) :], inherited_kind)
        except InvalidPath:
            yield found(root, "symlink")
        except (FileNotFoundError, NotADirectoryError):
            yield found(root, "not_found")
        except OSError:
            yield found(root, "unreadable")

    def want(self, places: Iterable[str], contents: Iterable[tuple[int, int | None, str]]) -> None:
        """Name the user's own files: by path, or by size, time of change and hash if moved."""
        self._wanted_places.update(places)
        for size, modified_us, sha256 in contents:
            self._wanted_contents.setdefault((size, modified_us), set()).add(sha256)

    def claims(self) -> Iterator[ScanEntry | None]:
        """Take the wanted files out of the parts, and list them."""
        for part in self.parts:
            for entry in self.members(part):
                yield None
                if entry.status and stat.S_ISREG(entry.status.st_mode) and not gap_at(entry):
                    with contextlib.suppress(OSError):
                        if entry.path in self._wanted_places or (yield from self._is_moved(entry)):
                            self.claimed.add(entry.path)
                            yield self._file(entry, entry.path)

    def members(self, part: Part) -> Iterator[walk.Entry]:
        """Walk a part. There is nothing to walk if user code has removed it since the scan."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in self._walk(part.real, part.real):
                entry.descend &= part.is_tree
                yield entry

    def mode_of(self, status: os.stat_result) -> int:
        """The mode that user code gave it, even if a scan has changed that."""
        mode = self._unlocked.get(_identity(status), stat.S_IMODE(status.st_mode))
        return mode & ~self._inherited if stat.S_ISDIR(status.st_mode) else mode

    def _is_moved(self, entry: walk.Entry) -> Generator[None, None, bool]:
        assert entry.status
        size, wanted = entry.status.st_size, self._wanted_contents
        hashes = wanted.get((size, paths.modified_us(entry.status))) or wanted.get((size, None))
        if not hashes:
            return False
        import hashlib  # It loads OpenSSL, which most agents never need.

        digest = hashlib.sha256()
        with open(confine.open_regular(entry.directory, entry.name), "rb") as file:
            for block in blocks_of(file.fileno(), size):
                digest.update(block)
                yield None
        return digest.hexdigest() in hashes

    def _walk(self, real: str, shown_as: str) -> Iterator[walk.Entry]:
        """Walk a tree, leaving out the service's own temporary files and links."""
        for entry in walk.walk(real, shown_as, walk.REPORT if self.is_live else walk.UNLOCK):
            if _TEMPORARY_FILE.fullmatch(entry.name) or _is_read_only_input(entry):
                entry.descend = False
                continue
            if entry.status and not self.is_live:
                self._unlock(entry, entry.status)
            yield entry

    def _file(self, entry: walk.Entry, real: str) -> ScanEntry:
        status = entry.status
        assert status
        described = found(entry.path, "file")
        described.size, described.source = status.st_size, source_of(real)
        described.mode, described.modified_us = self.mode_of(status), paths.modified_us(status)
        if not self.is_live or status.st_ctime < time.time() - _SETTLED_SECONDS:
            described.stamp = stamp_of(status)
        if cut_off.includes(status):
            described.was_cut_off = True
        return described

    def _classify(self, entry: walk.Entry, real: str, kind: str | None) -> ScanEntry | None:
        status = entry.status
        if gap := gap_at(entry):
            return gap
        assert status
        if real in paths.OUTPUT_ROOTS:
            return None
        kind = kind or self._exclusions.kind_of(real, entry.descend)
        if kind or stat.S_ISLNK(status.st_mode):
            self.parts.append(Part(real, kind or exclusions.PRIVATE, entry.descend))
            entry.descend = False
            archived = found(entry.path, "excluded" if kind else "symlink")
            archived.is_archived = True
            return archived
        if not entry.descend:
            return self._file(entry, real)
        if self.mode_of(status) != paths.FOLDER_MODE or not _holds_anything(real):
            self.parts.append(Part(real, exclusions.PRIVATE, False))
        return None

    def _unlock(self, entry: walk.Entry, status: os.stat_result) -> None:
        """Remember the mode, and make a file readable. The walk unlocks folders itself."""
        needed = 0o500 if entry.descend else 0o400
        if status.st_mode & needed != needed:
            self._unlocked[_identity(status)] = stat.S_IMODE(status.st_mode)
            if stat.S_ISREG(status.st_mode):
                with contextlib.suppress(OSError):
                    os.chmod(entry.name, 0o600, dir_fd=entry.directory)


def gap_at(entry: walk.Entry) -> ScanEntry | None:
    """If it can be neither an artifact nor in the archive, an entry that says why."""
    if entry.status is None:
        return found(entry.path, "unreadable")
    if stat.S_IFMT(entry.status.st_mode) not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
        return found(entry.path, "special_file")
    if len(paths.escape_path(entry.path).encode()) > paths.MAX_PATH_BYTES:
        entry.descend = False
        return found(entry.path, "path_too_long")
    return None


def found(path: str, kind: files.ScanKind) -> ScanEntry:
    """An entry for `path`. A path that is too long is shortened to a folder above it."""
    escaped = shown = paths.escape_path(path)
    if len(shown.encode()) > paths.MAX_PATH_BYTES:
        clipped = shown.encode()[: paths.MAX_PATH_BYTES].decode(errors="ignore")
        shown = clipped.rpartition("/")[0]
    described = ScanEntry(path=shown, kind=kind, escaped=escaped != path)
    if kind == "file" and escaped != path:
        described.original_path = paths.quote(path)
    return described


def source_of(real: str) -> str:
    """JSON cannot carry the bytes of every name, but it can carry them read as Latin-1."""
    return real.encode("utf-8", "surrogateescape").decode("latin-1")


def real_of(source: str) -> str:
    """The inverse of `source_of`."""
    return os.fsdecode(source.encode("latin-1"))


def stamp_of(status: os.stat_result) -> str:
    """A text that changes when the file is written or replaced."""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def is_being_written(fd: int, status: os.stat_result) -> bool:
    """Whether a program has the file open for writing, and has changed it recently."""
    return status.st_ctime > time.time() - _IDLE_SECONDS and is_open_for_writing(fd)


def is_open_for_writing(fd: int) -> bool:
    """The kernel refuses a read lease on such a file. A lease blocks writers, so it is released."""
    if gvisor.IS_KERNEL:
        return _WRITERS.has_open(os.fstat(fd))
    try:
        with users.acting_as_owner_of(fd):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def blocks_of(fd: int, size: int, start: int = 0) -> Iterator[bytes]:
    """Read `size` bytes in blocks. Past the end of the file, the blocks are short or empty."""
    for offset in range(0, size, _BLOCK_BYTES):
        yield os.pread(fd, min(_BLOCK_BYTES, size - offset), start + offset)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _holds_anything(folder: str) -> bool:
    """Whether it holds something that will be stored, and will so recreate the folder."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(each.is_symlink() or each.is_file() or each.is_dir() for each in entries)
    return False


def _is_read_only_input(entry: walk.Entry) -> bool:
    if entry.status and stat.S_ISLNK(entry.status.st_mode):
        with contextlib.suppress(OSError):
            return os.readlink(entry.name, dir_fd=entry.directory) == places.INPUTS + entry.path
    return False
