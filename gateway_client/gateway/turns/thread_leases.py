"""Thread leases: which turn may use a thread's runtime scope and the one environment in it.

A lease is valid only while its hold exists. If `kept_until` is null, a turn is using the
environment, for as long as the hold is renewed (see `hold_leases`). Otherwise the environment waits
for the next turn until that time.
"""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa
from pydantic import BaseModel

from gateway_client.billing import BudgetSnapshot, holds
from gateway_client.contract.environments import InputArchive, InputObject
from gateway_client.contract.errors import ScopeBusy
from gateway_client.database import tables
from gateway_client.storage import live
from gateway_client.storage.scopes import Scope

_LEASES = tables.thread_leases


class SyncState(BaseModel):
    """Which stored versions an environment had after a sync that left nothing out."""

    files_digest: str
    """A hash of their paths and ids."""
    archive_lineages: dict[str, str]
    """By root, for the archives that it had stored."""


class Kept(BaseModel):
    """An environment that waits for the thread's next turn. It is stored as JSON in the lease."""

    environment_id: str
    budget: BudgetSnapshot
    recipe: str
    """The digest of the options that the environment was created with."""
    inputs: list[InputObject]
    archives: list[InputArchive] = []
    """The archives that the environment began with."""
    archive_keys: list[str] = []
    """Those that it has stored since. Cleanup spares every archive that this JSON names."""
    last_sync: SyncState | None = None
    """The sync at the end of its last turn, until another turn tries to resume it."""
    since: datetime
    until: datetime
    is_paused: bool = False
    """It waits paused, with no time left before its deadline, and a hold for the time used."""
    paused_after_seconds: float = 0
    """Its running time at its last pause. A service that reports less has lost later turns."""
    is_pause_due: bool = False
    """It should wait paused, but a turn that did not begin may have resumed it."""


@dataclass(frozen=True)
class Abandoned:
    """An environment whose lease has ended. It must be stopped before the thread gets another."""

    hold_id: str
    allow_partial: bool
    kept: Kept | None = None
    """Set if an earlier turn had kept it for reuse."""
    was_in_use: bool = False
    """Whether a turn was using it when the lease lapsed."""


def take(
    connection: sa.Connection, scope: Scope, now: datetime, lease_until: datetime
) -> Kept | Abandoned | None:
    """Take over the thread's kept environment, or return an abandoned one, or None.

    Raises:
        ScopeBusy: Another turn has the lease.
    """
    live.workdir_of(connection, scope)
    lease = _find(connection, scope)
    if lease is None or not (lease.lease_until or lease.kept_json):
        return None
    if lease.lease_until is None or (lease.kept_until or lease.lease_until) <= now:
        kept = Kept.model_validate_json(lease.kept_json) if lease.kept_json else None
        return Abandoned(lease.hold_id, bool(lease.allow_partial), kept, lease.kept_until is None)
    if lease.kept_until is None:
        raise _busy(scope)
    connection.execute(sa.update(_LEASES).filter_by(hold_id=lease.hold_id).values(kept_until=None))
    holds.renew(connection, [lease.hold_id], lease_until)
    return Kept.model_validate_json(lease.kept_json)


def acquire(
    connection: sa.Connection,
    scope: Scope,
    hold_id: str,
    workdir_id: str | None,
    is_exclusive: bool,
) -> None:
    """Check the thread's file mode for a new hold, and if `is_exclusive` take the lease.

    After this check, the hold prevents an import from changing the mode.

    Raises:
        ScopeBusy: The mode has just changed, or another turn has the lease.
    """
    if live.workdir_of(connection, scope) != workdir_id:
        raise ScopeBusy(f"the thread {scope.thread_id!r} has just changed its mode; begin again")
    if is_exclusive:
        if (lease := _find(connection, scope)) and lease.lease_until:
            raise _busy(scope)
        thread = {"user_uid": scope.owner, "thread_id": scope.thread_id}
        connection.execute(sa.delete(_LEASES).filter_by(**thread))
        connection.execute(sa.insert(_LEASES), {**thread, "hold_id": hold_id})


def release(connection: sa.Connection, hold_id: str, kept: Kept | None, now: datetime) -> None:
    """End a turn's use of the lease. Without `kept`, any environment left is abandoned."""
    state = {"kept_until": kept.until, "kept_json": kept.model_dump_json()} if kept else {}
    is_due = kept is not None and kept.is_pause_due
    left = {"kept_until": now, "kept_json": None, "is_pause_due": is_due} | state
    connection.execute(sa.update(_LEASES).filter_by(hold_id=hold_id).values(left))


def abandon(connection: sa.Connection, hold_id: str, now: datetime) -> None:
    """Release the lease, but leave a record for the next turn that an environment was kept."""
    connection.execute(sa.update(_LEASES).filter_by(hold_id=hold_id).values(kept_until=now))


def clear(connection: sa.Connection, hold_id: str) -> None:
    """Delete the lease, after its environment has ended."""
    connection.execute(sa.delete(_LEASES).filter_by(hold_id=hold_id))


def due_for_a_pause(now: datetime) -> sa.Select[tuple[str, str]]:
    """Select the owners and threads whose kept environments have `is_pause_due`."""
    is_due = _LEASES.c.is_pause_due & (_LEASES.c.kept_until > now)
    return sa.select(_LEASES.c.user_uid, _LEASES.c.thread_id).where(is_due)


def holds_with_kept_until() -> sa.Select[tuple[object, ...]]:
    """Select the holds with their `kept_until`, in one query, since `take` changes both rows."""
    joined = tables.holds.outerjoin(_LEASES, _LEASES.c.hold_id == tables.holds.c.hold_id)
    return sa.select(tables.holds, _LEASES.c.kept_until).select_from(joined)


def _find(connection: sa.Connection, scope: Scope) -> sa.Row[tuple[object, ...]] | None:
    """Return the thread's lease. Its `lease_until` is None if its hold is gone."""
    query = (
        sa.select(_LEASES, tables.holds.c.lease_until, tables.holds.c.allow_partial)
        .where(_LEASES.c.user_uid == scope.owner, _LEASES.c.thread_id == scope.thread_id)
        .outerjoin(tables.holds, _LEASES.c.hold_id == tables.holds.c.hold_id)
    )
    return connection.execute(query).first()


def _busy(scope: Scope) -> ScopeBusy:
    return ScopeBusy(f"the thread {scope.thread_id!r} is in another turn")
