"""The preview listener's ASGI application. A visit is no call, and uses none of a user's limits.

Requests are counted and not logged, since their URLs hold tokens and users' content.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from urllib.parse import urlsplit

import prometheus_client
import structlog

from daemon.api.connection import ClientGone, Message, Receive, Send
from daemon.api.previews import access, pages
from daemon.api.previews.headers import Rewriter
from daemon.api.previews.pages import Page
from daemon.api.previews.proxy import Proxy
from daemon.api.previews.settings import DEFAULT_PORTS, PreviewSettings
from daemon.api.previews.visitor import Visitor
from gateway_client.contract import errors
from gateway_client.contract.environments import State
from runtime.backends.ports import connect_port
from supervisor.environments.environment import Environment
from supervisor.model.previews import PreviewRow
from supervisor.tree.control_plane import ControlPlane

_REQUESTS = prometheus_client.Counter(
    "exec_service_preview_requests", "Requests to previews that have ended.", ["outcome"]
)
_OPEN = prometheus_client.Gauge(
    "exec_service_preview_connections", "Requests and WebSockets that are open to previews."
)
_PROXIED = _REQUESTS.labels("proxied")

log = structlog.get_logger()


@dataclass(frozen=True)
class Target:
    """The server that a host name leads to."""

    environment_id: str
    port: int
    rewrite_host: bool


Admit = Callable[[str, Visitor], AbstractAsyncContextManager[Target]]
"""For a label that is no preview's. It raises an ExecServiceError to keep the visitor out."""


class PreviewRoute:
    def __init__(self, settings: PreviewSettings, plane: ControlPlane, origin_pattern: str) -> None:
        self._settings = settings
        self._previews, self._manager = plane.previews, plane.manager
        self._public = urlsplit(origin_pattern)
        domain = re.escape((self._public.hostname or "").removeprefix("*"))
        self._host = re.compile(rf"(([a-z0-9-]{{1,63}}){domain})(?::([0-9]{{1,5}}))?")
        self._open: Counter[tuple[str, str | None]] = Counter()

    def label_of(self, scope: Message) -> str:
        """The first label of a request's host, if that is under the previews' domain."""
        host = self._host.fullmatch(
            dict(scope["headers"]).get(b"host", b"").decode("latin-1").lower()
        )
        return host[2] if host else ""

    async def __call__(
        self, scope: Message, receive: Receive, send: Send, admit: Admit | None = None
    ) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return None
        visitor = Visitor(scope, receive, send)
        with visitor.presence:
            page = await self._attempt(visitor, admit)
            if page is None:
                _PROXIED.inc()
            elif visitor.has_begun:
                _REQUESTS.labels("cut").inc()
                raise ClientGone
            else:
                _REQUESTS.labels(page.outcome).inc()
                await visitor.begin(page.status, page.headers)
                await visitor.send(page.body)
            return await visitor.finish()
        raise ClientGone

    async def _attempt(self, visitor: Visitor, admit: Admit | None) -> Page | None:
        """Return None if the sandbox's server has answered in full."""
        try:
            return await self._route(visitor, admit)
        except errors.ExecServiceError as error:
            return pages.for_error(error)
        except Exception:
            log.exception("a visit failed unexpectedly", operation="preview")
            return pages.for_error(errors.InternalError("see the log"))
        finally:
            if visitor.presence.cancel_called:
                _REQUESTS.labels("proxied" if visitor.has_begun else "left").inc()

    async def _route(self, visitor: Visitor, admit: Admit | None) -> Page | None:
        if not visitor.path.startswith(b"/") or visitor.method == "CONNECT":
            return pages.BAD_REQUEST
        host = self._host.fullmatch(visitor.header(b"host").decode("latin-1").lower())
        if host and admit:
            async with admit(host[2], visitor) as target:
                environment = await self._manager.live(target.environment_id)
                origin = self._origin(host[1], host[3])
                rewriter = Rewriter(
                    origin, target.port, target.rewrite_host, None, access.Admitted()
                )
                with self._counted(environment), visitor.in_use():
                    await _carry(environment, visitor, rewriter)
            return None
        if not (host and (row := await self._previews.find(host[2]))):
            return pages.NOT_FOUND
        if not self._previews.is_valid(row):
            return self._why_invalid(row)
        environment = await self._manager.live(row.environment_id)
        if environment.stored_row.finished_at:
            return pages.ENDED
        origin = self._origin(host[1], host[3])
        token, admitted = None, access.Admitted()
        if not row.public:
            token = self._previews.token_of(row).encode()
            verdict = access.admit(visitor, origin, token, self._previews.seconds_left(row))
            if isinstance(verdict, Page):
                return verdict
            admitted = verdict
        rewriter = Rewriter(origin, row.port, row.rewrite_host, token, admitted)
        with self._counted(environment), visitor.in_use(), self._previews.until_ended(row):
            # A page that polls for its server would undo every pause at once.
            may_resume = row.resume_on_visit and not access.is_from_a_page(visitor)
            if may_resume and await environment.settled_state() == State.PAUSED:
                await self._previews.resume(environment)
            await _carry(environment, visitor, rewriter)
            return None
        return self._why_invalid(row)

    def _why_invalid(self, row: PreviewRow) -> Page:
        has_expired = not row.revoked_at and self._previews.seconds_left(row) <= 0
        return pages.EXPIRED if has_expired else pages.REVOKED

    def _origin(self, name: str, named_port: str | None) -> bytes:
        """The visitor's own port counts, since it may come through a tunnel such as SSH's."""
        scheme = self._public.scheme
        port = int(named_port or self._public.port or DEFAULT_PORTS[scheme])
        return f"{scheme}://{name}:{port}".removesuffix(f":{DEFAULT_PORTS[scheme]}").encode()

    @contextlib.contextmanager
    def _counted(self, environment: Environment) -> Iterator[None]:
        row, settings = environment.stored_row, self._settings
        limits = {
            ("this environment", row.environment_id): settings.max_environment_connections,
            ("this user", row.user_id): settings.max_user_connections,
            ("the service", None): settings.max_connections,
        }
        for key, limit in limits.items():
            if self._open[key] >= limit:
                raise errors.TooManyConnections(
                    f"the previews of {key[0]} have {limit} connections open, which is the limit"
                )
        self._open.update(limits.keys())
        try:
            with _OPEN.track_inprogress():
                yield
        finally:
            self._open -= Counter(limits.keys())


async def _carry(environment: Environment, visitor: Visitor, rewriter: Rewriter) -> None:
    async with (
        environment.while_running() as running,
        connect_port(running.sandbox.agent, rewriter.port) as server,
    ):
        await Proxy(visitor, server, rewriter, environment.touch).run()
