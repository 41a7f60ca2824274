"""Commands that outlive the call that started them."""

from __future__ import annotations

import os
from functools import partial

from gateway_client.contract import errors
from runtime.agent import clock
from runtime.agent.commands.output_log import STREAMS, OutputLog
from runtime.agent.commands.runner import Command, Commands
from runtime.agent.loop import Loop, Signal
from runtime.agent.pipes import HeadAndTail, Input, Output
from runtime.protocol import commands as ops

MAX_RUNNING = 16
MAX_FINISHED = 100
MAX_SHOWN_CHARACTERS = 1000
_MAX_FINISHED_BYTES = 16 * 2**20
_MAX_UNREAD_INPUT_BYTES = 2**20
_STDERR_BYTES = 2**14


class BackgroundCommand:
    """One background command. `changed` is sent when it starts, prints or ends."""

    def __init__(self, loop: Loop, command: Command, request: ops.Start) -> None:
        self._loop = loop
        self.command = command
        self.command_id = f"cmd_{os.urandom(8).hex()}"
        self.log = OutputLog(request.max_output)
        self.stderr = HeadAndTail(_STDERR_BYTES)
        self.changed = Signal(loop)
        self.is_running = True
        self.is_read = False
        self.start_error: errors.ExecServiceError | None = None
        self._started = self._ended = clock.now()
        self._reader_timeout = request.reader_patience
        # The reader's offset. Later output is not dropped. None while we wait for no reader.
        self._kept_from: int | None = 0 if self._reader_timeout else None
        self._blocked_timer: object = None
        self._outputs = {stream: Output(loop, partial(self._add, stream)) for stream in STREAMS}
        self._stdin_end, write_end = os.pipe()
        self.stdin = Input(loop, write_end)
        self.stdin.send(request.data, then_close=not request.keep_stdin_open)
        command.program.on_start.append(self.changed.send)
        command.program.keeps_leftovers = True
        command.is_blocked = lambda: self._blocked_timer is not None

    async def run(self, commands: Commands, timeout: float | None) -> None:
        """Run it to its end. An error that kept it from starting is put in `start_error`."""
        streams = (self._stdin_end, *(each.write_end for each in self._outputs.values()))
        try:
            await commands.run(self.command, streams, timeout)
        except errors.ExecServiceError as start_error:
            self.start_error = start_error
        self.is_running, self._ended = False, clock.now()
        self._loop.cancel(self._blocked_timer)
        os.close(self._stdin_end)
        self.stdin.abandon()
        for stream, output in self._outputs.items():
            output.finish()
            self.log.add(stream, b"", is_last=True)
        self.changed.send()

    def status(self) -> ops.BackgroundStatus:
        """Return its progress, and its outcome once it has ended."""
        return ops.BackgroundStatus(
            command_id=self.command_id,
            command=self.command.program.arguments[-1][:MAX_SHOWN_CHARACTERS],
            seconds=(clock.now() if self.is_running else self._ended) - self._started,
            pid=self.command.program.pid,
            output_end=self.log.end,
            outcome=None if self.is_running else self.command.outcome,
        )

    async def read(self, offset: int, wait: float) -> ops.OutputPage:
        """Return the output from `offset`, waiting up to `wait` seconds for there to be some."""
        if offset > self.log.end:
            raise errors.InvalidRequest(f"offset: is past the output's end, {self.log.end}")
        if self._reader_timeout:
            self._loop.cancel(self._blocked_timer)
            self._kept_from, self._blocked_timer = offset, None
            self._apply_backpressure()
        await self.changed.until(lambda: self.log.end > offset or not self.is_running, wait)
        start, pieces, data = self.log.page(offset)
        self.is_read |= not self.is_running and start + len(data) == self.log.end
        return ops.OutputPage(status=self.status(), start=start, pieces=pieces, data=data)

    def _add(self, stream: ops.StreamName, chunk: bytes) -> None:
        self.log.add(stream, chunk)
        if stream == "stderr":
            self.stderr.add(chunk)
        self._apply_backpressure()
        self.changed.send()

    def _apply_backpressure(self) -> None:
        """Stop reading the pipes while the log is full of unread output, up to a timeout."""
        fits = self.log.trim(self.log.end if self._kept_from is None else self._kept_from)
        if self.is_running:
            for output in self._outputs.values():
                output.set_flowing(fits)
            if not fits and not self._blocked_timer:
                self._blocked_timer = self._loop.call_later(
                    self._reader_timeout, self._stop_waiting_for_reader
                )

    def _stop_waiting_for_reader(self) -> None:
        self._kept_from = self._blocked_timer = None
        self._apply_backpressure()


class Background:
    """The running background commands, and a bounded history of finished ones."""

    def __init__(self, loop: Loop, commands: Commands) -> None:
        self._loop = loop
        self._commands = commands
        self._by_id: dict[str, BackgroundCommand] = {}
        self.changed = Signal(loop)
        """Sent when a command of any kind starts, and when a background command ends."""

    @property
    def running_count(self) -> int:
        """How many are running."""
        return sum(each.is_running for each in self._by_id.values())

    async def start(self, command: Command, request: ops.Start) -> BackgroundCommand:
        """Return once the shell is running, so that a command that cannot start is an error."""
        if self.running_count >= MAX_RUNNING:
            raise errors.ProcessLimitReached(
                f"{MAX_RUNNING} background commands are running, which is the limit;"
                " wait for one to end, or cancel it"
            )
        new = BackgroundCommand(self._loop, command, request)
        self._by_id[new.command_id] = new
        self._loop.start(self._run(new, request.timeout))
        await new.changed.until(lambda: command.program.pid or not new.is_running)
        if new.start_error:
            self._by_id.pop(new.command_id, None)
            raise new.start_error
        return new

    async def list_commands(self, _: ops.ListCommands) -> ops.BackgroundList:
        """Return the status of each command, oldest first."""
        return ops.BackgroundList(commands=[each.status() for each in self._by_id.values()])

    async def read(self, request: ops.ReadOutput) -> ops.OutputPage:
        """Return the next page of a command's output."""
        return await self._find(request.command_id).read(request.offset, request.wait)

    async def describe_ending(self, request: ops.DescribeEnding) -> ops.BackgroundEnding:
        """Return a command's status. Unlike `read`, this does not count as a reader."""
        found = self._find(request.command_id)
        stderr = b"" if found.is_running else found.stderr.content()
        return ops.BackgroundEnding(status=found.status(), data=stderr)

    async def send_input(self, request: ops.SendInput) -> ops.BackgroundStatus:
        """Queue data for a command's stdin, or raise StdinUnavailable."""
        found = self._find(request.command_id)
        stdin, data = found.stdin, request.data
        if data and not stdin.is_open:
            cause = "was closed, or it was started without keep_stdin_open"
            raise errors.StdinUnavailable(
                f"the command's stdin {cause}" if found.is_running else "the command has ended"
            )
        if data and len(stdin.backlog) > _MAX_UNREAD_INPUT_BYTES:
            raise errors.StdinUnavailable(
                f"the command has yet to read {len(stdin.backlog)} bytes that were sent earlier"
            )
        stdin.send(data, then_close=request.close)
        return found.status()

    async def wait(self, request: ops.Wait) -> ops.BackgroundStatus:
        """Return the status when the command has ended or the wait is over."""
        found = self._find(request.command_id)
        await self.changed.until(lambda: not found.is_running, request.wait)
        return found.status()

    async def cancel(self, request: ops.Cancel) -> ops.BackgroundStatus:
        """End the command and the processes that it left behind."""
        found = self._find(request.command_id)
        await self._commands.end(found.command, "cancelled")
        await self.changed.until(lambda: not found.is_running)
        return found.status()

    async def _run(self, new: BackgroundCommand, timeout: float | None) -> None:
        await new.run(self._commands, timeout)
        # Commands whose output was read to the end are forgotten first, and then the oldest.
        others = (each for each in self._by_id.values() if not each.is_running and each is not new)
        finished = sorted(others, key=lambda each: not each.is_read)
        size = sum(each.log.kept_bytes for each in finished)
        while len(finished) >= MAX_FINISHED or size > _MAX_FINISHED_BYTES:
            oldest = self._by_id.pop(finished.pop(0).command_id)
            size -= oldest.log.kept_bytes
        self.changed.send()

    def _find(self, command_id: str) -> BackgroundCommand:
        if command_id not in self._by_id:
            raise errors.CommandNotFound(
                "command_id: there is no such command. A finished one is forgotten when many have"
                " followed it, and all are when the sandbox is restarted"
            )
        return self._by_id[command_id]
