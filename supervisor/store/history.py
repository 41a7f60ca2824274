"""What is finished: its totals, and its deletion once it is old."""

from datetime import datetime

from gateway_client.contract.admin.usage import UsageSummary, UsageSummaryQuery, UsageTotals
from supervisor.store.database import Transaction, where

BILLED_MINUTES = "max(1, ceil(u.runtime_seconds / 60))"
"""Of the usage record `u`."""
IS_COUNTED = "finished_at NOT NULL AND +user_id NOT NULL AND NOT is_free"
"""The environments that a summary covers."""
HAS_FAILED = "(state = 'FAILED' OR stop_reason = 'lost' OR artifacts_lost)"
"""An index has this very condition."""

_GROUPS = {
    "user": "e.user_id",
    "thread": "e.thread_id",
    "plan": "coalesce(e.budget_snapshot ->> 'plan', '')",
    "resource_class": "e.resource_class",
    "day": "substr(e.finished_at, 1, 10)",
    "hour": "substr(e.finished_at, 1, 13)",
}
# A token's files are listed by its latest sandbox. If that went first, an older list would count.
_HIDES_OLDER = """e.inherited_json NOT NULL AND EXISTS (SELECT 1 FROM exec_environments o
    WHERE o.user_id = e.user_id AND o.created_at < e.created_at AND o.idempotency_key
        BETWEEN e.inherited_json ->> 'key_prefix' AND (e.inherited_json ->> 'key_prefix') || '~')"""


def summary(transaction: Transaction, query: UsageSummaryQuery) -> UsageSummary:
    key = _GROUPS[query.group_by]
    clause, values = where(
        {
            "e.user_id = ?": query.user_id,
            "e.finished_at >= ?": query.since,
            "e.finished_at < ?": query.until,
            f"{key} > ?": query.after_key,
        }
    )
    rows = transaction.rows(
        f"""
        SELECT {key} AS key, count(u.id) AS runs, total(u.runtime_seconds) AS runtime_seconds,
            total({BILLED_MINUTES}) AS billed_minutes,
            count(*) FILTER (WHERE e.has_failed) AS failures,
            avg(unixepoch(e.started_at, 'subsec') - unixepoch(e.created_at, 'subsec'))
                AS average_create_seconds
        FROM (SELECT *, {HAS_FAILED} AS has_failed FROM exec_environments WHERE {IS_COUNTED}) e
            LEFT JOIN exec_pending_usage u USING (environment_id)
        WHERE {clause}
        GROUP BY 1 ORDER BY 1 LIMIT ?
        """,
        *(*values, query.limit + 1),
    )
    groups = [UsageTotals.model_validate(row) for row in rows[: query.limit]]
    following = groups[-1].key if len(rows) > len(groups) else None
    return UsageSummary(group_by=query.group_by, groups=groups, next_after_key=following)


def prune_environments(transaction: Transaction, cutoff: datetime, limit: int) -> int:
    """An environment goes together with its usage record, and only once that is long settled.

    A record whose artifacts the Gateway gave up on is their only list, and stays.
    """
    old = transaction.column(
        "SELECT environment_id FROM exec_environments e"
        " LEFT JOIN exec_pending_usage u USING (environment_id)"
        " WHERE e.finished_at < ?1 AND (u.id IS NULL OR u.settled AND u.settled_at < ?1"
        " AND (u.artifacts_registered OR NOT u.artifacts_unregistered))"
        f" AND NOT ({_HIDES_OLDER}) LIMIT ?2",
        *(cutoff, limit),
    )
    for table in ("exec_events", "exec_pending_usage", "exec_previews", "exec_environments"):
        transaction.change(
            f"DELETE FROM {table} WHERE environment_id IN (SELECT value FROM json_each(?))", old
        )
    transaction.changed.update(old)
    return len(old)


def prune_audit_log(transaction: Transaction, cutoff: datetime, limit: int) -> int:
    return transaction.delete_before("exec_admin_audit_log", "id", "created_at", cutoff, limit)
