"""One sandbox's HTTP proxy. A connection carries one tunnel, or one plain request.

Every request passes through `Proxy._inspect` before anything is looked up, dialled or sent. A
tunnel to a host that has secrets carries further requests, which `interception` checks.
"""

import contextlib
import os
import socket
from collections.abc import AsyncIterable, Callable
from dataclasses import replace

import h11
import structlog
import trio
from prometheus_client import Counter

from runtime.egress.interception import Interception
from runtime.egress.messages import Request, host_header, parse_request, passed_on
from runtime.egress.peer import HEAD_SECONDS, Peer
from runtime.egress.policy import Egress
from runtime.egress.routes import Refusal, Route, Router
from runtime.egress.secrets import EgressWithSecrets, HostSecrets
from runtime.egress.settings import EgressSettings
from runtime.egress.tls import accept_tls, start_tls

# A refused connection keeps its slot this long, which bounds what a loop of them can cost.
_REFUSAL_SECONDS = 0.1
_MAX_LOGGED_REFUSALS = 20
_CLOSE = (b"Connection", b"close")
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_BROKEN = (OSError, trio.BrokenResourceError, h11.ProtocolError)
_CONNECTIONS = Counter(
    "exec_service_egress_connections",
    "Requests to the egress proxy: allowed, refused or failed.",
    ["status"],
)

log = structlog.get_logger()


class Proxy:
    """It lives as long as its sandbox, so connections and limits outlast a dropped channel."""

    def __init__(
        self,
        settings: EgressSettings,
        egress: Callable[[], Egress],
        on_refusal: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`egress` is called for each request, because a warm sandbox gets its policy later."""
        self._router = Router(settings)
        self._egress = egress
        self._on_refusal = on_refusal
        self._ca_file = settings.egress_ca_file
        self._slots = trio.Semaphore(settings.egress_max_connections)
        # The sandbox shares each listener's mode and can make it block, so it gets one thread.
        self._accepting_thread = trio.CapacityLimiter(1)
        self._refusals = 0

    async def serve(self, listeners: AsyncIterable[socket.socket]) -> None:
        """Accept on the latest of `listeners`, until cancelled.

        An agent that reconnects sends the same socket again. A restarted one sends a new socket.
        """

        async def accept(listener: socket.socket, scope: trio.CancelScope) -> None:
            with listener, scope:
                listener.setblocking(False)
                while True:
                    await nursery.start(self._serve_next, listener)

        inode, accepting = None, trio.CancelScope()
        async with trio.open_nursery() as nursery:
            async for listener in listeners:
                previous, inode = inode, os.fstat(listener.fileno()).st_ino
                if inode == previous:
                    listener.close()
                else:
                    accepting.cancel()
                    nursery.start_soon(accept, listener, accepting := trio.CancelScope())

    async def serve_connection(self, stream: trio.abc.HalfCloseableStream) -> None:
        """Serve one connection from the sandbox. The caller limits their number, and closes it."""
        await self._serve_client(Peer(stream, h11.SERVER))

    async def _inspect(self, request: Request) -> Route:
        """Decide where a request goes, or raise Refusal. Changes to `request` are sent on."""
        return await self._router.route(request.host, self._egress())

    async def _serve_next(self, listener: socket.socket, task_status: trio.TaskStatus) -> None:
        async with self._slots:
            await trio.lowlevel.wait_readable(listener)
            try:
                accepted, _ = await trio.to_thread.run_sync(
                    listener.accept, abandon_on_cancel=True, limiter=self._accepting_thread
                )
            except OSError:
                await trio.sleep(_REFUSAL_SECONDS)
                task_status.started()
                return
            task_status.started()
            with accepted:
                # A linger time, inherited from the sandbox's listener, would make closing block.
                accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))
                stream = trio.SocketStream(trio.socket.from_stdlib_socket(accepted))
                await self.serve_connection(stream)

    async def _serve_client(self, client: Peer) -> None:
        try:
            try:
                request = await _read_request(client)
                route = await self._inspect(request)
                async with await self._router.dial(route, request.host, request.port) as stream:
                    await self._relay(request, route, client, Peer(stream, h11.CLIENT))
            except Refusal as refusal:
                await self._refuse(client, refusal)
        except* _BROKEN:
            pass  # One side hung up or sent invalid HTTP. The other sees its connection close.

    async def _relay(self, request: Request, route: Route, client: Peer, server: Peer) -> None:
        is_tunnel, egress = request.method == b"CONNECT", self._egress()
        is_plain_http = not (is_tunnel or request.is_https)
        secrets = HostSecrets(Egress() if is_plain_http else egress, request.host, request.port)
        # A proxy replaces the Host header with the host in the URL. So it can be given a plain
        # request only if the checked host is the one that was asked for.
        if route.upstream and (not is_plain_http or route.hosts[0] != request.host):
            await _open_upstream_tunnel(request, route, server)
            route = replace(route, upstream=None)
            server = server if is_tunnel else Peer(server.stream, h11.CLIENT)
        if request.is_https or secrets:
            server = Peer(await start_tls(server.stream, request.host, self._ca_file), h11.CLIENT)
        if not is_tunnel:
            return await _forward(request, route, client, server, secrets)
        _CONNECTIONS.labels("allowed").inc()
        await client.stream.send_all(_ESTABLISHED)
        if not (secrets and isinstance(egress, EgressWithSecrets)):
            return await _tunnel(client, server)
        context = egress.authority.context_for(request.host)
        inside = Peer(await accept_tls(client, context), h11.SERVER)
        try:
            await Interception(inside, server, request.host, request.port, secrets).run()
        except* Refusal as refusals:
            [refusal] = refusals.exceptions
            assert isinstance(refusal, Refusal)
            await self._refuse(inside, refusal)
        return None

    async def _refuse(self, client: Peer, refusal: Refusal) -> None:
        _CONNECTIONS.labels("refused" if refusal.status == 403 else "failed").inc()
        self._refusals += 1
        self._on_refusal(str(refusal))
        if self._refusals <= _MAX_LOGGED_REFUSALS:
            log.info("egress", operation="egress", status=refusal.status, error=str(refusal))
        # Most programs show only the status line of an answer to CONNECT, so it has the text too.
        head = (
            f"HTTP/1.1 {refusal.status} {refusal}\r\nContent-Type: text/plain\r\n"
            f"Content-Length: {len(str(refusal)) + 1}\r\nConnection: close\r\n\r\n"
        )
        await client.stream.send_all(f"{head}{refusal}\n".encode())
        await client.send_eof()
        await trio.sleep(_REFUSAL_SECONDS)
        with trio.move_on_after(2):
            await client.drain()


async def _read_request(client: Peer) -> Request:
    with trio.move_on_after(HEAD_SECONDS):
        try:
            if isinstance(head := await client.next_event(), h11.Request):
                return parse_request(head)
        except h11.RemoteProtocolError:
            raise Refusal(400, "this is an HTTP proxy, and that was no HTTP request") from None
    raise ConnectionAbortedError


async def _open_upstream_tunnel(request: Request, route: Route, upstream: Peer) -> None:
    assert route.upstream
    target, answer = route.authority(request.port), None
    headers = [(b"Host", target.encode()), *route.upstream.headers]
    await upstream.send(h11.Request(method="CONNECT", target=target, headers=headers))
    with trio.move_on_after(HEAD_SECONDS), contextlib.suppress(*_BROKEN):
        answer = await upstream.next_event()
    status = answer.status_code if isinstance(answer, h11.Response) else None
    if status != 200:
        text = f"the upstream proxy answered {status or 'nothing'} for {target}"
        if status in (403, 405) and request.method != b"CONNECT" and not request.is_https:
            text += (
                f"; plain HTTP to {request.host} needs it to allow CONNECT to port {request.port},"
                " or local.egress_upstream_resolves"
            )
        raise Refusal(403 if status == 403 else 502, text)


async def _tunnel(client: Peer, server: Peer) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.copy_to, server)
        await server.copy_to(client)


async def _forward(
    request: Request, route: Route, client: Peer, server: Peer, secrets: HostSecrets
) -> None:
    """Relay one request and its response. What follows the body is unchecked, so it is dropped."""

    async def send_body() -> None:
        # A server may answer and hang up without reading the body.
        with contextlib.suppress(trio.BrokenResourceError):
            while isinstance(event := await client.next_event(), h11.Data):
                await server.send(event)
            await server.send(h11.EndOfMessage())
        await client.drain()
        await server.send_eof()

    target, host, headers = request.path, request.authority.encode(), request.headers
    if secrets:
        host = host_header(request.host, request.port)
        headers = secrets.insert(request.method, headers)
    _CONNECTIONS.labels("allowed").inc()
    headers = [(b"Host", host), *headers, _CLOSE]
    if route.upstream:
        # The proxy makes the Host header from this, so the default port is left out.
        target = f"http://{route.authority(request.port).removesuffix(':80')}{target}"
        headers += route.upstream.headers
    await server.send(h11.Request(method=request.method, target=target, headers=headers))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_body)
        while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = await server.next_event()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                event = passed_on(event, [_CLOSE], secrets.conceal)
            elif isinstance(event, h11.EndOfMessage) and secrets:
                event = h11.EndOfMessage()
            elif not isinstance(event, h11.Data | h11.EndOfMessage):
                raise ConnectionAbortedError
            await client.send(event)
        await client.send_eof()
