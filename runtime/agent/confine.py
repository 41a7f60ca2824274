"""Keeps file tools inside their roots. In a root image, that is all but the system's own mounts.

A path is resolved once, links and all, and checked. It is then opened one folder at a time with
no link followed, so a link swapped in after the check gives an error and not an escape.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import unicodedata
from collections.abc import Iterator

from gateway_client.contract import errors, paths
from runtime.agent import places, users

_READ_ONLY_ROOTS = (*paths.READ_ONLY_ROOTS, places.INPUTS)
# A file tool runs in the agent, and so would reach the agent's own memory and descriptors.
SYSTEM_ROOTS = ("/proc", "/sys", "/dev", "/.exec")
_STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
# The escapes that `paths.escape_name` writes. A name such as `a%20b` has none of them.
_ESCAPE = re.compile(r"%(?:[0189A-F][0-9A-F]|25|5C|7F)")

also_readable: list[str] = []
"""The image's WORKDIR."""

_EXPLANATIONS: dict[int | None, tuple[type[errors.ExecServiceError], str]] = {
    errno.ENOENT: (errors.FileNotFound, "does not exist"),
    errno.EEXIST: (errors.FileExists, "exists; pass overwrite to replace it"),
    errno.ENOTDIR: (errors.WrongFileType, "has something other than a folder where one is needed"),
    errno.ENOTEMPTY: (errors.WrongFileType, "is a folder that a command keeps filling"),
    errno.EISDIR: (errors.WrongFileType, "is a folder"),
    errno.ENXIO: (errors.WrongFileType, "is not a regular file"),
    errno.ELOOP: (errors.InvalidPath, "is a link that cannot be followed"),
    errno.ENAMETOOLONG: (errors.InvalidPath, "has a name longer than 255 bytes"),
    errno.EACCES: (errors.PermissionDenied, "is closed by its mode, or that of a folder above it"),
    errno.EPERM: (errors.PermissionDenied, "may not be changed"),
    errno.EAGAIN: (errors.PermissionDenied, "is held by a command's lease"),
    errno.EROFS: (errors.ReadOnlyPath, "is read-only"),
    errno.ENOSPC: (errors.NoSpace, "cannot be written: no space is left on the device"),
    errno.EDQUOT: (errors.NoSpace, "cannot be written: no space is left in the quota"),
    errno.EFBIG: (errors.FileTooLarge, "would pass the file size limit"),
}


class View:
    """How paths lead to files. This is the view from inside a sandbox; `Unlinked` is the host's."""

    top = "/"
    if_too_large = "use a command, or collect it as an artifact"
    owner: int | None = None
    """The user who must be given new files, if that is not the current one."""

    def resolve(self, path: str) -> str:
        """The real path that a tool's `path` means, relative to `top`."""
        return resolve(path)

    def shows(self, path: str) -> bool:
        """Whether listings and searches include `path`."""
        return True

    def exists(self, real: str) -> bool:
        """Whether anything has that name. A broken link counts."""
        return os.path.lexists(real)

    def names_in(self, real: str) -> list[str]:
        """The names in a folder."""
        return os.listdir(real)

    def input_behind(self, directory: int, name: str) -> str | None:
        """The read-only input that this link stands for, if it does."""
        with contextlib.suppress(OSError):
            target = os.readlink(name, dir_fd=directory)
            if target.startswith(places.INPUTS + "/") and os.path.realpath(target) == target:
                return target if os.path.isfile(target) else None
        return None

    def hand_over(self, new_folder: int) -> None:
        """Give a new folder to the sandbox's user. Inside a sandbox, that user owns it already."""


OWN = View()


def explain(error: OSError, subject: str) -> errors.ExecServiceError:
    """Translate an OSError into the service's error, with a message about `subject`."""
    unexpected = (errors.InternalError, f"could not be used: {error.strerror}")
    kind, text = _EXPLANATIONS.get(error.errno, unexpected)
    return kind(f"{subject} {text}")


@contextlib.contextmanager
def explained(subject: str) -> Iterator[None]:
    """Raise each OSError of the block as `explain` translates it."""
    try:
        yield
    except OSError as error:
        raise explain(error, subject) from None


def resolve(path: str, *, to_write: bool = False, exact: str = "") -> str:
    """The real, link-free path that a tool's `path` means. `exact` is `path` without escapes."""
    if path in paths.WRITABLE_ROOTS:
        return path
    if not (users.IS_ROOT or paths.is_within(path, (*paths.TOOL_ROOTS, *also_readable))):
        raise errors.InvalidPath(f"{path} must be inside {', '.join(paths.TOOL_ROOTS)}")
    try:
        real = os.path.realpath(exact or respell(path))
    except RecursionError:
        raise errors.InvalidPath(f"{path} leads through too many links") from None
    if paths.is_within(real, _READ_ONLY_ROOTS):
        if to_write:
            raise errors.ReadOnlyPath(f"{path} is read-only")
    elif users.IS_ROOT:
        if paths.is_within(real, SYSTEM_ROOTS) and not paths.is_within(real, ["/dev/shm"]):
            raise errors.InvalidPath(f"{path} is the system's own; use a command for it")
    elif not paths.is_within(real, paths.WRITABLE_ROOTS):
        if not paths.is_within(real, also_readable):
            raise errors.InvalidPath(f"{path} is a link to outside {', '.join(paths.TOOL_ROOTS)}")
        if to_write:
            raise errors.ReadOnlyPath(f"{path} is read-only, since this is not a root image")
    return real


def resolve_entry(path: str) -> str:
    """Like `resolve` for writing, but the last name is not followed if it is a link."""
    if path in ("/", *paths.WRITABLE_ROOTS, *SYSTEM_ROOTS):
        raise errors.InvalidPath(f"{path} itself cannot be deleted, moved or replaced")
    folder, _, name = respell(path).rpartition("/")
    if not folder and (path in paths.READ_ONLY_ROOTS or not users.IS_ROOT):
        folder = path
    return os.path.join(resolve(folder or "/", to_write=True), name)


@contextlib.contextmanager
def parent_of(real: str, *, create: bool = False, view: View = OWN) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder that holds `real`, and the name in it."""
    *folders, name = real[1:].split("/")
    # This is checked first, so that a refused write leaves no new folders.
    if create and any(len(os.fsencode(each)) > paths.MAX_NAME_BYTES for each in (*folders, name)):
        raise OSError(errno.ENAMETOOLONG, "name too long")
    directory = os.open(view.top, _STEP)
    try:
        for folder in folders:
            is_new = False
            try:
                inner = os.open(folder, _STEP, dir_fd=directory)
            except FileNotFoundError:
                if not create:
                    raise
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=directory)
                    is_new = True
                inner = os.open(folder, _STEP, dir_fd=directory)
            os.close(directory)
            directory = inner
            if is_new:
                view.hand_over(directory)
        yield directory, name or "."
    finally:
        os.close(directory)


def open_regular(directory: int, name: str) -> int:
    """Open for reading, without waiting on a FIFO."""
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    try:
        require_regular(os.fstat(fd))
    except OSError:
        os.close(fd)
        raise
    return fd


def open_file(real: str, view: View = OWN) -> int:
    with parent_of(real, view=view) as (directory, name):
        return open_regular(directory, name)


@contextlib.contextmanager
def opened(path: str, view: View = OWN, real: str = "") -> Iterator[int]:
    """Open a tool's `path` for reading, or `real` if that is given. Errors name `path`."""
    with explained(path), closing(open_file(real or view.resolve(path), view)) as fd:
        yield fd


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    """Close the descriptor when the block ends."""
    try:
        yield fd
    finally:
        os.close(fd)


def open_folder(directory: int, name: str) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)


def chmod_folder(directory: int, name: str, mode: int) -> None:
    """A plain chmod would follow a link that has taken the folder's place."""
    with closing(os.open(name, _STEP, dir_fd=directory)) as fd:
        os.chmod(f"/proc/self/fd/{fd}", mode)


def require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        number = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO
        raise OSError(number, os.strerror(number))


def respell(path: str, view: View = OWN) -> str:
    """Undo a path's escapes.

    A name that exists stays as it is. Otherwise it becomes the existing name that it is the escaped
    form of, or else its NFC form.
    """
    spelled = ""
    for name in path[1:].split("/"):
        composed = unicodedata.normalize("NFC", name)
        if ("%" in name or composed != name) and not view.exists(f"{spelled}/{name}"):
            name = _unescape(view, spelled, name) or composed
        spelled += "/" + name
    return spelled


def _unescape(view: View, folder: str, escaped: str) -> str | None:
    if _ESCAPE.search(escaped):
        with contextlib.suppress(OSError):
            return next((n for n in view.names_in(folder) if paths.escape_name(n) == escaped), None)
    return None
