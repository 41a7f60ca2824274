"""The statements that pause and resume an environment, and keep its running intervals."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, usage
from supervisor.store.database import Transaction

MAX_INTERVALS = 2000
_ON_DISK = f"FROM exec_environments WHERE {environments.IS_ON_DISK}"


class Kind(NamedTuple):
    """What the counts of environments are grouped by."""

    backend_id: str
    backend_type: str
    resource_class: str

    @classmethod
    def of(cls, row: EnvironmentRow) -> "Kind":
        return cls(row.backend_id, row.backend_type, row.resource_class)


def count_on_disk(transaction: Transaction) -> Counter[Kind]:
    columns = ", ".join(Kind._fields)
    rows = transaction.rows(f"SELECT count(*) AS count, {columns} {_ON_DISK} GROUP BY {columns}")
    return Counter({Kind(*(row[name] for name in Kind._fields)): row["count"] for row in rows})


def is_on_disk(transaction: Transaction, environment_id: str) -> bool:
    return bool(transaction.value(f"SELECT 1 {_ON_DISK} AND environment_id = ?", environment_id))


def expiries_on_disk(transaction: Transaction, now: datetime) -> tuple[list[str], datetime | None]:
    """Those that have expired, and when the next one will."""
    expired = transaction.column(f"SELECT environment_id {_ON_DISK} AND pause_expires_at <= ?", now)
    following = transaction.value(
        f"SELECT min(pause_expires_at) {_ON_DISK} AND pause_expires_at > ?", now
    )
    return expired, following and datetime.fromisoformat(following)


def require_pausable(transaction: Transaction, row: EnvironmentRow) -> None:
    """A run's commands are cancelled by the agent, which a paused environment has none of."""
    if run_id := transaction.value(
        "SELECT run_id FROM exec_runs WHERE environment_id = ? AND state != 'ENDED' LIMIT 1",
        row.environment_id,
    ):
        raise errors.ScopeBusy(f"the run {run_id} has not ended; end it before the pause")
    require_spare_interval(transaction, row)


def require_spare_interval(transaction: Transaction, row: EnvironmentRow) -> None:
    """Every interval is in the row and in the usage record, so their number is bounded."""
    text = environments.stored_json(transaction, row.environment_id, "intervals_json")
    if len(json.loads(text or "[]")) + 1 >= MAX_INTERVALS:
        raise errors.Conflict(
            f"an environment runs in at most {MAX_INTERVALS} intervals; continue in a fork of it"
        )


def users_in_sandboxes(transaction: Transaction) -> list[str | None]:
    """The user of each paused environment that has not moved to disk."""
    return transaction.column(
        "SELECT user_id FROM exec_environments WHERE state = 'PAUSED' AND snapshot_id IS NULL"
    )


def on_disk(snapshot_id: str) -> dict[str, object]:
    """The changes for an environment that gives up its sandbox for this snapshot."""
    return {"snapshot_id": snapshot_id, "processes_kept": False, "gpus": (), "skills_json": None}


def resume(
    transaction: Transaction, row: EnvironmentRow, now: datetime, changes: Mapping[str, object]
) -> EnvironmentRow:
    """Make it RUNNING, in a new interval that begins `now`."""
    intervals = {
        "intervals_json": usage.intervals_of(transaction, row, now),
        "earlier_seconds": row.runtime_seconds(now),
        **dict.fromkeys(("resumed_at", "last_seen_at", "last_active_at"), now),
        **dict.fromkeys(("paused_at", "pause_expires_at", "snapshot_id", "error")),
    }
    return environments.transition(transaction, row, State.RUNNING, {**intervals, **changes})
