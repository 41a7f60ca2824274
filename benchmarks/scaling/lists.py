"""The admin lists, and the tools that list a user's rows."""

import contextlib
import sqlite3
from collections.abc import Mapping
from typing import Any

from benchmarks.scaling.stopwatch import Stopwatch
from gateway_client import ComputeClient
from gateway_client.contract.admin import routes
from tests.harness.daemon import Daemon
from tests.harness.snapshots import pause_on_disk

USUAL_ROWS = 1000

_COPY = """
WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
INSERT INTO {table} SELECT {values} FROM numbers, (SELECT * FROM {table} WHERE {which} LIMIT 1)
"""
# A copy's ids end in its number, so that the copies of related rows are related too.
_VARIED = {
    **{name: f"{name} || n" for name in ("environment_id", "snapshot_id", "token_id")},
    "id": "NULL",
    "user_id": "'user' || (n % 20)",
    "idempotency_key": "NULL",
    "created_at": "strftime('%Y-%m-%dT%H:%M:%f+00:00', created_at, -n || ' seconds')",
}
_COPIED = (
    ("exec_environments", "state = 'STOPPED' AND user_id = 'bench'"),
    ("exec_environments", "state = 'PAUSED'"),
    ("exec_launches", "environment_id IN (SELECT environment_id FROM exec_snapshots)"),
    ("exec_snapshots", "purpose = 'snapshot'"),
    ("exec_snapshots", "purpose = 'pause'"),
    ("exec_events", "kind = 'command'"),
    ("exec_pending_usage", "1"),
    ("exec_tokens", "1"),
    ("exec_admin_audit_log", "1"),
)
_FILTERED: tuple[tuple[routes.Route[Any, Any], dict[str, object]], ...] = (
    (routes.ENVIRONMENTS, {"summaries": True}),
    (routes.ENVIRONMENTS, {"state": "PAUSED"}),
    (routes.ENVIRONMENTS, {"live": True}),
    (routes.ENVIRONMENTS, {"only": "active"}),
    (routes.ENVIRONMENTS, {"only": "billed"}),
    (routes.ENVIRONMENTS, {"user_id": "user1"}),
    (routes.ENVIRONMENTS, {"search": "user1"}),
    (routes.SNAPSHOTS, {"user_id": "user1"}),
    (routes.TOKENS, {"user_id": "user1"}),
    (routes.AUDIT_LOG, {"target_id": "absent"}),
    (routes.USAGE_SUMMARY, {"group_by": "hour"}),
    (routes.PENDING_USAGE, {}),
)


def add_rows(service: Daemon, count: int) -> str:
    """Add `count` copies of each of `_COPIED`. Return the id of a finished environment."""
    client, ended = service.client, service.create("bench")
    client.execute_command(ended, "echo result > f")
    client.snapshot_environment(ended)
    client.destroy_environment(ended)
    client.register_token(client.mcp_token(user_id="bench", thread_id="t1"))
    pause_on_disk(service, service.create("bench"))
    service.stop()
    with contextlib.closing(sqlite3.connect(service.folder / "data/exec_service.db")) as database:
        for table, which in _COPIED:
            names = (column[1] for column in database.execute(f"PRAGMA table_info({table})"))
            values = ", ".join(_VARIED.get(name, name) for name in names)
            copy = _COPY.format(count=count, table=table, values=values, which=which)
            database.execute(copy)
            assert database.execute("SELECT changes()").fetchone() == (count,)
        database.commit()
    service.start()
    return str(ended.environment_id)


async def read_all(
    services: Mapping[int, Daemon], ids: Mapping[int, str], count: int, watch: Stopwatch
) -> None:
    service = services[count]
    required: dict[object, dict[str, str]] = {
        routes.HISTORY: {"environment_id": ids[count]},
        routes.OUTSTANDING_RESULTS: {"user_id": "user1", "thread_id": "t1"},
    }
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:
        await client.check_health()
        for route in routes.ROUTES:
            # These two are about one running environment and one image, and read no table.
            if route.method == "GET" and route not in (routes.RESOURCE_USAGE, routes.IMAGE_LOG):
                await watch(route.name, client.admin(route, **required.get(route, {})))
        for route, query in _FILTERED:
            name = " ".join([route.name, *(f"{key}={value}" for key, value in query.items())])
            await watch(name, client.admin(route, **query))
        listed = client.list_environments(user_id="user1", thread_id="t1", include_finished=True)
        await watch("list_environments", listed)
        await watch("list_snapshots", client.list_snapshots(user_id="user1"))
