"""The connections to the database. No APSW exception leaves this file."""

import fcntl
import json
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import apsw
import trio
from prometheus_client import Counter
from pydantic import BaseModel, Field, ValidationInfo, field_validator

from gateway_client.contract.errors import DatabaseUnavailable
from runtime.settings import ConfigPath, Settings, anchor
from supervisor.store.flushes import Flush, Flusher
from supervisor.store.migrations import migrate

P = ParamSpec("P")
T = TypeVar("T")

NOW = "strftime('%Y-%m-%dT%H:%M:%f+00:00')"
"""For times that are only there to be read by people."""

_OPERATIONS = Counter(
    "exec_service_storage_operations", "Database transactions.", ["operation", "status"]
)
_counter = cache(_OPERATIONS.labels)

_DSN_PREFIX = "sqlite:///"
_BUSY_MILLISECONDS = 1000
_QUEUE_SECONDS = 5
_COMMITS_PER_CHECKPOINT = 300
_LOG_BYTES_KEPT = 2**24
_OUTAGES = (
    apsw.BusyError,
    apsw.CantOpenError,
    apsw.CorruptError,
    apsw.FullError,
    apsw.IOError,
    apsw.LockedError,
    apsw.NotADBError,
    apsw.ReadOnlyError,
)


class StorageSettings(Settings):
    dsn: str = "sqlite:///data/exec_service.db"
    """Three slashes for a path relative to the config file, four for an absolute one."""
    backup_directory: ConfigPath | None = None
    """Unset, it is `backups` beside the database."""
    backups_kept: int = Field(default=7, ge=1)

    @field_validator("dsn")
    @classmethod
    def _make_absolute(cls, dsn: str, info: ValidationInfo) -> str:
        if not dsn.startswith(_DSN_PREFIX) or dsn == _DSN_PREFIX or dsn.endswith(":memory:"):
            raise ValueError("must name a file, as in sqlite:////var/lib/exec-service/state.db")
        return f"{_DSN_PREFIX}{anchor(Path(dsn.removeprefix(_DSN_PREFIX)), info)}"

    @property
    def path(self) -> Path:
        return Path(self.dsn.removeprefix(_DSN_PREFIX))


class Transaction:
    """What a table's functions get. It speaks dictionaries, times and models."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection

    def rows(self, sql: str, *values: object) -> list[dict[str, Any]]:
        cursor = self._connection.execute(sql, [_to_sql(value) for value in values])
        names: list[str] = []
        found = []
        for row in cursor:
            names = names or [column[0] for column in cursor.get_description()]
            found.append(dict(zip(names, row, strict=True)))
        return found

    def change(self, sql: str, *values: object) -> int:
        """Return the number of rows changed."""
        self._connection.execute(sql, [_to_sql(value) for value in values])
        return self._connection.changes()

    def insert(self, table: str, columns: Mapping[str, object]) -> None:
        marks = ", ".join("?" * len(columns))
        self.change(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", *columns.values()
        )


def where(conditions: Mapping[str, object]) -> tuple[str, list[object]]:
    """The conditions whose value is given, and those values."""
    given = {clause: value for clause, value in conditions.items() if value is not None}
    return " AND ".join(given) or "1", list(given.values())


class Database:
    def __init__(self, connection: apsw.Connection, eager: apsw.Connection, log_fd: int) -> None:
        self._connection = connection
        self._path = connection.filename
        self._readers = trio.CapacityLimiter(4)
        self._eager = eager
        self._log_fd = log_fd
        self._turn = trio.StrictFIFOLock()
        self._is_in_thread = False
        self._light_commits = 0
        self._flusher = Flusher(log_fd)
        self.instance_id: str = connection.execute("SELECT instance_id FROM exec_instance").get

    async def transact(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` as one durable transaction, in a thread.

        Cancellation takes effect only before it begins, so a caller always learns of its commit.
        """

        def run() -> T:
            with _metered("transact"), self._connection:
                result = work(Transaction(self._connection), *args, **kwargs)
            return result  # noqa: RET504

        return await self._in_thread(run)

    async def transact_lightly(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For a tiny transaction on the hot path. It needs no thread and waits for no disk.

        The commit survives any crash of the process, and a power cut once a later one is flushed.
        """
        if self._is_in_thread:
            await self._take_turn()
            # Nothing waits from here to the commit, so no thread can begin in between.
            self._turn.release()
        self._light_commits += 1
        with _metered("transact_lightly"), suppress(apsw.BusyError), self._eager:
            return work(Transaction(self._eager), *args, **kwargs)
        return await self.transact(work, *args, **kwargs)

    async def checkpoint_if_due(self) -> None:
        """Once the log is copied into the database, the next commit writes it from its start."""
        if self._light_commits >= _COMMITS_PER_CHECKPOINT:
            self._light_commits = 0
            await self._in_thread(self._checkpoint)

    def flush(self) -> Flush:
        """It begins at once. When it is done, every light transaction so far is durable."""
        return self._flusher.ask()

    def _checkpoint(self) -> None:
        with _metered("checkpoint"):
            self._connection.wal_checkpoint()

    async def _in_thread(self, run: Callable[[], T]) -> T:
        await self._take_turn()
        self._is_in_thread = True
        try:
            return await trio.to_thread.run_sync(run)
        finally:
            self._is_in_thread = False
            self._turn.release()

    async def _take_turn(self) -> None:
        with trio.move_on_after(_QUEUE_SECONDS):
            return await self._turn.acquire()
        _OPERATIONS.labels("transact", "error").inc()
        raise DatabaseUnavailable(f"the database has been busy for {_QUEUE_SECONDS} s")

    async def read(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For a report. It has a connection of its own, so a long one holds up no request."""

        def run() -> T:
            with _metered("read"), self._reader() as connection, connection:
                result = work(Transaction(connection), *args, **kwargs)
            return result  # noqa: RET504

        return await trio.to_thread.run_sync(run, limiter=self._readers)

    def copy_to(self, empty_file: Path) -> None:
        """A consistent snapshot. This blocks, so call it from a thread."""
        with _metered("backup"), self._reader() as connection:
            connection.execute("VACUUM INTO ?", [str(empty_file)])

    @property
    def size_bytes(self) -> int:
        return os.path.getsize(self._path) + os.fstat(self._log_fd).st_size

    def _reader(self) -> closing[apsw.Connection]:
        connection = apsw.Connection(self._path, flags=apsw.SQLITE_OPEN_READONLY)
        connection.set_busy_timeout(_BUSY_MILLISECONDS)
        return closing(connection)


@asynccontextmanager
async def open_database(path: Path) -> AsyncIterator[Database]:
    with _sole_daemon(path), ExitStack() as stack:
        await trio.to_thread.run_sync(migrate, path)
        with _as_outage():
            connection = stack.enter_context(closing(apsw.Connection(str(path))))
            connection.set_busy_timeout(_BUSY_MILLISECONDS)
            connection.pragma("journal_mode", "wal")
            connection.pragma("synchronous", "full")
            # This one runs on the event loop, so it never flushes, checkpoints or waits for a lock.
            eager = stack.enter_context(closing(apsw.Connection(str(path))))
            eager.pragma("synchronous", "normal")
            eager.wal_autocheckpoint(0)
            for each in (connection, eager):
                each.pragma("journal_size_limit", _LOG_BYTES_KEPT)
            connection.transaction_mode = eager.transaction_mode = "IMMEDIATE"
            connection.execute("SELECT * FROM exec_instance").fetchall()
            # SQLite keeps no lock on the log itself, so a second descriptor of it is harmless.
            log = stack.enter_context(open(connection.filename_wal, "rb"))  # noqa: ASYNC230
            database = Database(connection, eager, log.fileno())
        yield database


@contextmanager
def _sole_daemon(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise DatabaseUnavailable(f"storage.dsn: {error}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DatabaseUnavailable(f"another daemon is already using {path}") from None
        # Live environments' variables are in it, so only its owner may read it.
        if not path.exists():
            path.touch(mode=0o600)
        yield
    finally:
        os.close(lock)


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except _OUTAGES as error:
        raise _outage(error) from error


@contextmanager
def _metered(operation: str) -> Iterator[None]:
    """A transaction that its own work refuses is no fault of the database."""
    status = "success"
    try:
        yield
    except _OUTAGES as error:
        status = "error"
        raise _outage(error) from error
    finally:
        _counter(operation, status).inc()


def _outage(error: Exception) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"the database cannot be used: {error}")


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
