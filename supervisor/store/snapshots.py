"""The statements on `exec_snapshots`."""

from collections.abc import Container
from datetime import datetime

from gateway_client.contract import errors
from gateway_client.contract.admin.snapshots import SnapshotDetail, SnapshotPage, SnapshotQuery
from supervisor.model.idempotency import IdempotencyKey
from supervisor.model.snapshots import Contents, SnapshotRow, SnapshotState
from supervisor.store.database import Transaction, where

_COLUMNS = ", ".join(SnapshotRow.model_fields)
_IS_READY = f"state = {SnapshotState.READY:d}"
_IS_LISTED = f"{_IS_READY} AND purpose = 'snapshot'"
_IS_UNUSED = """NOT EXISTS (SELECT 1 FROM exec_environments e
    WHERE e.snapshot_id = exec_snapshots.snapshot_id AND e.finished_at IS NULL)"""
_IS_COUNTED = f"""{_IS_READY} AND CASE purpose
    WHEN 'snapshot' THEN expires_at > ? WHEN 'pause' THEN NOT {_IS_UNUSED} END"""
_NOT_FOUND = "snapshot_id: there is no such snapshot, or it has expired; a name is not an id"


def insert(transaction: Transaction, row: SnapshotRow, contents: Contents) -> None:
    """Call this before the object is written, so that a crash leaves none that is not known."""
    transaction.insert("exec_snapshots", dict(row) | {"contents_json": contents})
    transaction.changed.add(row.snapshot_id)


def make_ready(transaction: Transaction, row: SnapshotRow) -> None:
    """Store what is known once all of the data has been written."""
    transaction.change(
        f"UPDATE exec_snapshots SET {_IS_READY}, sha256 = ?, size_bytes = ?, disk_bytes = ?"
        " WHERE snapshot_id = ?",
        *(row.sha256, row.size_bytes, row.disk_bytes, row.snapshot_id),
    )
    transaction.changed.add(row.snapshot_id)


def load(transaction: Transaction, snapshot_id: str) -> tuple[SnapshotRow, Contents]:
    """For one that an environment's row names, which its user may have deleted since."""
    found = transaction.rows(
        "SELECT * FROM exec_snapshots WHERE snapshot_id = ? AND contents_json NOT NULL", snapshot_id
    )
    if not found:
        raise errors.SnapshotDamaged("the service no longer has the record of the snapshot")
    contents = Contents.model_validate_json(found[0]["contents_json"])
    return SnapshotRow.model_validate(found[0]), contents


def owned(transaction: Transaction, user_id: str | None, snapshot_id: str) -> SnapshotRow:
    """It may have been deleted. With no `user_id`, it may be anyone's."""
    clause = "snapshot_id = ?1 AND purpose = 'snapshot' AND user_id = coalesce(?2, user_id)"
    for row in _select(transaction, f"{clause} AND sha256 != ''", snapshot_id, user_id):
        return row
    raise errors.SnapshotNotFound(_NOT_FOUND)


def usable(transaction: Transaction, user_id: str, snapshot_id: str, now: datetime) -> SnapshotRow:
    """Call this in the transaction that makes an environment's row name it."""
    row = owned(transaction, user_id, snapshot_id)
    if row.state != SnapshotState.READY or row.expires_at <= now:
        raise errors.SnapshotNotFound(_NOT_FOUND)
    return row


def repeated(transaction: Transaction, key: IdempotencyKey | None) -> SnapshotRow | None:
    """The snapshot that this request already took."""
    clause = "environment_id = ? AND idempotency_key = ? AND sha256 != ''"
    for row in _select(transaction, clause, key.scope[1], key.value) if key else ():
        assert key
        key.require_same(row.request_fingerprint)
        return row
    return None


def listed(transaction: Transaction, user_id: str, now: datetime) -> list[SnapshotRow]:
    """The user's snapshots, newest first."""
    clause = f"user_id = ? AND {_IS_LISTED} AND expires_at > ? ORDER BY created_at DESC"
    return _select(transaction, clause, user_id, now)


def usage_of(transaction: Transaction, user_id: str, now: datetime) -> tuple[int, int]:
    """How many snapshots and paused environments on disk the user has, and their bytes."""
    [found] = transaction.rows(
        "SELECT count(*) AS count, total(size_bytes) AS size FROM exec_snapshots"
        f" WHERE user_id = ? AND {_IS_COUNTED}",
        *(user_id, now),
    )
    return found["count"], int(found["size"])


def stored(
    transaction: Transaction, user_id: str | None, now: datetime
) -> dict[str, tuple[int, int]]:
    """The two parts of `usage_of`, under `snapshot` and `pause`. With no `user_id`, everyone's."""
    whose = "?1 IS NULL" if user_id is None else "user_id = ?1"
    found = transaction.rows(
        "SELECT purpose, count(*) AS count, sum(size_bytes) AS size FROM exec_snapshots"
        f" WHERE {whose} AND {_IS_COUNTED} GROUP BY purpose",
        *(user_id, now),
    )
    totals = {row["purpose"]: (row["count"], row["size"]) for row in found}
    return {"snapshot": (0, 0), "pause": (0, 0), **totals}


def page(transaction: Transaction, query: SnapshotQuery, now: datetime) -> SnapshotPage:
    cursor = "SELECT created_at, snapshot_id FROM exec_snapshots WHERE snapshot_id = ?"
    clause, values = where(
        {
            f"{_IS_LISTED} AND expires_at > ?": now,
            "user_id = ?": query.user_id,
            f"(created_at, snapshot_id) < ({cursor})": query.before_id,
        }
    )
    order = "ORDER BY created_at DESC, snapshot_id DESC LIMIT ?"
    rows = _select(transaction, f"{clause} {order}", *values, query.limit + 1)
    shown, totals = rows[: query.limit], stored(transaction, query.user_id, now)
    return SnapshotPage(
        snapshots=[SnapshotDetail.model_validate(dict(row)) for row in shown],
        next_before_id=shown[-1].snapshot_id if len(rows) > len(shown) else None,
        snapshot_bytes=totals["snapshot"][1],
        paused_bytes=totals["pause"][1],
    )


def delete(transaction: Transaction, user_id: str | None, snapshot_id: str) -> None:
    """Hide the snapshot. `sweep` then lists it for the removal of its object."""
    owned(transaction, user_id, snapshot_id)
    _advance(transaction, SnapshotState.DELETING, "snapshot_id = ?", snapshot_id)


def sweep(
    transaction: Transaction, being_written: Container[str], now: datetime
) -> list[SnapshotRow]:
    """Delete what is abandoned, expired or no longer needed. Return those whose object can go."""
    writing = f"SELECT snapshot_id FROM exec_snapshots WHERE state = {SnapshotState.WRITING:d}"
    for abandoned in (each for each in transaction.column(writing) if each not in being_written):
        _advance(transaction, SnapshotState.DELETING, "snapshot_id = ?", abandoned)
    is_over = f"{_IS_READY} AND expires_at <= ? AND (purpose = 'snapshot' OR {_IS_UNUSED})"
    _advance(transaction, SnapshotState.DELETING, is_over, now)
    transaction.changed.update(
        transaction.column(
            f"DELETE FROM exec_snapshots WHERE state = {SnapshotState.DELETED:d}"
            " AND (expires_at <= ? OR sha256 = '') RETURNING snapshot_id",
            now,
        )
    )
    return _select(transaction, f"state = {SnapshotState.DELETING:d} AND {_IS_UNUSED} LIMIT 1000")


def note_deleted(transaction: Transaction, snapshot_id: str) -> None:
    """Its object is gone."""
    _advance(transaction, SnapshotState.DELETED, "snapshot_id = ?", snapshot_id)
    transaction.change(
        "UPDATE exec_snapshots SET contents_json = NULL WHERE snapshot_id = ?", snapshot_id
    )


def _advance(transaction: Transaction, state: SnapshotState, clause: str, *values: object) -> None:
    statement = (
        f"UPDATE exec_snapshots SET state = {state:d} WHERE state < {state:d} AND {clause}"
        " RETURNING snapshot_id"
    )
    transaction.changed.update(transaction.column(statement, *values))


def _select(transaction: Transaction, clause: str, *values: object) -> list[SnapshotRow]:
    found = transaction.rows(f"SELECT {_COLUMNS} FROM exec_snapshots WHERE {clause}", *values)
    return [SnapshotRow.model_validate(row) for row in found]
