"""Saves, in batches, when each sandbox was last seen alive and how much it has been used.

A sandbox that is lost while the daemon is down is billed up to that time.
"""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.environments.registry import Registry

INTERVAL_SECONDS = 2


async def save_activity(registry: Registry) -> None:
    try:
        while True:
            await trio.sleep(INTERVAL_SECONDS)
            with contextlib.suppress(DatabaseUnavailable):
                await registry.save_activity()
    finally:
        with trio.CancelScope(shield=True), contextlib.suppress(DatabaseUnavailable):
            await registry.save_activity()
