"""A daemon with many environments paused on disk, beside one with none."""

import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator

import anyio

from benchmarks.calls import echo
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, routes
from tests.harness.daemon import Daemon, memory_of
from tests.harness.snapshots import pause_on_disk

_COUNT = 5000
SETTINGS = {"snapshots.freeze_seconds": 0}
_VARIED = {
    "environment_id": "printf('env_0%030x', n)",
    "snapshot_id": "printf('snap_0%030x', n)",
    "user_id": "'user' || n",
}
_COPY = f"""
WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < {_COUNT})
INSERT INTO {{table}} SELECT {{values}} FROM numbers, {{table}} WHERE environment_id = ?
"""


def _add_sleepers(service: Daemon) -> None:
    """They are copies of one real environment's rows."""
    pause_on_disk(service, env := service.create("bench"))
    service.stop()
    with contextlib.closing(sqlite3.connect(service.folder / "data/exec_service.db")) as database:
        for table in ("exec_environments", "exec_launches", "exec_snapshots"):
            names = (column[1] for column in database.execute(f"PRAGMA table_info({table})"))
            values = ", ".join(_VARIED.get(name, name) for name in names)
            database.execute(_COPY.format(table=table, values=values), [env.environment_id])
        database.commit()
    service.start()
    assert service.client.admin(routes.STATS).environments["PAUSED"] == _COUNT + 1


async def sleepers(crowded: Daemon, empty: Daemon) -> AsyncIterator[bool]:
    _add_sleepers(crowded)
    services = {f"beside {_COUNT} paused": crowded, "beside none": empty}

    def restart(service: Daemon) -> Contender:
        async def run() -> float:
            started = time.perf_counter()
            service.restart()
            return (time.perf_counter() - started) * 1000

        return run

    def metrics(service: Daemon) -> Contender:
        async def run() -> None:
            service.http.get("/metrics").raise_for_status()

        return run

    restarts = {name: restart(each) for name, each in services.items()}
    times = await interleave(restarts, 5, lambda: anyio.sleep(1), warm_up_rounds=1)
    print_times("A restart", times)
    yield meets_ratio(times, *services, 2)
    async with contextlib.AsyncExitStack() as stack:
        commands = {}
        for name, each in services.items():
            client = await stack.enter_async_context(ComputeClient(each.url, each.secret))
            commands[name] = echo(
                client, await client.create_environment(user_id="a", thread_id="t")
            )
        times = await interleave(commands, 200, lambda: anyio.sleep(0.02))
    print_times("echo hi", times)
    yield meets_ratio(times, *services, 1.1)
    print_times(
        "/metrics", await interleave({name: metrics(s) for name, s in services.items()}, 50)
    )
    more = memory_of(crowded.process.pid) - memory_of(empty.process.pid)
    print(f"  The daemon's memory for each: {more / _COUNT:.0f} bytes", flush=True)
