import os
import subprocess
import sys
from datetime import timedelta

import apsw
import pytest

from gateway_client import State, errors
from gateway_client.contract.admin.environments import EnvironmentQuery
from gateway_client.contract.admin.usage import PendingUsageRequest, UsageSummaryQuery
from gateway_client.contract.environments import OutputManifest
from gateway_client.contract.runs import BeginRunRequest, EndRunRequest
from runtime.backends.base import Resources
from supervisor.model.clock import wall_clock
from supervisor.model.rows import EnvironmentRow, Launch, StopOptions
from supervisor.model.states import IllegalTransition
from supervisor.store import environments, history, runs, search, usage
from supervisor.store.audit import AuditEvent
from supervisor.store.backups import Backups
from supervisor.store.database import StorageSettings, open_database
from tests.harness.clock import EPOCH
from tests.harness.steps import sql_steps_in

EVENT = AuditEvent(actor="admin", request_id="r", operation="test", created_at=EPOCH)
LAUNCH = Launch(resources=Resources(1, 1, 1, 1), variables={"TOKEN": "the user's own"})


async def add(database, name="env_1", state=State.STOPPING, **fields):
    usual = {"user_id": "ada", "thread_id": "t1", "backend_type": "local", "backend_id": "local"}
    usual |= dict.fromkeys(("created_at", "started_at", "last_active_at"), EPOCH)
    usual |= {"resource_class": "small", "image": "image", "max_runtime_seconds": 60}
    usual |= {"stopped_at": EPOCH + timedelta(seconds=5)}
    row = EnvironmentRow(environment_id=name, state=state, **usual | fields)
    await database.write(environments.insert, row, LAUNCH, None)
    return row


async def finish(database, row):
    arguments = (row, StopOptions(), OutputManifest(), None, EPOCH + timedelta(days=1))
    return await database.write(environments.finish, *arguments)


async def pending(database, **fields):
    return await database.write(usage.page, PendingUsageRequest(**fields))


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
    assert (await database.read(environments.get, "env_1")).state == State.STOPPING


@pytest.mark.parametrize(("seconds", "billed"), [(-10, 0), (500, 60)])
async def test_a_clock_that_was_set_cannot_stretch_a_bill(database, seconds, billed):
    await finish(database, await add(database, stopped_at=EPOCH + timedelta(seconds=seconds)))
    assert (await pending(database)).records[0].runtime_seconds == billed


async def test_variables_are_dropped_when_an_environment_ends(database):
    await finish(database, await add(database))
    assert (await database.read(environments.load, "env_1"))[1] is None


async def test_only_a_warm_sandbox_has_no_user(database):
    with pytest.raises(apsw.ConstraintError):
        await add(database, state=State.RUNNING, user_id=None)
    with pytest.raises(apsw.ConstraintError):
        await add(database, state=State.WARM_IDLE)


async def test_unpaid_records_do_not_hide_later_ones(database):
    for number in range(5):
        await finish(database, await add(database, f"env_{number}"))
    paid = (await pending(database)).records[1].id
    assert await database.write(usage.mark_settled, [paid, paid, 99], EVENT) == 1
    first = await pending(database, limit=2)
    second = await pending(database, limit=2, after_id=first.next_after_id)
    listed = [each.environment_id for each in first.records + second.records]
    assert listed == ["env_0", "env_2", "env_3", "env_4"]
    assert second.next_after_id is None


async def test_a_page_of_stopped_environments_costs_no_more_as_history_grows(database):
    query = EnvironmentQuery(state=State.STOPPED, limit=2)
    costs = []
    for numbers in (range(5), range(5, 50)):
        for n in numbers:
            await add(database, f"env_{n:02}", State.STOPPED)
        page, steps = await database.write(sql_steps_in, search.page, query)
        assert len(page) == 3
        costs.append(steps)
    assert 0 < costs[1] <= costs[0]


async def test_ending_a_run_takes_the_same_steps_for_each_descendant(database):
    def begin_all(transaction, name, count):
        for number in range(count):
            parent = str(number // 2) if number else None
            fields = {"environment_id": name, "run_id": str(number), "parent_run_id": parent}
            runs.begin(transaction, BeginRunRequest(**fields))

    costs = []
    for name, count in (("env_1", 20), ("env_2", 200)):
        await add(database, name, State.RUNNING, runtime_scope_id=name)
        await database.write(begin_all, name, count)
        request = EndRunRequest(environment_id=name, run_id="0")
        ending, steps = await database.write(sql_steps_in, runs.end, request, StopOptions())
        assert len(ending.cancelled) == count - 1
        costs.append(steps)
    assert costs[1] <= 10 * costs[0]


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
        await database.write(lambda change: change.insert("_sqlite_migrations", future))
    with pytest.raises(errors.DatabaseUnavailable, match="newer version"):
        async with open_database(tmp_path / "db"):
            pass


def test_a_commit_survives_a_kill(tmp_path):
    script = f"""
import os, pathlib, trio
from supervisor.store.database import open_database
async def main():
    async with open_database(pathlib.Path({str(tmp_path / "db")!r})) as database:
        await database.write(lambda t: t.change("UPDATE exec_instance SET instance_id = 7"))
        os._exit(0)
trio.run(main)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    stored = apsw.Connection(str(tmp_path / "db")).execute("SELECT instance_id FROM exec_instance")
    assert stored.get == "7"


async def test_totals_are_grouped_bounded_and_paged(database):
    for name, user, seconds in [("a", "ada", 0), ("b", "ada", 61), ("c", "bob", 60)]:
        times = {"stopped_at": EPOCH + timedelta(seconds=seconds), "max_runtime_seconds": 99}
        times["created_at"] = EPOCH - timedelta(seconds=2)
        await finish(database, await add(database, name, user_id=user, **times))
    await add(database, "d", State.FAILED, started_at=None, finished_at=EPOCH)
    await finish(database, await add(database, "free", is_free=True))

    async def totals(**fields):
        found = await database.read(history.summary, UsageSummaryQuery(**fields))
        return [tuple(dict(each).values()) for each in found.groups], found.next_after_key

    assert await totals(limit=1) == ([("ada", 2, 61, 3, 1, 2)], "ada")
    assert await totals(after_key="ada") == ([("bob", 1, 60, 1, 0, 2)], None)
    assert await totals(group_by="day", since="2030-01-02") == (
        [("2030-01-02", 3, 121, 4, 0, 2)],
        None,
    )
    assert await totals(group_by="plan", to="2030-01-02T01:00+02:00") == (
        [("", 0, 0, 0, 1, None)],
        None,
    )


async def test_backups_are_whole_and_only_the_latest_are_kept(database, tmp_path):
    settings = StorageSettings(dsn=f"sqlite:///{tmp_path}/state.db", backups_kept=2)
    backups, made = Backups(database, settings, wall_clock), []
    for number in range(3):
        await add(database, f"env_{number}")
        made.append((await backups.make())[0])
    assert sorted((tmp_path / "backups").iterdir()) == made[1:]
    assert made[2].stat().st_mode & 0o777 == 0o600
    async with open_database(made[2]) as restored:
        assert restored.instance_id == database.instance_id
        assert await restored.read(environments.count) == 3


async def test_only_a_whole_backup_of_ours_counts_or_is_pruned(database, tmp_path, monkeypatch):
    settings = StorageSettings(dsn=f"sqlite:///{tmp_path}/state.db", backups_kept=1)
    backups, before = Backups(database, settings, wall_clock), wall_clock()
    (folder := tmp_path / "backups").mkdir()
    others = {folder / "state-20200101T000000_keepZ.db", folder / "x-29990101T000000.000000Z.db"}
    for path in others:
        path.touch()
    assert await backups.find_latest_at() is None
    made, _ = await backups.make()
    made_at = await backups.find_latest_at()
    assert before <= made_at <= wall_clock()

    def fill_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(database, "copy_to", fill_disk)
    with pytest.raises(errors.ComputeUnavailable, match="No space left"):
        await backups.make()
    os.utime(made, (0, 0))
    assert (await backups.find_latest_at(), set(folder.iterdir())) == (made_at, {made, *others})
