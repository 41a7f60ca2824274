"""The tools that work in a running sandbox, gathered from the classes that handle them."""

import contextlib
from collections.abc import AsyncIterator

from gateway_client.contract import tools
from gateway_client.contract.diagnostics import ResourceUsage
from gateway_client.contract.fields import AsUser
from gateway_client.contract.watching import WatchFilesRequest, WatchFilesResponse
from runtime.backends.connection import ANSWER_SECONDS
from runtime.backends.sandbox import Sandbox
from runtime.protocol.control import Measure
from runtime.protocol.watching import WatchFiles
from supervisor.environments.tools.background import BackgroundTools
from supervisor.environments.tools.commands import CommandTools
from supervisor.environments.tools.event_log import EventLog
from supervisor.environments.tools.files import SandboxFiles
from supervisor.environments.tools.gate import Gate
from supervisor.environments.tools.sessions import SessionTools
from supervisor.environments.tools.terminals import TerminalTools
from supervisor.environments.transfer.file_sync import FileSync
from supervisor.files.handlers import FileHandlers
from supervisor.model import internal_tools
from supervisor.model.calls import BoundHandlers, Call, Handlers
from supervisor.model.settings import LimitSettings

_ON_FILES = {*SandboxFiles.handlers.methods, *FileHandlers.handlers.methods}
_ONLY_WATCHING = {
    tools.LIST_COMMANDS,
    tools.LIST_TERMINALS,
    tools.READ_COMMAND_OUTPUT,
    tools.WAIT_COMMAND,
    tools.GET_RESOURCE_USAGE,
    tools.EXTEND_ENVIRONMENT,
    tools.WATCH_FILES,
    internal_tools.READ_CELL,
}


class SandboxTools:
    handlers = Handlers["SandboxTools"]()

    def __init__(
        self,
        sandbox: Sandbox,
        limits: LimitSettings,
        events: EventLog,
        file_sync: FileSync,
        own: BoundHandlers,
    ) -> None:
        """`own` has the handlers of the environment's task, such as `extend_environment`."""
        self.file_sync = file_sync
        self.sandbox = sandbox
        self.commands = CommandTools(sandbox, limits, events)
        self.background = BackgroundTools(self.commands)
        self._limits = limits
        self._gate = Gate()
        self.table: BoundHandlers = {
            **SandboxTools.handlers.bind(self),
            **CommandTools.handlers.bind(self.commands),
            **BackgroundTools.handlers.bind(self.background),
            **SessionTools.handlers.bind(SessionTools(self.commands)),
            **TerminalTools.handlers.bind(TerminalTools(self.commands)),
            **dict.fromkeys(_ON_FILES, self._use_files),
            **FileSync.handlers.bind(file_sync),
            **own,
        }

    async def dispatch(self, call: Call, request: object) -> object:
        """Run the call's handler. One that could change a file waits for a snapshot to end."""
        handler = self.table[call.tool]
        if call.tool in _ON_FILES and call.tool not in tools.DOWNLOADS:
            async with self._gate.inside():
                return await handler(call, request)
        if call.tool not in _ONLY_WATCHING:
            await self._gate.pass_through()
        return await handler(call, request)

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """For a snapshot: no file tool or sync runs beside the block, and no command starts."""
        async with self._gate.closed(), self.file_sync.suspended():
            yield

    async def until_not_alone(self) -> None:
        """Wait for the end of a snapshot that is under way."""
        await self._gate.pass_through()

    async def _use_files(self, call: Call, request: AsUser) -> object:
        """Each call gets a view of the files as its user."""
        user = self.sandbox.checked_user(request.user)
        files = SandboxFiles(self.sandbox.agent, self._limits, user)
        if own := SandboxFiles.handlers.methods.get(call.tool):
            return await own(files, call, request)
        shared = FileHandlers.handlers.methods[call.tool]
        return await shared(FileHandlers(files, self._limits), call, request)

    @handlers.add(tools.WATCH_FILES)
    async def watch_files(self, _: Call, request: WatchFilesRequest) -> WatchFilesResponse:
        """Not among the file tools, since a snapshot must not wait for a long poll."""
        watch = WatchFiles(
            path=request.path,
            cursor=request.cursor,
            wait=request.wait_seconds,
            exclude=request.exclude,
            user=self.sandbox.checked_user(request.user),
        )
        return await self.sandbox.agent.call(watch, answer_within=watch.wait + ANSWER_SECONDS)

    @handlers.add(tools.GET_RESOURCE_USAGE)
    async def measure(self, _: Call, __: object) -> ResourceUsage:
        measured = await self.sandbox.agent.call(Measure())
        limits = self.sandbox.spec.resources
        return ResourceUsage(
            **vars(measured),
            cpu_limit=limits.cpus,
            memory_limit_bytes=limits.memory_bytes,
            process_limit=limits.processes,
            disk_limit_bytes=limits.disk_bytes,
        )
