"""A copy, outside the database, of what a restored or lost database must not forget.

FOLDER/instance      the id under which this service's sandboxes are labelled
FOLDER/ID.record     an environment that has started: its version, then its rows as JSON
FOLDER/ID.launch     until it has finished: the version and size of its Launch, then that as JSON
FOLDER/ID.variables  see `variables`
FOLDER/ID.snapshot   a snapshot's row as JSON
FOLDER/activity      when each running environment was last used and seen
FOLDER/grants        their version, and every grant of a skill
FOLDER/backed-up     touched at each backup

A record is written after its transaction and before the caller is answered, but is not flushed.
So either side may be behind, and at start-up the higher version wins. A Launch is written before
its record, and only if it has changed.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import structlog
from pydantic import BaseModel, ValidationError

from supervisor.model.rows import Launch
from supervisor.model.snapshots import ID_PREFIX as SNAPSHOT_PREFIX
from supervisor.store.transaction import Transaction
from supervisor.store.variables import VariableFiles

ACTIVITY = "activity"
"""In `Transaction.changed`, it stands for that of every running environment."""
GRANTS = "grants"
"""Likewise, for every user's skills."""

_SUFFIX, _LAUNCH_SUFFIX = ".record", ".launch"
_NEEDS_VARIABLES = ("CREATING", "WARM_BINDING", "RUNNING", "PAUSED", "RESUMING")
_ACTIVITY_COLUMNS = "command_count, last_active_at, last_seen_at, environment_id"
_RELATED = ("exec_runs", "exec_pending_usage", "exec_token_environments", "exec_previews")
_ONE = "WHERE environment_id = ?"
_GRANTS_VERSION = "SELECT grants_version FROM exec_instance"

log = structlog.get_logger()


class _Record(BaseModel):
    instance_id: str
    environment: dict[str, Any]
    related: dict[str, list[dict[str, Any]]]
    """By table."""


def note_change(transaction: Transaction, *environment_ids: str) -> None:
    """Call this for each change to a row or its runs, previews or usage, except activity."""
    for each in environment_ids:
        transaction.change(f"UPDATE exec_environments SET version = version + 1 {_ONE}", each)
        transaction.changed.add(each)


def note_grants_change(transaction: Transaction) -> None:
    """Call this for each change to the grants of skills."""
    transaction.change("UPDATE exec_instance SET grants_version = grants_version + 1")
    transaction.changed.add(GRANTS)


class Records:
    """The folder of records. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self._instance_id = ""
        self.variables = VariableFiles(folder)

    def save(self, transaction: Transaction, changed: Iterable[str]) -> None:
        """Write the records of a transaction that has ended. A failure here does not undo it."""
        for name in changed:
            try:
                if name == ACTIVITY:
                    self._save_activity(transaction)
                elif name == GRANTS:
                    self._save_grants(transaction)
                elif name.startswith(SNAPSHOT_PREFIX):
                    self._save_snapshot(transaction, name)
                else:
                    self._save(transaction, name)
            except OSError as error:
                fields = {"record": name, "error": str(error)}
                log.warning("a record could not be written", operation="records", **fields)

    def note_backup(self) -> None:
        """From now on, keep the records of existing environments even after they are settled."""
        (self._folder / "backed-up").touch()

    def inherit_instance(self, transaction: Transaction) -> None:
        """For a new database, so that it finds the sandboxes of the one that was lost."""
        path = self._folder / "instance"
        if instance_id := path.exists() and path.read_text().strip():
            transaction.change("UPDATE exec_instance SET instance_id = ?", instance_id)

    def reconcile(self, transaction: Transaction) -> None:
        """Put newer records into the database, and mark older and missing ones as changed."""
        self._instance_id = transaction.value("SELECT instance_id FROM exec_instance")
        # On a full disk the daemon must still start, and store what its sandboxes hold.
        with contextlib.suppress(OSError):
            self._write(self._folder / "instance", self._instance_id)
        recorded = set()
        for path, version in self._versions():
            rows = transaction.rows(f"SELECT version FROM exec_environments {_ONE}", path.stem)
            stored = rows[0]["version"] if rows else -1
            if version == stored or (version > stored and self._adopt(transaction, path)):
                recorded.add(path.stem)
            elif rows:
                note_change(transaction, path.stem)
        self._adopt_activity(transaction)
        self._adopt_grants(transaction)
        self._adopt_snapshots(transaction)
        started = transaction.column(
            "SELECT environment_id FROM exec_environments"
            " WHERE finished_at IS NULL AND started_at IS NOT NULL"
        )
        note_change(transaction, *(set(started) - recorded))
        self._check_launches(transaction, set(started), recorded)
        transaction.changed |= {GRANTS, *self.variables.environment_ids()}

    def _check_launches(
        self, transaction: Transaction, started: set[str], recorded: set[str]
    ) -> None:
        """A crash can leave the file of a Launch damaged, out of date, or without an owner."""
        for row in transaction.rows("SELECT environment_id, version FROM exec_launches"):
            name = row["environment_id"]
            if name in started and row["version"] != self._launch_version(name):
                transaction.changed.add(name)
        for path in self._folder.glob(f"*{_LAUNCH_SUFFIX}"):
            # One whose record was left out stays with it.
            if path.stem not in started and (
                path.stem in recorded or not path.with_suffix(_SUFFIX).exists()
            ):
                transaction.changed.add(path.stem)

    def _save(self, transaction: Transaction, environment_id: str) -> None:
        path = self._folder / f"{environment_id}{_SUFFIX}"
        found = transaction.rows(f"SELECT * FROM exec_environments {_ONE}", environment_id)
        row = found[0] if found else None
        if not (row and row["has_variables"] and row["state"] in _NEEDS_VARIABLES):
            self.variables.delete(environment_id)
        if row is None:
            self._delete(environment_id)
        elif row["started_at"]:
            related = {
                table: transaction.rows(f"SELECT * FROM {table} {_ONE}", environment_id)
                for table in _RELATED
            }
            usage = related["exec_pending_usage"]
            # A token's next sandbox needs its results, and the token's limit its minutes.
            may_go = usage and usage[0]["settled"] and not related["exec_token_environments"]
            if may_go and not self._is_in_a_backup(row):
                self._delete(environment_id)
                return
            if not row["finished_at"]:
                self._save_launch(transaction, environment_id)
            record = _Record(instance_id=self._instance_id, environment=row, related=related)
            self._write(path, f"{row['version']}\n{record.model_dump_json()}")
            if row["finished_at"]:
                self._launch_path(environment_id).unlink(missing_ok=True)

    def _launch_path(self, environment_id: str) -> Path:
        return self._folder / f"{environment_id}{_LAUNCH_SUFFIX}"

    def _launch_version(self, environment_id: str) -> int:
        """That of its file, or -1 if the file is missing or was cut short."""
        path = self._launch_path(environment_id)
        with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            version, size = map(int, file.readline(40).split())
            if os.fstat(file.fileno()).st_size - file.tell() == size:
                return version
        return -1

    def _save_launch(self, transaction: Transaction, environment_id: str) -> None:
        version = transaction.value(f"SELECT version FROM exec_launches {_ONE}", environment_id)
        if version != self._launch_version(environment_id):
            query = f"SELECT launch_json, octet_length(launch_json) FROM exec_launches {_ONE}"
            text, size = transaction.value(query, environment_id)
            self._write(self._launch_path(environment_id), f"{version} {size}\n{text}")

    def _newest_launch(self, transaction: Transaction, environment_id: str) -> list[dict[str, Any]]:
        """Its row of `exec_launches`, from its file or from the database, if either has one."""
        # Before the start it may be a warm sandbox's, which the claim has replaced.
        rows = transaction.rows(
            "SELECT exec_launches.* FROM exec_launches JOIN exec_environments"
            f" USING (environment_id) {_ONE} AND started_at NOT NULL",
            environment_id,
        )
        version = self._launch_version(environment_id)
        if version > (rows[0]["version"] if rows else -1):
            with contextlib.suppress(ValueError):
                text = self._launch_path(environment_id).read_text("utf-8").partition("\n")[2]
                Launch.model_validate_json(text)
                return [{"environment_id": environment_id, "version": version, "launch_json": text}]
        return rows

    def _delete(self, environment_id: str) -> None:
        self._launch_path(environment_id).unlink(missing_ok=True)
        (self._folder / f"{environment_id}{_SUFFIX}").unlink(missing_ok=True)

    def _is_in_a_backup(self, row: Mapping[str, Any]) -> bool:
        """Without its record, restoring that backup would have it end or be settled again."""
        try:
            backed_up_at = (self._folder / "backed-up").stat().st_mtime
        except FileNotFoundError:
            return False
        # A file's time lags the clock by up to a tick of the kernel's.
        return datetime.fromisoformat(row["created_at"]).timestamp() <= backed_up_at + 0.02

    def _save_activity(self, transaction: Transaction) -> None:
        rows = transaction.rows(
            f"SELECT {_ACTIVITY_COLUMNS} FROM exec_environments WHERE state = 'RUNNING'"
        )
        self._write(self._folder / ACTIVITY, json.dumps([list(row.values()) for row in rows]))

    def _save_grants(self, transaction: Transaction) -> None:
        rows = transaction.rows("SELECT * FROM exec_skill_grants")
        self._write(self._folder / GRANTS, json.dumps([transaction.value(_GRANTS_VERSION), rows]))

    def _save_snapshot(self, transaction: Transaction, snapshot_id: str) -> None:
        path = self._folder / f"{snapshot_id}.snapshot"
        if rows := transaction.rows(
            "SELECT * FROM exec_snapshots WHERE snapshot_id = ?", snapshot_id
        ):
            self._write(path, json.dumps([self._instance_id, rows[0]]))
        else:
            path.unlink(missing_ok=True)

    def _read(self, name: str) -> Any:
        """Return the file's JSON, or None if it is missing or was cut short."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((self._folder / name).read_bytes())

    def _write(self, path: Path, text: str) -> None:
        temporary = self._folder / "temporary"
        temporary.write_bytes(text.encode())
        temporary.replace(path)

    def _versions(self) -> Iterator[tuple[Path, int]]:
        for path in sorted(self._folder.glob(f"*{_SUFFIX}")):
            with path.open("rb") as file:
                line = file.readline(20).strip()
            yield path, int(line) if line.isdigit() else -1

    def _adopt(self, transaction: Transaction, path: Path) -> bool:
        environment_id = path.stem
        try:
            record = _Record.model_validate_json(path.read_bytes().partition(b"\n")[2])
        except ValidationError:
            log.warning(f"{path} is damaged, and is left out", operation="records")
            return False
        row, launches = record.environment, []
        if row["finished_at"] is None:
            is_billed = transaction.rows(f"SELECT 1 FROM exec_pending_usage {_ONE}", environment_id)
            if is_billed or record.instance_id != self._instance_id:
                return False
            if not (launches := self._newest_launch(transaction, environment_id)):
                log.warning(f"{path} has no intact launch, and is left out", operation="records")
                return False
        _release_names(transaction, row)
        tables = {"exec_environments": [row], "exec_launches": launches, **record.related}
        for table, rows in tables.items():
            transaction.change(f"DELETE FROM {table} {_ONE}", environment_id)
            for each in rows:
                transaction.insert(table, each)
        fields = {"environment_id": environment_id, "status": row["state"]}
        log.warning("the database was behind an environment", operation="adopt", **fields)
        return True

    def _adopt_activity(self, transaction: Transaction) -> None:
        for values in self._read(ACTIVITY) or ():
            transaction.change(
                "UPDATE exec_environments SET command_count = ?1, last_active_at = ?2,"
                " last_seen_at = ?3 WHERE environment_id = ?4 AND state = 'RUNNING'"
                " AND last_seen_at < ?3",
                *values,
            )

    def _adopt_snapshots(self, transaction: Transaction) -> None:
        """A snapshot's state is its version."""
        rows = transaction.rows("SELECT snapshot_id, state FROM exec_snapshots")
        stored = {row["snapshot_id"]: row["state"] for row in rows}
        for path in self._folder.glob("*.snapshot"):
            record: Any = self._read(path.name) or (None, None)
            instance_id, row = record
            state = stored.get(path.stem, 0)
            if instance_id != self._instance_id or row["state"] < state:
                continue
            stored.pop(path.stem, None)
            if row["state"] > state:
                transaction.change("DELETE FROM exec_snapshots WHERE snapshot_id = ?", path.stem)
                transaction.insert("exec_snapshots", row)
        transaction.changed.update(stored)

    def _adopt_grants(self, transaction: Transaction) -> None:
        version, rows = self._read(GRANTS) or (-1, [])
        if version >= transaction.value(_GRANTS_VERSION):
            transaction.change("UPDATE exec_instance SET grants_version = ?", version)
            transaction.change("DELETE FROM exec_skill_grants")
            for row in rows:
                transaction.insert("exec_skill_grants", row)


def _release_names(transaction: Transaction, row: Mapping[str, Any]) -> None:
    """Take this row's key and scope from any older row that a restore has brought back."""
    transaction.change(
        "UPDATE exec_environments SET idempotency_key = NULL"
        " WHERE user_id = ? AND idempotency_key = ?",
        *(row["user_id"], row["idempotency_key"]),
    )
    if row["finished_at"] is None:
        transaction.change(
            "UPDATE exec_environments SET runtime_scope_id = NULL"
            " WHERE user_id = ? AND runtime_scope_id = ? AND finished_at IS NULL",
            *(row["user_id"], row["runtime_scope_id"]),
        )
