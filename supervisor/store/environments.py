"""The statements on `exec_environments`."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from gateway_client.contract.environments import OutputManifest, State
from gateway_client.contract.errors import EnvironmentNotRunning
from runtime.agent.records import require_same_request
from supervisor.model import states
from supervisor.model.rows import Allocation, EnvironmentRow, Launch, StopOptions
from supervisor.model.snapshots import SnapshotState
from supervisor.model.states import IllegalTransition
from supervisor.store import audit, events, launches, records, usage, workdirs
from supervisor.store.database import Transaction
from supervisor.store.variables import keyed

UNKNOWN_USER = "exec-service:unknown"
"""The user of a sandbox that is set aside."""

COLUMNS = ", ".join(EnvironmentRow.model_fields)
IS_UNFINISHED, HOLDS_ROOM = (
    f"state IN ({', '.join(repr(state.value) for state in sorted(each))})"
    for each in (states.UNFINISHED, states.HOLDING_ROOM)
)
IS_ON_DISK = "state = 'PAUSED' AND snapshot_id IS NOT NULL"
"""An index has this very condition."""
_NEWEST_FIRST = "ORDER BY created_at DESC, environment_id DESC"
_MAX_LISTED = 1000


def insert(
    transaction: Transaction,
    row: EnvironmentRow,
    launch: Launch,
    budget_snapshot: Mapping[str, object] | None,
) -> None:
    columns = dict(row) | {"budget_snapshot": budget_snapshot}
    columns |= launches.put(transaction, row.environment_id, launch, row.request_fingerprint)
    transaction.insert("exec_environments", columns)
    events.note_state(transaction, row)


def set_aside(transaction: Transaction, row: EnvironmentRow, launch: Launch) -> None:
    """Insert the row of a set-aside sandbox, replacing any that says it never had a user."""
    transaction.change(
        "DELETE FROM exec_environments"
        " WHERE environment_id = ? AND started_at IS NULL AND finished_at IS NOT NULL",
        row.environment_id,
    )
    insert(transaction, row, launch, None)
    records.note_change(transaction, row.environment_id)


def get(transaction: Transaction, environment_id: str) -> EnvironmentRow | None:
    return _first(transaction, "environment_id = ?", environment_id)


def with_key(transaction: Transaction, user_id: str | None, key: str) -> EnvironmentRow | None:
    return _first(transaction, "user_id = ? AND idempotency_key = ?", user_id, key)


def repeated(
    transaction: Transaction, user_id: str, key: str, fingerprint: str
) -> EnvironmentRow | None:
    """The environment that this request already made, going by its idempotency key."""
    earlier = with_key(transaction, user_id, key)
    if earlier:
        # The stored one is keyed already if its request had variables.
        both = (earlier.request_fingerprint or "", fingerprint)
        require_same_request(*(keyed(each, transaction.secret) for each in both))
    return earlier


def in_scope(transaction: Transaction, user_id: str, scope_id: str) -> EnvironmentRow | None:
    clause = "user_id = ? AND runtime_scope_id = ? AND finished_at IS NULL"
    return _first(transaction, clause, user_id, scope_id)


def unfinished(transaction: Transaction, only_id: str | None = None) -> list[EnvironmentRow]:
    if only_id:
        return _select(transaction, f"{IS_UNFINISHED} AND environment_id = ?", only_id)
    return _select(transaction, IS_UNFINISHED)


def unfinished_but_on_disk(transaction: Transaction) -> list[EnvironmentRow]:
    return _select(transaction, f"{IS_UNFINISHED} AND NOT ({IS_ON_DISK})")


def stop_those_without_variables(transaction: Transaction) -> None:
    """Stop those whose `env` values or secrets are lost, since no command may run without them."""
    for row in _select(transaction, "state IN ('RUNNING', 'PAUSED', 'RESUMING') AND has_variables"):
        if launches.variables_and_secrets(transaction, row.environment_id) is None:
            error = "the service no longer has the values of its env or its secrets"
            if row.state == State.RUNNING:
                transition(transaction, row, State.ORPHAN, row.loss_columns() | {"error": error})
            else:
                changes = {"error": error, "pause_expires_at": row.paused_at}
                transition(transaction, row, State.PAUSED, changes)


def allocations(transaction: Transaction) -> list[Allocation]:
    """What holds capacity, oldest first. A paused or set-aside one runs nothing, and holds none."""
    columns = ", ".join(Allocation.model_fields)
    found = transaction.rows(
        f"SELECT {columns} FROM exec_environments WHERE {HOLDS_ROOM} AND user_id IS NOT ?",
        UNKNOWN_USER,
    )
    holding = (each for each in map(Allocation.model_validate, found) if each.holds_room)
    return sorted(holding, key=lambda each: each.created_at)


def images_in_use(transaction: Transaction) -> set[str]:
    """The ids of the registered images that environments, warm sandboxes and snapshots need."""
    statement = (
        "SELECT launch_json ->> 'image_id' FROM exec_launches"
        f" UNION SELECT image_id FROM exec_snapshots WHERE state = {SnapshotState.READY:d}"
    )
    return set(transaction.column(statement)) - {None}


def count(transaction: Transaction) -> int:
    return int(transaction.value("SELECT count(*) FROM exec_environments"))


def has_had_users(transaction: Transaction) -> bool:
    return bool(transaction.value("SELECT 1 FROM exec_environments WHERE user_id NOT NULL LIMIT 1"))


def of_user(transaction: Transaction, user_id: str, include_finished: bool) -> list[EnvironmentRow]:
    state = "1" if include_finished else IS_UNFINISHED
    clause = f"user_id = ? AND {state} {_NEWEST_FIRST} LIMIT {_MAX_LISTED}"
    return _select(transaction, clause, user_id)


def load(
    transaction: Transaction, environment_id: str
) -> tuple[EnvironmentRow, Launch | None, StopOptions]:
    """All that an environment's task needs. A finished one has no Launch."""
    [found] = transaction.rows(
        f"SELECT {COLUMNS}, stop_order_json, has_variables FROM exec_environments"
        " WHERE environment_id = ?",
        environment_id,
    )
    return (
        EnvironmentRow.model_validate(found),
        launches.load(transaction, environment_id, found["has_variables"]),
        StopOptions.model_validate_json(found["stop_order_json"] or "{}"),
    )


def stored_json(transaction: Transaction, environment_id: str, column: str) -> Any:
    """Return the text of one of the large columns that an EnvironmentRow leaves out, or None."""
    statement = f"SELECT {column} FROM exec_environments WHERE environment_id = ?"
    return transaction.value(statement, environment_id)


def with_manifest(
    transaction: Transaction, environment_id: str
) -> tuple[EnvironmentRow | None, OutputManifest]:
    text = stored_json(transaction, environment_id, "output_manifest_json")
    return get(transaction, environment_id), OutputManifest.model_validate_json(text or "{}")


def save_activity(transaction: Transaction, rows: Iterable[EnvironmentRow]) -> None:
    transaction.changed.add(records.ACTIVITY)
    for row in rows:
        transaction.change(
            "UPDATE exec_environments"
            " SET command_count = ?, last_active_at = ?, last_seen_at = ?, resource_ref = ?"
            " WHERE environment_id = ? AND state = 'RUNNING'",
            *(row.command_count, row.last_active_at, row.last_seen_at, row.resource_ref),
            row.environment_id,
        )


def set_runtime(
    transaction: Transaction, environment_id: str, seconds: int, budget: Mapping[str, object] | None
) -> EnvironmentRow:
    changed = transaction.rows(
        "UPDATE exec_environments"
        " SET max_runtime_seconds = ?, budget_snapshot = coalesce(?, budget_snapshot)"
        f" WHERE environment_id = ? AND state = 'RUNNING' RETURNING {COLUMNS}",
        *(seconds, budget, environment_id),
    )
    if not changed:
        raise EnvironmentNotRunning("the environment is stopping")
    records.note_change(transaction, environment_id)
    return EnvironmentRow.model_validate(changed[0])


def transition(
    transaction: Transaction, row: EnvironmentRow, target: State, changes: Mapping[str, object]
) -> EnvironmentRow:
    """Compare and set. The row's activity, which is otherwise saved in batches, goes with it."""
    if target not in states.TRANSITIONS[row.state]:
        raise IllegalTransition(f"{row.state} cannot become {target}")
    activity = row.model_dump(include={"command_count", "last_active_at", "resource_ref"})
    columns = {**activity, **changes, "state": target}
    changed = transaction.rows(
        f"UPDATE exec_environments SET {', '.join(f'{name} = ?' for name in columns)},"
        " version = version + 1"
        f" WHERE environment_id = ? AND state = ? RETURNING {COLUMNS}",
        *(*columns.values(), row.environment_id, row.state),
    )
    if not changed:
        raise IllegalTransition(f"{row.environment_id} is no longer {row.state}")
    if target in states.FINISHED:
        launches.delete(transaction, row.environment_id)
    transaction.changed.add(row.environment_id)
    stored = EnvironmentRow.model_validate(changed[0])
    if target != row.state:
        events.note_state(transaction, stored)
    return stored


def make_ready(transaction: Transaction, row: EnvironmentRow) -> EnvironmentRow:
    """Make a warm sandbox WARM_IDLE, unless it was retired meanwhile."""
    stored = existing(transaction, row.environment_id)
    is_wanted = stored.state == State.WARMING
    return transition(transaction, row, State.WARM_IDLE, {}) if is_wanted else stored


def claim(
    transaction: Transaction, environment_id: str, launch: Launch, columns: Mapping[str, Any]
) -> EnvironmentRow:
    private = launches.put(transaction, environment_id, launch, columns.get("request_fingerprint"))
    warm = existing(transaction, environment_id)
    return transition(transaction, warm, State.WARM_BINDING, {**columns, **private})


def retire(
    transaction: Transaction, environment_id: str, now: datetime, fault: str | None = None
) -> EnvironmentRow:
    """End a warm sandbox, unbilled. One that was claimed or ended meanwhile is left as it is."""
    row = existing(transaction, environment_id)
    if row.state not in states.WARM:
        return row
    target = State.FAILED if fault and row.state == State.WARMING else State.STOPPED
    return transition(transaction, row, target, {"error": fault, "finished_at": now})


def finish(
    transaction: Transaction,
    row: EnvironmentRow,
    stop: StopOptions,
    outputs: OutputManifest,
    loss: str | None,
    now: datetime,
) -> EnvironmentRow:
    """The only way from a billed state to STOPPED, and so the only writer of usage.

    `loss` says why results were lost, if any were.
    """
    forced = stop.options.force_destroy
    changes = {
        "output_manifest_json": outputs,
        "artifacts_lost": loss is not None,
        "artifact_upload_error": loss,
        **row.model_dump(include={"estimate_reason", "stop_reason", "stopped_at"}),
        "finished_at": now,
        "next_retry_at": None,
        "force_destroy_at": now if forced else None,
    }
    stopped = transition(transaction, row, State.STOPPED, changes)
    usage.record(transaction, stopped, now)
    if row.runtime_scope_id:
        transaction.change("DELETE FROM exec_runs WHERE environment_id = ?", row.environment_id)
    if row.workdir_id:
        workdirs.forget_usage(transaction, row.workdir_id)
    if forced and stop.given:
        entry = stop.given.model_copy(update={"operation": "force_destroy", "created_at": now})
        audit.record(transaction, entry, artifacts_lost=loss is not None, reason=loss)
    return stopped


def existing(transaction: Transaction, environment_id: str) -> EnvironmentRow:
    [row] = _select(transaction, "environment_id = ?", environment_id)
    return row


def _first(transaction: Transaction, clause: str, *values: object) -> EnvironmentRow | None:
    return next(iter(_select(transaction, clause, *values)), None)


def _select(transaction: Transaction, clause: str, *values: object) -> list[EnvironmentRow]:
    found = transaction.rows(f"SELECT {COLUMNS} FROM exec_environments WHERE {clause}", *values)
    return [EnvironmentRow.model_validate(row) for row in found]
