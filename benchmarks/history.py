"""A daemon with a million finished environments behind it, beside one with none."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator

from benchmarks.creation import come_to_rest
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, Environment
from gateway_client.contract.auth import ADMIN_TOKEN_HEADER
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


def _add_history(service: Daemon, rows: int = _ROWS) -> str:
    """Return the id of the environment of which the others are copies."""
    env = service.create("bench", labels={"batch": "nightly"})
    service.client.execute_command(env, "echo result > f")
    service.client.destroy_environment(env)
    service.stop()
    with contextlib.closing(sqlite3.connect(service.folder / "data/exec_service.db")) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000")
        for table in ("exec_environments", "exec_pending_usage", "exec_events"):
            names = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
            varied = _VARIED | ({"id": "NULL"} if table == "exec_events" else {})
            values = ", ".join(varied.get(name, name) for name in names)
            copy = _COPY.format(rows=rows, table=table, names=", ".join(names), values=values)
            database.execute(copy, [env.environment_id])
            assert database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > rows
        database.commit()
    service.start()
    return env.environment_id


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


async def console(old: Daemon, new: Daemon) -> AsyncIterator[bool]:
    """The requests behind the console's search and behind an environment's page."""
    services = {"100,000 rows": old, "100 rows": new}
    ids = {old: _add_history(old, 100_000), new: _add_history(new, 100)}

    def get(service: Daemon, path: str, count: int | None) -> Contender:
        async def run() -> None:
            headers = {ADMIN_TOKEN_HEADER: service.admin_token}
            answer = service.http.get(path.format(id=ids[service]), headers=headers).json()
            assert len(answer["environments"]) == count if count is not None else answer["commands"]

        return run

    listing = "/admin/environments?summaries=true&limit=15"
    for title, path, count in (
        ("a search for a label that all have", f"{listing}&only=users&search=batch=nightly", 15),
        ("a search for a thread", f"{listing}&only=users&search=thread5", 10),
        ("a search that finds nothing", f"{listing}&only=users&search=nobody", 0),
        ("the failures", f"{listing}&only=failed", 0),
        ("an environment's page", "/admin/environments/{id}/history", None),
    ):
        times = await interleave({name: get(s, path, count) for name, s in services.items()}, 200)
        print_times(f"With a history: {title}", times)
        yield meets_ratio(times, *services, 2)
