"""The agent's operations and its start-up."""

from __future__ import annotations

import os
import resource
import signal

from gateway_client.contract import errors, paths
from runtime.agent import confine, gauges, link, linux, places
from runtime.agent.commands import Commands
from runtime.agent.disk import Disk
from runtime.agent.files import Files
from runtime.agent.keeper import SHELL
from runtime.agent.loop import Loop
from runtime.agent.outputs import Outputs
from runtime.agent.processes import Processes
from runtime.agent.records import Records, Reply
from runtime.agent.reshaping import Reshaping
from runtime.agent.search import Searches
from runtime.agent.streams import Streams

# A Pod's second container runs as the same user, so its processes count against the limit too.
_HELPER_PROCESSES = 2


class Agent:
    def __init__(self, loop: Loop, unseen_processes: int) -> None:
        self._loop = loop
        children = Processes(loop)
        self._commands = Commands(loop, children, unseen_processes)
        self._disk = Disk(loop, self._commands)
        self._records = Records(f"{places.STATE}/keys")
        self._owes_restart_notice = self._records.has_predecessor
        self._variables: dict[str, str] = {}
        self._deadline: object = None
        self._is_halted = self._has_had_a_user = False
        files, searches, outputs = Files(loop, self._disk), Searches(loop, children), Outputs(loop)
        reshaping, streams = Reshaping(loop, self._disk), Streams(loop, self._disk)
        operations: link.Operations = {
            "configure": self._configure,
            "inspect": self._inspect,
            "measure": self._measure,
            "halt": self._halt,
            "run": self._run,
            "read_lines": files.read_lines,
            "read_bytes": files.read_bytes,
            "write": files.write,
            "edit": files.edit,
            "list_dir": files.list_dir,
            "glob": searches.glob,
            "grep": searches.grep,
            "delete": reshaping.delete,
            "move": reshaping.move,
            "write_part": streams.write_part,
            "finish_upload": streams.finish_upload,
            "drop_upload": streams.drop_upload,
            "describe": streams.describe,
            "read_part": streams.read_part,
            "write_input": files.write_input,
            "link_input": files.link_input,
            "scan": outputs.scan,
            "read_chunk": outputs.read_chunk,
            "hash_file": outputs.hash_file,
        }
        self.answer = link.answering(operations, self._once)

    async def _once(self, key: str, fingerprint: str, work: link.Work) -> Reply:
        async def if_running() -> Reply:
            self._require_running()
            return await work()

        return await self._records.once(key, fingerprint, if_running)

    async def _configure(
        self,
        _: bytes,
        variables: dict[str, str],
        seconds_left: float | None,
        disk_bytes: int,
        floor_bytes: int,
        processes: int | None,
    ) -> Reply:
        # Without SHELL, bash looks its user up at every start.
        self._variables = {"SHELL": SHELL, **os.environ, **variables}
        self._disk.quota, self._disk.floor = disk_bytes, floor_bytes
        self._commands.rlimits = {resource.RLIMIT_FSIZE: disk_bytes, resource.RLIMIT_CORE: 0}
        if processes:
            self._commands.rlimits[resource.RLIMIT_NPROC] = processes
        if not self._is_halted:
            self._commands.prepare()
        self._loop.cancel(self._deadline)
        if seconds_left is not None:
            self._has_had_a_user = True
            self._deadline = self._loop.call_later(
                seconds_left, lambda: self._loop.start(self._halt(b"", "timeout"))
            )
        return {"commands_started": self._commands.started_count}, b""

    async def _inspect(self, _: bytes) -> Reply:
        """Whether the sandbox is fit to be given to its first user."""
        folders = (*paths.TOOL_ROOTS, places.HOME, places.INPUTS)
        is_empty = all(os.stat(each).st_nlink and not os.listdir(each) for each in folders)
        return {"is_pristine": is_empty and not self._has_had_a_user}, b""

    async def _measure(self, _: bytes) -> Reply:
        return {**await gauges.read(self._loop), "disk_bytes": await self._disk.used()}, b""

    async def _halt(self, _: bytes, ending: str) -> Reply:
        """End all user code for good. The files stay readable."""
        self._is_halted = True
        await self._commands.kill_all(ending)
        return {}, b""

    async def _run(
        self,
        stdin: bytes,
        command: str,
        cwd: str,
        variables: dict[str, str],
        timeout: float,
        max_output: int,
        restart_is_known: bool = False,
    ) -> Reply:
        # A command may rely on a background process, so the caller hears of a restart first.
        must_tell = self._owes_restart_notice and not restart_is_known
        self._owes_restart_notice = False
        if must_tell:
            raise errors.SandboxRestarted(
                "the sandbox died and was restarted with its files; its processes were lost."
                " This command was not run: send it again"
            )
        await self._disk.refresh()
        self._require_running()
        self._disk.watch()
        may_write = not self._disk.is_full
        job: dict[str, object] = {
            "command": command,
            "cwd": confine.resolve(cwd),
            "env": {**self._variables, **variables},
        }
        ended = await self._commands.run(job, stdin, timeout, max_output, may_write)
        await self._disk.refresh()
        result: dict[str, object] = {
            "exit_code": ended.exit_code,
            "ending": ended.ending,
            "stdout_size": len(ended.stdout),
            "truncated": ended.truncated,
            "memory_ran_out": ended.memory_ran_out,
            "cleared_background": ended.cleared_background,
            "disk_full": self._disk.is_full or (not may_write and ended.exit_code != 0),
        }
        return result, ended.stdout + ended.stderr

    def _require_running(self) -> None:
        if self._is_halted:
            raise errors.EnvironmentNotRunning("the environment is stopping")


def main(is_in_pod: bool = False) -> None:
    # The agent signals every process that it can see, which is only safe in a sandbox of its own.
    if os.getpid() != 1:
        raise SystemExit("the agent must be PID 1 of its sandbox")
    linux.set_dumpable(False)
    linux.set_name("exec-agent")
    # From inside its namespace, PID 1 receives only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    loop = Loop()
    if is_in_pod:
        link.take_from_helper(loop, Agent(loop, _HELPER_PROCESSES).answer)
    else:
        link.dial(loop, Agent(loop, 0).answer)
    loop.run()
