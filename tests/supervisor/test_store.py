import subprocess
import sys
from datetime import timedelta

import apsw
import pytest

from gateway_client import State, errors
from gateway_client.contract.admin import PendingUsageRequest
from gateway_client.contract.environments import OutputManifest
from runtime.backend import Resources
from supervisor.states import IllegalTransition
from supervisor.store import environments, usage
from supervisor.store.audit import Actor
from supervisor.store.database import open_database
from supervisor.store.rows import EnvironmentRow, Launch, StopOrder
from tests.harness.clock import EPOCH

LAUNCH = Launch(resources=Resources(1, 1, 1, 1), variables={"TOKEN": "the user's own"})


async def add(database, name="env_1", state=State.STOPPING, **fields):
    usual = {"user_id": "ada", "thread_id": "t1", "backend_type": "local", "backend_id": "local"}
    usual |= dict.fromkeys(("created_at", "started_at", "last_active_at"), EPOCH)
    usual |= {"resource_class": "small", "image": "image", "max_runtime_seconds": 60}
    usual |= {"stopped_at": EPOCH + timedelta(seconds=5)}
    row = EnvironmentRow(environment_id=name, state=state, **usual | fields)
    await database.transact(environments.insert, row, LAUNCH, None)
    return row


async def finish(database, row):
    arguments = (row, StopOrder(), OutputManifest(), None, EPOCH + timedelta(days=1))
    return await database.transact(environments.finish, *arguments)


async def pending(database, **fields):
    return await database.transact(usage.page, PendingUsageRequest(**fields))


async def test_a_stop_delivered_twice_is_billed_once(database):
    row = await add(database)
    await finish(database, row)
    with pytest.raises(IllegalTransition, match="no longer STOPPING"):
        await finish(database, row)
    assert [each.runtime_seconds for each in (await pending(database)).records] == [5]


async def test_a_transition_outside_the_table_is_refused(database):
    with pytest.raises(IllegalTransition, match="RUNNING cannot become STOPPED"):
        await finish(database, await add(database, state=State.RUNNING))


async def test_a_state_and_its_usage_are_one_transaction(database):
    row = await add(database, started_at=None)
    with pytest.raises(apsw.ConstraintError):
        await finish(database, row)
    assert (await database.transact(environments.get, "env_1")).state == State.STOPPING


@pytest.mark.parametrize(("seconds", "billed"), [(-10, 0), (500, 60)])
async def test_a_clock_that_was_set_cannot_stretch_a_bill(database, seconds, billed):
    await finish(database, await add(database, stopped_at=EPOCH + timedelta(seconds=seconds)))
    assert (await pending(database)).records[0].runtime_seconds == billed


async def test_variables_are_dropped_when_an_environment_ends(database):
    await finish(database, await add(database))
    assert (await database.transact(environments.load, "env_1"))[1] is None


async def test_only_a_spare_has_no_user(database):
    with pytest.raises(apsw.ConstraintError):
        await add(database, state=State.RUNNING, user_id=None)
    with pytest.raises(apsw.ConstraintError):
        await add(database, state=State.WARM_IDLE)


async def test_unpaid_records_do_not_hide_later_ones(database):
    for number in range(5):
        await finish(database, await add(database, f"env_{number}"))
    actor = Actor(name="admin", request_id="r")
    assert await database.transact(usage.mark_settled, [2, 2, 99], actor, EPOCH) == 1
    first = await pending(database, limit=2)
    second = await pending(database, limit=2, after_id=first.next_after_id)
    assert [each.id for each in first.records + second.records] == [1, 3, 4, 5]
    assert second.next_after_id is None


async def test_a_database_has_one_daemon_and_keeps_its_identity(tmp_path):
    path = tmp_path / "new/state.db"
    async with open_database(path) as first:
        with pytest.raises(errors.DatabaseUnavailable, match="another daemon"):
            async with open_database(path):
                pass
    async with open_database(path) as second:
        assert second.instance_id == first.instance_id
    assert path.stat().st_mode & 0o777 == 0o600


async def test_a_database_from_a_newer_version_is_left_alone(tmp_path):
    async with open_database(tmp_path / "db") as database:
        future = {"migration_set": "exec_service", "name": "m999", "applied_at": EPOCH}
        await database.transact(lambda change: change.insert("_sqlite_migrations", future))
    with pytest.raises(errors.DatabaseUnavailable, match="newer version"):
        async with open_database(tmp_path / "db"):
            pass


def test_a_commit_survives_a_kill(tmp_path):
    script = f"""
import os, pathlib, trio
from supervisor.store.database import open_database
async def main():
    async with open_database(pathlib.Path({str(tmp_path / "db")!r})) as database:
        await database.probe()
        os._exit(0)
trio.run(main)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    stored = apsw.Connection(str(tmp_path / "db")).execute("SELECT probed_at FROM exec_instance")
    assert stored.get is not None
