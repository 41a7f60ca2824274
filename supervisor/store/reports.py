"""Reads what became of an environment's files and its bill."""

from gateway_client.contract.environments import OutputManifest, State
from gateway_client.contract.history import (
    MAX_LISTED_FILES,
    Bill,
    CommandRecord,
    FileReport,
    Results,
    RunSummary,
    StoredFile,
)
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, events, launches, usage
from supervisor.store.database import Transaction
from supervisor.store.history import BILLED_MINUTES


def bill(transaction: Transaction, row: EnvironmentRow) -> Bill | None:
    found = transaction.rows(
        f"SELECT id AS usage_id, iif(?, 0, {BILLED_MINUTES}) AS billed_minutes, runtime_seconds,"
        " usage_estimated, usage_start_at, usage_end_at, intervals_json, settled_at,"
        " artifacts_registered, artifact_registration_error"
        " FROM exec_pending_usage u WHERE environment_id = ?",
        *(row.is_free, row.environment_id),
    )
    if not found:
        return None
    return Bill.model_validate(found[0] | {"running_intervals": usage.intervals_in(found[0])})


def files(transaction: Transaction, row: EnvironmentRow) -> FileReport:
    if row.finished_at:
        _, manifest = environments.with_manifest(transaction, row.environment_id)
    else:
        synced = launches.published(transaction, row.environment_id)
        manifest = OutputManifest(
            artifacts=[*synced.artifacts.values()], archives=[*synced.archives.values()]
        )
    return FileReport(
        results=_results(row, manifest.artifacts_partial),
        stored=[
            StoredFile(path=each.logical_path, size_bytes=each.size_bytes)
            for each in manifest.artifacts[:MAX_LISTED_FILES]
        ],
        stored_count=len(manifest.artifacts),
        stored_bytes=sum(each.size_bytes for each in manifest.artifacts),
        archive_bytes=sum(each.size_bytes for each in manifest.archives),
        skipped=manifest.skipped_artifacts[:MAX_LISTED_FILES],
        skipped_count=manifest.skipped_count,
    )


def summary(transaction: Transaction, row: EnvironmentRow) -> tuple[str | None, RunSummary]:
    """It also returns the name of the last command's event."""
    last = events.of_kind(transaction, row.environment_id, CommandRecord, 1)
    is_partial = environments.stored_json(
        transaction, row.environment_id, "output_manifest_json ->> 'artifacts_partial'"
    )
    billed = bill(transaction, row)
    return next(iter(last), None), RunSummary(
        last_command=next(iter(last.values()), None),
        results=_results(row, bool(is_partial)),
        billed_minutes=billed.billed_minutes if billed else None,
        settled=billed.settled_at is not None if billed else None,
    )


def _results(row: EnvironmentRow, is_partial: bool) -> Results | None:
    if row.state != State.STOPPED or row.workdir_id or not row.started_at:
        return None
    return "lost" if row.artifacts_lost else "partial" if is_partial else "stored"
