"""Stops idle environments, removes orphans and prunes old rows.

A failed upload needs no sweep: its environment's own task sleeps until `next_retry_at`.
"""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.environments.cleanup import Cleaner


async def clean_up(cleaner: Cleaner) -> None:
    settings = cleaner.settings
    while True:
        cleaner.stop_idle()
        await cleaner.remove_orphans()
        with contextlib.suppress(DatabaseUnavailable):
            await cleaner.prune()
        await trio.sleep(min(settings.interval_seconds, settings.idle_timeout_seconds / 2))
