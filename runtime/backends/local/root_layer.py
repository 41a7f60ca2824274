"""A root image's writable layer and its host ids."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import trio

from gateway_client.contract.errors import CapacityExhausted, ImageUnusable
from runtime.agent.confine import closing
from runtime.backends.local.root_layer_script import DONE

LAYER = "/.layer"
"""Where a container has the folder of its changes, until that becomes part of its root."""
BASE_LAYER = f"{LAYER}/base"
"""Where it has the same folder of its base, if it has one."""
ID_COUNT = 65536
IDS_FILE = "ids"
"""In a sandbox's folder: the first of its host ids."""

_SCRIPT = Path(__file__).with_name("root_layer_script.py")
_choosing = threading.Lock()


def take_ids(folder: Path, first_id: int) -> None:
    """Give the sandbox the lowest range that no sandbox beside it has.

    On a kernel without idmapped layers, Podman copies an image for each range, so few are used.
    """
    with _choosing:
        taken = {ids_of(each) for each in folder.parent.iterdir()}
        free = (each for each in range(first_id, 2**31, ID_COUNT) if each not in taken)
        if (chosen := next(free, None)) is None:
            raise CapacityExhausted("no host ids are left above local.first_root_uid")
        record_ids(folder, chosen)


def record_ids(folder: Path, first_id: int) -> None:
    """Store the first of the sandbox's host ids."""
    with (folder / IDS_FILE).open("w") as file:
        print(first_id, file=file, flush=True)
        os.fsync(file)


def ids_of(folder: Path) -> int | None:
    """The first of the sandbox's host ids, if it has a range."""
    try:
        return int((folder / IDS_FILE).read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


class LayerMaker:
    """Gives containers their layers, through one helper process that ends with the daemon."""

    def __init__(self, allows_user_namespaces: bool) -> None:
        self._command = [
            sys.executable,
            "-I",
            "-S",
            str(_SCRIPT),
            LAYER,
            f"{allows_user_namespaces:d}",
        ]
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting = threading.Lock()

    async def make_writable(self, pid: int) -> None:
        """Put the layer in place for the container whose agent this is, or raise ImageUnusable."""
        if (said := await trio.to_thread.run_sync(self._ask, pid)) != DONE:
            cause = said.decode(errors="replace") or "its helper was killed"
            raise ImageUnusable(
                f"this host cannot give a root image its writable layer ({cause}). That needs Linux"
                " 5.11, and under systemd, RestrictNamespaces=user mnt in the daemon's unit"
            )

    def _ask(self, pid: int) -> bytes:
        reading, writing = os.pipe()
        with open(reading, "rb") as answer:
            with closing(writing), self._starting:
                socket.send_fds(self._requests(), [b"%d" % pid], [writing])
            return answer.read()

    def _requests(self) -> socket.socket:
        if self._helper and self._helper[0].poll() is None:
            return self._helper[1]
        ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its:
            variables = {
                name: text for name, text in os.environ.items() if name == "LD_LIBRARY_PATH"
            }
            process = subprocess.Popen(
                self._command, stdin=its.fileno(), env=variables, start_new_session=True
            )
        self._helper = process, ours
        weakref.finalize(self, _end, process, ours)
        return ours


def _end(helper: subprocess.Popen[bytes], requests: socket.socket) -> None:
    requests.close()
    helper.kill()
    helper.wait()
