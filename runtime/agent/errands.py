"""What the bridge does in a process of its own, because it takes as long as a user likes.

The process reads one errand from stdin, and prints its answer. It ends itself at the time limit,
so it cannot outlast a daemon that was killed.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import resource
import signal
import sys
from collections.abc import Callable

from gateway_client.contract import paths
from runtime.agent import disk
from runtime.agent.files import confine, reshaping, search, walk
from runtime.agent.files.tools import MAX_LISTING_CHARACTERS
from runtime.agent.files.unlinked import Unlinked

_MEMORY_BYTES = 2**30
_NICENESS = 10
_HASHED_BYTES_PER_PAGE = 2**30

Answer = dict[str, object]


def main() -> None:
    errand = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_REAL, errand.pop("seconds"))
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    os.nice(_NICENESS)
    work, view = _ERRANDS[errand.pop("errand")], Unlinked(**errand.pop("view"))

    def explained() -> Answer:
        with confine.explained(errand["path"]):
            return work(view, **errand)

    sys.stdout.write(json.dumps(search.as_answer(explained)))


def _glob(view: Unlinked, path: str, pattern: str, limit: int) -> Answer:
    return search.matches_of(search.by_name(view, path, pattern), path, limit)


def _grep(
    view: Unlinked, path: str, pattern: str, glob: str | None, regex: bool, limit: int
) -> Answer:
    return search.matches_of(search.by_content(view, path, pattern, glob, regex), path, limit)


def _delete(view: Unlinked, path: str, recursive: bool) -> Answer:
    real = view.resolve(path)
    if not recursive:
        reshaping.require_no_content(real, path, view)
    return {"deleted_count": sum(1 for _ in reshaping.removing(real, view))}


def _measure(view: Unlinked, path: str) -> Answer:
    locked = walk.UNLOCK_BRIEFLY if os.geteuid() else walk.REPORT
    entries = walk.walk(view.resolve(path), path, locked, view=view)
    counted: set[tuple[int, int]] = set()
    return {"used_bytes": sum(disk.footprint(entry.status, counted) for entry in entries)}


def _hash(view: Unlinked, path: str, offset: int, limit: int) -> Answer:
    entries = (each for each in walk.walk(view.resolve(path), path, view=view) if not each.descend)
    files: list[Answer] = []
    room, bytes_left = MAX_LISTING_CHARACTERS, _HASHED_BYTES_PER_PAGE
    for entry in itertools.islice(entries, offset, None):
        if len(files) == limit or min(room, bytes_left) < 0:
            return {"files": files, "truncated": True}
        size, sha256 = _digest(entry)
        files.append({"path": paths.escape_path(entry.path), "size": size, "sha256": sha256})
        room, bytes_left = room - len(entry.path), bytes_left - size
    return {"files": files, "truncated": False}


def _digest(entry: walk.Entry) -> tuple[int, str | None]:
    import hashlib  # It loads OpenSSL, which no other errand needs.

    digest = hashlib.sha256()
    try:
        with open(confine.open_regular(entry.directory, entry.name), "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
            return file.tell(), digest.hexdigest()
    except OSError:
        return 0, None


_ERRANDS: dict[str, Callable[..., Answer]] = {
    "glob": _glob,
    "grep": _grep,
    "delete": _delete,
    "measure": _measure,
    "hash": _hash,
}
