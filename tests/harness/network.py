import contextlib
import subprocess
import sys
from pathlib import Path

from tests.harness.installs import CHECKOUT, Account, run

OWN, SECOND_OWN, PUBLIC, PRIVATE = "11.0.0.1", "11.0.0.3", "11.0.0.2", "10.9.0.2"


def resolving(folder, names):
    """The variables under which a program finds these names, each with its address."""
    hosts = folder / "hosts"
    hosts.write_text("".join(f"{address} {name}\n" for name, address in names))
    [library] = Path("/usr/lib").glob("*/libnss_wrapper.so")
    return {"LD_PRELOAD": str(library), "NSS_WRAPPER_HOSTS": str(hosts)}


class Network(contextlib.ExitStack):
    """Two network namespaces and a cable: the daemon's host, and all the world that it has.

    So addresses that count as public can be called with no packet leaving the machine.
    """

    def __init__(self, folder, names):
        super().__init__()
        self._folder, self._names = folder, names

    def __enter__(self):
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
        host, world = self._start(holder), self._start(holder)
        self._in_host = ["nsenter", "--net", f"--target={host.pid}"]
        self._in_world = ["nsenter", "--net", f"--target={world.pid}"]
        run(
            *self._in_host,
            *f"ip link add name near type veth peer name far netns {world.pid}".split(),
        )
        for place, device, addresses in (
            (self._in_host, "near", [OWN, SECOND_OWN, "10.9.0.1"]),
            (self._in_world, "far", [PUBLIC, PRIVATE]),
        ):
            for address in addresses:
                run(*place, "ip", "address", "add", f"{address}/24", "dev", device)
            run(*place, "ip", "link", "set", device, "up")
        for place in (self._in_host, self._in_world):
            self._start([*place, sys.executable, "-m", "tests.harness.origins", "0.0.0.0", "80"])
        self.program = self._write_program()
        return self

    def _write_program(self):
        """`exec-service` in the host's namespace, with `names` for its DNS."""
        program = self._folder / "exec-service"
        variables = " ".join(map("=".join, resolving(self._folder, self._names).items()))
        enter = " ".join(self._in_host)
        program.write_text(f'#!/bin/sh\nexec {enter} env {variables} {Account().program} "$@"\n')
        program.chmod(0o755)
        return program

    def _start(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, cwd=CHECKOUT, **pipes))
        self.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process
