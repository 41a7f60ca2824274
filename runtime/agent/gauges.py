"""Measures the CPU, memory and processes in use from /proc, which every runtime has."""

from __future__ import annotations

import contextlib
import os
import resource
import time

from runtime.agent import processes, users
from runtime.agent.loop import Loop
from runtime.protocol.control import Measurement, Totals

_SAMPLE_SECONDS = 0.2


async def measure(loop: Loop, disk_bytes: int) -> Measurement:
    """Return the current use. It takes a moment, to sample the rate of CPU use."""
    started, cpu_before = time.monotonic(), _cpu_seconds(processes.snapshot())
    await loop.sleep(_SAMPLE_SECONDS)
    table = processes.snapshot()
    cpu = _cpu_seconds(table)
    cores = max(cpu - cpu_before, 0) / (time.monotonic() - started)
    memory = 0
    for process in table:
        if process.name != b"exec-subreaper":
            memory += _proportional_bytes(process.pid)
        await loop.checkpoint()
    return Measurement(
        cpu_seconds=round(cpu, 2),
        cpu_cores=round(cores, 2),
        memory_bytes=memory,
        processes=sum(process.threads for process in table),
        disk_bytes=disk_bytes,
    )


def totals(disk_bytes: int) -> Totals:
    """Return what all processes have used. They must have ended."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Totals(
        cpu_seconds=round(used.ru_utime + used.ru_stime, 2),
        largest_process_bytes=used.ru_maxrss * 1024,
        disk_bytes=disk_bytes,
    )


def _cpu_seconds(table: list[processes.Process]) -> float:
    own = os.times()
    ticks = sum(process.cpu_ticks for process in table)
    return ticks / os.sysconf("SC_CLK_TCK") + own.children_user + own.children_system


def _proportional_bytes(pid: int) -> int:
    """Return the process's PSS, or 0 if its memory map is not readable."""
    # gVisor has only the second.
    for name in ("smaps_rollup", "smaps"):
        with contextlib.suppress(OSError, ValueError), users.acting_as_owner_of(f"/proc/{pid}"):
            with open(f"/proc/{pid}/{name}", "rb") as maps:
                return sum(int(line.split()[1]) for line in maps if line[:4] == b"Pss:") * 1024
    return 0
