"""A sandbox's timeout, at which it ends or is paused, as an environment's deadline.

One that is to be paused has its deadline a margin later, in which the pause must succeed. If it
does not, or the daemon is down for that long, the sandbox ends and its results are stored.
"""

import math
import secrets
from datetime import datetime, timedelta
from typing import Any

import structlog
import trio

from daemon.api.e2b import labels
from daemon.api.e2b.access import owner_of
from daemon.api.e2b.requests import Service
from gateway_client.contract import errors, tools
from gateway_client.contract.environments import State
from gateway_client.contract.tools import Tool
from supervisor.environments.environment import Environment
from supervisor.model.rows import EnvironmentRow
from supervisor.store import tokens

PAUSE_MARGIN_SECONDS = 120
_RETRY_SECONDS = 5
# How late a pause is after its timeout has been shortened.
_CHECK_SECONDS = 0.5

log = structlog.get_logger()


def margin_of(own_labels: dict[str, str]) -> int:
    return PAUSE_MARGIN_SECONDS if labels.AUTO_PAUSE in own_labels else 0


def end_of(row: EnvironmentRow) -> datetime:
    """When it times out, or when it was paused."""
    return row.paused_at or row.deadline - timedelta(seconds=margin_of(row.labels))


async def set_timeout(service: Service, environment_id: str, seconds: int) -> None:
    """Have it time out this long from now."""
    async with service.locks["timeout", environment_id]:
        row = await service.plane.manager.get(environment_id)
        wanted = _runtime_for(service, row, seconds)
        await _call(service, row, tools.EXTEND_ENVIRONMENT, max_runtime_seconds=wanted)


async def keep_running(service: Service, environment_id: str, seconds: int) -> bool:
    """Resume it if it is paused, and return whether it was. If it runs, its timeout only grows."""
    services = service.plane.services
    async with service.locks["timeout", environment_id]:
        row = await _settled_row(service, environment_id)
        wanted = _runtime_for(service, row, seconds)
        if row.state != State.RUNNING:
            # Two at once could together pass their key's spending limit.
            async with service.locks["resume", row.user_id]:
                await services.database.read(tokens.require_minutes, row, wanted, services.clock())
                await _call(service, row, tools.RESUME_ENVIRONMENT, max_runtime_seconds=wanted)
        elif wanted > (row.max_runtime_seconds or 0):
            await _call(service, row, tools.EXTEND_ENVIRONMENT, max_runtime_seconds=wanted)
    return row.state != State.RUNNING


async def resume_if_asked(service: Service, environment_id: str) -> None:
    """For a sandbox whose owner wants any request to resume it."""
    row = await service.plane.manager.get(environment_id)
    seconds = row.labels.get(labels.AUTO_RESUME)
    if seconds and (await _settled_row(service, environment_id)).state == State.PAUSED:
        with trio.CancelScope(shield=True):
            await keep_running(service, environment_id, int(seconds))


def runtime_until(service: Service, own_labels: dict[str, str], seconds: int) -> int:
    """The `max_runtime_seconds` for a timeout after this much runtime. Raises past a limit.

    The tools would lower it without a word, and the sandbox would end early.
    """
    margin = margin_of(own_labels)
    operators = service.plane.services.limits.max_runtime_seconds - margin
    if seconds > (limit := min(operators, int(own_labels.get(labels.MAX_RUNTIME, operators)))):
        raise errors.InvalidRequest(f"timeout: this sandbox may run for {limit} s in all")
    return max(seconds + margin, 1)


async def pause_at_timeouts(service: Service) -> None:
    """Run until cancelled, with one task for each running sandbox that is to be paused."""
    registry, watched = service.plane.registry, set()

    def note(_: object, row: EnvironmentRow) -> None:
        is_new = row.state == State.RUNNING and row.environment_id not in watched
        if is_new and margin_of(row.labels) and (found := registry.get(row.environment_id)):
            watched.add(row.environment_id)
            nursery.start_soon(watch, found)

    async def watch(environment: Environment) -> None:
        await _pause_when_due(service, environment)
        watched.remove(environment.stored_row.environment_id)

    async with trio.open_nursery() as nursery:
        for row in registry.rows():
            note(None, row)
        registry.observers.append(note)
        try:
            await trio.sleep_forever()
        finally:
            registry.observers.remove(note)


async def _pause_when_due(service: Service, environment: Environment) -> None:
    while (row := environment.stored_row).state == State.RUNNING:
        is_due = end_of(row) <= service.plane.services.clock()
        try:
            async with service.locks["timeout", row.environment_id]:
                if is_due and environment.stored_row is row:
                    await _call(service, row, tools.PAUSE_ENVIRONMENT)
        except errors.ExecServiceError as error:
            log.warning("a sandbox was not paused", operation="e2b", error=error.message)
            await trio.sleep(_RETRY_SECONDS)
        await trio.sleep(0 if is_due else _CHECK_SECONDS)


async def _settled_row(service: Service, environment_id: str) -> EnvironmentRow:
    if environment := service.plane.registry.get(environment_id):
        await environment.settled_state()
    return await service.plane.manager.get(environment_id)


def _runtime_for(service: Service, row: EnvironmentRow, seconds: int) -> int:
    used = math.ceil(row.runtime_seconds(service.plane.services.clock()))
    return runtime_until(service, row.labels, used + seconds)


async def _call(service: Service, row: EnvironmentRow, tool: Tool[Any, Any], **more: Any) -> None:
    fields, request_id = {"environment_id": row.environment_id}, f"req_{secrets.token_hex(10)}"
    await service.invoker.invoke(owner_of(row), tool, fields | more, request_id=request_id)
