"""Deletes an input or a synced result that the user has deleted from storage.

No mode or owner may keep such a file in the sandbox, since it would be stored again as a new
result. User code may be running, so a mode is never left changed across an `await`.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from gateway_client.contract import paths
from gateway_client.contract.errors import ExecServiceError
from runtime.agent import confine, users
from runtime.agent.files.outputs import sha256_of
from runtime.agent.files.transfers import is_link_to_input
from runtime.agent.loop import Loop
from runtime.protocol import files
from runtime.protocol.messages import Done


async def remove_input(loop: Loop, call: files.RemoveInput) -> Done:
    """Anything that user code has put there stays, and so does what is behind a link."""
    with contextlib.suppress(OSError, ExecServiceError):
        with _folders_unlocked(call.path) as real:
            before = os.lstat(real)
            fd = None if is_link_to_input(real, call.path) else _open_whatever_the_mode(real)
        if fd is not None:
            with confine.closing(fd):
                before = os.fstat(fd)
                if await sha256_of(loop, fd, before.st_size) not in call.replaceable:
                    return Done()
        with _folders_unlocked(call.path), confine.parent_of(real) as (directory, name):
            if os.lstat(name, dir_fd=directory).st_ctime_ns == before.st_ctime_ns:
                os.unlink(name, dir_fd=directory)
        _remove_emptied_folders(real)
    return Done()


@contextlib.contextmanager
def _folders_unlocked(path: str) -> Iterator[str]:
    """Yield the real path. A name's escapes can be undone only once its folder can be listed."""
    with users.acting_as(users.ROOT), contextlib.ExitStack() as unlocked:
        for folder in map(confine.respell, paths.ancestors(path)):
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                unlocked.enter_context(_with_mode_bits(folder, stat.S_IRWXU))
        yield confine.respell(path)


def _open_whatever_the_mode(real: str) -> int:
    try:
        return confine.open_file(real)
    except PermissionError:
        with _with_mode_bits(real, stat.S_IRUSR):
            return confine.open_file(real)


@contextlib.contextmanager
def _with_mode_bits(real: str, bits: int) -> Iterator[None]:
    """It works by descriptor, because a plain chmod would follow a link."""
    with (
        confine.parent_of(real) as (directory, name),
        confine.closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)) as fd,
    ):
        held, mode = f"/proc/self/fd/{fd}", stat.S_IMODE(os.fstat(fd).st_mode)
        os.chmod(held, mode | bits)
        try:
            yield
        finally:
            os.chmod(held, mode)


def _remove_emptied_folders(real: str) -> None:
    """A new sandbox would have no plain folder that holds nothing. Raises if one is not empty."""
    for folder in reversed(paths.ancestors(real)[1:]):
        if os.lstat(folder).st_mode & 0o777 != paths.FOLDER_MODE:
            return
        os.rmdir(folder)
