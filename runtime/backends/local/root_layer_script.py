"""Gives a running container a writable root: an overlay of its image, with the changes in a folder.

Podman would keep the changes in its own storage, outside the sandbox's quota. This runs on the
host and enters the container's namespaces, so the container never has the right to mount. No user
code runs there yet, and nothing is imported once the container's files are in view.

Arguments: that folder's path in a container, and whether user code may make user namespaces (1 or
0). A base's changes, in `base/upper` below that folder, lie between the image and the container's
own.

Stdin is a socket. Each message is the pid of a container's agent, with a pipe for the answer: DONE,
or the cause of a failure. A fork serves it, which is far cheaper than starting Python.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys

DONE = b"done"

_CLONE_NEWUSER, _CLONE_NEWNS = 0x1000_0000, 0x2_0000
_BIND, _RECURSIVE, _DETACH = 0x1000, 0x4000, 2
_REMOUNT_READ_ONLY = 0x20 | 0x1 | _BIND

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> None:
    encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    if getattr(_libc, name)(*encoded):
        raise OSError(f"{name} {arguments[0]}: {os.strerror(ctypes.get_errno())}")


def mount_points(pid: str) -> list[str]:
    """Those directly on the container's root, the deepest first."""
    with open(f"/proc/{pid}/mountinfo") as table:
        rows = [line.split() for line in table]
    [*_, root] = (row[0] for row in rows if row[4] == "/")
    return sorted((row[4] for row in rows if row[1] == root), key=lambda path: -path.count("/"))


def enter(pid: str) -> None:
    user, mounts = (os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt"))
    call("setns", user, _CLONE_NEWUSER)
    call("setns", mounts, _CLONE_NEWNS)
    os.setgroups([])
    os.setgid(0)
    os.setuid(0)


def forbid_user_namespaces(scratch: str) -> None:
    """Raising this limit takes CAP_SYS_RESOURCE. A plain bind leaves /proc/sys writable."""
    call("mount", "/proc", scratch, None, _BIND, None)
    with open(f"{scratch}/sys/user/max_user_namespaces", "wb") as limit:
        limit.write(b"0")
    call("umount2", scratch, 0)


def carry_over(path: str, new_root: str, changes: list[str]) -> None:
    """Files such as /etc/hosts are copied, so that they can be replaced like any other."""
    target = new_root + path
    if path.startswith("/etc/") and os.path.isfile(path):
        if not any(os.path.lexists(each + path) for each in changes):
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(path, "rb") as source, open(os.open(target, flags, 0o644), "wb") as copy:
                copy.write(source.read())
                os.fchmod(copy.fileno(), 0o644)
    else:
        call("mount", path, target, None, _BIND | _RECURSIVE, None)


def make_writable(pid: str, layer: str, allows_user_namespaces: str) -> None:
    points = mount_points(pid)
    enter(pid)
    os.umask(0o022)
    upper, work, new_root = folders = [f"{layer}/{name}" for name in ("upper", "work", "root")]
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    if allows_user_namespaces == "0":
        forbid_user_namespaces(new_root)
    inherited = list(filter(os.path.isdir, [f"{layer}/base/upper"]))
    options = f"lowerdir={':'.join([*inherited, '/'])},upperdir={upper},workdir={work},userxattr"
    call("mount", "overlay", new_root, "overlay", 0, options)
    for path in points:
        # Before a restart, user code may have moved a folder above a mount, but never a mount.
        with contextlib.suppress(*([OSError] if path.count("/") > 1 else [])):
            if path != layer:
                carry_over(path, new_root, [upper, *inherited])
    # Root could fill these, which the runtime may have made a tmpfs.
    for path in ("/dev", "/sys/fs/cgroup"):
        if not (flags := os.statvfs(new_root + path).f_flag) & os.ST_RDONLY:
            kept = flags & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            call("mount", None, new_root + path, None, _REMOUNT_READ_ONLY | kept, None)
    with contextlib.suppress(OSError):
        os.rmdir(new_root + layer)
    os.chdir(new_root)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)


def serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (message := socket.recv_fds(requests, 32, 1))[1]:
        pid, [answer] = message[:2]
        try:
            if not os.fork():
                try:
                    requests.close()
                    make_writable(pid.decode(), *sys.argv[1:])
                    os.write(answer, DONE)
                except Exception as error:  # noqa: BLE001
                    os.write(answer, str(error).encode(errors="replace"))
                finally:
                    os.close(answer)
                    os._exit(0)
        finally:
            os.close(answer)


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
