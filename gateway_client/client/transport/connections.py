"""Kept-alive connections to one service, through httpx's transport.

The transport is used without `httpx.Client`, which would add cookies, and would send a call for
loopback to the environment's proxy.
"""

import contextlib
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from ipaddress import ip_address

import httpx

from gateway_client.client.transport.call_sockets import CallSockets
from gateway_client.client.transport.io import Io, Sink, WebSocket
from gateway_client.contract import call_socket
from gateway_client.contract.errors import ComputeUnavailable, InvalidRequest
from gateway_client.forks import PerProcess

CONNECT_SECONDS = 5
_HANDSHAKE_SECONDS = 30
USER_AGENT = f"exec-service-client python-httpx/{httpx.__version__}"
# A socket's timeout must fit in 31 bits of milliseconds.
_LONGEST_WAIT_SECONDS = 2_000_000
# A long command holds its connection, so no call may wait for a free one. The pool's work for
# each request grows with the square of its idle connections, so few are kept.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=30)
_UNSENDABLE = re.compile(r"[\x00-\x1f\x7f]")


class NoAnswer(ComputeUnavailable):
    """The service's own answer did not arrive, so it may still be working on the call."""


def proxy_for(url: str) -> str | None:
    """Return the environment's proxy for `url`. Raises ValueError if it cannot be used.

    Loopback never has one, since a proxy would take that to mean its own host.
    """
    target, proxies = _parsed(url), urllib.request.getproxies()
    kind = target.scheme if proxies.get(target.scheme) else "all"
    if not (proxy := proxies.get(kind)) or _is_loopback(target.host):
        return None
    if any(map(urllib.request.proxy_bypass, (target.host, target.netloc.decode()))):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        scheme = httpx.Proxy(proxy).url.scheme
        if scheme.startswith("http") or find_spec("socksio"):
            return proxy
    # The value may hold a password, so it is not shown.
    raise ValueError(
        f"{kind.upper()}_PROXY must be an http:// or https:// URL, or socks5:// with httpx[socks]"
        f" installed; to go without it, add {target.host} to NO_PROXY"
    )


def _parsed(url: str) -> httpx.URL:
    try:
        return httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ValueError(f"the service's URL {url!r} is wrong: {error}") from None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host.removesuffix(".").rpartition(".")[2] == "localhost"


class Connections:
    """Threads may share it. A forked process leaves its parent's alone, and opens its own."""

    def __init__(self, io: Io, url: str, verify: ssl.SSLContext | bool) -> None:
        self.url = url.rstrip("/")
        scheme = _parsed(url).scheme
        if scheme not in ("http", "https"):
            raise ValueError(f"the service's URL must begin with http:// or https://, not {url!r}")
        self._io = io
        # Loading the system's authorities is slow, and plain HTTP has no use for them.
        tls = httpx.create_ssl_context(scheme == "https" and verify)
        proxy = proxy_for(self.url)
        self._pool = PerProcess(lambda: io.transport(verify=tls, limits=_LIMITS, proxy=proxy))
        calls, headers = self.url + call_socket.PATH, {"User-Agent": USER_AGENT}
        self._sockets = PerProcess(lambda: CallSockets(io, self._pool.get(), calls, headers))
        self.route = self.url
        """The URL and any proxy, for messages."""
        if proxy:
            self.route += f" (through the proxy {httpx.URL(proxy).netloc.decode()})"

    async def send(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        content: bytes | Iterator[bytes],
        wait: float,
        sink: Sink | None = None,
    ) -> httpx.Response:
        """Send one request. With a `sink`, the body of a 200 goes there and is not kept.

        Raises NoAnswer if the service is unreachable, or silent for `wait` seconds.
        """
        if _UNSENDABLE.search("".join(headers.values())):
            raise InvalidRequest("a header, such as the admin token, holds a control character")
        # HTTP ignores blanks around a value, but h11 refuses them, and quotes the value if it does.
        trimmed = {name: value.strip(" ") for name, value in headers.items()}
        timeout = httpx.Timeout(min(wait, _LONGEST_WAIT_SECONDS), connect=CONNECT_SECONDS)
        request = httpx.Request(
            method,
            self.url + target,
            headers=httpx.Headers({"User-Agent": USER_AGENT, **trimmed}, encoding="utf-8"),
            content=content,
            extensions={"timeout": timeout.as_dict()},
        )
        with self._as_no_answer():
            return await self._io.send(self._pool.get(), request, sink)

    async def send_call(
        self, path: str, call_id: str, body: bytes, wait: float
    ) -> httpx.Response | None:
        """Send a tool call on a WebSocket. Return None if it must go by HTTP. Raises as `send`."""
        head = call_socket.RequestHead(path, call_id).encode()
        if len(head) + len(body) > call_socket.MAX_REQUEST_BYTES:
            return None
        with self._as_no_answer():
            return await self._sockets.get().call(head + body, min(wait, _LONGEST_WAIT_SECONDS))

    @contextlib.contextmanager
    def _as_no_answer(self) -> Iterator[None]:
        try:
            yield
        except (httpx.RequestError, ssl.SSLError) as error:
            raise NoAnswer(
                f"no answer from the service at {self.route}: {str(error) or repr(error)}"
            ) from error

    def websocket(self, path: str) -> AbstractAsyncContextManager[WebSocket]:
        """Open a WebSocket on a connection of its own. Raises the errors of httpx and httpx-ws."""
        return self._io.websocket(
            self._pool.get(),
            self.url + path,
            headers={"User-Agent": USER_AGENT},
            timeout=httpx.Timeout(_HANDSHAKE_SECONDS, connect=CONNECT_SECONDS),
        )

    async def close(self) -> None:
        """Close this process's connections. A later request opens a new one."""
        await self._sockets.get().close()
        await self._io.close(self._pool.get())
