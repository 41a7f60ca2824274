"""The probes, the operator's routes and the OpenAPI document, as a Quart app."""

from collections.abc import Awaitable, Callable
from typing import Any

import quart
from pydantic import ValidationError
from quart_trio import QuartTrio
from structlog.contextvars import get_contextvars
from werkzeug.exceptions import HTTPException

from daemon.auth import Authenticator
from daemon.http.bodies import parse_object
from daemon.http.openapi import openapi_document
from gateway_client.contract import admin, errors
from gateway_client.contract.admin import AdminRequest, RequestT, ResponseT, Route
from gateway_client.contract.auth import ADMIN_TOKEN_HEADER
from gateway_client.contract.fields import as_request_error
from supervisor.clock import Clock
from supervisor.environments.manager import ResourceManager
from supervisor.readiness import ReadinessMonitor
from supervisor.store import usage
from supervisor.store.audit import Actor
from supervisor.store.database import Database

Handler = Callable[[RequestT], Awaitable[ResponseT]]


def admin_app(
    authenticator: Authenticator,
    manager: ResourceManager,
    monitor: ReadinessMonitor,
    database: Database,
    clock: Clock,
) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)
    app.register_error_handler(Exception, _leave_to_edge)

    def serves(route: Route[RequestT, ResponseT]) -> Callable[[Handler[RequestT, ResponseT]], None]:
        return lambda handler: _add_route(app, authenticator, route, handler)

    @serves(admin.HEALTH)
    async def health(_: AdminRequest) -> admin.Health:
        return admin.Health(status="ok", active_envs=manager.active_count)

    @serves(admin.READY)
    async def ready(_: AdminRequest) -> admin.Ready:
        return await monitor.latest()

    @serves(admin.READINESS)
    async def readiness(_: AdminRequest) -> admin.Readiness:
        return await monitor.refresh()

    @serves(admin.PENDING_USAGE)
    async def pending_usage(request: admin.PendingUsageRequest) -> admin.PendingUsageResponse:
        return await database.transact(usage.page, request)

    @serves(admin.MARK_SETTLED)
    async def mark_settled(request: admin.MarkSettledRequest) -> admin.Marked:
        actor = _admin()
        updated = await database.transact(usage.mark_settled, request.usage_ids, actor, clock())
        return admin.Marked(updated=updated, request_id=actor.request_id)

    @serves(admin.MARK_ARTIFACTS_REGISTERED)
    async def mark_registered(request: admin.MarkArtifactsRegisteredRequest) -> admin.Marked:
        actor = _admin()
        updated = await database.transact(usage.mark_artifacts_registered, request, actor, clock())
        return admin.Marked(updated=updated, request_id=actor.request_id)

    @serves(admin.ENVIRONMENTS)
    async def environments(query: admin.EnvironmentQuery) -> admin.EnvironmentPage:
        return await manager.page(query)

    @app.get("/openapi.json")
    async def openapi() -> dict[str, Any]:
        return openapi_document()

    return app


def _add_route(
    app: QuartTrio,
    authenticator: Authenticator,
    route: Route[RequestT, ResponseT],
    handler: Handler[RequestT, ResponseT],
) -> None:
    async def view() -> quart.Response:
        fields: dict[str, Any] = {}
        # Probes ignore their query, to which load balancers add things.
        if route.needs_token:
            token = quart.request.headers.get(ADMIN_TOKEN_HEADER, "")
            authenticator.verify_admin(token.encode("latin-1"))
            body = await quart.request.get_data(as_text=False)
            assert isinstance(body, bytes)
            fields = quart.request.args.to_dict() | (parse_object(body) if body else {})
        try:
            request = route.request.model_validate(fields)
        except ValidationError as error:
            raise as_request_error(error) from None
        response = await handler(request)
        is_unready = (
            route is admin.READY and isinstance(response, admin.Ready) and not response.ready
        )
        content = route.response.__pydantic_serializer__.to_json(response)
        return quart.Response(content, 503 if is_unready else 200, content_type="application/json")

    app.add_url_rule(route.path, route.path, view, methods=[route.method])


async def _leave_to_edge(error: Exception) -> quart.Response:
    """The edge sends its own answer in place of this one, so that all errors take one form."""
    if isinstance(error, HTTPException) and error.code == errors.MethodNotAllowed.status:
        error = errors.MethodNotAllowed(f"this route does not take {quart.request.method}")
    elif isinstance(error, HTTPException):
        error = errors.NotFound("there is no such route; see /openapi.json")
    scope: Any = quart.request.scope
    scope["state"]["error"] = error
    return quart.Response(b"")


def _admin() -> Actor:
    return Actor(name="admin", request_id=get_contextvars()["request_id"])
