"""Stops idle environments, retries the cleanup of scopes, removes orphans and prunes old rows.

A failed upload's own task sleeps until `next_retry_at`. Only in a scope, which stays closed
meanwhile, does this go on after the last attempt.
"""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.environments.cleanup import Cleaner
from supervisor.environments.runs import Runs


async def clean_up(cleaner: Cleaner, runs: Runs) -> None:
    settings = cleaner.settings
    while True:
        cleaner.stop_idle()
        with contextlib.suppress(DatabaseUnavailable):
            await runs.retry_cleanups()
        await cleaner.remove_orphans()
        with contextlib.suppress(DatabaseUnavailable):
            await cleaner.prune()
        await trio.sleep(min(settings.interval_seconds, settings.idle_timeout_seconds / 2))
