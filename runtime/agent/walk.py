"""Walks a tree by descriptor, in name order, to any depth, following no link."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Generator, Iterator

from gateway_client.contract.paths import MAX_PATH_BYTES
from runtime.agent import confine

# What to do about a folder whose mode shuts out its owner.
REPORT, UNLOCK_BRIEFLY, UNLOCK = range(3)

# Deeper folders are closed on the way down and found again through "..", to spare descriptors.
_MAX_OPEN_FOLDERS = 64


class Entry:
    """`status` is None for what could not be read. Clear `descend` to pass over a folder.

    Set a folder's `keeps` to pass over some of its regular files, which then cost no `stat`. It
    gets the folder's descriptor and a file's name.
    """

    __slots__ = ("depth", "descend", "directory", "keeps", "name", "path", "status")

    def __init__(
        self, directory: int, name: str, path: str, status: os.stat_result | None, depth: int = 0
    ) -> None:
        self.depth = depth
        self.keeps: Callable[[int, str], object] | None = None
        self.directory = directory
        self.name = name
        self.path = path
        self.status = status
        self.descend = status is not None and stat.S_ISDIR(status.st_mode)


class _Folder:
    def __init__(self, entry: Entry, locked: int) -> None:
        assert entry.status
        self.path = entry.path
        self.name = entry.name
        self.status = entry.status
        self.depth = entry.depth
        self.relock = False
        mode = stat.S_IMODE(entry.status.st_mode)
        if locked != REPORT and mode & 0o500 != 0o500:
            confine.chmod_folder(entry.directory, entry.name, mode | 0o500)
            self.relock = locked == UNLOCK_BRIEFLY
        self.fd = confine.open_folder(entry.directory, entry.name)
        try:
            self.names = (
                self._kept(entry.keeps) if entry.keeps else iter(sorted(os.listdir(self.fd)))
            )
        except OSError:
            self.leave()
            raise

    def _kept(self, keeps: Callable[[int, str], object]) -> Iterator[str]:
        with os.scandir(self.fd) as entries:
            is_file = {each.name: each.is_file(follow_symlinks=False) for each in entries}
        return (name for name in sorted(is_file) if not is_file[name] or keeps(self.fd, name))

    def next_entry(self) -> Entry | None:
        for name in self.names:
            # A path past the limit is of no use, and would make deep trees cost quadratic memory.
            path = self.path if len(self.path) > MAX_PATH_BYTES else f"{self.path}/{name}"
            try:
                return Entry(self.fd, name, path, os.lstat(name, dir_fd=self.fd), self.depth + 1)
            except FileNotFoundError:
                continue
            except OSError:
                return Entry(self.fd, name, path, None, self.depth + 1)
        return None

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def reopen_from(self, child: _Folder) -> bool:
        with contextlib.suppress(OSError):
            self.fd = confine.open_folder(child.fd, "..")
            if os.path.samestat(os.fstat(self.fd), self.status):
                return True
        self.close()
        return False

    def leave(self) -> None:
        if self.relock:
            with contextlib.suppress(OSError):
                os.fchmod(self.fd, stat.S_IMODE(self.status.st_mode))
        self.close()


def walk(
    real: str,
    shown_as: str,
    locked: int = REPORT,
    on_leaving: Callable[..., None] | None = None,
    view: confine.View = confine.OWN,
) -> Generator[Entry, None, None]:
    """Yield `real` and all below it, with paths under `shown_as`. Raises if `real` is not there.

    `on_leaving` gets each folder after its content, by its name and its parent's `dir_fd`.
    """
    stack: list[_Folder] = []
    with confine.parent_of(real, view=view) as (directory, name):
        entry: Entry | None = Entry(directory, name, shown_as, os.lstat(name, dir_fd=directory))
        try:
            while entry or stack:
                if entry:
                    yield entry
                    if entry.descend and not _enter(stack, entry, locked):
                        yield Entry(entry.directory, entry.name, entry.path, None)
                else:
                    left = stack[-1].name
                    if not _leave(stack):
                        yield Entry(-1, "", stack[-1].path, None)
                    elif on_leaving:
                        on_leaving(left, dir_fd=stack[-1].fd if stack else directory)
                entry = stack[-1].next_entry() if stack else None
        finally:
            for folder in stack:
                folder.leave()


def _enter(stack: list[_Folder], entry: Entry, locked: int) -> bool:
    try:
        stack.append(_Folder(entry, locked))
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    if len(stack) > _MAX_OPEN_FOLDERS:
        stack[-2].close()
    return True


def _leave(stack: list[_Folder]) -> bool:
    """False if the way back up is gone, because a folder was moved during the walk."""
    folder = stack.pop()
    found = not stack or stack[-1].fd >= 0 or stack[-1].reopen_from(folder)
    folder.leave()
    if not found:
        stack[-1].names = iter(())
    return found
