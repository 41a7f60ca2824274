"""The one path of every call, whether it comes as a tool, a stream, over MCP or from the operator.

A front end proves who the principal is, and turns the response or the error into its own protocol.
Everything between those two steps happens here, in the order that `Invoker.invoke` shows.
"""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

import trio
from pydantic import ValidationError
from structlog.contextvars import bind_contextvars

from daemon import logs
from daemon.api.idempotency import Repeats
from daemon.api.throttle import Throttle
from gateway_client.contract import errors, paths, tools
from gateway_client.contract.admin.environments import OneEnvironment
from gateway_client.contract.admin.images import AddImageRequest, OneImage
from gateway_client.contract.admin.routes import Route
from gateway_client.contract.auth import Principal
from gateway_client.contract.environments import AddInputsRequest, State
from gateway_client.contract.fields import (
    EnvironmentRequest,
    KeyedRequest,
    RequestModel,
    as_request_error,
)
from gateway_client.contract.tools import RequestT, ResponseT, Tool
from gateway_client.contract.workdirs import BridgeRead, WorkdirRequest
from supervisor.environments import ports, smoke, terminals
from supervisor.environments.forks import Forks
from supervisor.environments.manager import DESTROYS, ResourceManager
from supervisor.environments.pauses import Pauses
from supervisor.environments.previews import Previews
from supervisor.environments.reports import Reports
from supervisor.environments.runs import Runs
from supervisor.environments.snapshots import SnapshotTools
from supervisor.environments.specs import require_readable
from supervisor.environments.tools.calls import CallInterrupted
from supervisor.model.audit import AuditEvent
from supervisor.model.calls import IN_PROCESS, AnyTool, BoundHandlers, Call, Caller, RawBody, Socket
from supervisor.model.idempotency import IdempotencyKey
from supervisor.model.workdirs import WorkdirRow
from supervisor.skills.grants import Grants
from supervisor.store import audit, runs, workdirs
from supervisor.tree.control_plane import ControlPlane
from supervisor.workdirs.manager import WorkdirManager

_MAX_INPUTS_ON_LOOP = 1000
_ALLOWED_AFTER_A_RUN = (
    tools.GET_ENVIRONMENT_STATUS,
    tools.GET_ENVIRONMENT_HISTORY,
    tools.DESTROY_ENVIRONMENT,
    tools.END_RUN,
    tools.PAUSE_ENVIRONMENT,
    tools.RESUME_ENVIRONMENT,
    tools.LIST_PREVIEWS,
    tools.REVOKE_PREVIEW,
)
_ANSWER_WITH_A_FILE = (tools.DOWNLOAD_FILE, tools.DOWNLOAD_WORKDIR_FILE)
_AUDIT_TARGETS = {
    "environment_id": "environment",
    "usage_id": "usage",
    "backend_id": "backend",
    "pool_key": "warm_pool",
    "token_id": "token",
    "snapshot_id": "snapshot",
    "workdir_id": "workdir",
}


class Invoker:
    def __init__(self, plane: ControlPlane, throttle: Throttle, admin: BoundHandlers) -> None:
        self.throttle = throttle
        self._manager = plane.manager
        self._registry = plane.registry
        self._database = plane.services.database
        self._clock = plane.services.clock
        self._limits = plane.services.limits
        self._repeats = Repeats(self._database, self._clock)
        # A tool that is not here works in a sandbox, and `SandboxTools` has its handler.
        self._handlers: BoundHandlers = {
            **ResourceManager.handlers.bind(plane.manager),
            **smoke.handlers.bind(plane.manager),
            **Reports.handlers.bind(Reports(plane.manager, plane.registry)),
            **ports.handlers.bind(plane.manager),
            **terminals.handlers.bind(plane.manager),
            **Grants.handlers.bind(plane.grants),
            **Runs.handlers.bind(plane.runs),
            **Pauses.handlers.bind(plane.pauses),
            **SnapshotTools.handlers.bind(SnapshotTools(plane.snapshots, plane.pauses)),
            **Previews.handlers.bind(plane.previews),
            **Forks.handlers.bind(plane.forks),
            **WorkdirManager.handlers.bind(plane.workdirs),
            **plane.bridge.bind(),
            **admin,
        }

    async def invoke(
        self,
        principal: Principal,
        tool: Tool[RequestT, ResponseT] | Route[RequestT, ResponseT],
        fields: dict[str, Any],
        *,
        request_id: str,
        claim_nonce: Callable[[], Awaitable[None]] | None = None,
        reserve: Callable[[str, int], Awaitable[None]] | None = None,
        prepare: Callable[[RequestT], Awaitable[None]] | None = None,
        body: RawBody | None = None,
        caller: Caller = IN_PROCESS,
        socket: Socket | None = None,
    ) -> ResponseT:
        """Run `tool` on the request that `fields` spell out, or raise an ExecServiceError.

        The hooks are for what only the front end can do, and run within the limits. `claim_nonce`
        refuses a replay before it counts against the user's rate. `reserve` gets the user and the
        bytes that the response may need. `prepare` may complete the validated request.
        """
        limits: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if isinstance(tool, Tool):
            bind_contextvars(user_id=principal.user_id, thread_id=principal.thread_id)
            limits = self.throttle.admitted(principal.user_id, tool.ends_work, claim_nonce)
        async with limits:
            if reserve:
                size = self._limits.max_body_bytes if tool in _ANSWER_WITH_A_FILE else 0
                await reserve(principal.user_id, size)
            request, response, variables = await validated(tool, fields), None, None
            try:
                if prepare:
                    await prepare(request)
                variables = self._variables_for(request)
                event = self._audit_event(principal, tool, request, request_id)
                child_run = await self._authorize_environment(principal, tool, request)
                workdir = await self._authorize_workdir(principal, tool, request)
                key = IdempotencyKey.of(principal, tool.path, request)
                call = Call(principal, tool, event, key, child_run, workdir, body, caller, socket)
                response = await self._repeats.run_once(call, request, self._dispatch)
            except errors.ExecServiceError as error:
                if isinstance(tool, Route) and tool.method == "POST":
                    await self._audit_failure(event, error)
                raise
            finally:
                logs.note_call(request, response, variables)
        return cast(ResponseT, response)

    def _variables_for(self, request: RequestModel) -> Mapping[str, str] | None:
        """Only those of a running environment are sure to be in memory."""
        if isinstance(request, EnvironmentRequest):
            environment = self._registry.get(request.environment_id)
            if environment and environment.launch and environment.state == State.RUNNING:
                return environment.launch.variables
        return None

    async def _authorize_environment(
        self, principal: Principal, tool: AnyTool, request: RequestModel
    ) -> str | None:
        """Check what the request names, and return the principal's run if that is a child run."""
        if isinstance(request, AddInputsRequest):
            require_readable(principal, request.input_objects)
        if not isinstance(request, EnvironmentRequest | OneEnvironment):
            return None
        try:
            row = await self._manager.look_up(principal, request.environment_id)
        except errors.ExecServiceError as error:
            if tool is tools.DESTROY_ENVIRONMENT:
                DESTROYS.labels(error.code).inc()
            raise
        run_id = principal.run_id
        if not run_id or row.state != State.RUNNING or tool in _ALLOWED_AFTER_A_RUN:
            return None
        parent = await self._database.read(runs.parent_of_active, row.environment_id, run_id)
        return run_id if parent else None

    async def _authorize_workdir(
        self, principal: Principal, tool: AnyTool, request: RequestModel
    ) -> WorkdirRow | None:
        if not isinstance(request, WorkdirRequest | BridgeRead) or request.workdir_id is None:
            return None
        if isinstance(request, BridgeRead) and paths.is_within(request.path, [paths.SKILLS]):
            return None
        owned = partial(workdirs.owned, or_deleted=tool is tools.DELETE_WORKDIR)
        return await self._database.read(owned, principal.user_id, request.workdir_id)

    async def _dispatch(self, call: Call, request: Any) -> Any:
        if handler := self._handlers.get(call.tool):
            return await handler(call, request)
        assert isinstance(call.tool, Tool)
        environment = await self._manager.live(request.environment_id)
        try:
            return await environment.call(
                lambda sandbox_tools: sandbox_tools.dispatch(call, request),
                is_activity=call.tool.is_activity,
            )
        except CallInterrupted as error:
            raise (
                error.as_unknown_outcome() if isinstance(request, KeyedRequest) else error
            ) from None

    def _audit_event(
        self, principal: Principal, tool: AnyTool, request: RequestModel, request_id: str
    ) -> AuditEvent:
        """A user's request may hold their content, so only the operator's is recorded."""
        fields, is_admin = vars(request), isinstance(tool, Route)
        target = next((name for name in _AUDIT_TARGETS if fields.get(name)), "")
        target = "name" if isinstance(request, AddImageRequest | OneImage) else target
        # A Containerfile or a build context may hold secrets.
        omitted = {"error", "token", "containerfile", "content_base64", target}
        return AuditEvent(
            actor="admin" if is_admin else f"user:{principal.user_id}",
            request_id=request_id,
            operation=tool.name,
            created_at=self._clock(),
            target_type="image" if target == "name" else _AUDIT_TARGETS.get(target),
            target_id=str(fields[target]) if target else None,
            payload=request.model_dump(mode="json", exclude_none=True, exclude=omitted)
            if is_admin
            else {},
        )

    async def _audit_failure(self, event: AuditEvent, error: errors.ExecServiceError) -> None:
        if not isinstance(error, errors.DatabaseUnavailable):
            with contextlib.suppress(errors.DatabaseUnavailable):
                await self._database.write(audit.record, event, "failed", reason=error.message)


async def validated(
    tool: Tool[RequestT, Any] | Route[RequestT, Any], fields: dict[str, Any]
) -> RequestT:
    """Build the request, or raise. A long list of inputs takes seconds, so it goes to a thread."""
    inputs = fields.get("input_objects")
    try:
        if isinstance(inputs, list) and len(inputs) > _MAX_INPUTS_ON_LOOP:
            return await trio.to_thread.run_sync(tool.request.model_validate, fields)
        return tool.request.model_validate(fields)
    except ValidationError as error:
        raise as_request_error(error) from None
