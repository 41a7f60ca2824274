"""The statements on `exec_pending_usage`: one record for each environment that ran."""

import json
from datetime import datetime
from typing import Any

from gateway_client.contract.admin import usage as models
from gateway_client.contract.errors import NotFound
from supervisor.model.audit import AuditEvent
from supervisor.model.rows import EnvironmentRow
from supervisor.store import audit, records
from supervisor.store.database import Transaction
from supervisor.store.history import BILLED_MINUTES

# A page ends early once its manifests are this large, since one can list 10,000 files.
_PAGE_BYTES = 8 * 2**20
_IS_NAMED = "(id = ? OR environment_id = ?)"
_IS_UNREGISTERED = f"{_IS_NAMED} AND NOT artifacts_registered"


def record(transaction: Transaction, row: EnvironmentRow, now: datetime) -> None:
    """Ids follow the clock, so that a restored database never gives out an id again."""
    last_id = transaction.value("SELECT coalesce(max(id), 0) FROM exec_pending_usage")
    usage_id = max(last_id + 1, int(now.timestamp() * 1000))
    copied = (
        "environment_id, user_id, thread_id, backend_type, resource_class, command_count,"
        " estimate_reason, artifacts_lost, budget_snapshot, output_manifest_json"
    )
    transaction.change(
        f"INSERT INTO exec_pending_usage (id, {copied},"
        " usage_start_at, usage_end_at, usage_estimated, runtime_seconds, created_at,"
        " settled, settled_at, intervals_json)"
        f" SELECT ?4, {copied}, started_at, stopped_at, stop_reason IS 'lost', ?1, ?2,"
        " is_free, iif(is_free, ?2, NULL), ?5 FROM exec_environments WHERE environment_id = ?3",
        *(row.runtime_seconds(now), now, row.environment_id, usage_id),
        intervals_of(transaction, row, now) if row.resumed_at else None,
    )


def intervals_of(transaction: Transaction, row: EnvironmentRow, now: datetime) -> list[list[str]]:
    """Each stretch of time in which the environment has run."""
    statement = "SELECT intervals_json FROM exec_environments WHERE environment_id = ?"
    earlier: list[list[str]] = json.loads(transaction.value(statement, row.environment_id) or "[]")
    start, end = row.latest_interval(now)
    return earlier if earlier and start == end else [*earlier, [start.isoformat(), end.isoformat()]]


def count_pending(transaction: Transaction) -> int:
    return int(transaction.value("SELECT count(*) FROM exec_pending_usage WHERE settled = 0"))


def backlog(transaction: Transaction, now: datetime) -> tuple[int, float]:
    """How many records are not settled, and for how many seconds the oldest has waited."""
    oldest = transaction.value("SELECT min(created_at) FROM exec_pending_usage WHERE settled = 0")
    since = datetime.fromisoformat(oldest) if oldest else now
    return count_pending(transaction), max((now - since).total_seconds(), 0)


def page(
    transaction: Transaction, request: models.PendingUsageRequest
) -> models.PendingUsageResponse:
    column = "environment_id" if request.environment_id else "settled"
    candidates = transaction.rows(
        "SELECT id, octet_length(output_manifest_json) AS size FROM exec_pending_usage"
        f" WHERE {column} = ? AND id > ? ORDER BY id LIMIT ?",
        *(getattr(request, column), request.after_id, request.limit + 1),
    )
    ids: list[int] = []
    room = _PAGE_BYTES
    for candidate in candidates[: request.limit]:
        if room > 0:
            ids.append(candidate["id"])
            room -= candidate["size"]
    rows = transaction.rows(
        f"SELECT *, {BILLED_MINUTES} AS billed_minutes FROM exec_pending_usage u"
        " WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id",
        ids,
    )
    records = [
        models.UsageRecord.model_validate(
            row
            | json.loads(row["output_manifest_json"])
            | {"budget_snapshot": json.loads(row["budget_snapshot"] or "null")}
            | {"running_intervals": intervals_in(row)}
        )
        for row in rows
    ]
    more = len(candidates) > len(ids)
    return models.PendingUsageResponse(records=records, next_after_id=ids[-1] if more else None)


def intervals_in(record: dict[str, Any]) -> object:
    whole = [[record["usage_start_at"], record["usage_end_at"]]]
    return json.loads(record["intervals_json"]) if record["intervals_json"] else whole


def outstanding(
    transaction: Transaction, query: models.OutstandingQuery, now: datetime
) -> list[models.OutstandingEnvironment]:
    """In one statement, so that an environment that ends meanwhile is not missed.

    Neither half reads the thread's history. The plus signs keep SQLite from the indexes that would.
    """
    rows = transaction.rows(
        f"SELECT {', '.join(EnvironmentRow.model_fields)}, budget_snapshot FROM exec_environments"
        " WHERE workdir_id IS NULL AND environment_id IN ("
        " SELECT environment_id FROM exec_environments WHERE user_id = ?1 AND +thread_id = ?2"
        " AND state IN ('RUNNING', 'PAUSED', 'RESUMING', 'STOPPING', 'STOPPING_FAILED', 'ORPHAN')"
        " UNION ALL SELECT environment_id FROM exec_pending_usage"
        " WHERE settled = 0 AND +user_id = ?1 AND thread_id = ?2 AND NOT artifacts_registered"
        ") ORDER BY stopped_at NULLS LAST, created_at",
        *(query.user_id, query.thread_id),
    )
    return [
        models.OutstandingEnvironment(
            **dict(EnvironmentRow.model_validate(row).detail(now)),
            budget_snapshot=json.loads(row["budget_snapshot"] or "null"),
        )
        for row in rows
    ]


def mark_settled(transaction: Transaction, ids: list[int], event: AuditEvent) -> int:
    change = "settled = 1, settled_at = ?"
    condition = "id IN (SELECT value FROM json_each(?)) AND NOT settled"
    return _update(transaction, event, change, condition, event.created_at, ids)


def mark_artifacts_registered(
    transaction: Transaction, request: models.UsageRecordRequest, event: AuditEvent
) -> models.Marked:
    change = "artifacts_registered = 1, artifacts_unregistered = 0"
    name = (request.usage_id, request.environment_id)
    return models.Marked(updated=_update(transaction, event, change, _IS_UNREGISTERED, *name))


def mark_registration_failed(
    transaction: Transaction, request: models.RegistrationFailedRequest, event: AuditEvent
) -> models.RegistrationFailures:
    """A failure that is reported after a success changes nothing."""
    name = (request.usage_id, request.environment_id)
    change = (
        "artifact_registration_error = ?,"
        " artifact_registration_retry_count = artifact_registration_retry_count + 1,"
        " artifacts_unregistered ="
        " artifacts_unregistered OR artifact_registration_retry_count + 1 >= ?"
    )
    values = (request.error[:2000], request.max_retries, *name)
    updated = _update(transaction, event, change, _IS_UNREGISTERED, *values)
    found = transaction.rows(
        "SELECT artifact_registration_retry_count, artifacts_unregistered"
        f" FROM exec_pending_usage WHERE {_IS_NAMED}",
        *name,
    )
    if not found:
        raise NotFound("usage_id or environment_id: there is no such usage record")
    return models.RegistrationFailures(updated=updated, **found[0])


def _update(
    transaction: Transaction, event: AuditEvent, change: str, condition: str, *values: object
) -> int:
    """Change the records that meet `condition`, audit that, and return their number."""
    statement = f"UPDATE exec_pending_usage SET {change} WHERE {condition} RETURNING environment_id"
    changed = transaction.column(statement, *values)
    records.note_change(transaction, *changed)
    audit.record(transaction, event, updated=len(changed))
    return len(changed)
