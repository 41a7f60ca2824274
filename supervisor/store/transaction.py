"""The statements' view of one transaction."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import apsw
from pydantic import BaseModel

from supervisor.store.installation_key import InstallationKey
from supervisor.store.variables import Variables


class Transaction:
    """What a table's functions get. It stores times as text, and models and lists as JSON."""

    def __init__(
        self,
        connection: apsw.Connection,
        variables: Variables | None = None,
        secret: bytes = b"",
        key: InstallationKey | None = None,
    ) -> None:
        self._connection = connection
        self.variables: Variables = {} if variables is None else variables
        self.secret = secret
        """It is not in the database, and keys the hashes that could give a variable away."""
        self.key = key
        """It encrypts secrets. Only the daemon's own database has one."""
        self.changed: set[str] = set()
        """The environments whose records are written again when this has ended."""

    def rows(self, sql: str, *values: object) -> list[dict[str, Any]]:
        cursor = self._execute(sql, values)
        names: list[str] = []
        found = []
        for row in cursor:
            names = names or [column[0] for column in cursor.get_description()]
            found.append(dict(zip(names, row, strict=True)))
        return found

    def column(self, sql: str, *values: object) -> list[Any]:
        """Return the values of a statement's one column."""
        return [value for (value,) in self._execute(sql, values)]

    def value(self, sql: str, *values: object) -> Any:
        """Return the value of a statement's one column and row, or None if there is no row."""
        return self._execute(sql, values).get

    def change(self, sql: str, *values: object) -> int:
        """Return the number of rows changed."""
        self._execute(sql, values)
        return self._connection.changes()

    def insert(self, table: str, columns: Mapping[str, object]) -> None:
        marks = ", ".join("?" * len(columns))
        self.change(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", *columns.values()
        )

    def delete_before(self, table: str, key: str, column: str, time: datetime, limit: int) -> int:
        """Delete up to `limit` rows whose `column` is before `time`, and return how many."""
        # Without the outer SELECT, SQLite scans the whole table for a key of several columns.
        old = f"SELECT * FROM (SELECT {key} FROM {table} WHERE {column} < ? LIMIT ?)"
        return self.change(f"DELETE FROM {table} WHERE ({key}) IN ({old})", time, limit)

    def _execute(self, sql: str, values: tuple[object, ...]) -> apsw.Cursor:
        return self._connection.execute(sql, [_to_sql(value) for value in values])


def _to_sql(value: object) -> Any:
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(timespec="microseconds")
    if isinstance(value, BaseModel):
        return value.model_dump_json()
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False)
    return value
