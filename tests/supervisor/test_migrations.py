import contextlib

import apsw
import pytest
from sqlite_utils import Database

from gateway_client import errors
from supervisor.store.database import open_database
from supervisor.store.migrations import migrate, migrations


def dump(path):
    with contextlib.closing(Database(path)) as database:
        return list(database.iterdump())


def test_an_upgrade_that_fails_midway_changes_nothing_and_can_be_repeated(tmp_path):
    path = tmp_path / "db"
    with contextlib.closing(Database(path)) as old:
        migrations.apply(old, stop_before="m002_workdirs")
        [[identity]] = old.execute("SELECT instance_id FROM exec_instance")
        old.executescript("CREATE TABLE exec_workdirs (in_the_way)")
    before = dump(path)
    with pytest.raises(errors.DatabaseUnavailable, match="exec_workdirs"):
        migrate(path)
    assert dump(path) == before

    with contextlib.closing(Database(path)) as old:
        old.executescript("DROP TABLE exec_workdirs")
    migrate(path)
    upgraded = dump(path)
    migrate(path)
    assert dump(path) == upgraded
    assert any(identity in line for line in upgraded)


async def test_the_database_keeps_a_write_ahead_log(tmp_path):
    async with open_database(tmp_path / "db"):
        with contextlib.closing(apsw.Connection(str(tmp_path / "db"))) as other:
            assert other.pragma("journal_mode") == "wal"
