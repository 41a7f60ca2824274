import contextlib
import ctypes
import json
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import yaml

from gateway_client import State, SyncComputeClient
from gateway_client.contract import signing
from runtime.backends.layout import WRITABLE
from runtime.backends.local.init import freezer_of
from runtime.backends.local.oci_runtimes import is_gvisor
from runtime.backends.local.podman_service import podman_command
from tests.harness.forks import Fork
from tests.harness.installs import CHECKOUT, IMAGE, Account, run
from tests.harness.waiting import free_port, wait_for

_PIDFD_GETFD = 438


class Daemon:
    """`exec-service serve` in a process of its own, with a Podman service if it needs one.

    With an `account` it is that account's installed program, and otherwise a fork.
    """

    def __init__(self, runtime="process", settings=None, account=None):
        self.runtime = runtime
        self.account = account or Account()
        self.folder = Path(tempfile.mkdtemp(prefix="exec-test-"))
        os.chown(self.folder, self.account.uid, -1)
        (self.folder / "skills").mkdir()
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.secret, self.admin_token = secrets.token_hex(16), secrets.token_hex(16)
        self.settings = {
            "server.port": port,
            "server.drain_seconds": 2,
            "auth.hmac_secret": "${SIGNING_SECRET}",
            # The tests of authentication fail it hundreds of times, from one address.
            "throttle.auth_failures_per_minute": 10**6,
            "object_storage.backend": "directory",
            "local.runtime": runtime,
            "local.podman_socket": "podman.sock",
            "local.allow_process_sandbox": runtime == "process",
            "local.max_envs_per_user": 20,
            "local.min_free_bytes": "64Mi",
            "images.default": IMAGE,
            "workdirs.root": "workdirs",
            "workdirs.min_free_bytes": "64Mi",
            "skills.root": "skills",
        }
        if runtime == "process" or self.account.uid:
            self.settings["local.accept_unenforced_limits"] = ["cpu", "memory"]
        if self.account.uid:
            self.settings["local.accept_unenforced_limits"].append("disk")
        self.settings |= settings or {}
        self.client = SyncComputeClient(self.url, self.secret, self.admin_token, retry_seconds=0)
        self.http = httpx.Client(base_url=self.url, timeout=60, verify=False)
        self.process = self.podman = None
        self._runtime_services = []
        self.create_options = {}
        # Set, it is run in place of a fork. `prepare` is called in the fork first.
        self.program = account and [account.program]
        self.prepare = None
        self.variables = {"SIGNING_SECRET": self.secret, "EXECUTION_ADMIN_TOKEN": self.admin_token}
        self.client_variables = {
            "EXECUTION_SERVICE_URL": self.url,
            "EXECUTION_HMAC_SECRET": self.secret,
            "EXECUTION_ADMIN_TOKEN": self.admin_token,
        }

    def __enter__(self):
        if self.runtime == "podman":
            self.start_podman()
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.client.close()
        self.http.close()
        self.stop()
        for folder in self.sandbox_folders():
            with contextlib.suppress(OSError):
                self.kill_agent(folder.name)
        if self.podman:
            if leftovers := self.containers():
                self.account.run(*podman_command(), "rm", "--force", *leftovers)
            for service in (self.podman, *self._runtime_services):
                service.terminate()
                service.wait()
        unmount_below(self.folder)
        subprocess.run(["chmod", "-R", "u+rwX", self.folder], capture_output=True)
        run("rm", "-rf", self.folder)

    def start_podman(self):
        self.podman = self._serve_podman("podman.sock")

    def offer_gvisor(self, name="gvisor", change=lambda wrapper: wrapper):
        """Offer the shipped wrapper, around the runsc that is first on PATH."""
        wrapper = (CHECKOUT / "deploy/runtimes/gvisor").read_text()
        program = self.folder / name
        program.write_text(change(wrapper).replace("exec runsc", f"exec {shutil.which('runsc')}"))
        program.chmod(0o755)
        self.offer_runtime(name, program)

    def offer_runtime(self, name, program):
        """Set an OCI runtime up as docs/runtimes.md says, but in a config of this daemon's own."""
        config = self.folder / "containers.conf"
        with config.open("a") as file:
            file.write("" if file.tell() else "[engine.runtimes]\n")
            file.write(f'{name} = ["{program}"]\n')
        self.account.options["env"]["CONTAINERS_CONF"] = str(config)
        self._runtime_services.append(self._serve_podman(f"podman-{name}.sock", "--runtime", name))

    def _serve_podman(self, socket_name, *options):
        socket_path = self.folder / socket_name
        socket_path.unlink(missing_ok=True)
        serve = ["system", "service", "--time=0", f"unix://{socket_path}"]
        service = self._spawn([*podman_command(), *options, *serve], "podman.log")
        wait_for(socket_path.exists, "Podman")
        return service

    def start(self):
        self.process = self.launch()
        wait_for(self._is_up, "the daemon", 60)

    def launch(self, command="serve"):
        document = {}
        for key, value in self.settings.items():
            *sections, name = key.split(".")
            section = document
            for each in sections:
                section = section.setdefault(each, {})
            section[name] = value
        config = self.folder / "config.yaml"
        config.write_text(yaml.safe_dump(document))
        arguments = [command, "--config", config]
        if self.program:
            return self._spawn([*self.program, *arguments], "log", self.variables)
        (log := self.folder / "log").touch()
        variables = self.account.options["env"] | self.variables
        return Fork(arguments, self.folder, variables, log, self.prepare)

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            try:
                return self.process.wait(40)
            except BaseException:
                # One that stayed would keep the test run from ending.
                self.process.kill()
                raise
        return None

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()

    def create(self, user_id="ada", thread_id="t1", **options):
        # A test that expects a refusal must not wait for room.
        options = {"wait_seconds": 0} | self.create_options | options
        return self.client.create_environment(user_id=user_id, thread_id=thread_id, **options)

    def signed(self, tool, auth=None, **fields):
        context = {"user_id": "ada", "thread_id": "t1", "issued_at": int(time.time())}
        context |= {"nonce": secrets.token_hex(8), **(auth or {})}
        body = {"auth_context": context, **fields}
        path = tool if tool.startswith("/") else f"/tools/{tool}"
        context["token"] = signing.sign(self.secret, "POST", path, body)
        return body

    def post(self, tool, auth=None, **fields):
        """A signed call that bypasses the client and its checks."""
        return self.http.post(f"/tools/{tool}", json=self.signed(tool, auth, **fields))

    def warm_ids(self):
        listed = self.client.list_all_environments(state=State.WARM_IDLE).environments
        return {each.environment_id for each in listed}

    def usage_of(self, environment):
        records = self.client.list_pending_usage(limit=1000).records
        return [each for each in records if each.environment_id == environment.environment_id]

    def state_of(self, environment):
        return self.client.get_environment_status(environment).state

    def log_text(self):
        return (self.folder / "log").read_text()

    def assert_no_traceback(self, since=0):
        found = [line for line in self.log_text()[since:].splitlines() if "Traceback" in line]
        assert not found, "\n".join(found).replace("\\n", "\n")

    def log_lines(self):
        return [json.loads(line) for line in self.log_text().splitlines()]

    @property
    def _runtime_root(self):
        return self.folder / self.settings.get("local.runtime_root", "data/sandboxes")

    def sandbox_folders(self):
        return list(self._runtime_root.glob("*/*_*"))

    def sandbox_folder(self, environment_id):
        return next(self._runtime_root.glob(f"*/{environment_id}"), None)

    def has_sandbox(self, environment_id):
        has_folder = self.sandbox_folder(environment_id) is not None
        return has_folder or f"exec-{environment_id}" in self.containers()

    def has_file(self, environment_id, path):
        return self._on_host(environment_id, path).exists()

    def make_file(self, environment_id, path):
        with contextlib.suppress(FileNotFoundError):
            self._on_host(environment_id, path).touch()

    def drop_channel(self, environment_id):
        with self.agent_socket(environment_id) as channel:
            channel.shutdown(socket.SHUT_RDWR)

    def agent_memory(self, environment_id):
        return memory_of(self.agent_pid(environment_id))

    def _on_host(self, environment_id, path):
        root, _, name = path.rpartition("/")
        return (self.sandbox_folder(environment_id) or self.folder) / WRITABLE[root] / name

    def containers(self):
        if self.runtime != "podman":
            return []
        return [
            name
            for instance in self.folder.glob("data/sandboxes/*")
            if not instance.suffix
            for name in self.account.run(
                *(*podman_command(), "ps", "--all", "--format={{.Names}}"),
                f"--filter=label=exec-service.instance={instance.name}",
            ).split()
        ]

    def agent_pid(self, environment_id):
        """Raises OSError unless the recorded process is still the agent, or gVisor around it."""
        pid = int((self.sandbox_folder(environment_id) / "init").read_text().split()[0])
        if Path(f"/proc/{pid}/comm").read_text() != "exec-agent\n" and not is_gvisor(pid):
            raise ProcessLookupError(pid)
        return pid

    def children_of_agent(self, environment_id):
        if is_gvisor(pid := self.agent_pid(environment_id)):
            listed = subprocess.run(_runsc(pid, "ps", "--format=json"), capture_output=True)
            return [each for each in json.loads(listed.stdout or "[]") if each != 1]
        return subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True).stdout.split()

    def signal_agent(self, environment_id, number):
        if is_gvisor(pid := self.agent_pid(environment_id)):
            run(*_runsc(pid, "kill"), number.name)
        else:
            os.kill(pid, number)

    def kill_agent(self, environment_id, just_before=lambda: None):
        pidfd = os.pidfd_open(self.agent_pid(environment_id))
        try:
            freezer = freezer_of(self.sandbox_folder(environment_id) / "init")
            just_before()
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            # The runtime deletes the cgroup of a sandbox that has ended.
            with contextlib.suppress(OSError):
                if freezer and freezer.is_engaged:
                    freezer.kill()
            assert select.select([pidfd], [], [], 30)[0], "the agent did not die"
        finally:
            os.close(pidfd)

    def agent_socket(self, environment_id):
        """A copy of the agent's own end of the channel, with which a test can act as the agent."""
        pid = self.agent_pid(environment_id)
        with contextlib.ExitStack() as stack:
            pidfd = os.pidfd_open(pid)
            stack.callback(os.close, pidfd)
            for number in range(3, 1024):
                fd = ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, number, 0)
                if fd < 0:
                    continue
                if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                    found = stack.enter_context(socket.socket(fileno=fd))
                    with contextlib.suppress(OSError):
                        if str(found.getpeername()).endswith("/daemon.sock"):
                            return socket.socket(fileno=os.dup(fd))
                else:
                    os.close(fd)
        raise AssertionError("the agent has no channel")

    def delete_sandbox(self, environment_id):
        """As if the host had lost it. The folder goes first, or the daemon might reopen it."""
        folder, lost = self.sandbox_folder(environment_id), self.folder / "lost"
        self.kill_agent(environment_id, lambda: folder.rename(lost))
        delete_folder(lost)

    def _spawn(self, command, log_name, variables=None):
        options = self.account.options | {"env": self.account.options["env"] | (variables or {})}
        options["cwd"] = self.folder
        with (self.folder / log_name).open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, **options)

    def _is_up(self):
        assert self.process.poll() is None, self.log_text()
        return self.client.check_health()


def _runsc(pid, *command):
    """A command of runsc's for the container whose kernel is this process."""
    _, root, *_, container_id, _ = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return ["runsc", root, *command, container_id]


def mounts_below(folder):
    lines = Path("/proc/self/mounts").read_text().splitlines()
    targets = (line.split()[1].replace(r"\040", " ") for line in lines)
    return [target for target in targets if target.startswith(f"{folder}/")]


def unmount_below(folder):
    """What a reboot does to sandboxes' volumes."""
    for target in reversed(mounts_below(folder)):
        run("umount", "--lazy", target)


def delete_folder(folder):
    """Delete a folder that may hold sandboxes' volumes."""

    def is_deleted():
        # Podman goes on with a start that a killed daemon asked for, and may add files.
        unmount_below(folder)
        shutil.rmtree(folder, ignore_errors=True)
        return not os.path.lexists(folder)

    wait_for(is_deleted, f"{folder} to go")


def memory_of(pid, field="VmHWM"):
    """In bytes. VmHWM is the peak."""
    status = Path(f"/proc/{pid}/status").read_text().split()
    return int(status[status.index(f"{field}:") + 1]) * 1024


def reset_peak_memory(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
