"""Admits, runs and counts user code: commands, background commands, terminals, calls to sessions.

Commands are counted here, because only the agent knows whether code started. A refused call does
not count, and a replayed one never gets this far. The daemon follows the count through
`WatchActivity`, stores a copy, and hands it to the next agent if this one dies.
"""

from __future__ import annotations

import contextlib
import os

from gateway_client.contract import errors, paths
from runtime.agent import confine, users
from runtime.agent.commands.background import Background
from runtime.agent.commands.runner import Command, Commands, shell_program
from runtime.agent.commands.subreaper import memory_file
from runtime.agent.disk import Disk
from runtime.agent.image import Image
from runtime.agent.loop import Loop
from runtime.agent.pipes import HeadAndTail, Output
from runtime.agent.router import loaded_on_use
from runtime.agent.sessions.cells import Cells
from runtime.agent.sessions.registry import Sessions
from runtime.agent.sessions.session import Call
from runtime.protocol import IS_BUNDLED, terminals
from runtime.protocol import commands as ops
from runtime.protocol.flow import Stream
from runtime.protocol.messages import Done, Route

if not IS_BUNDLED:
    from runtime.agent.terminals.registry import Terminals

_WARM_UP_SECONDS = 10
_ON_TERMINALS = (
    *(terminals.OpenTerminal, terminals.ListTerminals),
    *(terminals.CloseTerminal, terminals.ConnectTerminal),
)


class Execution:
    """The handlers of the operations in `runtime.protocol.commands` and `.terminals`."""

    def __init__(self, loop: Loop, commands: Commands, disk: Disk, is_restart: bool) -> None:
        self._loop = loop
        self._commands = commands
        self._disk = disk
        self.must_report_restart = is_restart
        self._next_outputs: list[Output] = []
        self._cancelled_runs: set[str] = set()
        self._sessions = Sessions(loop, commands)
        self._cells = Cells(loop)
        self.background = Background(loop, commands)
        self._terminals: Terminals | None = None
        self.variables: dict[str, str] = {}
        self.image: Image
        self.is_halted = False
        self.commands_started = 0

    def routes(self) -> list[Route]:
        """Return the entries for the agent's router."""
        return [
            ops.RunCommand.handled_by(self._run),
            ops.Start.handled_by(self._start),
            ops.ListCommands.handled_by(self.background.list_commands),
            ops.ReadOutput.handled_by(self.background.read),
            ops.DescribeEnding.handled_by(self.background.describe_ending),
            ops.SendInput.handled_by(self.background.send_input),
            ops.Wait.handled_by(self.background.wait),
            ops.Cancel.handled_by(self.background.cancel),
            ops.RunInSession.handled_by(self._run_in_session),
            ops.CloseSession.handled_by(self._sessions.close),
            ops.ReadCell.handled_by(self._cells.read),
            *loaded_on_use(_ON_TERMINALS, self._load_terminal_routes),
            ops.CancelRuns.handled_by(self._cancel_runs),
            ops.WatchActivity.handled_by(self._watch_activity),
            ops.WarmUp.handled_by(self._warm_up),
        ]

    def require_running(self) -> None:
        """Raise EnvironmentNotRunning once user code has been halted."""
        if self.is_halted:
            raise errors.EnvironmentNotRunning("the environment is stopping")

    async def _run(self, request: ops.RunCommand) -> ops.CommandResult:
        command = await self._admit_command(request)
        stdout, stderr = HeadAndTail(request.max_output), HeadAndTail(request.max_output)
        outputs, self._next_outputs = self._next_outputs or self._new_outputs(), []
        outputs[0].sink, outputs[1].sink = stdout.add, stderr.add
        stdin = memory_file(request.data) if request.data else os.open(os.devnull, os.O_RDONLY)
        try:
            streams = (stdin, *(each.write_end for each in outputs))
            await self._commands.run(command, streams, request.timeout)
        finally:
            for output in outputs:
                output.cut()
            self._loop.call_later(0, lambda: self._close_streams(stdin, outputs))
        printed = stdout.content()
        result = ops.CommandResult(
            **vars(command.outcome),
            data=printed + stderr.content(),
            stdout_size=len(printed),
            truncated=stdout.truncated or stderr.truncated,
        )
        await self._note_full_disk(result, command.may_write, command.program.written_bytes)
        return result

    async def _start(self, request: ops.Start) -> ops.OutputPage:
        started = await self.background.start(await self._admit_command(request), request)
        return await started.read(0, request.wait)

    def _load_terminal_routes(self) -> list[Route]:
        from runtime.agent.terminals.registry import Terminals

        own = self._terminals = Terminals(self._loop, self._commands, self.background.changed.send)

        async def open_terminal(request: terminals.OpenTerminal) -> terminals.TerminalState:
            return await own.open(await self._admit_command(request), request)

        return [
            terminals.OpenTerminal.handled_by(open_terminal),
            terminals.ListTerminals.handled_by(own.list_all),
            terminals.CloseTerminal.handled_by(own.close),
            terminals.ConnectTerminal.handled_by(own.connect),
        ]

    async def _run_in_session(self, request: ops.RunInSession) -> ops.SessionResult:
        if request.cwd:
            with confine.explained(f"cwd {request.cwd}"):
                request.cwd = confine.resolve(request.cwd)
                os.stat(f"{request.cwd}/.")
        user = self.image.user(request.user)
        variables = {**self.image.variables(user), **self.variables}
        call = Call(request, variables, user, self._working_dir(user))
        session = self._sessions.get(request.kind, request.name)
        with self._cells.following(session, call):
            try:
                await session.take_turn(call)
                call.may_write = await self._admit(request)
                result = await session.run(call, self._count_start)
            finally:
                session.leave(call)
        await self._note_full_disk(result, call.may_write)
        return result

    async def _cancel_runs(self, request: ops.CancelRuns) -> Done:
        self._cancelled_runs.update(request.run_ids)
        owners = (self._commands, self._sessions)
        await self._loop.gather(each.cancel_runs(self._cancelled_runs) for each in owners)
        return Done()

    async def _watch_activity(self, _: ops.WatchActivity, stream: Stream) -> Done:
        def record() -> bytes:
            busy = self._terminals.busy_count if self._terminals else 0
            return ops.ACTIVITY.pack(self.commands_started, self.background.running_count + busy)

        while True:
            await stream.send(sent := record())
            await self.background.changed.until(lambda: record() != sent)

    async def _warm_up(self, _: ops.WarmUp) -> Done:
        with contextlib.suppress(errors.ExecServiceError, OSError), open(os.devnull, "r+b") as null:
            await self._disk.refresh()
            command = Command(shell_program(":", "/", {}), True, user=self.image.default_user)
            await self._commands.run(command, (null.fileno(),) * 3, _WARM_UP_SECONDS)
        self._next_outputs = self._next_outputs or self._new_outputs()
        return Done()

    def _count_start(self) -> None:
        self.commands_started += 1
        self.background.changed.send()

    def _new_outputs(self) -> list[Output]:
        return [Output(self._loop), Output(self._loop)]

    def _close_streams(self, stdin: int, outputs: list[Output]) -> None:
        """This runs after the answer is sent, and also opens the next command's pipes."""
        os.close(stdin)
        for output in outputs:
            output.finish()
        with contextlib.suppress(OSError):
            self._next_outputs = self._next_outputs or self._new_outputs()

    async def _admit_command(
        self, request: ops.RunCommand | ops.Start | terminals.OpenTerminal
    ) -> Command:
        user, may_write = self.image.user(request.user), await self._admit(request)
        variables = {**self.image.variables(user), **self.variables, **request.variables}
        is_default = request.cwd == paths.escape_path(self.image.working_dir)
        cwd = self._working_dir(user) if is_default else confine.resolve(request.cwd)
        program = shell_program(request.command, cwd, variables)
        program.on_start.append(self._count_start)
        return Command(program, may_write, request.run_id, user)

    def _working_dir(self, user: users.User | None) -> str:
        """An image may name a WORKDIR that it does not have."""
        folder = self.image.working_dir
        if folder != paths.WORKSPACE:
            is_in_workspace = paths.is_within(folder, [paths.WORKSPACE])
            with contextlib.suppress(OSError), users.acting_as(user if is_in_workspace else None):
                os.makedirs(folder)
        return folder

    async def _admit(
        self, request: ops.RunCommand | ops.Start | ops.RunInSession | terminals.OpenTerminal
    ) -> bool:
        """Raise if the code must not run. Otherwise return whether it may write files."""
        # The code may rely on a background process, so the caller must learn of a restart first.
        must_report = self.must_report_restart and not request.restart_is_known
        self.must_report_restart = False
        if must_report:
            raise errors.SandboxRestarted(
                "the sandbox died and was restarted with its files; its processes were lost."
                " This command was not run: send it again"
            )
        await self._disk.refresh()
        self.require_running()
        if request.run_id in self._cancelled_runs:
            raise errors.RunEnded("the run ended while this waited; it was not run")
        self._disk.watch()
        return not self._disk.is_full

    async def _note_full_disk(self, outcome: ops.Outcome, may_write: bool, size: int = 0) -> None:
        """`size` is how many bytes the code is known to have written."""
        await self._disk.refresh(size)
        outcome.disk_full = self._disk.is_full or (not may_write and outcome.exit_code != 0)
