"""The sandbox's processes: forking, reaping, listing and killing them. Killing needs no fork."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Collection, Iterable
from stat import S_ISREG, S_IWUSR

from runtime.agent import gvisor, orphans, users
from runtime.agent.loop import Loop

# Stop waiting for a process that is stuck in the kernel. With SIGKILL pending it runs no user code.
_KILL_TIMEOUT_SECONDS = 5
_PEEK = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
# The agent has handlers for these. Linux keeps the others from PID 1, and gVisor does not.
_HANDLED = {signal.SIGCHLD}
if gvisor.IS_KERNEL:
    _HANDLED |= {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


class Process:
    """One process, parsed from /proc/PID/stat."""

    def __init__(self, pid: int, stat: bytes) -> None:
        before, _, after = stat.rpartition(b") ")
        fields = after.split()
        self.pid = pid
        self.name = before.partition(b"(")[2]
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.has_terminal = fields[4] != b"0"
        self.started = int(fields[19])
        # This includes the CPU time of the children that it has reaped.
        self.cpu_ticks = sum(map(int, fields[11:15]))
        self.threads = int(fields[17])
        # A zombie with further threads is a live process whose first thread has ended.
        self.is_alive = fields[0] not in b"ZX" or self.threads > 1
        # On a CPU, or waiting for one or for the disk.
        self.is_running = fields[0] in b"RD"
        self.is_stopped = fields[0] in b"TtZX"
        self.ignores_interrupts = bool(int(fields[30]) & 1 << signal.SIGINT - 1)


Selector = Callable[[list[Process]], set[int]]


def pids() -> list[int]:
    """Return every pid but the agent's."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def snapshot() -> list[Process]:
    """Read the process table. Processes may start and exit while it is read."""
    table = []
    for pid in pids():
        with contextlib.suppress(OSError, IndexError, ValueError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                table.append(Process(pid, stat.read(4096)))
    present = {each.pid for each in table}
    for each in table:
        if each.parent == 1 and (subreaper := orphans.marked_by(each.pid) or 0) != each.pid:
            each.parent = subreaper if subreaper in present else 1
    return table


def living(select_pids: Selector) -> list[Process]:
    """Return the selected processes that are not zombies."""
    table = snapshot()
    chosen = select_pids(table)
    return [each for each in table if each.is_alive and each.pid in chosen]


def poll_interval(seconds: float) -> float:
    """How long to sleep between polls, after `seconds` of polling."""
    return min(max(seconds / 10, 0.001), 0.02)


def stdin_pipe(pid: int) -> str | None:
    """The kernel's name for the pipe that is this process's stdin, if it is one."""
    with contextlib.suppress(OSError), users.acting_as_owner_of(f"/proc/{pid}"):
        if (target := os.readlink(f"/proc/{pid}/fd/0")).startswith("pipe:"):
            return target
    return None


def open_files(pid: int) -> list[tuple[os.stat_result, bool]]:
    """Return the status of each regular file that the process has open, and whether it writes."""
    found = []
    with contextlib.suppress(OSError), users.acting_as_owner_of(f"/proc/{pid}"):
        for link in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if S_ISREG((status := link.stat()).st_mode):
                    found.append((status, _is_writing(pid, link)))
    return found


def paths_being_written(pid: int) -> list[str]:
    """Return the paths of the files that the process has open for writing."""
    found = []
    with contextlib.suppress(OSError), users.acting_as_owner_of(f"/proc/{pid}"):
        for link in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if S_ISREG(link.stat().st_mode) and _is_writing(pid, link):
                    found.append(os.readlink(link.path))
    return found


def _is_writing(pid: int, link: os.DirEntry[str]) -> bool:
    if gvisor.IS_KERNEL:
        return gvisor.is_writing(pid, link.name)
    # The link's own mode is that of the descriptor.
    return bool(link.stat(follow_symlinks=False).st_mode & S_IWUSR)


def descended_from(sessions: Iterable[int], table: list[Process]) -> set[int]:
    """The members of these sessions, and their descendants in any session."""
    wanted = set(sessions)
    return with_descendants((each.pid for each in table if each.session in wanted), table)


def with_descendants(roots: Iterable[int], table: list[Process]) -> set[int]:
    """Return the pids in `roots` and all of their descendants."""
    children: dict[int, list[int]] = {}
    for process in table:
        children.setdefault(process.parent, []).append(process.pid)
    found: set[int] = set()
    unvisited = list(roots)
    while unvisited:
        pid = unvisited.pop()
        if pid not in found:
            found.add(pid)
            unvisited += children.get(pid, ())
    return found


def parents_first(chosen: Collection[int], table: list[Process]) -> list[int]:
    """Order the pids by start time, which puts each parent before its children."""
    by_age = sorted(table, key=lambda each: (each.started, each.pid))
    return [each.pid for each in by_age if each.pid in chosen]


def send(pid: int, signal_number: int) -> bool:
    """Send a signal. Return False for another user's process, such as an operator's `exec`."""
    try:
        os.kill(pid, signal_number)
    except PermissionError:
        return False
    except ProcessLookupError:
        pass
    return True


def lower_process_limit(pid: int, limit: int) -> bool:
    """Lower the process's RLIMIT_NPROC to `limit`. Return whether it was higher."""
    with contextlib.suppress(OSError, ValueError):
        if resource.prlimit(pid, resource.RLIMIT_NPROC)[1] > limit:
            resource.prlimit(pid, resource.RLIMIT_NPROC, (limit, limit))
            return True
    return False


def exit_code(wait_status: int) -> int:
    """Convert a wait status as a shell does: 128 plus the signal for a killed process."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class Processes:
    """Forks, reaps and kills the agent's children. As PID 1 it also reaps orphans."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in _HANDLED:
            signal.signal(number, lambda *_: None)
        loop.watch(self._wakeups, self.reap)

    def watch(self, pid: int, on_change: Callable[[int], None]) -> None:
        """Call `on_change` with the wait status when this child stops or ends."""
        self._watchers[pid] = on_change

    def fork(self, main: Callable[[], None], keep_fd: int) -> int:
        """Run `main` in a child that holds no descriptor of the agent's but `keep_fd`."""
        pid = os.fork()
        if pid:
            return pid
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            for number in _HANDLED:
                signal.signal(number, signal.SIG_DFL)
            null = os.open(os.devnull, os.O_RDWR)
            for standard in (0, 1, 2):
                os.dup2(null, standard)
            for fd in map(int, os.listdir("/proc/self/fd")):
                if fd > 2 and fd != keep_fd:
                    with contextlib.suppress(OSError):
                        os.close(fd)
            main()
            status = 0
        finally:
            os._exit(status)

    def reap(self) -> None:
        """Collect the status of each child that stopped or exited, and call its watcher."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, _PEEK):
                # gVisor reports children in any order. The watched ones go before an orphan,
                # since the watcher of its dead parent may start to watch it.
                if child.si_pid not in self._watchers:
                    for pid in list(self._watchers):
                        self._collect(pid)
                self._collect(child.si_pid)

    def _collect(self, pid: int) -> None:
        try:
            has_changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        except ChildProcessError:
            return
        look_up = self._watchers.get if os.WIFSTOPPED(status) else self._watchers.pop
        if has_changed and (on_change := look_up(pid, None)):
            on_change(status)

    async def kill(self, select_pids: Selector) -> None:
        """Kill the selected processes until none is left, since one may fork before it dies."""
        give_up = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while time.monotonic() < give_up:
            if not sum(send(each.pid, signal.SIGKILL) for each in living(select_pids)):
                break
            await self._loop.sleep(0.001)
        self.reap()

    async def kill_all(self) -> None:
        """Kill every process but the agent."""
        # The kernel signals everyone in one step, so not even a fork bomb slips through.
        send(-1, signal.SIGKILL)
        targets = set(pids())
        await self.kill(lambda _: targets)
