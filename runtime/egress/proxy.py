"""One sandbox's HTTP proxy. A connection carries one tunnel, or one plain request."""

import contextlib
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import h11
import structlog
import trio
from prometheus_client import Counter

from runtime.egress.policy import Egress, Host
from runtime.egress.routes import Refusal, Router, Upstream, parse_host
from runtime.egress.settings import EgressSettings
from runtime.egress.wire import Wire

_HEAD_SECONDS = 30
_MAX_HEAD_BYTES = 2**16
# A refused connection keeps its place this long, which bounds what a loop of them can cost.
_REFUSAL_SECONDS = 0.1
_MAX_LOGGED_REFUSALS = 20
_FOR_THIS_HOP = {
    *(b"connection", b"keep-alive", b"upgrade", b"host"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_CLOSE = (b"Connection", b"close")
_CONNECTIONS = Counter(
    "exec_service_egress_connections",
    "Requests to the egress proxy: allowed, refused or failed.",
    ["status"],
)

log = structlog.get_logger()


class Proxy:
    def __init__(self, settings: EgressSettings, egress: Callable[[], Egress]) -> None:
        """The policy is asked for at each request, since a spare gets its own later."""
        self._router = Router(settings)
        self._egress = egress
        self._places = trio.Semaphore(settings.egress_max_connections)
        self._refusals = 0

    async def serve(self, listener: socket.socket) -> None:
        # The sandbox shares the listener's mode and could make it block, so a thread accepts.
        accepting = trio.CapacityLimiter(1)
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await self._places.acquire()
                await trio.lowlevel.wait_readable(listener)
                try:
                    client, _ = await trio.to_thread.run_sync(
                        listener.accept, abandon_on_cancel=True, limiter=accepting
                    )
                except OSError:
                    self._places.release()
                    await trio.sleep(_REFUSAL_SECONDS)
                else:
                    nursery.start_soon(self._serve_client, client)

    async def _serve_client(self, connected: socket.socket) -> None:
        try:
            with connected:
                client = Wire(connected)
                try:
                    await self._carry(client)
                except Refusal as refusal:
                    await self._refuse(client, refusal)
        except* (OSError, h11.ProtocolError):
            pass  # One side hung up or spoke nonsense, and the other now sees the end.
        finally:
            self._places.release()

    async def _carry(self, client: Wire) -> None:
        parser = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        request = await _read_request(client, parser)
        host, port, authority, path = _parse_target(request)
        route = await self._router.route(host, self._egress())
        with await self._router.dial(route, host, port) as connected:
            server, upstream = Wire(connected), route.upstream
            checked = f"[{route.hosts[0]}]" if ":" in str(route.hosts[0]) else route.hosts[0]
            if request.method == b"CONNECT":
                early = (
                    await _open_tunnel(server, upstream, f"{checked}:{port}") if upstream else b""
                )
                _CONNECTIONS.labels("allowed").inc()
                await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n" + early)
                await server.send(parser.trailing_data[0])
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(client.pour_into, server)
                    await server.pour_into(client)
                return
            _CONNECTIONS.labels("allowed").inc()
            headers = [(b"Host", authority.encode()), *_end_to_end(request), _CLOSE]
            onward = h11.Request(
                method=request.method,
                target=f"http://{checked}:{port}{path}" if upstream else path,
                headers=headers + (upstream.headers if upstream else []),
            )
            await _forward(client, parser, server, onward)

    async def _refuse(self, client: Wire, refusal: Refusal) -> None:
        _CONNECTIONS.labels("refused" if refusal.status == 403 else "failed").inc()
        self._refusals += 1
        if self._refusals <= _MAX_LOGGED_REFUSALS:
            log.info("egress", operation="egress", status=refusal.status, error=str(refusal))
        # Of an answer to CONNECT, most programs show only the status line.
        head = (
            f"HTTP/1.1 {refusal.status} {refusal}\r\nContent-Type: text/plain\r\n"
            f"Content-Length: {len(str(refusal)) + 1}\r\nConnection: close\r\n\r\n"
        )
        await client.send(f"{head}{refusal}\n".encode())
        client.send_end()
        await trio.sleep(_REFUSAL_SECONDS)
        # Closing with a body unread would reset the connection, and lose the answer.
        with trio.move_on_after(2):
            while await client.receive():
                pass


async def _next_event(wire: Wire, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await wire.receive())
    return event


async def _read_request(client: Wire, parser: h11.Connection) -> h11.Request:
    with trio.move_on_after(_HEAD_SECONDS):
        try:
            if isinstance(request := await _next_event(client, parser), h11.Request):
                return request
        except h11.RemoteProtocolError:
            raise Refusal(400, "this is an HTTP proxy, and that was no HTTP request") from None
    raise ConnectionAbortedError


def _parse_target(request: h11.Request) -> tuple[Host, int, str, str]:
    """The host and port, both as they were written, and the path with its query."""
    target, is_tunnel = request.target.decode(), request.method == b"CONNECT"
    with contextlib.suppress(ValueError):
        url = urlsplit(f"http://{target}" if is_tunnel else target, allow_fragments=False)
        host = parse_host(url.hostname or "")
        port = 80 if url.port is None and not is_tunnel else url.port
        if url.scheme == "http" and host and port:
            rest = target[len("http://") + len(url.netloc) :]
            return host, port, url.netloc.rpartition("@")[2], "/" + rest.removeprefix("/")
    raise Refusal(400, "this proxy takes CONNECT HOST:PORT, and requests for http:// URLs")


def _end_to_end(
    message: h11.Request | h11.Response | h11.InformationalResponse,
) -> list[tuple[bytes, bytes]]:
    dropped = set(_FOR_THIS_HOP)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        # With both, the next hop might see the body's end elsewhere than we do.
        dropped.add(b"content-length")
    return [each for each in message.headers.raw_items() if each[0].lower() not in dropped]


async def _open_tunnel(server: Wire, upstream: Upstream, target: str) -> bytes:
    """Return what has come through it already."""
    parser, answer = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES), None
    headers = [(b"Host", target.encode()), *upstream.headers]
    await server.send(parser.send(h11.Request(method="CONNECT", target=target, headers=headers)))
    with trio.move_on_after(_HEAD_SECONDS), contextlib.suppress(h11.ProtocolError, OSError):
        answer = await _next_event(server, parser)
    status = answer.status_code if isinstance(answer, h11.Response) else None
    if status != 200:
        text = f"the upstream proxy answered {status or 'nothing'} for {target}"
        raise Refusal(403 if status == 403 else 502, text)
    return parser.trailing_data[0]


async def _forward(
    client: Wire, parser: h11.Connection, server: Wire, request: h11.Request
) -> None:
    """Nothing that follows the request's body is sent on, since nobody has checked it."""
    onward = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
    await server.send(onward.send(request))

    async def send_body() -> None:
        # A server may answer and hang up without reading the body.
        with contextlib.suppress(ConnectionError):
            while isinstance(event := await _next_event(client, parser), h11.Data):
                await server.send(onward.send(event))
            await server.send(onward.send(h11.EndOfMessage()))
        while await client.receive():
            pass
        server.send_end()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_body)
        answer = None
        while not isinstance(answer, h11.Response):
            answer = await _next_event(server, onward)
            if not isinstance(answer, h11.Response | h11.InformationalResponse):
                raise ConnectionAbortedError
            lines = [b"HTTP/1.1 %d %s" % (answer.status_code, answer.reason)]
            lines += [b"%s: %s" % each for each in (*_end_to_end(answer), _CLOSE)]
            await client.send(b"\r\n".join([*lines, b"", b""]))
        await client.send(onward.trailing_data[0])
        await server.pour_into(client)
