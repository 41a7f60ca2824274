"""The worker process for a workdir operation that can take as long as a user likes.

It reads one operation from stdin, and prints the answer. It ends itself at the time limit, so it
cannot outlast a daemon that was killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Generator, Iterator

from gateway_client.contract import paths
from runtime.agent import confine, disk, walk
from runtime.agent.files import reshaping, search
from runtime.agent.files.tools import MAX_LISTING_CHARACTERS
from runtime.agent.files.unlinked import Unlinked
from runtime.protocol import IS_BUNDLED, files
from runtime.protocol.messages import Done, Request

if not IS_BUNDLED:
    from typing import Any

_MEMORY_BYTES = 2**30
_NICENESS = 10
_HASHED_BYTES_PER_PAGE = 2**30


def main() -> None:
    """Run one job, with a time limit, a memory limit and a low priority."""
    op, arguments, view, seconds = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    os.nice(_NICENESS)
    operation = next(each for each in _JOBS if each.op == op)

    def work() -> object:
        with confine.explained(arguments["path"]):
            return _JOBS[operation](Unlinked(**view), operation(**arguments))

    sys.stdout.write(search.encode_result(work))


def _delete(view: Unlinked, call: files.DeleteFile) -> files.Deleted:
    real = view.resolve(call.path)
    if not call.recursive:
        reshaping.require_no_content(real, call.path, view)
    return files.Deleted(deleted_count=sum(1 for _ in reshaping.removing(real, view)))


def _measure(view: Unlinked, call: files.MeasureTree) -> files.DiskUse:
    entries = _walk_all(view, call.path)
    counted: set[tuple[int, int]] = set()
    return files.DiskUse(size=sum(disk.footprint(entry.status, counted) for entry in entries))


def _measure_archive(_: Unlinked, call: files.MeasureArchiveFile) -> files.DiskUse:
    from runtime.agent.files import unpacking  # It loads tarfile and OpenSSL.

    with open(call.archive, "rb") as file:
        return files.DiskUse(size=unpacking.room_needed(file, call.room))


def _unpack(view: Unlinked, call: files.UnpackArchiveFile) -> Done:
    import ctypes

    from runtime.agent.files import unpacking

    with open(call.archive, "rb") as file:
        unpacking.Unpacker(view.resolve(call.path), call.room, view).unpack(file)
        # The archive lies on the workdir's file system.
        if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Done()


def _hash(view: Unlinked, call: files.HashTree) -> files.HashPage:
    hashed: list[files.Hashed] = []
    room, bytes_left = MAX_LISTING_CHARACTERS, _HASHED_BYTES_PER_PAGE
    with contextlib.closing(_walk_all(view, call.path)) as found:
        for entry in _after_earlier_pages(found, call):
            if len(hashed) == call.limit or min(room, bytes_left) < 0:
                return files.HashPage(files=hashed, truncated=True)
            size, sha256 = _digest(entry)
            names = _names_of(entry)
            mode = entry.status.st_mode if entry.status else None
            hashed.append(files.Hashed(size=size, sha256=sha256, mode=mode, **names))
            room, bytes_left = room - sum(map(len, names.values())), bytes_left - size
    return files.HashPage(files=hashed, truncated=False)


def _after_earlier_pages(found: Iterator[walk.Entry], call: files.HashTree) -> Iterator[walk.Entry]:
    """Every page walks from the top, so the files of earlier pages must cost no `stat`."""
    passed = 0

    def is_due(*_: object) -> bool:
        nonlocal passed
        passed += 1
        return passed > call.offset

    for entry in found:
        entry.keeps = is_due if passed < call.offset else None
        is_listed = not entry.descend or (call.with_folders and entry.path != call.path)
        if is_listed and is_due():
            yield entry


def _walk_all(view: Unlinked, path: str) -> Generator[walk.Entry, None, None]:
    locked = walk.UNLOCK_BRIEFLY if os.geteuid() else walk.REPORT
    yield from walk.walk(view.resolve(path), path, locked, view=view)


def _names_of(entry: walk.Entry) -> dict[str, str]:
    names = {"path": paths.escape_path(entry.path)}
    if names["path"] != entry.path:
        names["original_path"] = paths.quote(entry.path)
    with contextlib.suppress(OSError):
        names["link_target"] = paths.quote(os.readlink(entry.name, dir_fd=entry.directory))
    return names


def _digest(entry: walk.Entry) -> tuple[int, str | None]:
    import hashlib  # It loads OpenSSL, which most jobs never need.

    digest = hashlib.sha256()
    try:
        with open(confine.open_regular(entry.directory, entry.name), "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
            return file.tell(), digest.hexdigest()
    except OSError:
        return 0, None


_JOBS: dict[type[Request[Any]], Callable[..., object]] = {
    files.GlobFiles: search.search,
    files.GrepFiles: search.search,
    files.DeleteFile: _delete,
    files.MeasureTree: _measure,
    files.MeasureArchiveFile: _measure_archive,
    files.UnpackArchiveFile: _unpack,
    files.HashTree: _hash,
}
