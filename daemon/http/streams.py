"""`POST /streams/<name>`: a file's raw bytes as the body of a request or of an answer."""

import base64
from typing import Any

from daemon.auth import Authenticator
from daemon.http.bodies import parse_object
from daemon.http.exchange import Exchange
from daemon.http.tools import validated
from gateway_client.contract import tools
from gateway_client.contract.errors import AuthenticationFailed, MethodNotAllowed, NotFound
from gateway_client.contract.files import CONTENT_HASH_HEADER, SIGNED_REQUEST_HEADER
from gateway_client.contract.tools import Tool
from runtime.parallel import unless
from supervisor.control_plane import ControlPlane
from supervisor.environments.streams import FileStreams

_MAX_REQUEST_BYTES = 2**16


class StreamRoutes:
    def __init__(self, authenticator: Authenticator, plane: ControlPlane) -> None:
        self._authenticator = authenticator
        self._manager = plane.manager
        self._max_bytes = plane.services.limits.max_stream_bytes

    async def serve(self, exchange: Exchange, headers: dict[bytes, bytes]) -> None:
        path = exchange.scope["path"]
        if path not in (tools.STREAM_UPLOAD.path, tools.STREAM_DOWNLOAD.path):
            raise NotFound("the streams are upload_file and download_file")
        if exchange.scope["method"] != "POST":
            raise MethodNotAllowed("streams take POST")
        if path == tools.STREAM_UPLOAD.path:
            await self._upload(exchange, headers.get(SIGNED_REQUEST_HEADER.lower().encode(), b""))
        else:
            declared = int(headers.get(b"content-length", 0))
            await self._download(exchange, await exchange.body.read(declared, _MAX_REQUEST_BYTES))

    async def _upload(self, exchange: Exchange, header: bytes) -> None:
        try:
            signed = base64.b64decode(header, validate=True)
        except ValueError:
            signed = b""
        if not signed:
            raise AuthenticationFailed(f"{SIGNED_REQUEST_HEADER}: must be the request, in base64")
        request, streams = await self._admit(tools.STREAM_UPLOAD, signed)
        response = await streams.upload(request, exchange.body.read_part)
        await exchange.respond(200, response.model_dump_json().encode())

    async def _download(self, exchange: Exchange, signed: bytes) -> None:
        """A failure after the head has gone out shows as a body that ends early."""
        request, streams = await self._admit(tools.STREAM_DOWNLOAD, signed)
        facts = await streams.describe(request)
        headers = [
            (b"content-type", b"application/octet-stream"),
            (b"content-length", b"%d" % facts.size),
            (CONTENT_HASH_HEADER.lower().encode(), facts.sha256.encode()),
        ]
        await exchange.forward({"type": "http.response.start", "status": 200, "headers": headers})

        async def send(part: bytes) -> None:
            await exchange.forward({"type": "http.response.body", "body": part, "more_body": True})

        is_sent = False
        async with unless(exchange.body.wait_until_gone):
            await streams.download(request.remote_path, facts.size, send)
            is_sent = True
        if is_sent:
            await exchange.forward({"type": "http.response.body", "body": b""})

    async def _admit(self, tool: Tool[Any, Any], signed: bytes) -> tuple[Any, FileStreams]:
        body = parse_object(signed)
        async with self._authenticator.verified("POST", tool.path, body) as auth:
            request = validated(tool, auth, body)
        environment = await self._manager.live(auth, request.environment_id)
        return request, FileStreams(environment, self._max_bytes)
