"""What a Gateway does by itself, from its start to its end."""

import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa

from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.gateway import Gateway
from tests.harness.billing import prices, rows
from tests.harness.gateway import eventually
from tests.harness.relay import Relay


@pytest.fixture
def kind():
    return "postgresql"


@pytest.fixture
def gateway(database_url, tmp_path):
    (tmp_path / "pricing.json").write_text(prices().model_dump_json())
    return Gateway.from_env(
        {
            "GATEWAY_DATABASE_URL": database_url,
            "GATEWAY_DATA_DIR": str(tmp_path),
            "GATEWAY_PRICING_FILE": str(tmp_path / "pricing.json"),
            "GATEWAY_POLL_SECONDS": "0.02",
        }
    )


def put(database, table, **values):
    database.run(lambda connection: connection.execute(sa.update(table).values(values)))


async def test_minutes_are_granted_at_the_start_and_in_each_new_period(
    gateway, billing, database, monkeypatch
):
    async def has_minutes():
        return rows(database, tables.balances)[0]["compute_minutes_remaining"] == 300

    await billing.account("ada")
    put(database, tables.balances, plan="pro", compute_quota_period_end=None)
    monkeypatch.setattr("gateway_client.gateway.lifespan._REFRESH_SECONDS", 0.02)
    async with gateway.lifespan():
        assert await has_minutes()
        over = {"compute_quota_period_end": utc_now(), "compute_minutes_remaining": 0}
        put(database, tables.balances, **over)
        await eventually(has_minutes, 10)


async def test_files_that_have_expired_are_cleaned_up_unasked(gateway, database):
    async def is_retired():
        return rows(database, tables.files)[0]["status"] != "active"

    async with gateway.lifespan():
        await gateway.storage.put_file("ada", "f", b"x")
        put(database, tables.files, expires_at=utc_now() - timedelta(hours=1))
        await eventually(is_retired, 10)


async def test_no_statement_blocks_the_loop_and_no_connection_outlives_the_gateway(
    environ, service
):
    async def has_hung_up():
        return not relay._open

    with Relay(service.url) as relay:
        gateway = Gateway.from_env(environ | {"EXECUTION_SERVICE_URL": relay.url})
        engine, threads, connections = gateway.database.engine, set(), []
        sa.event.listen(engine, "before_execute", lambda *_: threads.add(threading.get_ident()))
        sa.event.listen(engine, "connect", lambda connection, _: connections.append(connection))
        async with gateway.lifespan():
            await gateway.billing.change_plan("ada", "tiny")
            async with gateway.turn("ada", "t1") as turn:
                await turn.execute("touch f")
            assert turn.result.charge and not await has_hung_up()
        assert threads and threading.get_ident() not in threads
        assert {each.closed for each in connections} == {True}
        await eventually(has_hung_up, 10)
