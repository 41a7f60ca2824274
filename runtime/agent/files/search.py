"""grep and glob. Each search runs in a child, so one that never ends can be killed."""

from __future__ import annotations

import json
import os
import re
import signal
import stat
from collections.abc import Callable, Iterator
from functools import partial

from gateway_client.contract import errors, paths
from runtime.agent import confine, linux, processes, walk
from runtime.agent.files import globs
from runtime.agent.files.globs import Glob
from runtime.agent.files.lines import Binary, LineSearch, Unsearchable
from runtime.agent.files.sieve import Sieve
from runtime.agent.files.tools import MAX_LISTING_CHARACTERS
from runtime.agent.loop import Event, Loop
from runtime.agent.pipes import Head, Output
from runtime.agent.processes import Processes
from runtime.protocol import IS_BUNDLED, files
from runtime.protocol.frames import MAX_JSON_BYTES
from runtime.protocol.messages import Answer

if not IS_BUNDLED:
    from typing import Any

_MAX_UNREADABLE, _MAX_BINARY = 50, 10
_MAX_NAMED_CHARACTERS = 20_000


class Named:
    """The first few of some paths, and how many more there were."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._room = _MAX_NAMED_CHARACTERS
        self.shown: list[str] = []
        self.more = 0

    def add(self, path: str) -> None:
        """Keep the path if there is room, and otherwise count it."""
        if len(self.shown) < self._limit and len(shown := paths.escape_path(path)) <= self._room:
            self.shown.append(shown)
            self._room -= len(shown)
        else:
            self.more += 1


class Skipped:
    """Binary files are listed apart, since a repository's many would hide the others."""

    def __init__(self) -> None:
        self.unreadable, self.binary = Named(_MAX_UNREADABLE), Named(_MAX_BINARY)


async def in_child(loop: Loop, children: Processes, call: files.Search) -> Any:
    """Search in a child process, which is killed at the call's timeout."""
    found = Head(MAX_JSON_BYTES)
    output = Output(loop, found.add)

    def child() -> None:
        linux.set_name("exec-search")
        linux.die_first_for_memory()
        with open(output.write_end, "w") as pipe:
            pipe.write(encode_result(lambda: search(confine.OWN, call)))

    try:
        pid = children.fork(child, output.write_end)
    except OSError as error:
        output.finish()
        raise errors.ProcessLimitReached(f"the search could not start: {error}") from None
    ended = Event()
    children.watch(pid, lambda status: None if os.WIFSTOPPED(status) else ended.set())
    timer = loop.call_later(call.timeout, lambda: processes.send(pid, signal.SIGKILL))
    await ended
    loop.cancel(timer)
    output.finish()
    return Answer(**decode_result(bytes(found.kept), aborted(call.timeout)))


def search(view: confine.View, call: files.Search) -> files.Grepped:
    """Run a grep or a glob, whose answer has a subset of these fields. It blocks."""
    matches: list[Any] = []
    skipped, room, truncated = Skipped(), MAX_LISTING_CHARACTERS, False
    find = _by_content if isinstance(call, files.GrepFiles) else _by_name
    with confine.explained(call.path):
        for match in find(view, call, skipped):
            room -= len(str(match))
            if truncated := len(matches) == call.limit or room < 0:
                break
            matches.append(match)
    return files.Grepped(
        matches=matches,
        truncated=truncated,
        unreadable=skipped.unreadable.shown,
        more_unreadable=skipped.unreadable.more,
        binary_files=skipped.binary.shown,
        more_binary_files=skipped.binary.more,
    )


def encode_result(work: Callable[[], object]) -> str:
    """Run `work` in a child process, and give its answer or its error for `decode_result`."""
    try:
        return json.dumps(work(), default=vars)
    except errors.ExecServiceError as error:
        return json.dumps({"code": error.code, "error": error.message})


def decode_result(printed: bytes, if_killed: errors.ExecServiceError) -> dict[str, Any]:
    """Return the fields of a child's answer, or raise its error."""
    try:
        answer = json.loads(printed)
    except ValueError:
        raise if_killed from None
    if "error" in answer:
        raise errors.ERRORS_BY_CODE[answer["code"]](answer["error"])
    return dict(answer)


def aborted(timeout: float) -> errors.SearchAborted:
    """The error for a search whose process gave no answer."""
    return errors.SearchAborted(
        f"the search was killed or passed its limit of {timeout:g} s;"
        " simplify pattern or narrow path"
    )


def _by_name(view: confine.View, call: files.Search, skipped: Skipped) -> Iterator[object]:
    prefix = call.path.rstrip("/") + "/"
    if call.pattern.startswith("/") and not call.pattern.startswith(prefix):
        raise errors.InvalidRequest(f"pattern: must be relative to {call.path}, or begin with it")
    for entry in _find(view, call.path, globs.parse(call.pattern.removeprefix(prefix)), skipped):
        yield paths.escape_path(entry.path)


def _by_content(view: confine.View, call: files.Search, skipped: Skipped) -> Iterator[object]:
    assert isinstance(call, files.GrepFiles)
    glob = (call.glob or "*").removeprefix(call.path.rstrip("/") + "/")
    try:
        lines = LineSearch(call.pattern, call.regex)
    except (re.error, OverflowError, RecursionError) as error:
        raise errors.InvalidRequest(f"pattern: not a regular expression: {error}") from None
    wanted = globs.parse(glob if "/" in glob else f"**/{glob}")
    for entry in _find(
        view, call.path, wanted, skipped, Sieve(call.pattern, call.regex).may_matter
    ):
        try:
            yield from _grep_file(view, entry, lines)
        except (OSError, Unsearchable):
            skipped.unreadable.add(entry.path)
        except Binary:
            skipped.binary.add(entry.path)


def _find(
    view: confine.View,
    path: str,
    wanted: Glob,
    skipped: Skipped,
    may_matter: Callable[[int, str], bool] = lambda *_: True,
) -> Iterator[walk.Entry]:
    """Everything but folders that matches. `path` itself may be a file.

    `may_matter` can rule a regular file out, by its folder's descriptor and its name.
    """

    def keeps(glob: Glob, directory: int, name: str) -> bool:
        return glob.matches(paths.escape_name(name)) and may_matter(directory, name)

    real, path = view.resolve(path), path.rstrip("/")
    # For each folder from `path` down to the present one: its name, and what is left of the glob.
    names: list[str] = []
    left: list[Glob] = []
    for entry in walk.walk(real, path, view=view):
        is_system = real == "/" and entry.path[len(path) :] in confine.SYSTEM_ROOTS
        if is_system or not view.shows(entry.path):
            entry.descend = False
            continue
        if entry.status is None:
            skipped.unreadable.add(entry.path)
            continue
        del names[entry.depth :], left[entry.depth :]
        name = paths.escape_name(entry.name if left else path.rpartition("/")[2])
        if not entry.descend:
            if (left[-1] if left else wanted).matches(name):
                # The walk's own path stops growing at the limit for a tool's path.
                entry.path = "/".join([*names, entry.name]) if names else path
                yield entry
        elif inside := left[-1].below(name) if left else wanted:
            names.append(entry.name if names else path)
            left.append(inside)
            entry.keeps = may_matter if inside.matches_any else partial(keeps, inside)
        else:
            entry.descend = False


def _grep_file(view: confine.View, entry: walk.Entry, lines: LineSearch) -> Iterator[object]:
    assert entry.status
    if stat.S_ISREG(entry.status.st_mode):
        fd = confine.open_regular(entry.directory, entry.name)
    elif target := view.input_behind(entry.directory, entry.name):
        fd = confine.open_file(target)
    else:
        return
    for number, text in lines.in_file(fd):
        yield {"path": paths.escape_path(entry.path), "line": number, "text": text}
