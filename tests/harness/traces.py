"""Searches files and memory for texts. It also runs in a sandbox, as `python3 - FOLDER...`.

Each text is given backwards, so that the search brings no copy of it along.
"""

import contextlib
import json
import os
import sys
from pathlib import Path


def files_in(*folders, max_bytes=float("inf")):
    for top in folders:
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    if path.is_file() and not path.is_symlink() and path.stat().st_size < max_bytes:
                        yield "file", path.read_bytes()


def processes(pids):
    """The variables and the writable memory of those that can be read."""
    for pid in pids:
        with contextlib.suppress(OSError):
            yield "environment", Path(f"/proc/{pid}/environ").read_bytes()
        with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                span, modes = line.split()[:2]
                start, end = (int(each, 16) for each in span.split("-"))
                with contextlib.suppress(OSError):
                    if modes.startswith("rw"):
                        yield "memory", os.pread(memory.fileno(), end - start, start)


def search(backwards, *sources):
    """For each text, the kinds of place that have it."""
    found = [set() for _ in backwards]
    for kind, data in (each for source in sources for each in source):
        reverse = data[::-1]
        for places, text in zip(found, backwards, strict=True):
            if text.encode() in reverse:
                places.add(kind)
    return [sorted(each) for each in found]


if __name__ == "__main__":
    others = [each for each in os.listdir("/proc") if each.isdigit() and int(each) != os.getpid()]
    wanted = os.environ["BACKWARDS"].split()
    print(json.dumps(search(wanted, files_in(*sys.argv[1:]), processes(others))))
