"""Values of `env` that format 2 left in a database and its backups."""

import contextlib
import shutil

import apsw
import pytest
import sqlite_utils

from gateway_client import State, errors
from runtime.backends.base import Resources
from supervisor.model.clock import wall_clock
from supervisor.model.rows import EnvironmentRow, Launch
from supervisor.store import environments
from supervisor.store.backups import Backups
from supervisor.store.database import StorageSettings, open_database
from supervisor.store.migrations import migrations
from tests.harness.clock import EPOCH

LAUNCH = Launch(resources=Resources(1, 1, 1, 1))
FINGERPRINT = "f" * 64


def row_of(name, state=State.RUNNING):
    fields = {"user_id": "ada", "thread_id": "t1", "backend_type": "local", "backend_id": "local"}
    fields |= dict.fromkeys(("created_at", "started_at", "last_active_at"), EPOCH)
    fields |= {"resource_class": "small", "image": "image", "max_runtime_seconds": 60}
    fields |= {"idempotency_key": name, "request_fingerprint": FINGERPRINT}
    return EnvironmentRow(environment_id=name, state=state, **fields)


def holders(folder, text):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.name for each in files if text.encode() in each.read_bytes()}


def make_format_2(path, backup):
    """Both are running at the backup, and one has ended since."""
    with contextlib.closing(sqlite_utils.Database(path)) as old:
        migrations.apply(old, stop_before=migrations.pending(old)[2].name)
        known = old["exec_environments"].columns_dict
        for name in ("live", "ended"):
            launch = LAUNCH.model_dump(mode="json") | {"variables": {"V": f"of-{name}-" * 1000}}
            row = {k: v for k, v in row_of(name).model_dump(mode="json").items() if k in known}
            old["exec_environments"].insert(row | {"metadata_json": launch})
    with contextlib.closing(apsw.Connection(str(path))) as connection:
        connection.execute("VACUUM INTO ?", [str(backup)])
        connection.pragma("secure_delete", False)
        connection.execute(
            "UPDATE exec_environments SET state = 'STOPPED', metadata_json = NULL,"
            " finished_at = created_at WHERE environment_id = 'ended'"
        )


async def test_an_upgrade_keeps_only_the_values_that_are_in_use(tmp_path):
    path, backup = tmp_path / "state.db", tmp_path / "backups/state-20300101T000000.000000Z.db"
    backup.parent.mkdir()
    make_format_2(path, backup)
    assert holders(tmp_path, "of-ended-") == {path.name, backup.name}

    async with open_database(path, b"secret") as database:
        backups = Backups(database, StorageSettings(dsn=f"sqlite:///{path}"), wall_clock)
        made_at = backups.latest_at
        assert not await backups.scrub()
        assert holders(tmp_path, "of-ended-") == holders(tmp_path, FINGERPRINT) == set()
        assert holders(tmp_path, "of-live-") == {"live.variables", backup.name}
        row, launch, _ = await database.read(environments.load, "live")
        assert launch.variables == {"V": "of-live-" * 1000}
        assert await database.write(environments.repeated, "ada", "live", FINGERPRINT) == row

        await database.write(environments.transition, row, State.STOPPING, {})
        assert await backups.scrub()
        assert holders(tmp_path, "of-live-") == set()
        assert backups.latest_at == made_at
    async with open_database(shutil.copy(backup, tmp_path / "restored.db")) as restored:
        assert await restored.read(environments.count) == 2


async def test_a_backup_that_has_lost_only_some_values_opens(tmp_path):
    path, backup = tmp_path / "state.db", tmp_path / "backup.db"
    make_format_2(path, backup)
    async with open_database(path, b"secret") as database:
        assert not database.scrub_copy(backup)
    async with open_database(shutil.copy(backup, path), b"secret") as database:
        await database.write(environments.stop_those_without_variables)
        for name, variables in (("live", {"V": "of-live-" * 1000}), ("ended", {})):
            assert (await database.read(environments.load, name))[1].variables == variables


async def test_the_database_gets_neither_a_value_nor_a_plain_hash_of_one(database, tmp_path):
    launch = LAUNCH.model_copy(update={"variables": {"V": "private"}})
    await database.write(environments.insert, row_of("env_1"), launch, None)
    assert holders(tmp_path, "private") == {"env_1.variables"}
    assert holders(tmp_path, FINGERPRINT) == set()


async def test_a_create_that_is_rolled_back_leaves_no_value(database, tmp_path):
    def refused(transaction):
        launch = LAUNCH.model_copy(update={"variables": {"V": "private"}})
        environments.insert(transaction, row_of("env_1", State.CREATING), launch, None)
        raise errors.Conflict("injected")

    with pytest.raises(errors.Conflict):
        await database.write(refused)
    assert holders(tmp_path, "private") == set()
