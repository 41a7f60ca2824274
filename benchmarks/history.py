"""A daemon with a million finished environments behind it, beside one with none."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator

from benchmarks.creation import come_to_rest
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, Environment
from tests.harness.daemon import Daemon

_ROWS = 1_000_000
_USERS = 100

# Settled copies of one real row, over the last sixty days. One in a hundred is the caller's.
_COPY = """
WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows})
INSERT INTO {table} ({names}) SELECT {values} FROM numbers, {table} WHERE environment_id = ?
"""
_MOMENT = f"strftime('%Y-%m-%dT%H:%M:%f+00:00', 'now', (5 * (n - {_ROWS})) || ' seconds')"
_VARIED = {
    "id": "n",
    "environment_id": "printf('env_0%030x', n)",
    "user_id": f"iif(n % {_USERS}, 'user' || (n % {_USERS}), 'bench')",
    "thread_id": "'thread' || (n / 10)",
    "idempotency_key": "hex(randomblob(16))",
    "settled": "1",
    **dict.fromkeys(("created_at", "last_active_at", "finished_at", "settled_at"), _MOMENT),
}


def _add_history(service: Daemon) -> None:
    env = service.create("bench")
    service.client.execute_command(env, "echo result > f")
    service.client.destroy_environment(env)
    service.stop()
    with contextlib.closing(sqlite3.connect(service.folder / "data/exec_service.db")) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000")
        for table in ("exec_environments", "exec_pending_usage"):
            names = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(_VARIED.get(name, name) for name in names)
            copy = _COPY.format(rows=_ROWS, table=table, names=", ".join(names), values=values)
            database.execute(copy, [env.environment_id])
            assert database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > _ROWS
        database.commit()
    service.start()


async def history(old: Daemon, new: Daemon) -> AsyncIterator[bool]:
    _add_history(old)
    services = {"1,000,000 rows": old, "empty": new}
    async with contextlib.AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(ComputeClient(s.url, s.secret, s.admin_token))
            for name, s in services.items()
        }
        made: dict[str, list[Environment]] = {name: [] for name in services}

        def create(name: str) -> Contender:
            async def run() -> None:
                env = await clients[name].create_environment(user_id="bench", thread_id="t")
                made[name].append(env)

            return run

        def pending_usage(name: str) -> Contender:
            async def run() -> None:
                assert len((await clients[name].list_pending_usage(limit=20)).records) == 20

            return run

        def metrics(name: str) -> Contender:
            async def run() -> None:
                services[name].http.get("/metrics").raise_for_status()

            return run

        async def rest() -> None:
            for name, client in clients.items():
                await come_to_rest(client, made[name])

        for work, rounds, before in (
            (create, 20, rest),
            (pending_usage, 200, None),
            (metrics, 200, None),
        ):
            times = await interleave({name: work(name) for name in services}, rounds, before)
            await rest()
            print_times(f"With a history: {work.__name__.replace('_', ' ')}", times)
            yield meets_ratio(times, *services, 1.5)
