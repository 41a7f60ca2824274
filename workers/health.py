"""Keeps /ready current, and restarts failed uploads when the object store comes back."""

import structlog
import trio

from supervisor.environments.cleanup import Cleaner
from supervisor.readiness import ReadinessMonitor

INTERVAL_SECONDS = 5

log = structlog.get_logger()


async def check_health(monitor: ReadinessMonitor, cleaner: Cleaner) -> None:
    # The store may have come back while no daemon was running.
    reason, store_was_down = "ok", True
    while True:
        found = await monitor.refresh()
        if found.reason_code != reason:
            reason = found.reason_code
            write = log.info if reason == "ok" else log.warning
            checks = found.checks.model_dump()
            write("readiness changed", operation="health", status=reason, checks=checks)
        store_is_down = found.checks.object_storage.error is not None
        if store_was_down and not store_is_down:
            cleaner.retry_uploads()
        store_was_down = store_is_down
        await trio.sleep(INTERVAL_SECONDS)
