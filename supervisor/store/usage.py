"""The statements on `exec_pending_usage`: one record for each environment that ran."""

import json
from datetime import datetime

from gateway_client.contract.admin import (
    MarkArtifactsRegisteredRequest,
    PendingUsageRequest,
    PendingUsageResponse,
    UsageRecord,
)
from supervisor.store import audit
from supervisor.store.audit import Actor
from supervisor.store.database import Transaction
from supervisor.store.rows import EnvironmentRow

# A page ends early once its manifests are this large, since one can list 10,000 files.
_PAGE_BYTES = 8 * 2**20


def record(transaction: Transaction, row: EnvironmentRow, now: datetime) -> None:
    copied = (
        "environment_id, user_id, thread_id, backend_type, resource_class, command_count,"
        " estimate_reason, artifacts_lost, budget_snapshot, output_manifest_json"
    )
    transaction.change(
        f"INSERT INTO exec_pending_usage ({copied},"
        " usage_start_at, usage_end_at, usage_estimated, runtime_seconds, created_at)"
        f" SELECT {copied}, started_at, stopped_at, estimate_reason IS NOT NULL, ?, ?"
        " FROM exec_environments WHERE environment_id = ?",
        *(row.runtime_seconds(now), now, row.environment_id),
    )


def page(transaction: Transaction, request: PendingUsageRequest) -> PendingUsageResponse:
    candidates = transaction.rows(
        "SELECT id, octet_length(output_manifest_json) AS size FROM exec_pending_usage"
        " WHERE settled = ? AND id > ? ORDER BY id LIMIT ?",
        *(request.settled, request.after_id, request.limit + 1),
    )
    ids: list[int] = []
    room = _PAGE_BYTES
    for candidate in candidates[: request.limit]:
        if room > 0:
            ids.append(candidate["id"])
            room -= candidate["size"]
    rows = transaction.rows(
        "SELECT * FROM exec_pending_usage WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id",
        ids,
    )
    records = [
        UsageRecord.model_validate(
            row
            | json.loads(row["output_manifest_json"])
            | {"budget_snapshot": json.loads(row["budget_snapshot"] or "null")}
        )
        for row in rows
    ]
    more = len(candidates) > len(ids)
    return PendingUsageResponse(records=records, next_after_id=ids[-1] if more else None)


def mark_settled(transaction: Transaction, ids: list[int], actor: Actor, now: datetime) -> int:
    updated = transaction.change(
        "UPDATE exec_pending_usage SET settled = 1, settled_at = ?"
        " WHERE id IN (SELECT value FROM json_each(?)) AND NOT settled",
        *(now, ids),
    )
    payload: dict[str, object] = {"usage_ids": ids, "updated": updated}
    audit.record(transaction, actor, "mark_settled", ("usage", None), payload, now)
    return updated


def mark_artifacts_registered(
    transaction: Transaction, request: MarkArtifactsRegisteredRequest, actor: Actor, now: datetime
) -> int:
    updated = transaction.change(
        "UPDATE exec_pending_usage SET artifacts_registered = 1"
        " WHERE (id = ? OR environment_id = ?) AND NOT artifacts_registered",
        *(request.usage_id, request.environment_id),
    )
    target = ("usage", request.environment_id or str(request.usage_id))
    audit.record(transaction, actor, "mark_artifacts_registered", target, {"updated": updated}, now)
    return updated
