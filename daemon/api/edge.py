"""The ASGI application. Every request gets its id, limits, error form and log line here.

Tool calls go straight to their handler, because they are the hot path, and so do streams and
WebSockets, because Quart would read them without pause. MCP has its SDK, and E2B's API is
streams too. Quart serves the rest, including the lifespan.
"""

import contextlib
import json
import re
import time
from dataclasses import dataclass
from typing import Any, cast

import structlog
from prometheus_client import Counter
from quart_trio import QuartTrio

from daemon.api.budget import Budget
from daemon.api.call_socket import serve_calls
from daemon.api.connection import ClientGone, Message, Receive, Send
from daemon.api.e2b.route import PREFIX, SIGNED_PATH, E2bRoute
from daemon.api.exchange import Exchange
from daemon.api.mcp.route import McpRoute
from daemon.api.refusals import error_response
from daemon.api.sockets import SocketRoutes
from daemon.api.throttle import Throttle
from daemon.api.tools import ToolRoutes
from gateway_client.contract import call_socket, errors
from gateway_client.contract.admin import routes
from gateway_client.contract.auth import ADMIN_TOKEN_HEADER
from gateway_client.contract.errors import ExecServiceError

MAX_ADMIN_BODY_BYTES = 2**20
# A request target in the absolute form, as sent to a proxy, begins with this.
_ORIGIN = re.compile(r"^https?://[^/]*")
_POLLED = ("/health", "/ready", "/metrics", routes.CLAIM_STARTS.path)
_ANSWERS = Counter("exec_service_http_requests", "Requests answered.", ["status"])

log = structlog.get_logger()


@dataclass(frozen=True)
class Edge:
    """Routes each request, and sends the response once its route has returned."""

    tools: ToolRoutes
    sockets: SocketRoutes
    mcp: McpRoute
    e2b: E2bRoute
    others: QuartTrio
    throttle: Throttle
    budget: Budget

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["path"] == call_socket.PATH:
            return await serve_calls(self, self.sockets.is_stopping, scope, receive, send)
        if scope["type"] == "websocket":
            return await self.sockets.serve(scope, receive, send)
        if scope["type"] != "http":
            return await self.others(cast(Any, scope), receive, send)
        started = time.perf_counter()
        scope["path"] = _ORIGIN.sub("", scope["path"]) or "/"
        operation = scope["path"].removeprefix("/tools/")[:100]
        exchange = Exchange(scope, receive, send, self.budget)
        structlog.contextvars.bind_contextvars(request_id=exchange.request_id, operation=operation)
        with contextlib.closing(exchange):
            if failure := await self._attempt(exchange):
                failure = await self._refuse(exchange, failure)
            _ANSWERS.labels(exchange.status).inc()
            try:
                await exchange.finish()
            finally:
                _log_request(exchange, failure, started)
        return None

    async def _attempt(self, exchange: Exchange) -> ExecServiceError | None:
        try:
            await self._route(exchange)
        except ExecServiceError as error:
            # These would keep the request's body in memory.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            return error
        except ClientGone:
            raise
        except Exception:
            log.exception("a request failed unexpectedly")
            return errors.InternalError("the service failed; its log has the details")
        finally:
            exchange.memory.release()
        return None

    async def _refuse(self, exchange: Exchange, failure: ExecServiceError) -> ExecServiceError:
        if isinstance(failure, errors.AuthenticationFailed):
            address = (exchange.scope["client"] or [""])[0]
            structlog.contextvars.bind_contextvars(address=address)
            failure = await self.throttle.count_failure(address, failure)
        if not exchange.has_begun:
            if failure.retry_after:
                exchange.headers.append((b"retry-after", b"%d" % failure.retry_after))
            if exchange.error_form:
                status, fields = exchange.error_form(failure)
                await exchange.respond(status, json.dumps(fields).encode())
            else:
                body = error_response(failure, exchange.request_id).model_dump_json(
                    exclude_none=True
                )
                await exchange.respond(failure.status, body.encode())
        return failure

    async def _route(self, exchange: Exchange) -> None:
        path = exchange.scope["path"]
        if path.startswith(("/tools/", "/streams/")):
            await self.tools.serve(exchange)
        elif path in ("/mcp", "/mcp/"):
            await self.mcp.serve(exchange)
        elif path.startswith(f"{PREFIX}/") or path == SIGNED_PATH:
            await self.e2b.serve(exchange)
        else:
            await self._pass_to_quart(exchange)

    async def _pass_to_quart(self, exchange: Exchange) -> None:
        if token := exchange.header(ADMIN_TOKEN_HEADER):
            # The budget must know before the body is read. Quart refuses a wrong token.
            exchange.memory.is_authenticated = self.tools.authenticator.is_admin(token)
        content = await exchange.read_body(MAX_ADMIN_BODY_BYTES)
        state = exchange.scope["state"]

        async def send(message: Any) -> None:
            if "error" not in state:
                await exchange.forward(message)

        await self.others(cast(Any, exchange.scope), exchange.replaying(content), send)
        if "error" in state:
            raise state["error"]


def answered_by_status() -> dict[str, int]:
    """How many requests have been answered with each HTTP status."""
    samples = (sample for family in _ANSWERS.collect() for sample in family.samples)
    return {sample.labels["status"]: int(sample.value) for sample in samples}


def _log_request(exchange: Exchange, failure: ExecServiceError | None, started: float) -> None:
    write = log.info
    is_routine = exchange.scope["path"] in _POLLED and not failure
    # Failures within the limit are logged. A flood of further ones must not fill the log.
    if is_routine or isinstance(failure, errors.TooManyAuthFailures):
        write = log.debug
    elif failure and (failure.status >= 500 or failure.status == 401) and not failure.retry_after:
        write = log.error
    write(
        "request",
        status=exchange.status,
        duration_ms=round((time.perf_counter() - started) * 1000, 2),
        error=f"{failure.code}: {failure.message[:500]}" if failure else None,
    )
