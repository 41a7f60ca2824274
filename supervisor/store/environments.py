"""The statements on `exec_environments`."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from gateway_client.contract.admin import EnvironmentQuery
from gateway_client.contract.environments import OutputManifest, State
from supervisor import states
from supervisor.states import IllegalTransition
from supervisor.store import audit, usage
from supervisor.store.database import Transaction
from supervisor.store.rows import EnvironmentRow, Launch, StopOrder

_COLUMNS = ", ".join(EnvironmentRow.model_fields)
_IS_UNFINISHED = f"state IN ({', '.join(repr(state.value) for state in sorted(states.UNFINISHED))})"
_MAX_LISTED = 1000


def insert(
    transaction: Transaction,
    row: EnvironmentRow,
    launch: Launch,
    budget_snapshot: Mapping[str, object] | None,
) -> None:
    extra = {"metadata_json": launch, "budget_snapshot": budget_snapshot}
    transaction.insert("exec_environments", dict(row) | extra)


def get(transaction: Transaction, environment_id: str) -> EnvironmentRow | None:
    return next(iter(_select(transaction, "environment_id = ?", environment_id)), None)


def with_key(transaction: Transaction, user_id: str | None, key: str) -> EnvironmentRow | None:
    found = _select(transaction, "user_id = ? AND idempotency_key = ?", user_id, key)
    return next(iter(found), None)


def unfinished(transaction: Transaction) -> list[EnvironmentRow]:
    return _select(transaction, _IS_UNFINISHED)


def count_unfinished(transaction: Transaction, user_id: str | None) -> tuple[int, int]:
    """This user's, and everyone's."""
    [counts] = transaction.rows(
        "SELECT count(*) FILTER (WHERE user_id = ?) AS own, count(*) AS everyone"
        f" FROM exec_environments WHERE {_IS_UNFINISHED}",
        user_id,
    )
    return counts["own"], counts["everyone"]


def of_user(transaction: Transaction, user_id: str, include_finished: bool) -> list[EnvironmentRow]:
    state = "1" if include_finished else _IS_UNFINISHED
    clause = f"user_id = ? AND {state} ORDER BY environment_id DESC LIMIT {_MAX_LISTED}"
    return _select(transaction, clause, user_id)


def page(transaction: Transaction, query: EnvironmentQuery) -> list[EnvironmentRow]:
    """One row more than the limit, if there is one. Ids sort by age."""
    filters = {
        "user_id = ?": query.user_id,
        "thread_id = ?": query.thread_id,
        "state = ?": query.state,
        "resource_class = ?": query.resource_class,
        "environment_id < ?": query.before_id,
    }
    given = {clause: value for clause, value in filters.items() if value is not None}
    clause = f"{' AND '.join(given) or '1'} ORDER BY environment_id DESC LIMIT ?"
    return _select(transaction, clause, *given.values(), query.limit + 1)


def load(
    transaction: Transaction, environment_id: str
) -> tuple[EnvironmentRow, Launch | None, StopOrder]:
    """All that an environment's task needs. A finished one has no Launch."""
    [found] = transaction.rows(
        f"SELECT {_COLUMNS}, metadata_json, stop_order_json FROM exec_environments"
        " WHERE environment_id = ?",
        environment_id,
    )
    return (
        EnvironmentRow.model_validate(found),
        Launch.model_validate_json(found["metadata_json"]) if found["metadata_json"] else None,
        StopOrder.model_validate_json(found["stop_order_json"] or "{}"),
    )


def manifest(transaction: Transaction, environment_id: str) -> OutputManifest:
    [found] = transaction.rows(
        "SELECT output_manifest_json FROM exec_environments WHERE environment_id = ?",
        environment_id,
    )
    return OutputManifest.model_validate_json(found["output_manifest_json"])


def save_activity(transaction: Transaction, rows: Iterable[EnvironmentRow]) -> None:
    for row in rows:
        transaction.change(
            "UPDATE exec_environments"
            " SET command_count = ?, last_active_at = ?, last_seen_at = ?, resource_ref = ?"
            " WHERE environment_id = ? AND state = 'RUNNING'",
            *(row.command_count, row.last_active_at, row.last_seen_at, row.resource_ref),
            row.environment_id,
        )


def transition(
    transaction: Transaction, row: EnvironmentRow, target: State, changes: Mapping[str, object]
) -> EnvironmentRow:
    """Compare and set. The row's activity, which is otherwise saved in batches, goes with it."""
    if target not in states.TRANSITIONS[row.state]:
        raise IllegalTransition(f"{row.state} cannot become {target}")
    columns = {
        **row.model_dump(include={"command_count", "last_active_at", "resource_ref"}),
        **({"metadata_json": None} if target in states.FINISHED else {}),
        **changes,
        "state": target,
    }
    changed = transaction.rows(
        f"UPDATE exec_environments SET {', '.join(f'{name} = ?' for name in columns)}"
        f" WHERE environment_id = ? AND state = ? RETURNING {_COLUMNS}",
        *(*columns.values(), row.environment_id, row.state),
    )
    if not changed:
        raise IllegalTransition(f"{row.environment_id} is no longer {row.state}")
    return EnvironmentRow.model_validate(changed[0])


def finish(
    transaction: Transaction,
    row: EnvironmentRow,
    order: StopOrder,
    outputs: OutputManifest,
    loss: str | None,
    now: datetime,
) -> EnvironmentRow:
    """The only way from a billed state to STOPPED, and so the only writer of usage.

    `loss` says why results were lost, if any were.
    """
    forced = order.options.force_destroy
    changes = {
        "output_manifest_json": outputs,
        "artifacts_lost": loss is not None,
        "artifact_upload_error": loss,
        "next_retry_at": None,
        "force_destroy_at": now if forced else None,
    }
    stopped = transition(transaction, row, State.STOPPED, changes)
    usage.record(transaction, stopped, now)
    if forced and order.actor:
        target = ("environment", row.environment_id)
        payload: dict[str, object] = {"artifacts_lost": loss is not None, "reason": loss}
        audit.record(transaction, order.actor, "force_destroy", target, payload, now)
    return stopped


def _select(transaction: Transaction, clause: str, *values: object) -> list[EnvironmentRow]:
    found = transaction.rows(f"SELECT {_COLUMNS} FROM exec_environments WHERE {clause}", *values)
    return [EnvironmentRow.model_validate(row) for row in found]
