"""Deletes finished sandboxes in the background, so that no caller waits for it."""

import structlog
import trio

from gateway_client.contract.errors import BackendUnavailable
from runtime.backend import Backend
from supervisor.parallel import for_each

_WIDTH = 4
_ATTEMPT_SECONDS = 300
_RETRY_SECONDS = 5
_SHUTDOWN_SECONDS = 15

log = structlog.get_logger()


class Reaper:
    """What it has not finished at shutdown is found again by the sweep of the next start."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pending: set[str] = set()
        self._added = trio.Event()

    def add(self, sandbox_id: str) -> None:
        self._pending.add(sandbox_id)
        self._added.set()

    async def run(self) -> None:
        try:
            while True:
                self._added = trio.Event()
                await self._remove_pending()
                with trio.move_on_after(_RETRY_SECONDS if self._pending else float("inf")):
                    await self._added.wait()
        finally:
            with trio.move_on_after(_SHUTDOWN_SECONDS, shield=True):
                await self._remove_pending()

    async def _remove_pending(self) -> None:
        await for_each(list(self._pending), self._remove, _WIDTH)

    async def _remove(self, sandbox_id: str) -> None:
        reason = f"not done after {_ATTEMPT_SECONDS} s"
        with trio.move_on_after(_ATTEMPT_SECONDS):
            try:
                await self._backend.remove(sandbox_id)
            except BackendUnavailable as error:
                reason = error.message
            else:
                self._pending.discard(sandbox_id)
                return
        log.warning(
            "a sandbox is not removed yet",
            operation="reap",
            environment_id=sandbox_id,
            error=reason,
        )
