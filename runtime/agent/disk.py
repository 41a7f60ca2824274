"""The watchdog for an environment's disk quota and the host's free-space floor.

Measuring means walking every file, so it is put off while it can be: the environment has not
grown by more than the whole file system has. Others may free space at the same time, so a busy
environment is also measured at intervals.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time

from gateway_client.contract import paths
from gateway_client.contract.errors import NoSpace
from runtime.agent import places, processes, walk
from runtime.agent.commands import Commands
from runtime.agent.loop import Event, Loop

_ROOTS = (*paths.WRITABLE_ROOTS, places.HOME, places.STATE)
_TICK_SECONDS = 0.2
# Even an empty file uses an inode, of which the host has only so many.
_LEAST_FILE_BYTES = 1024
_GROWTH_ALLOWED_WHEN_FULL = 2**20


class Disk:
    def __init__(self, loop: Loop, commands: Commands) -> None:
        self._loop = loop
        self._commands = commands
        self.quota = 2**63
        self.floor = 0
        self.is_full = False
        self._used = self._used_when_full = 0
        self._free_when_measured = 2**63
        self._measuring: Event | None = None
        self._walk_seconds = self._measured_at = 0.0
        self._is_watching = False

    async def require(self, size: int, path: str) -> None:
        await self.refresh(size)
        self.watch()
        if self._used + size > self.quota:
            raise NoSpace(
                f"no space for {path}: the environment uses {self._used} of its {self.quota} bytes"
            )
        if _free_bytes() - size < self.floor:
            raise NoSpace(f"no space for {path}: the host's disk is nearly full")

    async def refresh(self, coming: int = 0) -> None:
        """Bring `is_full` up to date, as cheaply as can be."""
        free = _free_bytes()
        at_most = self._used + max(self._free_when_measured - free, 0)
        if self.is_full or at_most + coming >= self.quota or free < self.floor:
            await self._measure()

    async def used(self) -> int:
        await self._measure()
        return self._used

    def watch(self) -> None:
        """Keep checking until no process is left. An idle sandbox costs nothing."""
        if not self._is_watching:
            self._is_watching = True
            self._loop.start(self._watch())

    async def _watch(self) -> None:
        while self._is_watching:
            await self._loop.sleep(max(_TICK_SECONDS, self._walk_seconds))
            if time.monotonic() > self._measured_at + max(2, 30 * self._walk_seconds):
                await self._measure()
            else:
                await self.refresh()
            self._is_watching = self._commands.any_process_alive

    async def _measure(self) -> None:
        # A walk that is under way may have passed what this caller wants counted.
        if self._measuring:
            await self._measuring
        if self._measuring:
            await self._measuring
            return
        self._measuring = measured = Event()
        started, free = time.monotonic(), _free_bytes()
        self._used = await self._count()
        self._free_when_measured, self._measured_at = free, time.monotonic()
        self._walk_seconds = self._measured_at - started
        was_full, self.is_full = self.is_full, self._used >= self.quota or free < self.floor
        grew = self._used > self._used_when_full + _GROWTH_ALLOWED_WHEN_FULL
        if self.is_full and (grew or not was_full):
            self._used_when_full = self._used
            await self._commands.kill_all("disk_full")
        self._measuring = None
        measured.set()

    async def _count(self) -> int:
        total = 0
        # Files with several names, and open files with none, are counted once.
        by_inode: dict[int, int] = {}
        for root in _ROOTS:
            with contextlib.suppress(OSError):
                for entry in walk.walk(root, root, walk.UNLOCK_BRIEFLY):
                    if entry.status and entry.status.st_nlink > 1 and not entry.descend:
                        by_inode[entry.status.st_ino] = _footprint(entry.status)
                    elif entry.status:
                        total += _footprint(entry.status)
                    await self._loop.breathe()
        device = os.stat(paths.WORKSPACE).st_dev
        for pid in processes.pids():
            for status in _open_files(pid):
                if not status.st_nlink and status.st_dev == device:
                    by_inode[status.st_ino] = _footprint(status)
            await self._loop.breathe()
        return total + sum(by_inode.values())


def _open_files(pid: int) -> list[os.stat_result]:
    found = []
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found.append(os.stat(f"/proc/{pid}/fd/{fd}"))
    return [status for status in found if stat.S_ISREG(status.st_mode)]


def _footprint(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, _LEAST_FILE_BYTES)


def _free_bytes() -> int:
    status = os.statvfs(paths.WORKSPACE)
    return status.f_bavail * status.f_frsize
