"""Stops idle environments, removes orphaned sandboxes, and deletes old rows."""

from dataclasses import dataclass
from datetime import timedelta

import structlog
import trio
from pydantic import Field

from gateway_client.contract.admin.environments import CleanupReport
from gateway_client.contract.environments import State
from gateway_client.contract.errors import BackendUnavailable, DatabaseUnavailable
from runtime.settings import Seconds, Settings
from supervisor.environments.mailbox import FreeSandbox, RetryUpload
from supervisor.environments.reaper import Reaper
from supervisor.environments.registry import Registry
from supervisor.environments.reporting import CLEANUPS
from supervisor.environments.services import Services
from supervisor.store import events, history, tokens, workdirs

# Small transactions, so that requests get their turn in between.
PRUNE_BATCH = 200
_TIMEOUT_SECONDS = 30

log = structlog.get_logger()


class CleanupSettings(Settings):
    idle_timeout_seconds: Seconds = 1800
    """An environment without a call for this long is stopped. Asking its status is no call."""
    interval_seconds: Seconds = 30
    retention_days: float = Field(default=90, gt=0, le=10_000)
    """A finished environment and its usage record are deleted this long after settlement."""
    history_days: float = Field(default=14, gt=0, le=10_000)
    """How long an environment's changes of state, commands and refused connections are kept."""
    audit_retention_days: float = Field(default=365, gt=0, le=10_000)


@dataclass(frozen=True)
class Cleaner:
    """Used by the cleanup worker and by /admin/cleanup. Each step returns the ids it found."""

    settings: CleanupSettings
    services: Services
    registry: Registry
    reaper: Reaper

    def stop_idle(self, seconds: float | None = None, *, dry_run: bool = False) -> list[str]:
        """One that has `keep_when_idle` is stopped only if an operator gives `seconds`."""
        candidates = [each for each in self.registry if seconds is not None or not each.is_kept]
        seconds = self.settings.idle_timeout_seconds if seconds is None else seconds
        cutoff = self.services.clock() - timedelta(seconds=seconds)
        idle = [each for each in candidates if each.is_idle_since(cutoff)]
        for environment in [] if dry_run else idle:
            environment.stop_as_idle()
        return sorted(each.stored_row.environment_id for each in idle)

    async def remove_orphans(self, *, dry_run: bool = False) -> list[str]:
        """Remove sandboxes that have no row. One that holds a user's work is set aside instead.

        A row is registered before its sandbox exists, so a new sandbox is never an orphan.
        """
        orphans = []
        for slot in self.services.fleet:
            try:
                found = await slot.backend.list_sandboxes()
            except BackendUnavailable:
                continue
            for sandbox_id in sorted(found):
                try:
                    environment = await self.registry.find(sandbox_id)
                except DatabaseUnavailable:
                    continue
                if environment and environment.stored_row.is_on_disk and not dry_run:
                    environment.mailbox.post(FreeSandbox())
                if environment or self.reaper.knows(sandbox_id):
                    continue
                orphans.append(sandbox_id)
                if not dry_run:
                    log.info("found an orphan", operation="cleanup", environment_id=sandbox_id)
                    CLEANUPS.labels(slot.backend.backend_type, "orphan").inc()
                    self.reaper.add(slot.backend, sandbox_id, self.registry.rescue)
        return orphans

    def retry_uploads(self, *, dry_run: bool = False) -> list[str]:
        """Retry every failed upload now."""
        waiting = [each for each in self.registry if each.awaits_store]
        for environment in [] if dry_run else waiting:
            environment.retry_upload()
        return [each.stored_row.environment_id for each in waiting]

    async def prune(self) -> None:
        """Delete the rows that are past their retention."""
        now, database = self.services.clock(), self.services.database
        for prune, days in (
            (tokens.prune, self.settings.retention_days),
            (events.prune, self.settings.history_days),
            (history.prune_environments, self.settings.retention_days),
            (history.prune_audit_log, self.settings.audit_retention_days),
            (workdirs.prune_keys, 1),
        ):
            cutoff = now - timedelta(days=days)
            while await database.write(prune, cutoff, PRUNE_BATCH) == PRUNE_BATCH:
                pass

    async def run_now(self, idle_seconds: float | None, dry_run: bool) -> CleanupReport:
        """Run one round now. It waits a while for the stops, so that their usage is recorded."""
        report = CleanupReport(
            dry_run=dry_run,
            orphans=await self.remove_orphans(dry_run=dry_run),
            idle=self.stop_idle(idle_seconds, dry_run=dry_run),
            retried=self.retry_uploads(dry_run=dry_run),
        )
        with trio.move_on_after(0 if dry_run else _TIMEOUT_SECONDS):
            for environment_id in report.idle + report.retried:
                await self._wait_for_attempt(environment_id)
        return report

    async def _wait_for_attempt(self, environment_id: str) -> None:
        if each := self.registry.get(environment_id):
            outcomes, pending = (State.STOPPED, State.STOPPING_FAILED), each.mailbox.pending
            await each.until(lambda: each.state in outcomes and not pending(RetryUpload))
