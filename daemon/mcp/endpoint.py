"""Streamable HTTP with no protocol session, so that a client outlasts a restart of the daemon."""

import hashlib
import secrets
import time
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import structlog
import trio
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from daemon.http.exchange import Exchange
from daemon.http.tools import Caller, ToolRoutes, validated
from daemon.mcp import offer
from gateway_client.contract import errors, tools
from gateway_client.contract.auth import ObjectScope, Principal
from gateway_client.contract.environments import State
from gateway_client.contract.tokens import Grant
from supervisor.environments.manager import ResourceManager

log = structlog.get_logger()


class McpEndpoint:
    def __init__(self, routes: ToolRoutes, manager: ResourceManager) -> None:
        self._routes = routes
        self._manager = manager
        self._finding: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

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
        try:
            result = await self._perform(grant, caller, name, arguments)
        except errors.ExecServiceError as error:
            result, fault = offer.failure(error), error
        except Exception:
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
        self, grant: Grant, caller: Caller, name: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        if name not in offer.OFFERED:
            raise errors.NotFound(
                f"there is no such tool; the tools are {', '.join(offer.OFFERED)}"
            )
        tool, named = offer.OFFERED[name], arguments.get("environment_id")
        # A request that is wrong starts no environment.
        request = validated(tool, caller.auth, {**arguments, "environment_id": named or "-"})
        added: dict[str, Any] = {}
        if named:
            row = await self._manager.look_up(caller.auth, named)
            if not (row.idempotency_key or "").startswith(_key_prefix(grant)):
                raise errors.NotOwner("environment_id: the environment was not made by this token")
        elif tool is tools.DESTROY_ENVIRONMENT:
            request.environment_id = await self._latest(grant)
        else:
            request.environment_id, is_new = await self._running(grant, caller.auth)
            if is_new:
                added["new_environment"] = "A new sandbox was started, with an empty /workspace."
        added["environment_id"] = request.environment_id
        return offer.success(request, await self._routes.perform(tool, caller, request), added)

    async def _running(self, grant: Grant, auth: Principal) -> tuple[str, bool]:
        """The token's environment, and whether it had to be made."""
        prefix = _key_prefix(grant)
        async with self._finding.setdefault(prefix, trio.Lock()):
            for environment_id, state in await self._own(grant, include_finished=False):
                if state == State.RUNNING:
                    return environment_id, False
            wanted = grant.create_request(prefix + secrets.token_hex(8))
            # A create that nobody waited for would be followed by a second one.
            with trio.CancelScope(shield=True):
                row = await self._manager.create(auth, wanted)
            return row.environment_id, True

    async def _latest(self, grant: Grant) -> str:
        """One that still holds a workspace comes before any that has finished."""
        for include_finished in (False, True):
            for environment_id, _ in await self._own(grant, include_finished):
                return environment_id
        raise errors.EnvironmentNotFound("no environment has been started with this token")

    async def _own(self, grant: Grant, include_finished: bool) -> list[tuple[str, State]]:
        """The newest first."""
        prefix = _key_prefix(grant)
        return [
            (each.environment_id, each.state)
            for each in await self._manager.of_user(grant.user_id, include_finished)
            if (each.idempotency_key or "").startswith(prefix)
        ]


def _key_prefix(grant: Grant) -> str:
    """Marks the environments of all tokens that differ in nothing but their expiry."""
    terms = grant.model_dump_json(exclude={"expires_at"}, exclude_defaults=True)
    return f"mcp_{hashlib.sha256(terms.encode()).hexdigest()[:32]}_"
