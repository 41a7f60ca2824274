"""Saves, in batches, when each sandbox was last seen alive and how much it has been used.

A sandbox that is lost while the daemon is down is billed up to that time.
"""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.environments.manager import ResourceManager

INTERVAL_SECONDS = 2


async def save_activity(manager: ResourceManager) -> None:
    try:
        while True:
            await trio.sleep(INTERVAL_SECONDS)
            with contextlib.suppress(DatabaseUnavailable):
                await manager.save_activity()
    finally:
        with trio.CancelScope(shield=True), contextlib.suppress(DatabaseUnavailable):
            await manager.save_activity()
