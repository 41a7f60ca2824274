"""Reads the files of a folder on the Gateway's disk, following no link."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway_client.storage.contents import Contents, Spool


@dataclass(frozen=True)
class Found:
    path: Path
    size: int = 0
    fault: str | None = None
    """Why it cannot be stored."""


def files_in(top: Path) -> Iterator[Found]:
    unvisited = [top]
    while unvisited:
        path = unvisited.pop()
        try:
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                unvisited += sorted(path.iterdir(), reverse=True)
            elif stat.S_ISREG(status.st_mode):
                yield Found(path, status.st_size)
            else:
                yield Found(path, fault=NOT_A_FILE)
        except OSError as error:
            yield Found(path, fault=str(error.strerror))


NOT_A_FILE = "it is a link or a special file"


@contextlib.contextmanager
def spooled(contents: Contents, found: Found) -> Iterator[Spool]:
    with contextlib.closing(contents.spool()) as spool:
        spool.expect(found.size)
        with open(os.open(found.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            spool.copy(file)
        yield spool
