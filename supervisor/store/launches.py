"""The statements on `exec_launches`, which has a row for each unfinished environment.

A Launch lists every file, and so can take megabytes. Within the environment's row, SQLite would
write it again at each change of state.
"""

from pydantic import TypeAdapter

from runtime.egress.secrets import BoundSecret
from supervisor.model.published import Published
from supervisor.model.rows import Launch
from supervisor.store import records
from supervisor.store.database import Transaction
from supervisor.store.variables import SECRETS, keyed

_ONE = "WHERE environment_id = ?"
_SECRETS = TypeAdapter(list[BoundSecret])


def put(
    transaction: Transaction, environment_id: str, launch: Launch, fingerprint: str | None
) -> dict[str, object]:
    """Store the Launch of an environment that has not started, with its variables and secrets.

    Return the columns to set in the environment's row, so that it reveals neither.
    """
    statement = "REPLACE INTO exec_launches (environment_id, launch_json) VALUES (?, ?)"
    transaction.change(statement, environment_id, launch)
    if not (launch.variables or launch.secrets):
        return {}
    transaction.changed.add(environment_id)
    values = dict(launch.variables)
    if launch.secrets:
        assert transaction.key
        text = _SECRETS.dump_json(launch.secrets)
        values[SECRETS] = transaction.key.encrypt(environment_id, text)
    transaction.variables[environment_id] = values
    return {
        "has_variables": True,
        "request_fingerprint": fingerprint and keyed(fingerprint, transaction.secret),
    }


def update(transaction: Transaction, environment_id: str, launch_json: str) -> None:
    """Store a changed Launch, unless the environment has finished. Its variables never change."""
    statement = f"UPDATE exec_launches SET version = version + 1, launch_json = ? {_ONE}"
    if transaction.change(statement, launch_json, environment_id):
        records.note_change(transaction, environment_id)


def delete(transaction: Transaction, environment_id: str) -> None:
    transaction.change(f"DELETE FROM exec_launches {_ONE}", environment_id)


def load(transaction: Transaction, environment_id: str, has_variables: bool) -> Launch | None:
    text = transaction.value(f"SELECT launch_json FROM exec_launches {_ONE}", environment_id)
    launch = Launch.model_validate_json(text) if text else None
    if launch and has_variables:
        stored = variables_and_secrets(transaction, environment_id)
        launch.variables, launch.secrets = stored or ({}, [])
    return launch


def published(transaction: Transaction, environment_id: str) -> Published:
    statement = f"SELECT launch_json -> 'published' FROM exec_launches {_ONE}"
    return Published.model_validate_json(transaction.value(statement, environment_id) or "{}")


def variables_and_secrets(
    transaction: Transaction, environment_id: str
) -> tuple[dict[str, str], list[BoundSecret]] | None:
    """None if their file is lost, or the key to the secrets."""
    if (values := transaction.variables.get(environment_id)) is None:
        return None
    if SECRETS not in values:
        return values, []
    text = transaction.key and transaction.key.decrypt(environment_id, values.pop(SECRETS))
    return (values, _SECRETS.validate_json(text)) if text else None
