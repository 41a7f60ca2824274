"""The control plane's routes about sandboxes."""

import contextlib
import math
from collections.abc import Container
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

import trio
from pydantic import AwareDatetime, Field

from daemon.api.e2b import labels, templates, timeouts
from daemon.api.e2b.access import token_for
from daemon.api.e2b.names import environment_id_of, sandbox_id_of
from daemon.api.e2b.network import Network
from daemon.api.e2b.paging import Paging
from daemon.api.e2b.requests import ApiRequest
from daemon.api.e2b.wire import Body, Json, Unsupported, parse
from gateway_client.contract import errors, tools
from gateway_client.contract.auth import ObjectScope
from gateway_client.contract.environments import (
    CreateEnvironmentRequest,
    EnvironmentStatus,
    State,
)
from gateway_client.contract.tokens import Grant
from runtime.concurrency.nurseries import cancel_when
from supervisor.model.rows import EnvironmentRow
from supervisor.store import tokens

# The SDKs choose what to send by this. It is the first with everything that is served here.
_ENVD_VERSION = "0.6.4"
_STATES = {State.RUNNING: "running", State.PAUSED: "paused", State.RESUMING: "paused"}
_LEAST_SECONDS_AFTER_AUTO_RESUME = 300
# E2B takes a sample this often, so a range that ends this much earlier still has the latest.
_SAMPLE_SECONDS = 5
_KILL_SECONDS = 10
_MIB = 2**20
# IPython would write to the home folder, and its files would be stored as results.
_VARIABLES = {"IPYTHONDIR": "/tmp/.ipython"}

Seconds = Annotated[int, Field(ge=0, le=10**9)]


class _Timeout(Body):
    timeout: Seconds = 300


class _Sized(_Timeout):
    cpu_count: int = 0
    memory_mb: int = Field(default=0, alias="memoryMB")


class _AutoResume(Body):
    enabled: bool = False


class _New(_Sized):
    template_id: str = Field(default=templates.BASE, alias="templateID", max_length=512)
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict)
    auto_pause: bool = False
    auto_resume: _AutoResume = _AutoResume()
    paused_retention_seconds: int | None = None
    has_internet: bool = Field(default=True, alias="allow_internet_access")
    network: Network = Network()
    mcp: Json | None = None
    iam: Json | None = None
    volume_mounts: list[Json] | None = None

    def own_labels(self, grant: Grant) -> dict[str, str]:
        own = {labels.TEMPLATE: self.template_id, labels.TERMS: grant.key_prefix}
        own |= self.network.own_labels()
        if grant.max_runtime_seconds:
            own[labels.MAX_RUNTIME] = str(grant.max_runtime_seconds)
        if self.auto_pause:
            own[labels.AUTO_PAUSE] = "yes"
        if self.auto_resume.enabled:
            own[labels.AUTO_RESUME] = str(max(self.timeout, _LEAST_SECONDS_AFTER_AUTO_RESUME))
        return own


class _Fork(_Timeout):
    count: int = 1


class _Filter(Paging):
    metadata: str = ""
    state: str = "running,paused"
    order: Literal["asc", "desc"] = "desc"
    started_after: AwareDatetime | None = None
    template: str | None = None

    def admits(self, row: EnvironmentRow) -> bool:
        # The SDKs escape each name and value twice.
        wanted = {unquote(name): unquote(text) for name, text in parse_qsl(self.metadata, True)}
        return (
            _STATES.get(row.state) in self.state.split(",")
            and wanted.items() <= row.callers_labels.items()
            and self.template in (None, row.labels[labels.TEMPLATE])
            and (self.started_after is None or row.created_at >= self.started_after)
        )


class _Range(Body):
    start: float = 0
    end: float | None = None


async def create(request: ApiRequest) -> None:
    new, grant = await request.read(_New), request.grant
    if new.mcp is not None:
        raise errors.InvalidRequest("Failed to start MCP gateway: this service has none")
    if new.iam or new.volume_mounts or new.paused_retention_seconds is not None:
        raise Unsupported("iam, volumeMounts or pausedRetentionSeconds")
    _require_size(request, new, grant.resource_class)
    template, own_labels = await templates.resolve(request, new.template_id), new.own_labels(grant)
    seconds = timeouts.runtime_until(request.service, own_labels, new.timeout)
    await _require_minutes(request, seconds, count=1)
    operators = request.service.plane.services.fleet.egress
    options = grant.create_options()
    options |= new.network.create_options(grant, operators, new.has_internet)
    options |= {
        "image_ref": template.image_ref,
        "snapshot_id": template.snapshot_id,
        "max_runtime_seconds": seconds,
        "labels": new.metadata,
        "env": _VARIABLES | template.variables | new.env_vars,
    }

    async def add_labels(validated: CreateEnvironmentRequest) -> None:
        validated.labels |= own_labels

    created = await request.service.invoker.invoke(
        _as_payer(request).principal,
        tools.CREATE_ENVIRONMENT,
        options,
        request_id=request.exchange.request_id,
        prepare=add_labels,
    )
    try:
        if template.is_root and not template.snapshot_id:
            await templates.prepare(request, created.environment_id)
    except errors.ExecServiceError:
        with trio.CancelScope(shield=True), contextlib.suppress(errors.ExecServiceError):
            unused = {"environment_id": created.environment_id, "persist_outputs": False}
            await request.call(tools.DESTROY_ENVIRONMENT, **unused)
        raise
    await request.answer(await _started(request, created.environment_id), 201)


async def connect(request: ApiRequest, sandbox_id: str) -> None:
    wanted, row = await request.read(_Sized), await find(request, sandbox_id)
    _require_size(request, wanted, row.resource_class)
    was_paused = await timeouts.keep_running(request.service, row.environment_id, wanted.timeout)
    await request.answer(_handle(request, row), 201 if was_paused else 200)


async def describe(request: ApiRequest, sandbox_id: str) -> None:
    row = await find(request, sandbox_id)
    lifecycle = {
        "autoResume": labels.AUTO_RESUME in row.labels,
        "onTimeout": "pause" if labels.AUTO_PAUSE in row.labels else "kill",
    }
    await request.answer(_handle(request, row) | _listed(request, row) | {"lifecycle": lifecycle})


async def list_all(request: ApiRequest) -> None:
    wanted, manager = parse(_Filter, request.query), request.service.plane.manager
    own = (await request.call(tools.LIST_ENVIRONMENTS)).environments
    rows = [await manager.get(each.environment_id) for each in own if _is_reached(request, each)]
    found = {(row.created_at, row.environment_id): row for row in rows if wanted.admits(row)}
    page = wanted.page(request, found, newest_first=wanted.order == "desc")
    await request.answer([_listed(request, row) for row in page])


async def kill(request: ApiRequest, sandbox_id: str) -> None:
    """Many files can take longer to store than the SDKs wait. That goes on after the answer."""

    async def until_only_storing() -> None:
        await trio.sleep(_KILL_SECONDS)
        if environment := request.service.plane.registry.get(row.environment_id):
            await environment.until(lambda: environment.state == State.STOPPING)
        else:
            await trio.sleep_forever()

    row = await find(request, sandbox_id, states=(*_STATES, State.STOPPING_FAILED))
    async with cancel_when(until_only_storing):
        ended = await request.call(tools.DESTROY_ENVIRONMENT, environment_id=row.environment_id)
        if ended.artifacts_lost:
            raise errors.ArtifactUploadFailed("the sandbox has ended, but its results were lost")
    await request.answer(None)


async def set_timeout(request: ApiRequest, sandbox_id: str) -> None:
    wanted, row = await request.read(_Timeout), await find(request, sandbox_id)
    await timeouts.set_timeout(request.service, row.environment_id, wanted.timeout)
    await request.answer(None)


async def pause(request: ApiRequest, sandbox_id: str) -> None:
    row = await find(request, sandbox_id)
    if row.state == State.PAUSED:
        raise errors.Conflict("the sandbox is paused already")
    await request.call(tools.PAUSE_ENVIRONMENT, environment_id=row.environment_id)
    await request.answer(None)


async def fork(request: ApiRequest, sandbox_id: str) -> None:
    wanted, row = await request.read(_Fork), await find(request, sandbox_id)
    seconds = timeouts.runtime_until(request.service, row.labels, wanted.timeout)
    await _require_minutes(request, seconds, wanted.count)
    forked = await _as_payer(request).call(
        tools.FORK_ENVIRONMENT,
        environment_id=row.environment_id,
        count=wanted.count,
        max_runtime_seconds=seconds,
    )
    children = [await _started(request, each.environment_id) for each in forked.environments]
    await request.answer([{"sandbox": each} for each in children], 201)


async def metrics(request: ApiRequest, sandbox_id: str) -> None:
    """No history is kept, so the answer is one sample, taken now."""
    wanted, row = parse(_Range, request.query), await find(request, sandbox_id)
    now = request.service.plane.services.clock()
    is_past = wanted.end is not None and wanted.end < now.timestamp() - _SAMPLE_SECONDS
    if is_past or wanted.start > now.timestamp() or row.state != State.RUNNING:
        return await request.answer([])
    used = await request.call(tools.GET_RESOURCE_USAGE, environment_id=row.environment_id)
    sample = {
        "timestamp": now.isoformat(),
        "timestampUnix": int(now.timestamp()),
        "cpuCount": max(round(used.cpu_limit), 1),
        "cpuUsedPct": round(100 * used.cpu_cores / used.cpu_limit, 2),
        "memUsed": used.memory_bytes,
        "memTotal": used.memory_limit_bytes,
        "memCache": 0,
        "diskUsed": used.disk_bytes,
        "diskTotal": used.disk_limit_bytes,
    }
    return await request.answer([sample])


async def find(
    request: ApiRequest, sandbox_id: str, states: Container[State] = _STATES
) -> EnvironmentRow:
    """Return a sandbox that the key reaches, if it is in one of these states, or raise."""
    manager = request.service.plane.manager
    with contextlib.suppress(errors.EnvironmentNotFound):
        row = await manager.look_up(request.principal, environment_id_of(sandbox_id))
        if _is_reached(request, row) and row.state in states:
            return row
    raise errors.EnvironmentNotRunning("the sandbox was not found")


def _is_reached(request: ApiRequest, own: EnvironmentRow | EnvironmentStatus) -> bool:
    return own.labels.get(labels.TERMS) == request.grant.key_prefix


def _as_payer(request: ApiRequest) -> ApiRequest:
    """What it starts counts against the key's minutes, and ends when the key is revoked."""
    grant = request.grant
    scope = ObjectScope(write_prefixes=[grant.artifact_prefix] if grant.artifact_prefix else [])
    payer = request.principal.model_copy(update={"token_id": grant.token_id, "object_scope": scope})
    return ApiRequest(request.service, request.exchange, payer, grant)


async def _require_minutes(request: ApiRequest, seconds: int, count: int) -> None:
    """Admission would give the sandbox what is left, and it would end before its timeout."""
    services, grant = request.service.plane.services, request.grant
    payer = (str(grant.token_id), grant.user_id, services.clock())
    left = await services.database.read(tokens.seconds_left, *payer) // 60
    if (needed := count * math.ceil(seconds / 60)) > left:
        raise errors.SpendingLimitReached(
            f"timeout: it needs {needed} minutes of sandbox time, and the API key has {left} left"
        )


def _require_size(request: ApiRequest, wanted: _Sized, class_name: str) -> None:
    own = request.service.plane.services.catalogue.resource_classes.get(class_name)
    if own and (wanted.cpu_count > max(own.cpu, 1) or wanted.memory_mb * _MIB > own.memory):
        raise errors.InvalidRequest(
            f"the API key's resource class has {own.cpu:g} CPUs and {own.memory // _MIB} MB"
        )


async def _started(request: ApiRequest, environment_id: str) -> Json:
    return _handle(request, await request.service.plane.manager.get(environment_id))


def _identity(row: EnvironmentRow) -> Json:
    return {
        "sandboxID": sandbox_id_of(row.environment_id),
        "templateID": row.labels[labels.TEMPLATE],
        "clientID": row.backend_type,
        "envdVersion": _ENVD_VERSION,
    }


def _handle(request: ApiRequest, row: EnvironmentRow) -> Json:
    service, key_id = request.service, str(request.grant.token_id)
    pattern = service.plane.previews.origin_pattern
    return _identity(row) | {
        "envdAccessToken": token_for(service, "access", row.environment_id, key_id),
        "trafficAccessToken": token_for(service, "traffic", row.environment_id, key_id),
        # With none, the SDKs would give out E2B's own domain.
        "domain": urlsplit(pattern).netloc.removeprefix("*.") if pattern else "invalid",
    }


def _listed(request: ApiRequest, row: EnvironmentRow) -> Json:
    own = request.service.plane.services.catalogue.resource_classes.get(row.resource_class)
    return _identity(row) | {
        "startedAt": _text(row.created_at),
        "endAt": _text(timeouts.end_of(row)),
        "expiresAt": _text(row.pause_expires_at),
        "pausedRetentionSeconds": None,
        "cpuCount": max(round(own.cpu), 1) if own else 0,
        "memoryMB": own.memory // _MIB if own else 0,
        "diskSizeMB": own.disk // _MIB if own else 0,
        "state": _STATES[row.state],
        "metadata": row.callers_labels,
    }


def _text(moment: datetime | None) -> str | None:
    return moment.isoformat() if moment else None
