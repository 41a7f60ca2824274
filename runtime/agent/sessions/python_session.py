"""An IPython that stays. `kernel` is its other side."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
import time

from gateway_client.contract import errors, paths
from runtime.agent import places, processes
from runtime.agent.commands.keeper import Job
from runtime.agent.pipes import Head
from runtime.agent.records import Reply
from runtime.agent.sessions.resident import Resident
from runtime.agent.sessions.session import Call, Session

MAX_REPORT_BYTES = 8 * 2**20
START_SECONDS = 45
INTERRUPTS = 5

# The workspace leaves the import path until IPython is loaded, since a random.py may lie there.
_BOOT = f"""import sys, zipimport
sys.path[:] = [each for each in sys.path if each]
kernel = {{"__name__": "kernel"}}
exec(zipimport.zipimporter("{places.BUNDLE}/runtime/agent/sessions").get_code("kernel"), kernel)
kernel["main"]({MAX_REPORT_BYTES})"""


class PythonSession(Session):
    async def _begin(self, call: Call) -> None:
        started, stderr = time.monotonic(), Head(2**16)
        variables = {"MPLBACKEND": "module://matplotlib_inline.backend_inline", **call.environment}
        job = Job(sys.executable, [sys.executable, "-u", "-c", _BOOT], paths.WORKSPACE, variables)
        resident = self._spawn(job, call, MAX_REPORT_BYTES)
        resident.ask(b"", Head(0), stderr)
        await resident.changed.until(
            lambda: resident.fields or not resident.is_alive, START_SECONDS
        )
        if not resident.fields:
            await self._end(resident, "timeout")
            if self.is_closed:
                raise errors.SessionBusy("the session was closed as it started; this was not run")
            lines = stderr.kept.decode(errors="replace").splitlines() or ["it gave no reason"]
            raise resident.refusal or errors.InterpreterUnavailable(
                f"IPython did not start: {lines[-1][:500]}. If the image lacks it,"
                " run the command `pip install ipython`"
            )
        call.deadline += time.monotonic() - started

    async def _converse(self, resident: Resident, call: Call) -> Reply:
        result: dict[str, object] = {}
        resident.ask(json.dumps(call.source).encode() + b"\n", call.stdout, call.stderr)

        def is_over() -> bool:
            return bool(resident.fields) or not resident.is_alive

        if not await resident.changed.until(is_over, call.seconds_left):
            result["ending"] = "timeout"
            for _ in range(INTERRUPTS):
                self._signal_newer(resident, call, signal.SIGINT)
                if await resident.changed.until(is_over, 1):
                    self._signal_newer(resident, call, signal.SIGKILL)
                    break
            else:
                await self._end(resident, "timeout", call)
        report = bytes(resident.fields[0].kept) if resident.fields else b""
        if resident.is_alive:
            result["exit_code"] = 0
        return result, report

    def _signal_newer(self, resident: Resident, call: Call, number: int) -> None:
        """All that this call has started. An interrupt also goes to the interpreter."""
        keeper, own = resident.command.keeper, resident.command.job.pid
        table = processes.snapshot()
        newer = keeper.tree(table, call.older_processes) if keeper else ()
        # A parent that saw its child end before its own signal came would go on to its next line.
        for pid in processes.parents_first(newer, table):
            if number == signal.SIGINT or not (pid == own or _tracks_resources(pid)):
                processes.send(pid, number)


def _tracks_resources(pid: int) -> bool:
    """multiprocessing starts one such helper, and relies on it from then on."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command_line:
        return b".resource_tracker import main" in command_line.read(4096)
    return False
