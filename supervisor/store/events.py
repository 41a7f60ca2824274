"""The statements on `exec_events`: the latest things that happened in each environment.

They only inform. No bill and no result depends on one, so the recovery records leave them out.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TypeVar, cast

from gateway_client.contract.environments import State
from gateway_client.contract.history import (
    CommandRecord,
    RefusedEgress,
    ResourceTotals,
    StateChange,
)
from supervisor.model.rows import EnvironmentRow
from supervisor.store.database import Transaction

Event = StateChange | CommandRecord | RefusedEgress | ResourceTotals
EventT = TypeVar("EventT", bound=Event)

KEPT = {StateChange: 100, CommandRecord: 200, RefusedEgress: 50, ResourceTotals: 1}
"""How many of each kind an environment keeps."""

_KINDS: dict[type, str] = {
    StateChange: "state",
    CommandRecord: "command",
    RefusedEgress: "egress",
    ResourceTotals: "resources",
}
_OF_KIND = "environment_id = ?1 AND kind = ?2"
_IS_RUNNING = "fields_json ->> 'status' IS 'running'"
_MAX_CAUSE_CHARACTERS = 1000
_MAX_OLDER_RUNNING = 32
_ON_CONFLICT = {
    # A repeated call completes the entry of its first attempt, and leaves a complete one alone.
    CommandRecord: "json_set(excluded.fields_json, '$.at', fields_json ->> 'at')"
    " WHERE fields_json ->> 'status' IN ('running', 'error', 'unknown')",
    RefusedEgress: "json_set(excluded.fields_json, '$.count',"
    " (fields_json ->> 'count') + (excluded.fields_json ->> 'count')), at = excluded.at",
}


def note_state(transaction: Transaction, row: EnvironmentRow) -> None:
    """Record the state that a user's environment has just entered."""
    if row.user_id is None:
        return
    causes = {
        State.STOPPING: [row.stop_reason, row.error],
        State.ORPHAN: [row.stop_reason, row.error],
        State.STOPPING_FAILED: [row.artifact_upload_error],
        State.STOPPED: [
            "force-destroyed" if row.force_destroy_at else None,
            row.artifact_upload_error,
        ],
    }.get(row.state, [row.error])
    cause = ": ".join(filter(None, causes))[:_MAX_CAUSE_CHARACTERS] or None
    change = StateChange(at=datetime.now(UTC), state=row.state, cause=cause)
    _insert(transaction, row.environment_id, None, change)
    _trim(transaction, row.environment_id, StateChange)


def save(transaction: Transaction, environment_id: str, by_name: Mapping[str, Event]) -> None:
    """Store events. One with the name of an earlier one of its kind updates that."""
    for name, event in by_name.items():
        _insert(transaction, environment_id, name, event)
    for kind in set(map(type, by_name.values())):
        _trim(transaction, environment_id, kind)


def of_kind(
    transaction: Transaction, environment_id: str, kind: type[EventT], limit: int = -1
) -> dict[str, EventT]:
    """The latest events by name, oldest first."""
    rows = transaction.rows(
        f"SELECT coalesce(name, id) AS name, fields_json FROM exec_events WHERE {_OF_KIND}"
        " ORDER BY id DESC LIMIT ?3",
        *(environment_id, _KINDS[kind], limit),
    )
    found = {row["name"]: kind.model_validate_json(row["fields_json"]) for row in reversed(rows)}
    return cast(dict[str, EventT], found)


def prune(transaction: Transaction, cutoff: datetime, limit: int) -> int:
    return transaction.delete_before("exec_events", "id", "at", cutoff, limit)


def _insert(transaction: Transaction, environment_id: str, name: str | None, event: Event) -> None:
    transaction.change(
        "INSERT INTO exec_events (environment_id, kind, name, at, fields_json)"
        " VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET fields_json = "
        + _ON_CONFLICT.get(type(event), "excluded.fields_json"),
        *(environment_id, _KINDS[type(event)], name, event.at, event),
    )


def _trim(transaction: Transaction, environment_id: str, kind: type[Event]) -> None:
    """Older commands that still run stay too, so that a server is not forgotten."""
    last_dropped = (
        f"(SELECT id FROM exec_events WHERE {_OF_KIND} ORDER BY id DESC LIMIT 1 OFFSET ?3)"
    )
    older = f"SELECT id FROM exec_events WHERE {_OF_KIND} AND id <= {last_dropped}"
    transaction.change(
        f"DELETE FROM exec_events WHERE id IN ({older} EXCEPT SELECT * FROM"
        f" ({older} AND {_IS_RUNNING} ORDER BY id DESC LIMIT {_MAX_OLDER_RUNNING}))",
        *(environment_id, _KINDS[kind], KEPT[kind]),
    )
