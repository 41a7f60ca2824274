"""The `process` runtime: bubblewrap over the host's own /usr. It has no cgroup of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import trio

from gateway_client.contract.errors import BackendUnavailable, ImageUnusable
from gateway_client.contract.paths import WORKSPACE
from runtime.agent.places import E2B_HOME
from runtime.backends.base import SandboxSpec
from runtime.backends.bundle import AGENT_VARIABLES, agent_arguments
from runtime.backends.layout import shared_memory_bytes
from runtime.backends.local import security_modules, shared_memory
from runtime.backends.local.engine import Image
from runtime.backends.local.folder import SandboxFolder
from runtime.backends.local.trees import delete_tree

_PATH = "/usr/local/bin:/usr/bin:/bin"
# Debian has no `python`.
_ALIASES = "/.exec/bin"
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Of /etc, only what programs need to start. The rest may hold the host's secrets.
_SYSTEM_FILES = (
    *("alternatives", "fonts", "ld.so.cache", "localtime", "matplotlibrc", "os-release"),
    *("ssl/certs", "pki/tls/certs", "pki/ca-trust/extracted"),
)
_CERTIFICATE_FOLDERS = ("ssl", "pki", "pki/tls", "pki/ca-trust")
# /usr is read-only here, so pip installs under $HOME and cannot break the system.
_VARIABLES = {"PATH": f"{_PATH}:{_ALIASES}", "PIP_BREAK_SYSTEM_PACKAGES": "1", **AGENT_VARIABLES}


def bubblewrap_arguments(
    spec: SandboxSpec, folder: SandboxFolder, allows_user_namespaces: bool = False
) -> list[str]:
    has_network, shared_bytes = spec.has_network, shared_memory_bytes(spec.resources.memory_bytes)
    agent = ("python3", *agent_arguments(has_network, allows_user_namespaces))
    arguments = [
        *("--unshare-pid", "--unshare-ipc", "--unshare-uts"),
        *([] if has_network else ["--unshare-net"]),
        *("--unshare-cgroup-try", "--as-pid-1", "--new-session", "--hostname", "sandbox"),
        *("--cap-drop", "ALL", "--chdir", "/", "--proc", "/proc", "--dev", "/dev"),
        *("--perms", "1777", "--size", str(shared_bytes), "--tmpfs", "/dev/shm"),
    ]
    for name in (
        "/etc",
        "/home",
        "/.exec",
        _ALIASES,
        *(f"/etc/{each}" for each in _CERTIFICATE_FOLDERS),
    ):
        arguments += ["--perms", "755", "--dir", name]
    arguments += ["--symlink", shutil.which("python3", path=_PATH) or "", f"{_ALIASES}/python"]
    arguments += ["--symlink", WORKSPACE, E2B_HOME]
    for name in _SYSTEM_FOLDERS:
        if Path(name).is_symlink():
            arguments += ["--symlink", os.readlink(name), name]
        else:
            arguments += ["--ro-bind-try", name, name]
    for name in (*_SYSTEM_FILES, *(["resolv.conf"] if has_network else [])):
        arguments += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
    for mount in folder.mounts():
        arguments += ["--ro-bind" if mount.read_only else "--bind", str(mount.source), mount.target]
    arguments += ["--remount-ro", "/", "--remount-ro", "/dev"]
    uid = str(folder.inner_uid)
    if folder.host_uid is None:
        return [*arguments, "--unshare-user", "--uid", uid, "--gid", uid, "--", *agent]
    # A user namespace made by root would map the sandbox's user to root on the host.
    for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP"):
        arguments += ["--cap-add", capability]
    return [
        *arguments,
        *("--", "setpriv", "--reuid", uid, "--regid", uid, "--clear-groups", "--no-new-privs"),
        *("--inh-caps=-all", "--bounding-set=-all", "--", *agent),
    ]


class BubblewrapEngine:
    python: tuple[str, ...] = ("python3",)
    _can_unshare = os.geteuid() == 0

    def __init__(self, allows_user_namespaces: bool = False) -> None:
        self._allows_user_namespaces = allows_user_namespaces
        # Each waits outside its sandbox for the agent to end, and is kept only to be reaped.
        self._monitors: dict[str, subprocess.Popen[bytes]] = {}

    async def check(self) -> None:
        program = _bubblewrap()
        if not self._can_unshare:
            await _require_user_namespaces(program)
            self._can_unshare = True
        if not shutil.which("python3", path=_PATH):
            raise BackendUnavailable(f"the process runtime needs python3 in {_PATH}; install it")

    async def prepare_images(self, images: Sequence[str]) -> None:
        pass

    async def prepare(self, image_id: str, is_root: bool) -> None:
        pass

    async def image_id(self, image: str) -> str:
        return "the host's own programs"

    async def find_image(self, image: str) -> Image | None:
        return None

    async def launch(
        self, spec: SandboxSpec, folder: SandboxFolder, image: Image | None, to_collect: bool
    ) -> tuple[str, int]:
        if spec.is_root or spec.oci_runtime:
            raise ImageUnusable("root images and OCI runtimes need local.runtime: podman")
        arguments = bubblewrap_arguments(spec, folder, self._allows_user_namespaces)
        monitor, report = await trio.to_thread.run_sync(_spawn, folder, arguments)
        self._monitors[spec.sandbox_id] = monitor
        if not report:
            raise BackendUnavailable(f"bubblewrap failed: {folder.log_tail()}")
        pid = json.loads(report)["child-pid"]
        await trio.to_thread.run_sync(
            _limit_shared_memory, monitor, pid, shared_memory_bytes(spec.resources.memory_bytes)
        )
        return str(pid), pid

    async def delete_folder(self, path: Path) -> None:
        await delete_tree(path)

    async def discard(self, sandbox_id: str) -> None:
        if monitor := self._monitors.pop(sandbox_id, None):
            monitor.kill()
            await trio.to_thread.run_sync(monitor.wait)

    async def list_sandboxes(self) -> set[str]:
        return set(self._monitors)


def _bubblewrap() -> str:
    if program := shutil.which("bwrap"):
        return program
    raise BackendUnavailable("bwrap was not found; install the package bubblewrap")


async def _require_user_namespaces(program: str) -> None:
    trial = [program, "--unshare-user", "--unshare-net", "--ro-bind", "/", "/", "true"]
    ended = await trio.run_process(trial, capture_stderr=True, check=False)
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip()
        fix = security_modules.user_namespace_fix(program)
        raise BackendUnavailable(f"this user cannot start a sandbox ({said}). {fix}")


def _limit_shared_memory(monitor: subprocess.Popen[bytes], pid: int, size: int) -> None:
    """bubblewrap has no option for a tmpfs's inodes. No user code runs before this returns."""
    # If the sandbox has ended, `attach` says why.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        # Its mounts are complete once it runs another program.
        while Path(f"/proc/{pid}/comm").read_text() == "bwrap\n":
            if monitor.poll() is not None:
                return
            time.sleep(0.001)
        try:
            shared_memory.remount(pid, size)
        except (BackendUnavailable, PermissionError):
            os.kill(pid, signal.SIGKILL)
            raise


def _spawn(folder: SandboxFolder, arguments: list[str]) -> tuple[subprocess.Popen[bytes], bytes]:
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as report:
        with open(write_end, "wb"), folder.agent_log.open("wb") as log:
            monitor = subprocess.Popen(
                [_bubblewrap(), "--info-fd", str(write_end), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[write_end],
                env=_VARIABLES,
                start_new_session=True,
            )
        return monitor, report.read()
