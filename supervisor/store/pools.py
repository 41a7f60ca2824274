"""The statements on `exec_warm_pools`."""

from collections.abc import Mapping

from supervisor.model.audit import AuditEvent
from supervisor.store import audit
from supervisor.store.database import NOW, Transaction


def register(
    transaction: Transaction, columns: Mapping[str, object]
) -> tuple[bool, int, int | None]:
    """Store a pool as configured. Return whether it is enabled, its generation, and any resize."""
    [found] = transaction.rows(
        f"INSERT INTO exec_warm_pools ({', '.join(columns)}, created_at, updated_at)"
        f" VALUES ({'?, ' * len(columns)}{NOW}, {NOW}) ON CONFLICT DO UPDATE SET"
        f" {', '.join(f'{name} = excluded.{name}' for name in (*columns, 'updated_at'))}"
        " RETURNING enabled, generation, resized_min_idle",
        *columns.values(),
    )
    return bool(found["enabled"]), found["generation"], found["resized_min_idle"]


def generation_of(transaction: Transaction, key: str, fingerprint: str) -> int:
    """The generation rises whenever the fingerprint changes."""
    transaction.change(
        "UPDATE exec_warm_pools SET generation = generation + 1, fingerprint = ?2,"
        f" updated_at = {NOW} WHERE pool_key = ?1 AND fingerprint IS NOT ?2",
        *(key, fingerprint),
    )
    return int(transaction.value("SELECT generation FROM exec_warm_pools WHERE pool_key = ?", key))


def set_enabled(transaction: Transaction, key: str, enabled: bool, event: AuditEvent) -> None:
    transaction.change(
        f"UPDATE exec_warm_pools SET enabled = ?, updated_at = {NOW} WHERE pool_key = ?",
        *(enabled, key),
    )
    audit.record(transaction, event)


def resize(transaction: Transaction, key: str, min_idle: int | None, event: AuditEvent) -> None:
    transaction.change(
        f"UPDATE exec_warm_pools SET resized_min_idle = ?, updated_at = {NOW} WHERE pool_key = ?",
        *(min_idle, key),
    )
    audit.record(transaction, event)


def save_counts(transaction: Transaction) -> None:
    """For people who query the table. The service itself counts the sandboxes' own rows."""
    count = "(SELECT count(*) FROM exec_environments WHERE state = ? AND warm_pool_key = pool_key)"
    transaction.change(
        f"UPDATE exec_warm_pools SET current_idle = {count}, current_warming = {count}",
        *("WARM_IDLE", "WARMING"),
    )
