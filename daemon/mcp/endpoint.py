"""Streamable HTTP with no protocol session, so that a client outlasts a restart of the daemon."""

import hashlib
import secrets
import time
from functools import partial
from typing import Any

import structlog
import trio
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from daemon import logs
from daemon.http.callers import Caller
from daemon.http.exchange import Exchange
from daemon.http.tools import ToolRoutes, validated
from daemon.mcp import offer
from gateway_client.contract import errors, tools
from gateway_client.contract.admin.environments import EnvironmentDetail
from gateway_client.contract.auth import ObjectScope, Principal
from gateway_client.contract.commands import RunOptions
from gateway_client.contract.environments import State
from gateway_client.contract.tokens import Grant
from supervisor.control_plane import ControlPlane
from supervisor.semaphores import KeyedSemaphores

# A model reads all of it. One that wants more can ask.
_DEFAULT_OUTPUT_BYTES = 2**15
_NEW = "A new sandbox was started, with an empty /workspace."

log = structlog.get_logger()


class McpEndpoint:
    def __init__(self, routes: ToolRoutes, plane: ControlPlane) -> None:
        self._routes = routes
        self._manager = plane.manager
        self._output_bytes = min(_DEFAULT_OUTPUT_BYTES, plane.services.limits.max_output_bytes)
        self._finding = KeyedSemaphores()

    async def serve(self, exchange: Exchange, grant: Grant, content: bytes) -> None:
        prefixes = [grant.artifact_prefix] if grant.artifact_prefix else []
        auth = Principal(
            user_id=grant.user_id,
            thread_id=grant.thread_id,
            object_scope=ObjectScope(write_prefixes=prefixes),
        )
        server = offer.make_server(partial(self._call, grant, Caller(auth, exchange.request_id)))
        transport = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=len(content) + 1
        )
        async with transport.run():
            await transport.handle_request(
                dict(exchange.scope), exchange.replaying(content), exchange.forward
            )

    async def _call(
        self, grant: Grant, caller: Caller, name: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        started, fault = time.perf_counter(), None
        added: dict[str, str] = {}
        try:
            response = await self._perform(grant, caller, name, arguments, added)
            logs.note_call(None, response)
            result = offer.success(response, added)
        except errors.ExecServiceError as error:
            result, fault = offer.failure(error, added), error
        except Exception:
            # As at the HTTP edge: the caller gets a plain refusal, and the log the details.
            log.exception("an MCP call failed unexpectedly")
            fault = errors.InternalError("the service failed; its log has the details")
            result = offer.failure(fault)
        log.info(
            "MCP call",
            operation=name[:100],
            status=fault.status if fault else 200,
            duration_ms=round((time.perf_counter() - started) * 1000, 2),
            error=fault and f"{fault.code}: {fault.message[:500]}",
        )
        return result

    async def _perform(
        self,
        grant: Grant,
        caller: Caller,
        name: str,
        arguments: dict[str, Any],
        added: dict[str, str],
    ) -> Any:
        """`added` gets what the caller should hear of whether or not the call succeeds."""
        if name not in offer.OFFERED:
            raise errors.NotFound(
                f"there is no such tool; the tools are {', '.join(offer.OFFERED)}"
            )
        tool, named = offer.OFFERED[name], arguments.get("environment_id")
        # A request that is wrong starts no environment.
        request = validated(tool, caller.auth, {**arguments, "environment_id": named or "-"})
        logs.note_call(request, None)
        if isinstance(request, RunOptions) and tool is not tools.START_COMMAND:
            request.max_output_bytes = arguments.get("max_output_bytes") or self._output_bytes
        if named:
            row = await self._manager.look_up(caller.auth, named)
            if not (row.idempotency_key or "").startswith(_key_prefix(grant)):
                raise errors.NotOwner("environment_id: the environment was not made by this token")
        elif tool is tools.DESTROY_ENVIRONMENT:
            # One that still holds a workspace comes before any that has finished.
            latest = await self._newest(grant, False) or await self._newest(grant, True)
            if latest is None:
                raise errors.EnvironmentNotFound("no environment has been started with this token")
            request.environment_id = latest.environment_id
        else:
            request.environment_id = await self._running(grant, caller.auth, added)
        added["environment_id"] = request.environment_id
        return await self._routes.perform(tool, caller, request)

    async def _running(self, grant: Grant, auth: Principal, added: dict[str, str]) -> str:
        prefix = _key_prefix(grant)
        async with self._finding[prefix]:
            if found := await self._newest(grant, include_finished=False):
                if found.state == State.RUNNING:
                    return found.environment_id
                # A second one would hide this one, and its results, from the next destroy.
                raise errors.EnvironmentNotRunning(
                    f"the sandbox is {found.state}, and its results are not stored yet;"
                    " call destroy_environment, after which a new one can start"
                )
            earlier = await self._newest(grant, include_finished=True)
            wanted = grant.create_request(prefix + secrets.token_hex(8))
            # A create that nobody waited for would be followed by a second one.
            with trio.CancelScope(shield=True):
                row = (await self._manager.create(auth, wanted)).row
        added["new_environment"] = _NEW
        if earlier and earlier.stop_reason != "destroyed":
            added["new_environment"] += (
                f" The one before has ended ({earlier.stop_reason}). To list the files that it"
                f" stored, call destroy_environment with environment_id {earlier.environment_id}."
            )
        return row.environment_id

    async def _newest(self, grant: Grant, include_finished: bool) -> EnvironmentDetail | None:
        prefix = _key_prefix(grant)
        found = await self._manager.of_user(grant.user_id, include_finished)
        return next(
            (each for each in found if (each.idempotency_key or "").startswith(prefix)), None
        )


def _key_prefix(grant: Grant) -> str:
    """Marks the environments of all tokens that differ in nothing but their expiry."""
    terms = grant.model_dump_json(exclude={"expires_at"}, exclude_defaults=True)
    return f"mcp_{hashlib.sha256(terms.encode()).hexdigest()[:32]}_"
