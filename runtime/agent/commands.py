"""Runs commands: their output, their timeouts, and ending them all."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource

from gateway_client.contract.errors import ExecServiceError, InternalError, ProcessLimitReached
from runtime.agent import confine, linux, processes
from runtime.agent.keeper import BadWorkingDirectory, Keeper, KeeperWasDead, memory_file
from runtime.agent.loop import Event, Loop
from runtime.agent.processes import Processes

_F_GETPIPE_SZ = 1032
_START_ATTEMPTS = 4
# A keeper, a shell and a short pipeline.
_PROCESSES_FOR_A_COMMAND = 5


class Capture:
    """One output stream. It is read for as long as anyone holds it, so no writer ever blocks."""

    def __init__(self, loop: Loop, limit: int) -> None:
        self._loop = loop
        self._room = limit
        self._kept = bytearray()
        self.truncated = False
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        loop.watch(self._read_end, self._read)

    def finish(self) -> bytes:
        """What was written until now. Later output, from background processes, is dropped."""
        os.close(self.write_end)
        self._read(fcntl.fcntl(self._read_end, _F_GETPIPE_SZ))
        kept, self._kept, self._room = bytes(self._kept), bytearray(), 0
        return kept

    def _read(self, size: int = 65536) -> None:
        try:
            chunk = os.read(self._read_end, size)
        except BlockingIOError:
            return
        if not chunk:
            self._loop.unwatch(self._read_end)
            os.close(self._read_end)
        self._kept += chunk[: self._room]
        self.truncated |= len(chunk) > self._room
        self._room = max(self._room - len(chunk), 0)


class Command:
    def __init__(self) -> None:
        self.keeper: Keeper | None = None
        # Why the agent ended it: "timeout", "stopped" or "disk_full".
        self.ending: str | None = None
        self.killed = Event()
        self.exit_code = 137
        self.stdout = self.stderr = b""
        self.truncated = False
        self.memory_ran_out = False
        self.cleared_background = False


class Commands:
    def __init__(self, loop: Loop, children: Processes, unseen_processes: int) -> None:
        self._loop = loop
        self._unseen_processes = unseen_processes
        self._children = children
        self._oom_kills = linux.OomCounter()
        self._running: set[Command] = set()
        self._spare: Keeper | None = None
        self._may_have_leftovers = False
        self.rlimits: dict[int, int] = {}
        self.started_count = 0

    @property
    def any_process_alive(self) -> bool:
        spare = [self._spare.pid] if self._spare else []
        return processes.pids() not in ([], spare)

    def prepare(self) -> None:
        """Start the first command's keeper ahead of it."""
        if not self.started_count and not self._spare:
            with contextlib.suppress(OSError):
                self._spare = Keeper(self._loop, self._children, self.rlimits)

    async def run(
        self, job: dict[str, object], stdin: bytes, timeout: float, max_output: int, may_write: bool
    ) -> Command:
        command = Command()
        oom_kills = self._oom_kills.read()
        stdout, stderr = Capture(self._loop, max_output), Capture(self._loop, max_output)
        stdin_fd = memory_file(stdin) if stdin else os.open(os.devnull, os.O_RDONLY)
        timer = self._loop.call_later(timeout, lambda: self._loop.start(self._time_out(command)))
        self._running.add(command)
        self.started_count += 1
        try:
            streams = (stdin_fd, stdout.write_end, stderr.write_end)
            await self._see_through(command, job, streams, may_write)
            if command.ending:
                await command.killed
        except ExecServiceError:
            self.started_count -= 1
            raise
        finally:
            self._running.remove(command)
            self._loop.cancel(timer)
            os.close(stdin_fd)
            command.stdout, command.stderr = stdout.finish(), stderr.finish()
        command.truncated = stdout.truncated or stderr.truncated
        command.memory_ran_out = self._oom_kills.read() > oom_kills
        return command

    async def kill_all(self, ending: str) -> None:
        victims = [command for command in self._running if not command.ending]
        for command in victims:
            command.ending = ending
        self._spare = None
        await self._children.kill_all()
        for command in victims:
            command.killed.set()

    async def _see_through(
        self, command: Command, job: dict[str, object], streams: tuple[int, ...], may_write: bool
    ) -> None:
        if not self._reserve_processes():
            command.cleared_background = await self._clear_background()
        for _ in range(_START_ATTEMPTS):
            if command.ending:
                return
            try:
                command.keeper = self._take_keeper(may_write)
                command.exit_code = await command.keeper.run(job, *streams)
                return
            except KeeperWasDead:
                continue
            except BadWorkingDirectory as error:
                raise confine.explain(error, f"cwd {job['cwd']}") from None
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    raise InternalError(f"the shell could not start: {error.strerror}") from None
            finally:
                self._release_keeper(command, may_write)
            command.cleared_background |= await self._clear_background()
        raise ProcessLimitReached(
            "running commands use all of this environment's processes; wait for one to end"
        )

    def _reserve_processes(self) -> bool:
        """Keep background processes from the last few places. False if they have them already.

        Otherwise a shell might start, only to fail at its first fork.
        """
        limit = self.rlimits.get(resource.RLIMIT_NPROC)
        self._may_have_leftovers = self._may_have_leftovers and self.any_process_alive
        if limit is None or not self._may_have_leftovers:
            return True
        share = limit - _PROCESSES_FOR_A_COMMAND
        # A process may fork before its limit is lowered, so look again until none is new.
        for _ in range(_START_ATTEMPTS):
            table = processes.snapshot()
            if not sum(processes.lower_process_limit(pid, share) for pid in self._ownerless(table)):
                break
        return 1 + self._unseen_processes + sum(process.threads for process in table) <= share

    def _ownerless(self, table: list[processes.Process]) -> set[int]:
        keepers = [self._spare, *(command.keeper for command in self._running)]
        owned = processes.descended_from((each.pid for each in keepers if each), table)
        return {process.pid for process in table} - owned

    def _take_keeper(self, may_write: bool) -> Keeper:
        if not may_write:
            return Keeper(self._loop, self._children, {**self.rlimits, resource.RLIMIT_FSIZE: 0})
        spare, self._spare = self._spare, None
        if spare and spare.is_reusable:
            return spare
        return Keeper(self._loop, self._children, self.rlimits)

    def _release_keeper(self, command: Command, may_write: bool) -> None:
        keeper, command.keeper = command.keeper, None
        if keeper is None or command.ending:
            return
        if keeper.is_reusable and may_write and not self._spare:
            self._spare = keeper
        else:
            self._may_have_leftovers |= not keeper.is_reusable
            keeper.dismiss()

    async def _time_out(self, command: Command) -> None:
        if not command.ending:
            command.ending = "timeout"
            if command.keeper:
                await command.keeper.kill_tree()
            command.killed.set()

    async def _clear_background(self) -> bool:
        """Free the process table of all that no running command owns. Say if there was any."""
        found = bool(self._ownerless(processes.snapshot()))
        if any(command.keeper for command in self._running):
            await self._children.kill(self._ownerless)
        else:
            self._spare = None
            await self._children.kill_all()
        return found
