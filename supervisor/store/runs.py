"""The statements on `exec_runs`. A run's row lasts as long as its environment runs.

A run is ACTIVE, then CANCELLING until the agent has killed its commands, then ENDED.
"""

from dataclasses import dataclass, field

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.runs import BeginRunRequest, EndRunRequest
from supervisor.model.rows import EnvironmentRow, StopOptions
from supervisor.store import environments, records
from supervisor.store.database import Transaction

MAX_RUNS = 10_000

_ONE = "environment_id = ?1 AND run_id = ?2"


def begin(transaction: Transaction, request: BeginRunRequest) -> None:
    environment_id, parent = request.environment_id, request.parent_run_id
    row = environments.existing(transaction, environment_id)
    row.require_open_scope()
    if row.state != State.RUNNING:
        raise errors.EnvironmentNotRunning(f"the environment is {row.state}")
    if transaction.rows(f"SELECT 1 FROM exec_runs WHERE {_ONE}", environment_id, request.run_id):
        if parent_of_active(transaction, environment_id, request.run_id) != parent:
            raise errors.InvalidRequest("run_id: that run has another parent_run_id")
        return
    [found] = transaction.rows(
        "SELECT count(*) AS count,"
        " max(run_id) FILTER (WHERE parent_run_id IS NULL AND state = 'ACTIVE') AS root"
        " FROM exec_runs WHERE environment_id = ?",
        environment_id,
    )
    if parent:
        parent_of_active(transaction, environment_id, parent, "parent_run_id")
    elif found["root"]:
        raise errors.ScopeBusy(f"the scope's root run {found['root']} has not ended")
    if found["count"] >= MAX_RUNS:
        raise errors.ProcessLimitReached(f"an environment takes at most {MAX_RUNS} runs")
    transaction.change(
        "INSERT INTO exec_runs VALUES (?, ?, ?, 'ACTIVE')", environment_id, request.run_id, parent
    )
    records.note_change(transaction, environment_id)


def parent_of_active(
    transaction: Transaction, environment_id: str, run_id: str, named: str = "run_id"
) -> str | None:
    parent, state = _get(transaction, environment_id, run_id, named)
    if state != "ACTIVE":
        raise errors.RunEnded(f"{named}: the run has ended")
    return parent


@dataclass(frozen=True)
class Ending:
    row: EnvironmentRow
    is_root: bool
    """False too for a root run that is already cleaned up, which may end nothing further."""
    cancelled: list[str] = field(default_factory=list)
    """The descendants that were still active."""


def end(transaction: Transaction, request: EndRunRequest, stop: StopOptions) -> Ending:
    environment_id, run_id = name = request.environment_id, request.run_id
    row = environments.existing(transaction, environment_id)
    if row.finished_at:
        return Ending(row, is_root=True)
    parent, state = _get(transaction, *name, "run_id")
    is_root = parent is None and state != "ENDED"
    if state != "ACTIVE" or row.state != State.RUNNING:
        return Ending(row, is_root)
    # Without CROSS JOIN, SQLite reads all of the environment's runs for each descendant.
    cancelled = transaction.column(
        """
        WITH RECURSIVE tree (run_id) AS (
            VALUES (?2) UNION SELECT r.run_id FROM tree CROSS JOIN exec_runs r
                ON r.environment_id = ?1 AND r.parent_run_id = tree.run_id
        )
        UPDATE exec_runs SET state = 'CANCELLING'
        WHERE environment_id = ?1 AND state = 'ACTIVE' AND run_id IN tree RETURNING run_id
        """,
        *name,
    )
    if parent is None:
        transaction.change(
            "UPDATE exec_environments SET pending_cleanup = ?, stop_order_json = ?"
            " WHERE environment_id = ?",
            *(("commands", None) if request.keep_environment else ("environment", stop)),
            environment_id,
        )
    records.note_change(transaction, environment_id)
    descendants = sorted(set(cancelled) - {run_id})
    return Ending(environments.existing(transaction, environment_id), is_root, descendants)


def cancelling(transaction: Transaction, environment_id: str) -> list[str]:
    return transaction.column(
        "SELECT run_id FROM exec_runs WHERE environment_id = ? AND state = 'CANCELLING'",
        environment_id,
    )


def mark_ended(transaction: Transaction, environment_id: str, run_ids: list[str]) -> EnvironmentRow:
    """The scope opens again when no run is left to cancel."""
    transaction.change(
        "UPDATE exec_runs SET state = 'ENDED'"
        " WHERE environment_id = ? AND run_id IN (SELECT value FROM json_each(?))",
        *(environment_id, run_ids),
    )
    if not cancelling(transaction, environment_id):
        transaction.change(
            "UPDATE exec_environments SET pending_cleanup = NULL"
            " WHERE environment_id = ? AND pending_cleanup = 'commands'",
            environment_id,
        )
    records.note_change(transaction, environment_id)
    return environments.existing(transaction, environment_id)


def environments_in_use(transaction: Transaction) -> set[str]:
    """Those with a run that has not ended."""
    return set(transaction.column("SELECT environment_id FROM exec_runs WHERE state != 'ENDED'"))


def environments_to_clean(transaction: Transaction) -> list[str]:
    return transaction.column("SELECT environment_id FROM exec_runs WHERE state = 'CANCELLING'")


def _get(
    transaction: Transaction, environment_id: str, run_id: str, named: str
) -> tuple[str | None, str]:
    for found in transaction.rows(f"SELECT * FROM exec_runs WHERE {_ONE}", environment_id, run_id):
        return found["parent_run_id"], found["state"]
    raise errors.RunNotFound(f"{named}: the environment has no such run")
