"""The example's own tables: the user's threads, and the latest turns of each."""

import contextlib

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from context import USER, gateway
from gateway_client import errors
from records import TurnRecord

KEPT_TURNS = 10

_metadata = sa.MetaData()
_threads = sa.Table(
    "example_threads",
    _metadata,
    sa.Column("user_id", sa.Text, primary_key=True),
    sa.Column("thread_id", sa.Text, primary_key=True),
)
_turns = sa.Table(
    "example_turns",
    _metadata,
    sa.Column("turn_id", sa.Text, primary_key=True),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("thread_id", sa.Text, nullable=False),
    sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("snapshot_id", sa.Text),
    sa.Column("record", sa.Text, nullable=False),
    sa.Index("example_turns_by_thread", "user_id", "thread_id", "started_at"),
)


async def create_tables() -> None:
    await gateway.database.transact(_metadata.create_all)


async def threads() -> list[str]:
    rows = await gateway.database.rows(sa.select(_threads).filter_by(user_id=USER))
    return sorted(row["thread_id"] for row in rows)


async def add_thread(thread_id: str) -> None:
    def add(connection: sa.Connection) -> None:
        insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
        row = {"user_id": USER, "thread_id": thread_id}
        connection.execute(insert(_threads).on_conflict_do_nothing(), row)

    await gateway.database.transact(add)


async def delete_thread(thread_id: str) -> None:
    await _execute(
        *(each.delete().filter_by(user_id=USER, thread_id=thread_id) for each in (_turns, _threads))
    )


async def turn_ids(thread_id: str) -> list[str]:
    """Newest first."""
    rows = await gateway.database.rows(_newest(thread_id).limit(KEPT_TURNS))
    return [row["turn_id"] for row in rows]


async def load(thread_id: str, turn_id: str) -> TurnRecord | None:
    query = sa.select(_turns).filter_by(user_id=USER, thread_id=thread_id, turn_id=turn_id)
    rows = await gateway.database.rows(query)
    return TurnRecord.model_validate_json(rows[0]["record"]) if rows else None


async def save(record: TurnRecord) -> None:
    row = record.model_dump(include={"turn_id", "thread_id", "started_at", "snapshot_id"})
    await _execute(
        _turns.delete().filter_by(turn_id=record.turn_id),
        _turns.insert().values(**row, user_id=USER, record=record.model_dump_json()),
    )


async def delete_old_turns(thread_id: str) -> None:
    """Their snapshots go too, since nothing could roll back to them any more."""
    for row in await gateway.database.rows(_newest(thread_id).offset(KEPT_TURNS)):
        if row["snapshot_id"]:
            with contextlib.suppress(errors.SnapshotNotFound):
                await gateway.snapshots.delete(USER, row["snapshot_id"])
        await _execute(_turns.delete().filter_by(turn_id=row["turn_id"]))


def _newest(thread_id: str) -> sa.Select[tuple[str, str | None]]:
    query = sa.select(_turns.c.turn_id, _turns.c.snapshot_id)
    return query.filter_by(user_id=USER, thread_id=thread_id).order_by(_turns.c.started_at.desc())


async def _execute(*statements: sa.Executable) -> None:
    """In one transaction."""
    await gateway.database.transact(lambda connection: [*map(connection.execute, statements)])
