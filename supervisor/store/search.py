"""The operator's list of environments."""

from gateway_client.contract.admin.environments import EnvironmentQuery
from gateway_client.contract.environments import State
from supervisor.model.rows import EnvironmentRow
from supervisor.store.database import Transaction, where
from supervisor.store.environments import COLUMNS, HOLDS_ROOM, IS_UNFINISHED, UNKNOWN_USER
from supervisor.store.history import HAS_FAILED, IS_COUNTED

_ONLY = {
    "users": "+user_id NOT NULL",
    "active": f"{HOLDS_ROOM} AND +user_id != '{UNKNOWN_USER}'"
    " AND NOT (snapshot_id NOT NULL AND state IN ('STOPPING', 'STOPPING_FAILED'))",
    "warm": "state IN ('WARMING', 'WARM_IDLE')",
    "billed": f"{IS_COUNTED} AND +state = 'STOPPED'",
    "failed": f"{IS_COUNTED} AND {HAS_FAILED}",
}


def page(transaction: Transaction, query: EnvironmentQuery) -> list[EnvironmentRow]:
    """Newest first, with one row beyond the limit if there is a further page."""
    source, order = "exec_environments", ("created_at", "environment_id")
    if query.search:
        # CROSS JOIN makes SQLite read the terms first, which are already in order.
        source = (
            "exec_search_terms CROSS JOIN exec_environments ON term_environment_id = environment_id"
        )
        order = ("term_created_at", "term_environment_id")
    cursor = "SELECT created_at, environment_id FROM exec_environments WHERE environment_id = ?"
    # Nearly all of history is STOPPED, and by the index of states all of it would be sorted.
    # The plus sign keeps SQLite from that index.
    state = "+state" if query.state is State.STOPPED else "state"
    clause, values = where(
        {
            "term = ?": query.search,
            "user_id = ?": query.user_id,
            "thread_id = ?": query.thread_id,
            f"{state} = ?": query.state,
            "backend_id = ?": query.backend_id,
            "warm_pool_key = ?": query.pool_key,
            "resource_class = ?": query.resource_class,
            "idempotency_key = ?": query.idempotency_key,
            "created_at >= ?": query.created_after,
            "created_at < ?": query.created_before,
            "finished_at >= ?": query.finished_after,
            f"({', '.join(order)}) < ({cursor})": query.before_id,
        }
    )
    if query.live:
        clause += f" AND user_id IS NOT NULL AND {IS_UNFINISHED}"
    if query.only:
        clause += f" AND {_ONLY[query.only]}"
    found = transaction.rows(
        f"SELECT {COLUMNS} FROM {source} WHERE {clause}"
        f" ORDER BY {' DESC, '.join(order)} DESC LIMIT ?",
        *(*values, query.limit + 1),
    )
    return [EnvironmentRow.model_validate(row) for row in found]
