"""Measures a workdir when an environment has left it, and finishes deletions."""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.workdirs.keeper import WorkdirKeeper

INTERVAL_SECONDS = 60


async def tend_workdirs(keeper: WorkdirKeeper) -> None:
    while True:
        with contextlib.suppress(DatabaseUnavailable):
            await keeper.tend()
        with trio.move_on_after(INTERVAL_SECONDS):
            await keeper.needs_tending.wait()
