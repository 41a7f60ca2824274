"""The agent's operations and its start-up."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable

from gateway_client.contract import paths
from runtime.agent import confine, gauges, helper, link, linux, places, seccomp, users
from runtime.agent.commands.runner import Commands
from runtime.agent.disk import Disk
from runtime.agent.execution import Execution
from runtime.agent.image import Image
from runtime.agent.loop import Loop
from runtime.agent.ports import Ports
from runtime.agent.processes import Processes
from runtime.agent.records import Records, Reply, Work
from runtime.agent.router import Router, loaded_on_use
from runtime.agent.snapshots.handlers import Snapshots
from runtime.protocol import control, files, ports, watching
from runtime.protocol.messages import Done, Request, Route

# A Pod's second container runs as the same user, so its processes count against the limit too.
_HELPER_PROCESSES = 3


class Agent:
    def __init__(
        self,
        loop: Loop,
        unseen_processes: int,
        has_proxy: bool,
        on_first_user: Callable[[], object] = lambda: None,
    ) -> None:
        self._loop = loop
        self._on_first_user = on_first_user
        children = Processes(loop)
        self._commands = Commands(loop, children, unseen_processes)
        self._disk = Disk(loop, self._commands.has_processes, self._commands.kill_all)
        self._records = Records(f"{places.STATE}/keys")
        self._execution = execution = Execution(
            loop, self._commands, self._disk, self._records.has_predecessor
        )
        self._has_proxy = has_proxy
        self._snapshots = Snapshots(loop, self._records, lambda: execution.image.write_settings())
        self._image: Image | None = None
        self._deadline: object = None
        self._has_had_a_user = False

        def load_file_routes() -> list[Route]:
            from runtime.agent.files.routes import file_routes

            return file_routes(loop, self._disk, children, self._once, self._as_its_user)

        routes = [
            control.Configure.handled_by(self._configure),
            control.Inspect.handled_by(self._inspect),
            control.Measure.handled_by(self._measure),
            control.Halt.handled_by(self._halt),
            files.UnpackImageFiles.handled_by(self._unpack_image_files),
            ports.ConnectPort.handled_by(Ports(loop, has_proxy).connect),
            *loaded_on_use([watching.WatchFiles], self._load_watch_route),
            *execution.routes(),
            *loaded_on_use(files.IN_AGENT, load_file_routes),
            *self._snapshots.routes(),
        ]
        self.router = Router(routes, self._once)

    def _as_its_user(self, route: Route) -> Route:
        kind, handler = route

        def handle(call: Request[object], *stream: object) -> Awaitable[object]:
            return users.run_as(self._execution.image.user(call.user), handler(call, *stream))

        return (kind, handle) if users.IS_ROOT else route

    async def _once(self, key: str, fingerprint: str, work: Work) -> Reply:
        async def if_running() -> Reply:
            self._execution.require_running()
            return await work()

        return await self._records.once(key, fingerprint, if_running)

    async def _configure(self, call: control.Configure) -> control.Configured:
        execution, workdir = self._execution, call.workdir
        if call.inspect and not self._is_pristine():
            return control.Configured(commands_started=0)
        execution.commands_started = max(execution.commands_started, call.commands_started)
        if self._image is None:
            self._image = execution.image = Image(self._has_proxy, call.cpus)
            self._commands.usual_user = self._image.default_user
            confine.also_readable.append(os.path.realpath(self._image.working_dir))
        execution.variables = call.variables
        if call.authority:
            self._image.trust(call.authority, call.data)
        if workdir and self._records.has_predecessor:
            # It was measured before the first agent's commands ran.
            workdir.pop("used_bytes", None)
        self._disk.configure(call.disk_bytes, call.floor_bytes, workdir)
        largest_file = max(call.disk_bytes, workdir["quota_bytes"] if workdir else 0)
        self._commands.rlimits = {resource.RLIMIT_FSIZE: largest_file, resource.RLIMIT_CORE: 0}
        self._commands.process_limit = call.processes
        # The kernel counts this by user, and sandboxes that share files are one user.
        if call.processes and not call.has_process_cgroup:
            self._commands.rlimits[resource.RLIMIT_NPROC] = call.processes
        self._loop.call_later(0, self._prepare_first_command)
        execution.must_report_restart &= not call.restart_is_known
        if (call.seconds_left or 0) > 0 and not call.is_pausing:
            self._snapshots.let_user_code_run()
        self._loop.cancel(self._deadline)
        if call.seconds_left is not None:
            if not self._has_had_a_user:
                self._on_first_user()
            self._has_had_a_user = True
            at_deadline = control.Halt(ending="timeout")
            self._deadline = self._loop.call_later(
                call.seconds_left, lambda: self._loop.start(self._halt(at_deadline))
            )
        return control.Configured(
            commands_started=execution.commands_started,
            background_count=execution.background.running_count,
            is_halted=execution.is_halted,
            is_pristine=call.inspect,
            working_dir=paths.escape_path(self._image.working_dir),
            has_image_files=os.path.exists(places.IMAGE_FILES),
        )

    def _prepare_first_command(self) -> None:
        """It comes after the answer, while the daemon and its caller are at work."""
        execution = self._execution
        if not (
            execution.is_halted or execution.commands_started or self._commands.has_processes()
        ):
            self._commands.prepare()

    async def _inspect(self, _: control.Inspect) -> control.Freshness:
        return control.Freshness(is_pristine=self._is_pristine())

    def _is_pristine(self) -> bool:
        folders = (*paths.TOOL_ROOTS, places.INPUTS, *(() if users.IS_ROOT else [places.HOME]))
        names = {f"{each}/{name}" for each in folders for name in os.listdir(each)}
        is_empty = all(os.stat(each).st_nlink for each in folders) and names <= {places.IMAGE_FILES}
        return is_empty and not self._has_had_a_user

    async def _unpack_image_files(self, _: files.UnpackImageFiles) -> Done:
        from runtime.agent.files import image_files  # It loads tarfile.

        await image_files.unpack(self._loop)
        await self._disk.refresh(os.path.getsize(places.IMAGE_FILES))
        return Done()

    def _load_watch_route(self) -> list[Route]:
        from runtime.agent.watching.watches import Watches

        watches = Watches(self._loop)

        def read(call: watching.WatchFiles) -> Awaitable[watching.Changes]:
            return watches.read(call, self._execution.image.user(call.user))

        return [watching.WatchFiles.handled_by(read)]

    async def _measure(self, _: control.Measure) -> control.Measurement:
        return await gauges.measure(self._loop, await self._disk.used())

    async def _halt(self, call: control.Halt) -> control.Halted:
        self._execution.is_halted = True
        await self._commands.halt(call.ending)
        return control.Halted(
            commands_started=self._execution.commands_started,
            totals=gauges.totals(self._disk.last_used),
        )


def main(network: str) -> None:
    """`network` is "direct" or "proxy", and in a Pod "pod-direct" or "pod-proxy"."""
    # The agent signals every process that it can see, which is only safe in a sandbox of its own.
    if os.getpid() != 1:
        raise SystemExit("the agent must be PID 1 of its sandbox")
    users.require_user_namespace()
    # The filter would disable sudo. The backend refuses a root image's user namespaces itself.
    if seccomp.ALLOW_OPTION not in sys.argv and not users.IS_ROOT:
        seccomp.forbid_user_namespaces()
    linux.set_dumpable(False)
    linux.set_name("exec-agent")
    # From inside its namespace, PID 1 receives only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    loop = Loop()
    has_proxy = network.endswith("proxy")
    if network.startswith("pod"):
        _empty_shared_memory()
        to_helper = link.call_helper()
        agent = Agent(loop, _HELPER_PROCESSES, has_proxy, lambda: to_helper.send(helper.HAS_USER))
        link.take_from_helper(loop, agent.router, to_helper)
    else:
        proxy = helper.listen_for_proxy() if network == "proxy" else None
        link.dial(loop, Agent(loop, 0, has_proxy).router, proxy)
    loop.run()


def _empty_shared_memory() -> None:
    """A Pod's /dev/shm outlives its containers, and what is left there still takes its memory."""
    from runtime.agent.files import reshaping

    with contextlib.suppress(OSError), os.scandir("/dev/shm") as entries:
        for entry in entries:
            for _removed in reshaping.removing(entry.path):
                pass
