"""Measures a workdir when an environment has left it, and finishes deletions."""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.workdirs.manager import WorkdirManager

INTERVAL_SECONDS = 60


async def tend_workdirs(manager: WorkdirManager) -> None:
    while True:
        with contextlib.suppress(DatabaseUnavailable):
            await manager.tend()
        with trio.move_on_after(INTERVAL_SECONDS):
            await manager.needs_tending.wait()
