"""Keeps the database's log short, which the commits made on the event loop leave to others."""

import contextlib

import trio

from gateway_client.contract.errors import DatabaseUnavailable
from supervisor.store.database import Database

INTERVAL_SECONDS = 2


async def checkpoint_log(database: Database) -> None:
    while True:
        await trio.sleep(INTERVAL_SECONDS)
        with contextlib.suppress(DatabaseUnavailable):
            await database.checkpoint_if_due()
