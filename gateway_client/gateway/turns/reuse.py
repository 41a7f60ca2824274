"""Keeps a thread's environment between turns. It has one hold and one bill in all."""

import contextlib
import logging
import math
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import anyio

from gateway_client.billing.service import SHORTEST_TURN_SECONDS
from gateway_client.client.handles import EnvironmentRef, Run
from gateway_client.contract import errors, paths
from gateway_client.contract.environments import EnvironmentStatus, State
from gateway_client.database.columns import utc_now
from gateway_client.database.engine import Database
from gateway_client.gateway.settlement import Settler
from gateway_client.gateway.turns import losses, thread_leases
from gateway_client.gateway.turns import options as turn_options
from gateway_client.gateway.turns.calls import TurnCalls
from gateway_client.gateway.turns.files import TurnFiles
from gateway_client.gateway.turns.hold_leases import IN_USE, HoldLeases, reference_to
from gateway_client.gateway.turns.losses import ProcessLoss, Reason
from gateway_client.gateway.turns.options import TurnOptions
from gateway_client.gateway.turns.pauses import Pauses
from gateway_client.gateway.turns.thread_leases import Abandoned, Kept
from gateway_client.gateway.turns.turn import Turn
from gateway_client.storage.scopes import Scope

log = logging.getLogger(__name__)

# `kept_until` is rounded down, so reconciliation may end an environment just before its deadline.
_DEADLINE_SLACK_SECONDS = 5
_BLOCKED = "a file, folder or link of its own was in the way of an upload"
_WHILE_IDLE = ("idle", "preempted")
_TRY_LATER = (errors.ComputeUnavailable, errors.TooManyEnvironments, errors.TooManyCalls)
# These are what was asked for, or what every long pause comes to.
_EXPECTED = (Reason.expired.name, Reason.moved_to_disk.name)


@dataclass(frozen=True)
class Resumed:
    """A kept environment that is ready for the next turn."""

    kept: Kept
    used_seconds: int
    notices: list[str]
    """What else happened to the environment while it waited."""
    began_at: dict[str, datetime]
    """As in TurnFiles."""


class NotReusable(Exception):
    """The kept environment cannot serve this turn, and must be replaced."""

    def __init__(self, reason: Reason, detail: str | None = None) -> None:
        self.reason = reason
        self.detail = detail


@dataclass(frozen=True)
class EnvironmentReuse:
    """Keeps an environment at the end of a turn, and resumes it at the start of the next."""

    database: Database
    settler: Settler
    leases: HoldLeases
    secret: str = field(repr=False)
    """The HMAC key for the digest of a turn's options."""

    async def resume(self, scope: Scope, options: TurnOptions) -> Resumed | None:
        """Resume the thread's kept environment. If it cannot be reused, end it and return None.

        Raises:
            ScopeBusy: Another turn has the thread lease.
            ScopeCleanupPending: The old environment's results cannot be stored.
            ComputeUnavailable: The service is down or stays full. The environment stays kept.
            TooManyEnvironments: The user stays at their limit. The environment stays kept.
            ComputeQuotaExceeded: The user can afford no turn. A paused environment stays kept.
        """
        now = utc_now()
        found = await self.database.transact(
            thread_leases.take, scope, now, now + self.leases.length
        )
        if isinstance(found, Kept):
            hold_id = found.budget.hold_id
            self.leases.begin(hold_id)
            try:
                return await self._prepare(scope, found, options)
            except (*_TRY_LATER, errors.ComputeQuotaExceeded, anyio.get_cancelled_exc_class()):
                with anyio.CancelScope(shield=True):
                    await self._put_back(scope, found)
                raise
            except NotReusable as error:
                await self._record_loss(scope, found, error.reason, error.detail)
            except errors.ExecServiceError as error:
                log.warning("%s cannot be resumed: %s", found.environment_id, error)
                # The advice in these two is for a caller of `add_inputs`.
                is_blocked = isinstance(error, errors.FileExists | errors.WrongFileType)
                detail = _BLOCKED if is_blocked else error.message
                await self._record_loss(scope, found, Reason.not_resumable, detail)
            finally:
                self.leases.end(hold_id)
            await self.database.transact(thread_leases.release, hold_id, None, now)
            found = Abandoned(hold_id, options.get("allow_partial", False))
        if found:
            await self._end(scope, found, options.get("allow_partial", False))
        return None

    async def report_lost_processes(self, scope: Scope, turn: Turn, calls: TurnCalls) -> None:
        """Give the turn any pending notice that the kept environment's processes are gone.

        This consumes the notice, so call it only when nothing can refuse the turn any more.
        """
        for row in await self.database.rows(losses.pending(scope)):
            await self.database.transact(losses.forget, scope)
            turn.lost_processes = loss = ProcessLoss(**row)
            calls.notices.append(loss.message)
            if loss.reason not in _EXPECTED:
                turn.result.problems.append(loss.message)

    async def keep(self, turn: Turn, run: Run, options: TurnOptions) -> Kept:
        """End the turn's run, sync its files, and pause it or leave it running."""
        compute, result = self.settler.compute, turn.result
        environment = EnvironmentRef(run.environment_id, run.user_id, run.thread_id)
        if (await compute.end_run(run, keep_environment=True)).ended:
            raise errors.EnvironmentNotRunning("the environment ended during the turn")
        async with turn.changing:
            archive_keys, last_sync = [], None
            if turn.workdir is None:
                synced, result.files = await turn.files.sync_whole(environment)
                result.problems += await turn.files.problems(synced, result.files)
                archive_keys = [each.object_key for each in synced.archives]
                last_sync = turn.files.state_after(synced, result.files)
            # Before the service is asked, so that `until` is never later than its own limit.
            now, seconds = utc_now(), options["keep_seconds"]
            kept = Kept(
                environment_id=run.environment_id,
                budget=turn.budget,
                recipe=self._digest(options),
                inputs=turn.inputs,
                archives=turn.files.archives,
                archive_keys=archive_keys,
                last_sync=last_sync,
                since=now,
                until=now + timedelta(seconds=seconds),
            )
            if not await self._pause_if_wanted(turn.files.scope, environment, kept, options):
                status = await compute.get_environment_status(environment)
                used = math.ceil(status.runtime_seconds)
                kept.budget = await self.leases.move_deadline_if_allowed(
                    environment, turn.budget, used, seconds
                )
                left = kept.budget.effective_max_runtime_seconds - used
                kept.until = now + timedelta(seconds=left)
            turn.budget = kept.budget
        return kept

    async def discard(self, scope: Scope) -> None:
        """End and settle the thread's kept environment, if it has one. No turn is told.

        Raises:
            ScopeBusy: A turn has the thread lease.
        """
        now = utc_now()
        found = await self.database.transact(thread_leases.take, scope, now, now)
        if isinstance(found, Kept):
            await self.database.transact(thread_leases.release, found.budget.hold_id, None, now)
            found = Abandoned(found.budget.hold_id, allow_partial=True)
        if found:
            await self._end(scope, found, allow_partial=True)
        await self.database.transact(losses.forget, scope)

    async def pause_due(self) -> None:
        """Pause the environments that an outage may have left running between turns."""
        for row in await self.database.rows(thread_leases.due_for_a_pause(utc_now())):
            scope, now = Scope(row["user_uid"], row["thread_id"]), utc_now()
            with contextlib.suppress(errors.ScopeBusy):
                found = await self.database.transact(
                    thread_leases.take, scope, now, now + self.leases.length
                )
                if isinstance(found, Kept):
                    with anyio.CancelScope(shield=True), self.leases.renewing(found.budget.hold_id):
                        await self._put_back(scope, found)

    async def _pause_if_wanted(
        self, scope: Scope, environment: EnvironmentRef, kept: Kept, options: TurnOptions
    ) -> bool:
        """Return False if it is to wait running. Nobody expects that bill after a refused pause."""
        if (pause := options.get("pause", "auto")) == "never":
            return False
        try:
            await Pauses(self.leases).pause(environment, kept, require_freezer=pause == "auto")
        except errors.FreezerUnavailable:
            return False
        except errors.ExecServiceError as error:
            await self._record_loss(scope, kept, Reason.not_paused, error.message)
            raise
        return True

    async def _put_back(self, scope: Scope, kept: Kept) -> None:
        """Give up the lease on an environment that no turn has used, and let it wait as before."""
        environment = _reference_to(kept, scope)
        try:
            if kept.is_pause_due:
                await Pauses(self.leases).pause(environment, kept, require_freezer=False)
        except _TRY_LATER as error:
            log.warning("%s is not paused again yet: %s", kept.environment_id, error)
        except errors.ExecServiceError as error:
            await self._record_loss(scope, kept, Reason.not_paused, error.message)
            kept.until = utc_now()
            await self.leases.expire(kept.budget.hold_id)
        await self.database.transact(thread_leases.release, kept.budget.hold_id, kept, utc_now())

    async def _prepare(self, scope: Scope, kept: Kept, options: TurnOptions) -> Resumed:
        """Resume the kept environment and update its files, or raise NotReusable."""
        compute, storage, billing = self.settler.compute, self.settler.storage, self.settler.billing
        environment = _reference_to(kept, scope)
        status = await compute.get_environment_status(environment)
        if status.state not in IN_USE:
            raise NotReusable(_why_ended(status, kept))
        # It would compare the files with inputs that have been replaced since, and miss edits.
        if status.runtime_seconds < kept.paused_after_seconds:
            raise NotReusable(Reason.not_resumable, "the service was restored from a backup")
        if kept.recipe != self._digest(options):
            raise NotReusable(Reason.options_changed)
        if kept.budget.plan != (await billing.preflight(scope.owner)).plan:
            raise NotReusable(Reason.plan_changed)
        used = math.ceil(status.runtime_seconds)
        seconds = options.get("max_runtime_seconds") or kept.budget.plan_hard_max_runtime_seconds
        total = used + min(seconds, kept.budget.plan_hard_max_runtime_seconds)
        if await self.settler.billing.misses_new_minutes(scope.owner, kept.budget.hold_id, total):
            raise NotReusable(Reason.minutes_renewed)
        # The little that a job wrote between that sync and the pause is stored by the next one.
        has_not_run = kept.is_paused and status.state == State.PAUSED
        last_sync = kept.last_sync if has_not_run else None
        kept.last_sync = None
        if kept.is_paused or status.state != State.RUNNING:
            await self._unpause(scope, kept, status, seconds, options)
        # After an outage the environment is kept again, so only the last step may shorten it.
        if used + seconds > kept.budget.effective_max_runtime_seconds:
            kept.budget = await self.leases.move_deadline_if_allowed(
                environment, kept.budget, used, seconds
            )
        seconds = min(seconds, kept.budget.effective_max_runtime_seconds - used)
        if seconds < SHORTEST_TURN_SECONDS:
            raise NotReusable(Reason.out_of_time)
        files = TurnFiles(compute, storage, scope, kept.budget.hold_id, kept.inputs, kept.archives)
        if status.workdir_id is None:
            await storage.recoveries.retry_now(scope)
            roots = options.get("paths", paths.OUTPUT_ROOTS)
            is_current = last_sync and await files.is_current(environment, roots, last_sync)
            if not (is_current or await files.catch_up(environment, roots)):
                raise NotReusable(Reason.files_changed)
            kept.inputs = files.inputs
        try:
            # The service reports a restart only to the first command after it.
            notices = (await compute.execute_command(environment, "true")).notices
        except errors.SandboxRestarted:
            await self._record_loss(scope, kept, Reason.restarted)
            notices = []
        # Whether or not this arrives, the hold covers the deadline and the turn can begin.
        with contextlib.suppress(errors.ComputeUnavailable):
            kept.budget = await self.leases.move_deadline(environment, kept.budget, used, seconds)
        return Resumed(kept, used, notices, files.began_at)

    async def _unpause(
        self,
        scope: Scope,
        kept: Kept,
        status: EnvironmentStatus,
        seconds: int,
        options: TurnOptions,
    ) -> None:
        environment, used = _reference_to(kept, scope), math.ceil(status.runtime_seconds)
        # In case the answer to the resume is lost, and the next pause keeps the new processes.
        if not status.processes_kept:
            await self._record_loss(scope, kept, Reason.moved_to_disk)
        wait = options.get("wait_seconds")
        try:
            if not await Pauses(self.leases).resume(environment, kept, used, seconds, wait):
                await self._record_loss(scope, kept, Reason.moved_to_disk)
        except errors.ComputeQuotaExceeded:
            # Ending it would free nothing, so it waits for a top-up or another turn's end.
            size = options.get("resource_class", "small")
            if reason := (await self.settler.billing.preflight(scope.owner, size)).reason:
                raise errors.ComputeQuotaExceeded(reason) from None
            raise NotReusable(Reason.out_of_time) from None

    def _digest(self, options: TurnOptions) -> str:
        return turn_options.digest(options, self.secret)

    async def _record_loss(
        self, scope: Scope, kept: Kept, reason: Reason, detail: str | None = None
    ) -> None:
        loss = losses.describe(reason, kept.environment_id, detail)
        await self.database.transact(losses.record, scope, loss)

    async def _end(self, scope: Scope, abandoned: Abandoned, allow_partial: bool) -> None:
        """End and settle the environment, so that the next one starts with its results."""
        found = await self.leases.environment_of(scope.owner, abandoned.hold_id)
        if abandoned.kept:
            reason = (
                Reason.interrupted if abandoned.was_in_use else _why_ended(found, abandoned.kept)
            )
            await self._record_loss(scope, abandoned.kept, reason)
        if found:
            environment, partly = reference_to(found), abandoned.allow_partial or allow_partial
            try:
                await self.settler.compute.destroy_environment(environment, allow_partial=partly)
            except (errors.ArtifactLimitExceeded, errors.ArtifactUploadFailed) as error:
                raise errors.ScopeCleanupPending(
                    f"the thread's last environment has not ended: {error}",
                    environment_id=found.environment_id,
                ) from None
            await self.settler.settle_environment(found.environment_id)
        else:
            await self.leases.release(abandoned.hold_id)
        await self.database.transact(thread_leases.clear, abandoned.hold_id)


def _reference_to(kept: Kept, scope: Scope) -> EnvironmentRef:
    assert scope.thread_id
    return EnvironmentRef(kept.environment_id, scope.owner, scope.thread_id)


def _why_ended(status: EnvironmentStatus | None, kept: Kept) -> Reason:
    """Give the reason for a stopped or expired environment. The service forgets old ones."""
    # The service makes a pause expire early if it has lost the values of `env`.
    if status and status.stop_reason == "expired" and utc_now() < kept.until:
        return Reason.lost
    if status is None or status.stop_reason in (None, "deadline", "expired"):
        return Reason.expired
    if status.stop_reason == "destroyed" and kept.is_paused:
        return Reason.expired if kept.until <= utc_now() else Reason.destroyed
    if status.stop_reason == "destroyed":
        left = (status.max_runtime_seconds or 0) - status.runtime_seconds
        return Reason.expired if left < _DEADLINE_SLACK_SECONDS else Reason.destroyed
    return Reason[status.stop_reason] if status.stop_reason in _WHILE_IDLE else Reason.lost
