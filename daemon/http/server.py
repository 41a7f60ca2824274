"""Accepts connections and hands each to Hypercorn.

The accept loop is here, and not Hypercorn's, for two reasons: an error while parsing one
connection must not end the others, and a client that has stopped reading must not hold up shutdown.
"""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config as HypercornConfig
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework
from pydantic import Field

from daemon.http.tls import TlsSettings
from gateway_client.contract.errors import ComputeUnavailable
from runtime.settings import Seconds, Settings

# Longer than the client keeps an idle connection, so the client is the one to close it.
_KEEP_ALIVE_SECONDS = 75
_HANDSHAKE_SECONDS = 10

log = structlog.get_logger()


class ServerSettings(Settings):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=9020, ge=0, le=65535)
    """0 takes any free port."""
    drain_seconds: Seconds = 10
    """How long requests in flight may go on after SIGTERM."""
    tls: TlsSettings | None = None
    """Unset, the service speaks plain HTTP."""


@contextmanager
def bind(settings: ServerSettings) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listening = socket.create_server(
            (settings.host, settings.port), family=family, backlog=1024
        )
    except (OSError, TypeError) as error:
        raise ComputeUnavailable(f"server.host and server.port: cannot listen: {error}") from None
    with listening:
        yield listening


def url_of(listening: socket.socket, settings: ServerSettings) -> str:
    host, port = listening.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


async def serve_http(
    app: ASGIFramework,
    listening: socket.socket,
    settings: ServerSettings,
    tls: ssl.SSLContext | None,
) -> None:
    """When cancelled, it stops accepting and lets requests in flight finish for a while."""
    config = HypercornConfig()
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.keep_alive_max_requests = 2**31
    config.include_server_header = config.include_date_header = False
    config.errorlog = None
    config.ssl_handshake_timeout = _HANDSHAKE_SECONDS
    context = WorkerContext(None)
    wrapped = ASGIWrapper(app)
    open_connections: dict[trio.SocketStream, trio.CancelScope] = {}

    async def serve_connection(stream: trio.SocketStream) -> None:
        secured = tls and trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        with trio.CancelScope(shield=True) as open_connections[stream]:
            try:
                await TCPServer(wrapped, config, context, {}, secured or stream).run()  # type: ignore[arg-type]
            except Exception as error:  # noqa: BLE001
                log.warning("a connection failed", operation="http", error=repr(error))
            finally:
                del open_connections[stream]

    async def drain() -> None:
        await context.terminated.set()
        with trio.move_on_after(settings.drain_seconds):
            while open_connections:  # noqa: ASYNC110
                await trio.sleep(0.01)
        for stream, scope in open_connections.items():
            scope.cancel()
            stream.socket.close()

    listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening.dup()))
    async with trio.open_nursery() as connections:
        try:
            await trio.serve_listeners(serve_connection, [listener], handler_nursery=connections)
        finally:
            with trio.CancelScope(shield=True):
                await drain()
