"""The audit log. An event that changes the database is recorded in the same transaction."""

import json

from gateway_client.contract.admin.service import AuditEntry, AuditPage, AuditQuery
from supervisor.model.audit import AuditEvent as AuditEvent
from supervisor.store.database import Transaction, where

# An index has this very condition.
_IS_NOT_ROUTINE = (
    "(status != 'success' OR operation NOT IN ('mark_settled', 'mark_artifacts_registered'))"
)


def record(
    transaction: Transaction, /, event: AuditEvent, status: str = "success", **outcome: object
) -> None:
    columns = event.model_dump(exclude={"payload"})
    columns |= {"status": status, "payload_json": event.payload | outcome}
    transaction.insert("exec_admin_audit_log", columns)


def record_once(transaction: Transaction, /, event: AuditEvent, **outcome: object) -> None:
    """The same, unless the request has an entry from the change that it caused."""
    if not transaction.value(
        "SELECT 1 FROM exec_admin_audit_log"
        " WHERE created_at >= ? AND request_id = ? AND target_id = ?",
        *(event.created_at, event.request_id, event.target_id),
    ):
        record(transaction, event, "success", **outcome)


def page(transaction: Transaction, query: AuditQuery) -> AuditPage:
    clause, values = where(
        {
            "operation = ?": query.operation,
            "target_id = ?": query.target_id,
            "id < ?": query.before_id,
        }
    )
    if not query.settlements:
        clause += f" AND {_IS_NOT_ROUTINE}"
    rows = transaction.rows(
        f"SELECT * FROM exec_admin_audit_log WHERE {clause} ORDER BY id DESC LIMIT ?",
        *(*values, query.limit + 1),
    )
    entries = [
        AuditEntry.model_validate(row | {"payload": json.loads(row["payload_json"])})
        for row in rows[: query.limit]
    ]
    more = len(rows) > len(entries)
    return AuditPage(entries=entries, next_before_id=entries[-1].id if more else None)
