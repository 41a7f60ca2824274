"""Which side wins when the database and the records beside it differ."""

import shutil
from contextlib import closing
from datetime import timedelta

import apsw
import pytest

from gateway_client import State
from gateway_client.contract.admin.usage import PendingUsageRequest
from gateway_client.contract.environments import OutputManifest
from runtime.backends.base import Resources
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions
from supervisor.store import audit, environments, history, inherited, launches, skills, usage
from supervisor.store.audit import AuditEvent
from supervisor.store.database import open_database
from tests.harness.clock import EPOCH

LONG_AGO = EPOCH.replace(year=2020)
EVENT = AuditEvent(actor="admin", request_id="r", operation="test", created_at=LONG_AGO)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def records(tmp_path):
    return tmp_path / "state.records"


async def start(database, name="env_1", **fields):
    fields |= {"user_id": "ada", "thread_id": "t1", "backend_type": "local", "backend_id": "local"}
    fields |= dict.fromkeys(("created_at", "last_active_at"), LONG_AGO)
    fields |= {"resource_class": "small", "image": "image", "max_runtime_seconds": 60}
    row = EnvironmentRow(environment_id=name, state=State.CREATING, **fields)
    await database.write(environments.insert, row, Launch(resources=Resources(1, 1, 1, 1)), None)
    started = dict.fromkeys(("started_at", "last_seen_at"), LONG_AGO)
    return await database.write(environments.transition, row, State.RUNNING, started)


async def end_and_settle(database, row):
    stopped = {"stopped_at": LONG_AGO}
    row = await database.write(environments.transition, row, State.STOPPING, stopped)
    await database.write(environments.finish, row, StopOptions(), OutputManifest(), None, LONG_AGO)
    [record] = (await database.write(usage.page, PendingUsageRequest())).records
    await database.write(usage.mark_settled, [record.id], EVENT)


async def test_a_record_that_a_crash_left_behind_rolls_nothing_back(path, records):
    async with open_database(path) as database:
        await start(database)
        stale = (records / "env_1.record").read_bytes()
        await database.write(environments.set_runtime, "env_1", 99, None)
    (records / "env_1.record").write_bytes(stale)
    for _ in ("restarted", "lost"):
        async with open_database(path) as database:
            assert (await database.read(environments.get, "env_1")).max_runtime_seconds == 99
        path.unlink()


@pytest.mark.parametrize("content", [b"", b"9\n{", b"\0" * 100])
async def test_a_damaged_record_does_not_stop_the_start(path, records, content):
    async with open_database(path) as database:
        row = await start(database)
    for name in ("env_1.record", "env_2.record", "activity"):
        (records / name).write_bytes(content)
    async with open_database(path) as database:
        assert await database.read(environments.unfinished) == [row]


async def test_a_launch_is_written_only_when_it_changes_and_outlasts_the_database(path, records):
    launch, file = Launch(resources=Resources(2, 2, 2, 2)), records / "env_1.launch"
    async with open_database(path) as database:
        await start(database)
        await database.write(launches.update, "env_1", launch.model_dump_json())
        inode = file.stat().st_ino
        await database.write(environments.set_runtime, "env_1", 99, None)
        assert file.stat().st_ino == inode
    for seconds in (1, 2):
        path.unlink()
        async with open_database(path) as database:
            assert (await database.read(environments.load, "env_1"))[1] == launch
            launch.sync_interval_seconds = seconds
            await database.write(launches.update, "env_1", launch.model_dump_json())


async def test_the_launch_of_a_claim_replaces_that_of_the_backups_warm_sandbox(path, tmp_path):
    fields = dict.fromkeys(("backend_type", "backend_id", "resource_class", "image"), "x")
    fields |= dict.fromkeys(("created_at", "last_active_at"), LONG_AGO)
    warm = EnvironmentRow(environment_id="env_1", state=State.WARM_IDLE, **fields)
    empty = Launch(resources=Resources(1, 1, 1, 1))
    launch = empty.model_copy(update={"output_paths": ["/workspace/out"]})
    async with open_database(path) as database:
        await database.write(environments.insert, warm, empty, None)
        database.copy_to(tmp_path / "backup")
        owner = {"user_id": "ada", "thread_id": "t1"}
        row = await database.write(environments.claim, "env_1", launch, owner)
        await database.write(environments.transition, row, State.RUNNING, {"started_at": LONG_AGO})
    shutil.copy(tmp_path / "backup", path)
    async with open_database(path) as database:
        assert (await database.read(environments.load, "env_1"))[1] == launch


DAMAGE = {
    "empty": lambda file, _: file.write_bytes(b""),
    "cut": lambda file, _: file.write_bytes(file.read_bytes()[:-1]),
    "missing": lambda file, _: file.unlink(),
    "stale": lambda file, old: file.write_bytes(old),
}


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_launch_costs_no_record(path, records, tmp_path, damage, is_restarted):
    """A start with the database repairs it. Otherwise the backup's Launch has to do."""
    file, launch = records / "env_1.launch", Launch(resources=Resources(2, 2, 2, 2))
    async with open_database(path) as database:
        await start(database)
        old, first = file.read_bytes(), (await database.read(environments.load, "env_1"))[1]
        database.copy_to(tmp_path / "backup")
        await database.write(launches.update, "env_1", launch.model_dump_json())
        row = await database.write(environments.set_runtime, "env_1", 99, None)
    DAMAGE[damage](file, old)
    if is_restarted:
        async with open_database(path):
            pass
    shutil.copy(tmp_path / "backup", path)
    async with open_database(path) as database:
        found = await database.read(environments.load, "env_1")
        assert found[:2] == (row, launch if is_restarted else first)


@pytest.mark.parametrize(("lost", "left"), [("launch", ["env_1.record"]), ("record", [])])
async def test_half_a_record_is_not_adopted(path, records, lost, left):
    async with open_database(path) as database:
        await start(database)
    (records / f"env_1.{lost}").unlink()
    path.unlink()
    async with open_database(path) as database:
        assert await database.read(environments.unfinished) == []
    assert [each.name for each in records.glob("env_*")] == left


async def test_a_launch_that_a_crash_left_behind_is_deleted(path, records, tmp_path):
    async with open_database(path) as database:
        row = await start(database)
        left = (records / "env_1.launch").read_bytes()
        database.copy_to(tmp_path / "backup")
        await end_and_settle(database, row)
    (records / "env_1.launch").write_bytes(left)
    shutil.copy(tmp_path / "backup", path)
    async with open_database(path) as database:
        assert (await database.read(environments.load, "env_1"))[1] is None
    assert [each.name for each in records.glob("env_*")] == ["env_1.record"]


async def test_the_last_contact_outlasts_the_database(path):
    async with open_database(path) as database:
        seen = dict.fromkeys(("last_seen_at", "last_active_at"), LONG_AGO + timedelta(seconds=30))
        row = (await start(database)).model_copy(update=seen | {"command_count": 3})
        await database.write(environments.save_activity, [row])
    path.unlink()
    async with open_database(path) as database:
        assert await database.read(environments.unfinished) == [row]


async def test_a_settled_record_stays_only_for_a_backup_that_needs_it(path, records, tmp_path):
    async with open_database(path) as database:
        await end_and_settle(database, await start(database, "env_1"))
        row = await start(database, "env_2")
        database.copy_to(tmp_path / "backup")
        await end_and_settle(database, row)
        assert [each.name for each in records.glob("env_*")] == ["env_2.record"]
        await database.write(history.prune_environments, EPOCH, 10)
        assert list(records.glob("env_*")) == []


async def test_a_row_that_has_ended_unrecorded_gives_up_its_scope_and_key(path, records, tmp_path):
    async with open_database(path) as database:
        old = await start(database, "env_1", runtime_scope_id="s", idempotency_key="k")
        database.copy_to(tmp_path / "backup")
        await end_and_settle(database, old)
        await database.write(history.prune_environments, EPOCH, 10)
        new = await start(database, "env_2", runtime_scope_id="s", idempotency_key="k")
    shutil.copy(tmp_path / "backup", path)
    async with open_database(path) as database:
        assert await database.write(environments.in_scope, "ada", "s") == new
        assert await database.write(environments.with_key, "ada", "k") == new


async def test_grants_outlast_a_restore_and_a_stale_copy_undoes_none(path, records, tmp_path):
    async with open_database(path) as database:
        await database.write(skills.change, "ada", "revoked", True, EVENT)
        database.copy_to(tmp_path / "backup")
        await database.write(skills.change, "ada", "revoked", False, EVENT)
        granted = await database.write(skills.change, "ada", "new", True, EVENT)
    for _ in range(2):
        shutil.copy(tmp_path / "backup", path)
        async with open_database(path) as database:
            assert await database.read(skills.granted, "ada") == granted
    async with open_database(path) as database:
        stale = (records / "grants").read_bytes()
        await database.write(skills.change, "ada", "new", False, EVENT)
    (records / "grants").write_bytes(stale)
    async with open_database(path) as database:
        assert await database.read(skills.granted, "ada") == {}


async def test_no_order_of_restores_brings_back_a_revoked_grant(path, tmp_path):
    async with open_database(path) as database:
        await database.write(skills.change, "ada", "late", True, EVENT)
        database.copy_to(tmp_path / "first")
        await database.write(skills.change, "ada", "early", True, EVENT)
        for _ in range(5):
            await database.write(audit.record, EVENT)
        database.copy_to(tmp_path / "second")
        await database.write(skills.change, "ada", "early", False, EVENT)
    shutil.copy(tmp_path / "first", path)
    async with open_database(path) as database:
        await database.write(skills.change, "ada", "late", False, EVENT)
    shutil.copy(tmp_path / "second", path)
    async with open_database(path) as database:
        assert await database.read(skills.granted, "ada") == {}


async def test_a_backup_from_before_the_upgrade_bills_nothing_again(path, records, tmp_path):
    async with open_database(path) as database:
        row = await start(database)
    # As the version before leaves it.
    shutil.rmtree(records)
    with closing(apsw.Connection(str(path))) as connection:
        connection.pragma("user_version", 0)
    shutil.copy(path, tmp_path / "backup")
    async with open_database(path) as database:
        await end_and_settle(database, row)
    shutil.copy(tmp_path / "backup", path)
    async with open_database(path) as database:
        assert await database.read(environments.unfinished) == []


async def test_a_tokens_latest_sandbox_is_pruned_after_the_older_ones(path):
    async with open_database(path) as database:
        older = await start(database, "env_1", idempotency_key="mcp_1")
        latest = await start(database, "env_2", idempotency_key="mcp_2")
        later = "UPDATE exec_environments SET created_at = ? WHERE environment_id = 'env_2'"
        await database.write(lambda t: t.change(later, LONG_AGO + timedelta(days=1)))
        await database.write(inherited.save, "ada", "mcp_", "mcp_2", OutputManifest())
        await end_and_settle(database, latest)
        assert await database.write(history.prune_environments, EPOCH, 10) == 0
        await end_and_settle(database, older)
        for _ in range(2):
            assert await database.write(history.prune_environments, EPOCH, 10) == 1


async def test_another_instances_sandboxes_are_not_adopted(path, tmp_path):
    async with open_database(tmp_path / "other.db"):
        pass
    async with open_database(path) as database:
        await start(database)
    shutil.copy(tmp_path / "other.db", path)
    async with open_database(path) as database:
        assert await database.read(environments.unfinished) == []
