"""Enforces the disk quotas of an environment and its workdir, and the free-space floor.

A volume reports its own use, and the kernel refuses writes a little past the quota. Elsewhere,
measuring means walking every file, so it is skipped while a cheap estimate shows enough room. The
estimate is the last measurement plus the growth of the whole file system since then. Other users
of the file system may free space meanwhile, so bytes known to be written count too, and an
environment with running processes is also measured at intervals.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Awaitable, Callable

from gateway_client.contract import paths
from gateway_client.contract.errors import NoSpace
from runtime.agent import confine, places, processes, users, walk
from runtime.agent.loop import Event, Loop
from runtime.protocol.commands import Ending

JOURNAL_BYTES = 2**20
"""Allocated to the journal on a volume, so that keys can be added when that is full."""

# Of a root image's own files, only those count that have changed since its sandbox was made.
_ROOTS = (*paths.WRITABLE_ROOTS, "/" if users.IS_ROOT else places.HOME, places.STATE)
_MOUNTS = (*paths.TOOL_ROOTS, *confine.SYSTEM_ROOTS)
MADE_AT = os.path.getmtime(places.IMAGE) if os.path.exists(places.IMAGE) else time.time()
_TICK_SECONDS = 0.2
# Even an empty file uses an inode, of which the host has only so many.
MIN_FILE_BYTES = 1024
_GROWTH_ALLOWED_WHEN_FULL = 2**20
_FEW_ENTRIES = 5000
_SPARE_INODES = 64
# By default the kubelet evicts Pods at 5%.
_POD_FREE_INODES_PERCENT = 6


class Allowance:
    """A quota and its estimated use. The bridge also keeps one for each workdir."""

    def __init__(self, name: str, folder: str) -> None:
        self._name = name
        self._folder = folder
        self.quota = 2**63
        self.floor = self.inode_floor = 0
        self.is_full = False
        self.used = 0
        self.written_since_measured = 0
        self.walk_seconds = self._measured_at = 0.0
        self._free_when_measured = 2**63

    @property
    def is_stale(self) -> bool:
        """Whether it is time to measure again. Slow walks are repeated less often."""
        return time.monotonic() > self._measured_at + max(2, 30 * self.walk_seconds)

    def free_bytes(self) -> int:
        """Return the free space of the file system."""
        status = os.statvfs(self._folder)
        return status.f_bavail * status.f_frsize

    def is_below_floor(self, free: int) -> bool:
        """Whether `free` bytes, or the free inodes, are fewer than must stay free."""
        if self.inode_floor and os.statvfs(self._folder).f_favail < self.inode_floor:
            return True
        return free < self.floor

    def keep_share_free(self, percent: float) -> None:
        """Raise the floor above the kubelet's eviction thresholds, which are shares of the disk."""
        status = os.statvfs(self._folder)
        self.floor = max(self.floor, int(status.f_blocks * status.f_frsize * percent / 100))
        self.inode_floor = status.f_files * _POD_FREE_INODES_PERCENT // 100

    def may_lack_room(self, coming: int) -> bool:
        """Whether, by the estimate, `coming` more bytes might not fit. If so, measure."""
        free = self.free_bytes()
        at_most = self.used + max(self._free_when_measured - free, self.written_since_measured)
        return self.is_full or at_most + coming >= self.quota or self.is_below_floor(free)

    def assume(self, used: int) -> None:
        """Take `used` as the current use, until the first measurement."""
        self.used, self._free_when_measured = used, self.free_bytes()

    async def measure(self, count: Callable[[], Awaitable[int]]) -> None:
        """Update `used` and `is_full` with the result of `count`."""
        started, free, written = time.monotonic(), self.free_bytes(), self.written_since_measured
        self.used = await count()
        self.written_since_measured -= written
        self._free_when_measured, self._measured_at = free, time.monotonic()
        self.walk_seconds = self._measured_at - started
        self.is_full = self.used >= self.quota or self.is_below_floor(free)

    def require(self, size: int, subject: str) -> None:
        """Raise NoSpace unless `size` more bytes fit."""
        if self.used + size > self.quota:
            raise NoSpace(
                f"no space for {subject}: {self._name} uses {self.used} of its {self.quota} bytes"
            )
        if self.is_below_floor(self.free_bytes() - size):
            raise NoSpace(f"no space for {subject}: the host's disk is nearly full")


class _Area(Allowance):
    def __init__(self, name: str, roots: tuple[str, ...]) -> None:
        self.is_volume = places.STATE in roots and os.path.exists(places.BALLAST)
        # The floor is for the host's disk, of which a volume says nothing.
        super().__init__(name, places.CONTROL if self.is_volume else roots[0])
        self.roots = roots
        self.used_when_full = self.entry_count = 0
        self.measuring: Event | None = None

    def may_lack_room(self, coming: int) -> bool:
        return self.is_volume or super().may_lack_room(coming)

    def require(self, size: int, subject: str) -> None:
        if self.is_volume and not self.is_below_floor(self.free_bytes()):
            status = os.statvfs(places.STATE)
            if status.f_favail <= _SPARE_INODES:
                raise NoSpace(f"no space for {subject}: {self._name} has too many files")
            if _ballast_bytes() and size >= status.f_bavail * status.f_frsize:
                raise NoSpace(
                    f"no space for {subject}: this user has their share of the host's disk"
                )
        super().require(size, subject)


class Disk:
    """Watches the sandbox's quotas while user code `is_active`, and calls `kill` past one."""

    def __init__(
        self, loop: Loop, is_active: Callable[[], bool], kill: Callable[[Ending], Awaitable[None]]
    ) -> None:
        self._loop, self._is_active, self._kill = loop, is_active, kill
        self._own = self._workspace = _Area("the environment", _ROOTS)
        self._areas = [self._own]
        self._is_watching = False

    @property
    def is_full(self) -> bool:
        """Whether any quota was used up when it was last measured."""
        return any(area.is_full for area in self._areas)

    @property
    def last_used(self) -> int:
        """The bytes in use at the last measurement, without a workdir."""
        return self._own.used

    def configure(self, quota: int, floor: int, workdir: dict[str, int] | None) -> None:
        """Set the limits. A workdir has its own quota, which covers /workspace."""
        if workdir and self._workspace is self._own:
            self._own = _Area("the environment", _ROOTS[1:])
            self._workspace = _Area("the workdir", _ROOTS[:1])
            self._workspace.quota = workdir["quota_bytes"]
            self._areas = [self._own, self._workspace]
            # This saves the first command a walk through the files of earlier environments.
            if "used_bytes" in workdir:
                self._workspace.assume(workdir["used_bytes"])
        self._own.quota, self._own.floor, self._workspace.floor = quota, floor, floor
        # A Pod's spec sets it. A workdir is on a volume of its own, for which nothing is evicted.
        if percent := float(os.environ.get("EXEC_MIN_FREE_PERCENT", "0")):
            self._own.keep_share_free(percent)

    async def require(self, size: int, real: str, subject: str) -> None:
        """Reserve `size` bytes for the file at the real path `real`, or raise NoSpace."""
        area = self._workspace if paths.is_within(real, [paths.WORKSPACE]) else self._own
        if area.may_lack_room(size):
            await self._measure(area)
        self.watch()
        area.require(size, subject)
        area.written_since_measured += size

    async def refresh(self, written_bytes: int = 0) -> None:
        """Update `is_full`, measuring only if needed. `written_bytes` may be in any area."""
        for area in self._areas:
            area.written_since_measured += written_bytes
            if area.may_lack_room(0):
                await self._measure(area)

    async def used(self) -> int:
        """Return the bytes in use, without a workdir. For a large tree this may be out of date."""
        own = self._own
        if own.entry_count < _FEW_ENTRIES:
            await self._measure(own)
        elif own.is_stale and not own.measuring:
            self._loop.start(self._measure(own))
        return own.used

    def watch(self) -> None:
        """Check the quotas at intervals until no process is left."""
        if not self._is_watching:
            self._is_watching = True
            self._loop.start(self._watch())

    async def _watch(self) -> None:
        while self._is_watching:
            await self._loop.sleep(max(_TICK_SECONDS, *(a.walk_seconds for a in self._areas)))
            for area in self._areas:
                if area.is_stale or area.may_lack_room(0):
                    await self._measure(area)
            self._is_watching = self._is_active()

    async def _measure(self, area: _Area) -> None:
        # A walk that began before this call may have missed the caller's files.
        if area.measuring:
            await area.measuring
        # A walk that began during that wait has seen them, so the waiters share its result.
        if area.measuring:
            await area.measuring
            return
        area.measuring = measured = Event()
        was_full = area.is_full
        await users.run_as(users.ROOT, area.measure(lambda: self._count(area)))
        grew = area.used > area.used_when_full + _GROWTH_ALLOWED_WHEN_FULL
        if area.is_full and (grew or not was_full):
            area.used_when_full = area.used
            await self._kill("disk_full")
        area.measuring = None
        measured.set()

    async def _count(self, area: _Area) -> int:
        if area.is_volume:
            # The ballast may be changing size, and must never count as the user's.
            before, status, after = _ballast_bytes(), os.statvfs(places.STATE), _ballast_bytes()
            not_files = JOURNAL_BYTES + max(before, after)
            used = (status.f_blocks - status.f_bfree) * status.f_frsize - not_files
            used = max(used, 0) + (status.f_files - status.f_ffree) * MIN_FILE_BYTES
            has_room = status.f_bavail and status.f_favail > _SPARE_INODES
            return used if has_room else max(used, area.quota)
        total = entry_count = 0
        counted: set[tuple[int, int]] = set()
        for root in area.roots:
            with contextlib.suppress(OSError):
                # Root needs no folder unlocked.
                locked = walk.REPORT if users.IS_ROOT else walk.UNLOCK_BRIEFLY
                for entry in walk.walk(root, root.rstrip("/"), locked):
                    if root == "/" and entry.path in _MOUNTS:
                        entry.descend = False
                    elif root != "/" or (entry.status and entry.status.st_ctime >= MADE_AT):
                        total += footprint(entry.status, counted)
                    entry_count += 1
                    await self._loop.checkpoint()
        area.entry_count = entry_count
        # Deleted files that are still open count against the environment, not the workdir.
        devices = {os.stat(each.roots[0]).st_dev for each in self._areas}
        for pid in processes.pids() if area is self._own else ():
            deleted = (status for status, _ in processes.open_files(pid) if not status.st_nlink)
            total += sum(footprint(each, counted) for each in deleted if each.st_dev in devices)
            await self._loop.checkpoint()
        return total


def _ballast_bytes() -> int:
    # While it is resized, its length changes before its blocks do.
    status = os.stat(places.BALLAST)
    return max(status.st_size, status.st_blocks * 512)


def footprint(status: os.stat_result | None, counted: set[tuple[int, int]]) -> int:
    """Return a file's disk use, or 0 if it is in `counted`, which tracks files that can recur."""
    if status is None or (identity := (status.st_dev, status.st_ino)) in counted:
        return 0
    if status.st_nlink != 1 and not stat.S_ISDIR(status.st_mode):
        counted.add(identity)
    return max(status.st_blocks * 512, MIN_FILE_BYTES)
